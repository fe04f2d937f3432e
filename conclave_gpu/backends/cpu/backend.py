"""The `Backend` protocol on NumPy arrays: output allocation and partitioning of work among threads."""

import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from conclave_gpu.backends.cpu import pixels
from conclave_gpu.backends.cpu.batch import apply_batch_update
from conclave_gpu.backends.cpu.codes import allocate_code_workspace, assign_codes, pack_codebook, sum_by_code
from conclave_gpu.backends.cpu.communities import build_csr_graph, detect_communities
from conclave_gpu.backends.cpu.inverted_lists import pack_inverted_lists, search_inverted_lists
from conclave_gpu.backends.cpu.labeler import CpuLabeler
from conclave_gpu.backends.cpu.layout import optimize_layout
from conclave_gpu.backends.cpu.neighbors import (
    build_partition_index,
    count_common_neighbors,
    count_neighbor_votes,
    search_partition_index,
    unpack_keys,
)
from conclave_gpu.backends.cpu.online import UNROLLED_BLOCKS, OnlineStepRange, run_online_steps
from conclave_gpu.backends.cpu.simd import KEY_LANES, LANES
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.cpu.tiles import TILE_ROWS, pack_blocks
from conclave_gpu.backends.labeler import Labeler, LabelerParameters
from conclave_gpu.backends.protocol import (
    BatchUpdate,
    Graph,
    ListSearch,
    MapBatch,
    Metric,
    NeighborVotes,
    Offloads,
    OnlineSchedule,
    StepRanges,
    WorkerPool,
)
from conclave_gpu.core.limits import MemoryLimits

_SEARCH_BATCH_ROWS = 512 * TILE_ROWS
_MAX_SEARCH_ROWS_PER_TASK = 1 << 15
_MAX_PROBE_ROWS_PER_TASK = 4096
_MAX_ONLINE_STEPS_PER_CALL = 1 << 21


class CpuBackend:
    """See `Backend` for the meaning of each method."""

    name = "cpu"
    xp: Any = np
    offloads = Offloads()
    max_resident_bytes = 0
    limits = MemoryLimits()
    workers: WorkerPool | None = None

    def __init__(self, threads: int | None = None) -> None:
        self.threads = ThreadPool(threads)
        self.description = f"{platform.machine()} CPU, threads: {self.threads.count}"
        self.implementations: dict[str, str] = {}

    def asarray(self, values: Any, dtype: Any = None) -> np.ndarray:
        # Numba would compile everything a second time for read-only arrays.
        return np.require(values, dtype, ["C", "W", "A", "E"])

    def synchronize(self) -> None:
        """Do nothing, since CPU operations are synchronous."""

    def upload(self, values: Any) -> np.ndarray:
        return self.asarray(values, np.float32)

    def use_thread_stream(self) -> AbstractContextManager[None]:
        return nullcontext()

    def create_labeler(self, parameters: LabelerParameters) -> Labeler:
        self.implementations["labeller"] = "numba"
        return CpuLabeler(parameters, self.threads)

    def to_host(self, values: np.ndarray) -> np.ndarray:
        return values

    def find_nearest_codes(
        self, cells: np.ndarray, codes: np.ndarray, center: np.ndarray, metric: Metric
    ) -> tuple[np.ndarray, np.ndarray]:
        self.implementations["nearest_code"] = "numba"
        codebook = pack_codebook(codes, center, metric)
        labels, distances = np.empty(len(cells), np.int32), np.empty(len(cells), np.float32)

        def assign_rows(rows: slice) -> None:
            workspace = allocate_code_workspace(codebook)
            assign_codes(cells[rows], codes, codebook, workspace, labels[rows], distances[rows])

        self.threads.map(assign_rows, self.threads.split(0, len(cells), codes.size))
        return labels, distances

    def compute_code_sums(
        self,
        cells: np.ndarray,
        maps: MapBatch,
        center: np.ndarray,
        scale: np.ndarray,
        metric: Metric,
        step_ranges: StepRanges | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        self.implementations["code_sums"] = "numba"
        return sum_by_code(
            self.threads, cells, maps, center=center, scale=scale, metric=metric, step_ranges=step_ranges
        )

    def update_codes(
        self,
        maps: MapBatch,
        sums: np.ndarray,
        counts: np.ndarray,
        center: np.ndarray,
        scale: np.ndarray,
        update: BatchUpdate,
    ) -> None:
        self.implementations["move_codes"] = "numba"
        self.threads.map(
            lambda nodes: apply_batch_update(
                maps, sums, counts, center, scale, update, nodes.start, nodes.stop
            ),
            self.threads.split(0, counts.size, maps.codes[0].size),
        )

    def train_online_som(
        self,
        cells: np.ndarray,
        maps: MapBatch,
        schedule: OnlineSchedule,
        metric: Metric,
        step_ranges: StepRanges,
    ) -> None:
        self.implementations["online_som"] = "numba"

        def train_map(map_index: int) -> None:
            n_nodes = int(maps.sizes[map_index])
            codes, padding = maps.codes[map_index, :n_nodes], (0, -n_nodes % (UNROLLED_BLOCKS * LANES))
            blocks = pack_blocks(np.pad(codes, (padding, (0, 0))), 0)
            bias = np.pad(np.zeros(n_nodes, np.float32), padding, constant_values=np.inf)
            grid_distances = schedule.node_distances[map_index, :n_nodes, :n_nodes].astype(np.float32)
            grid_distances = np.pad(grid_distances, ((0, 0), padding), constant_values=np.inf)
            stop = int(step_ranges.stops[map_index])
            for start in range(int(step_ranges.starts[map_index]), stop, _MAX_ONLINE_STEPS_PER_CALL):
                steps = OnlineStepRange(
                    rng_key=step_ranges.rng_keys[map_index],
                    start=start,
                    stop=min(start + _MAX_ONLINE_STEPS_PER_CALL, stop),
                    total_steps=int(schedule.total_steps[map_index]),
                    alpha_range=tuple(schedule.alpha[map_index]),
                    radius_range=tuple(schedule.radius[map_index]),
                )
                run_online_steps(cells, blocks, bias, grid_distances, int(metric), steps)
            codes[:] = blocks.transpose(0, 2, 1).reshape(-1, codes.shape[1])[:n_nodes]

        self.threads.map(train_map, range(len(maps.sizes)))

    def find_neighbors(
        self, queries: np.ndarray, references: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        self.implementations["neighbours"] = "numba"
        return self._list_neighbors(queries, references, k, exclude_self=False)

    def build_neighbor_graph(self, cells: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        self.implementations["neighbour_graph"] = "numba"
        return self._list_neighbors(cells, cells, k, exclude_self=True)

    def create_list_search(self, cells: np.ndarray, offsets: np.ndarray) -> ListSearch:
        self.implementations["list_search"] = "numba"
        lists = pack_inverted_lists(cells, offsets)

        def search_lists(rows: np.ndarray, probes: np.ndarray, k: int) -> np.ndarray:
            flops_per_row = probes.shape[1] * lists.blocks.size // len(offsets)
            neighbor_batches = self.threads.map(
                lambda batch: search_inverted_lists(cells, lists, rows[batch], probes[batch], k),
                self.threads.split(0, len(rows), flops_per_row, max_length=_MAX_PROBE_ROWS_PER_TASK),
            )
            return np.concatenate(neighbor_batches)

        return search_lists

    def count_neighbor_votes(
        self, queries: np.ndarray, references: np.ndarray, labels: np.ndarray, k: int
    ) -> NeighborVotes:
        self.implementations["neighbour_vote"] = "numba"
        label_arrays = np.empty((3, len(queries), labels.shape[1]), np.int32)
        distance_arrays = np.empty((2, len(queries)), np.float32)
        vote = NeighborVotes(*label_arrays, *distance_arrays)
        n_labels = int(labels.max()) + 1

        def count_votes(sorted_keys: np.ndarray, rows: np.ndarray) -> None:
            count_neighbor_votes(sorted_keys, rows, labels, np.zeros(n_labels, np.int64), vote)

        self._search_neighbors(queries, references, k, count_votes)
        return vote

    def count_shared_neighbors(self, graph: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        self.implementations["shared_neighbours"] = "numba"
        shared_counts, is_mutual = np.empty(graph.shape, np.int32), np.empty(graph.shape, np.bool_)
        self.threads.map(
            lambda rows: count_common_neighbors(graph, rows.start, rows.stop, shared_counts, is_mutual),
            self.threads.split(0, len(graph), 16 * graph.shape[1] ** 2),
        )
        return shared_counts, is_mutual

    def detect_communities(
        self, graph: Graph, use_leiden: bool, resolution: float, rng_keys: Sequence[np.uint64]
    ) -> list[np.ndarray]:
        self.implementations["communities"] = "numba"
        csr_graph = build_csr_graph(graph)
        return self.threads.map(
            lambda rng_key: detect_communities(csr_graph, use_leiden, resolution, rng_key), rng_keys
        )

    def optimize_layout(
        self, graph: Graph, initial_points: np.ndarray, n_fixed: int, n_epochs: int, rng_key: np.uint64
    ) -> np.ndarray:
        self.implementations["layout"] = "numba"
        return optimize_layout(graph, initial_points, n_fixed=n_fixed, n_epochs=n_epochs, rng_key=rng_key)

    def map_array_tasks[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        return self.threads.map(task, items)

    def blur_channels(
        self,
        read_channel: Callable[[int], np.ndarray],
        shape: Sequence[int],
        factors: np.ndarray,
        sigma: float,
    ) -> np.ndarray:
        self.implementations["blur"] = "numba"
        return pixels.blur_channels(self.threads, read_channel, shape, factors, sigma)

    def sum_channels(self, stack: np.ndarray) -> np.ndarray:
        return pixels.sum_channels(self.threads, stack)

    def gather_pixels(
        self, stack: np.ndarray, indices: np.ndarray, weights: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        return pixels.gather_pixels(self.threads, stack, indices, weights, factors)

    def sum_pixels_by_node(
        self, rows: np.ndarray, nodes: np.ndarray, node_count: int, scales: np.ndarray
    ) -> np.ndarray:
        return pixels.sum_pixels_by_node(self.threads, rows, nodes, node_count, scales)

    def _list_neighbors(
        self, queries: np.ndarray, references: np.ndarray, k: int, exclude_self: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        indices, distances = np.empty((len(queries), k), np.int32), np.empty((len(queries), k), np.float32)
        self._search_neighbors(
            queries,
            references,
            k + exclude_self,
            lambda sorted_keys, rows: unpack_keys(sorted_keys, rows, exclude_self, indices, distances),
        )
        return indices, distances

    def _search_neighbors(
        self,
        queries: np.ndarray,
        references: np.ndarray,
        k: int,
        process_batch: Callable[[np.ndarray, np.ndarray], None],
    ) -> None:
        """Call `process_batch(sorted_keys, row_indices)` for each batch of `queries`."""
        index = build_partition_index(references)
        center = index.partition_centers.mean(axis=0)
        codebook = pack_codebook(index.partition_centers, center, Metric.EUCLIDEAN)

        def search_rows(row_range: slice) -> None:
            imputed = np.where(np.isnan(queries[row_range]), center, queries[row_range])
            home_partitions, distances = np.empty(len(imputed), np.int32), np.empty(len(imputed), np.float32)
            workspace = allocate_code_workspace(codebook)
            assign_codes(imputed, index.partition_centers, codebook, workspace, home_partitions, distances)
            order = np.argsort(home_partitions.astype(np.int16), kind="stable")
            sorted_keys = np.empty((_SEARCH_BATCH_ROWS, k + -k % KEY_LANES), np.int64)
            for start in range(0, len(order), _SEARCH_BATCH_ROWS):
                rows = order[start : start + _SEARCH_BATCH_ROWS]
                search_partition_index(queries[row_range], rows, home_partitions, index, k, sorted_keys)
                process_batch(np.ascontiguousarray(sorted_keys[:, :k]), rows + row_range.start)

        row_ranges = self.threads.split(
            0, len(queries), references.size, max_length=_MAX_SEARCH_ROWS_PER_TASK
        )
        self.threads.map(search_rows, row_ranges)
