"""The `Backend` protocol on CuPy arrays. Methods launch kernels, and synchronize only if necessary."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import gcd
from typing import Any

import cupy
import numpy as np
from numpy import bool_, float32, float64, int32, int64, uint64

from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.backends.cuda import pixels, plans, rapids, tables
from conclave_gpu.backends.cuda.device import CudaDevice, translate_memory_errors
from conclave_gpu.backends.cuda.labeler import CudaLabeler
from conclave_gpu.backends.cuda.plans import GROUP_SIZE, PASS_SIZE, WARP_SIZE, LaunchPlan
from conclave_gpu.backends.labeler import Labeler, LabelerParameters
from conclave_gpu.backends.offload_policy import find_rapids_libraries
from conclave_gpu.backends.protocol import (
    Array,
    BatchUpdate,
    Graph,
    ListSearch,
    MapBatch,
    Metric,
    NeighborVotes,
    OnlineSchedule,
    StepRanges,
    WorkerPool,
)
from conclave_gpu.core.arithmetic import ceil_div

_IMPLEMENTATION = "cuda kernel"
_NULL_POINTER = uint64(0)
_SEARCH_WARPS_PER_MULTIPROCESSOR = 8
"""The approximate number of resident warps in a neighbour search."""
_MAX_ONLINE_VALUES_PER_LAUNCH = 1 << 29
"""Code values that a multiprocessor reads in one launch. This keeps a launch far below the display
watchdog's timeout, and lets the host handle interrupts."""
_MAX_ONLINE_STEPS_PER_LAUNCH = 1 << 17


def _make_contiguous(values: Array, dtype: Any) -> Array:
    """Return `values` as a C-ordered `dtype` array, since a kernel gets only a pointer. Copy if necessary."""
    return cupy.ascontiguousarray(values, dtype)


@contextmanager
def _modify_contiguous(values: Array, dtype: Any) -> Iterator[Array]:
    """Yield `_make_contiguous(values, dtype)`; if that is a copy, write it back to `values` on exit."""
    contiguous_values = _make_contiguous(values, dtype)
    yield contiguous_values
    if contiguous_values is not values:
        values[...] = contiguous_values


def _make_cell_arguments(cells: Array) -> tuple[Array, int64, int32]:
    """Return the kernel arguments for `cells`: values, row count and marker count."""
    return _make_contiguous(cells, float32), int64(len(cells)), int32(cells.shape[1])


def _allocate_packed_references(n_slots: int, n_markers: int) -> tuple[Array, Array]:
    """Allocate the values and indices of `n_slots` packed references."""
    return cupy.empty(n_slots * n_markers, float32), cupy.empty(n_slots, int32)


def _make_sampling_arguments(step_ranges: StepRanges) -> tuple[Array, Array, Array]:
    """Return the kernel arguments for each map's random key, start step and stop step."""
    return (
        _make_contiguous(step_ranges.rng_keys, uint64),
        _make_contiguous(step_ranges.starts, int64),
        _make_contiguous(step_ranges.stops, int64),
    )


class CudaBackend:
    """See `Backend` for the meaning of each method."""

    name = "cuda"
    xp: Any = cupy
    workers: WorkerPool | None = None

    def __init__(self, device: CudaDevice, host_backend: CpuBackend) -> None:
        self.device, self.host_backend, self.threads = device, host_backend, host_backend.threads
        self.implementations: dict[str, str] = {}
        self.libraries = find_rapids_libraries()
        self.offloads = rapids.build_offloads(self.libraries, self.implementations)
        self.limits, self.max_resident_bytes = host_backend.limits, device.memory_bytes // 3
        if self.limits.device_bytes or self.limits.host_bytes:  # cuDF would load millions of rows at once
            self.offloads = replace(self.offloads, read_parquet=None, read_csv=None)
        self.description = ", ".join(
            [
                f"{device.name} ({device.memory_bytes / 2**30:.0f} GiB)",
                f"CuPy {cupy.__version__}",
                *self.libraries,
            ]
        )

    @translate_memory_errors
    def asarray(self, values: Any, dtype: Any = None) -> Array:
        if hasattr(values, "to_cupy"):
            values = tables.convert_table_to_array(values, dtype)
        elif not hasattr(values, "__cuda_array_interface__"):
            values = np.asarray(values, dtype, order="C")  # convert on the host, to transfer fewer bytes
        return cupy.asarray(values, dtype, order="C")

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    @translate_memory_errors
    def upload(self, values: Any) -> Array:
        return self.device.stream_pool.upload_values(values)

    @contextmanager
    def use_thread_stream(self) -> Iterator[None]:
        with self.device.stream_pool.use_stream():
            yield

    @translate_memory_errors
    def create_labeler(self, parameters: LabelerParameters) -> Labeler:
        self.implementations["labeller"] = _IMPLEMENTATION
        return CudaLabeler(parameters, self.device)

    def to_host(self, values: Array) -> np.ndarray:
        return cupy.asnumpy(values)

    @translate_memory_errors
    def find_nearest_codes(
        self, cells: Array, codes: Array, center: Array, metric: Metric
    ) -> tuple[Array, Array]:
        self.implementations["nearest_code"] = _IMPLEMENTATION
        codes, center = _make_contiguous(codes, float32), _make_contiguous(center, float32)
        plan = plans.plan_code_search(
            metric, len(codes), cells.shape[1], has_sums=False, max_shared_bytes=self.device.max_shared_bytes
        )
        codebook = self._pack_codebooks(
            plan, codes[None], _NULL_POINTER, center, totals=(_NULL_POINTER, _NULL_POINTER)
        )
        labels, distances = cupy.empty(len(cells), int32), cupy.empty(len(cells), float32)
        n_blocks = min(self.device.multiprocessor_count, ceil_div(len(cells), plan.tile_size))
        self.device.launch_kernel(
            plan,
            "find_nearest_codes",
            n_blocks,
            *_make_cell_arguments(cells),
            *(codes, codebook, int32(len(codes)), center, labels, distances),
        )
        return labels, distances

    @translate_memory_errors
    def compute_code_sums(
        self,
        cells: Array,
        maps: MapBatch,
        center: Array,
        scale: Array,
        metric: Metric,
        step_ranges: StepRanges | None,
    ) -> tuple[Array, Array]:
        self.implementations["code_sums"] = _IMPLEMENTATION
        n_maps, n_nodes, n_markers = maps.codes.shape
        map_sizes, center = _make_contiguous(maps.sizes, int32), _make_contiguous(center, float32)
        plan = plans.plan_code_search(
            metric, n_nodes, n_markers, has_sums=True, max_shared_bytes=self.device.max_shared_bytes
        )
        sums, counts = cupy.empty(maps.codes.shape, int64), cupy.empty((n_maps, n_nodes), int64)
        codebooks = self._pack_codebooks(
            plan, _make_contiguous(maps.codes, float32), map_sizes, center, totals=(sums, counts)
        )
        # The step ranges are on the device, so the grid size cannot depend on them; idle blocks exit early.
        # Launch at most four full waves, since each block loads a codebook and flushes its sums.
        blocks_per_map = max(1, self.device.multiprocessor_count * min(n_maps, 4) // max(n_maps, 1))
        self.device.launch_kernel(
            plan,
            "compute_code_sums",
            n_maps * blocks_per_map,
            *_make_cell_arguments(cells),
            *(codebooks, map_sizes, int32(n_nodes), center, _make_contiguous(scale, float32)),
            *(_make_sampling_arguments(step_ranges) if step_ranges else (_NULL_POINTER,) * 3),
            *(int32(blocks_per_map), int32(not plan.uses_global_memory), sums, counts),
        )
        return sums, counts

    @translate_memory_errors
    def update_codes(
        self, maps: MapBatch, sums: Array, counts: Array, center: Array, scale: Array, update: BatchUpdate
    ) -> None:
        self.implementations["move_codes"] = _IMPLEMENTATION
        n_maps, n_nodes, n_markers = maps.codes.shape
        with (
            _modify_contiguous(maps.codes, float32) as codes,
            _modify_contiguous(update.hit_counts, int64) as hit_counts,
        ):
            self.device.launch_kernel(
                plans.plan_batch_update(n_nodes, n_markers),
                "update_codes",
                n_maps * n_nodes,
                *(codes, _make_contiguous(maps.sizes, int32), int32(n_nodes), int32(n_markers)),
                *map(_make_contiguous, (sums, counts, center, scale), (int64, int64, float32, float32)),
                *(
                    _make_contiguous(update.rates, float64),
                    _make_contiguous(update.node_distances, int32),
                    hit_counts,
                ),
            )

    @translate_memory_errors
    def train_online_som(
        self, cells: Array, maps: MapBatch, schedule: OnlineSchedule, metric: Metric, step_ranges: StepRanges
    ) -> None:
        self.implementations["online_som"] = _IMPLEMENTATION
        n_maps, n_nodes, n_markers = maps.codes.shape
        plan = plans.plan_online_som(metric, n_nodes, n_markers, self.device.max_shared_bytes)
        n_padded_markers = 4 * ceil_div(n_markers, 4)
        scratch_codes = (
            cupy.empty((n_maps, n_nodes, n_padded_markers), float32)
            if plan.uses_global_memory
            else _NULL_POINTER
        )
        max_step_count = int((step_ranges.stops - step_ranges.starts).max())
        values_per_step = (
            ceil_div(n_maps, self.device.multiprocessor_count) * plan.thread_count * n_padded_markers
        )
        steps_per_launch = max(
            1, min(_MAX_ONLINE_STEPS_PER_LAUNCH, _MAX_ONLINE_VALUES_PER_LAUNCH // values_per_step)
        )
        with _modify_contiguous(maps.codes, float32) as codes:
            arguments = (
                *(*_make_cell_arguments(cells), codes, _make_contiguous(maps.sizes, int32), int32(n_nodes)),
                *map(_make_contiguous, schedule, (int64, float64, float64, int32)),
                *_make_sampling_arguments(step_ranges),
            )
            for step_offset in range(0, max_step_count, steps_per_launch):
                if step_offset:
                    cupy.cuda.get_current_stream().synchronize()
                step_arguments = int64(step_offset), int64(steps_per_launch)
                self.device.launch_kernel(
                    plan, "train_online_som", n_maps, *arguments, *step_arguments, scratch_codes
                )

    @translate_memory_errors
    def find_neighbors(self, queries: Array, references: Array, k: int) -> tuple[Array, Array]:
        self.implementations["neighbours"] = _IMPLEMENTATION
        return self._run_neighbor_search(queries, references, k, exclude_self=False)

    @translate_memory_errors
    def build_neighbor_graph(self, cells: Array, k: int) -> tuple[Array, Array]:
        self.implementations["neighbour_graph"] = _IMPLEMENTATION
        return self._run_neighbor_search(cells, cells, k, exclude_self=True)

    @translate_memory_errors
    def create_list_search(self, cells: Array, starts: np.ndarray) -> ListSearch:
        self.implementations["list_search"] = _IMPLEMENTATION
        n_lists, n_markers = len(starts) - 1, cells.shape[1]
        padded_lengths = -(np.diff(starts) // -PASS_SIZE) * PASS_SIZE
        slot_starts = np.concatenate([[0], np.cumsum(padded_lengths)])
        cell_arguments = _make_contiguous(cells, float32), int32(n_markers)
        device_starts = self.asarray([starts, slot_starts], int64)
        device_row_starts, device_slot_starts = device_starts[0], device_starts[1]
        packed_references = _allocate_packed_references(int(slot_starts[-1]), n_markers)
        packing_plan = plans.plan_packing(
            plans.plan_neighbor_search(n_markers, 1, self.device.max_shared_bytes)
        )
        self.device.launch_kernel(
            packing_plan,
            "pack_lists",
            n_lists,
            *(*cell_arguments, device_row_starts, device_slot_starts, *packed_references),
        )

        @translate_memory_errors
        def search_lists(rows: Array, probes: Array, k: int) -> Array:
            plan = plans.plan_neighbor_search(n_markers, k, self.device.max_shared_bytes)
            n_queries, n_probes = len(rows), probes.shape[1]
            probes = _make_contiguous(probes.T, int32)
            probe_order = cupy.argsort(
                (probes + cupy.arange(0, n_probes * n_lists, n_lists)[:, None]).ravel()
            )
            # A block scans its lists sequentially, so few queries are distributed over many blocks.
            n_resident_warps = _SEARCH_WARPS_PER_MULTIPROCESSOR * self.device.multiprocessor_count
            queries_per_block = min(plan.tile_size, 1 + n_queries // n_resident_warps)
            saved_heaps, indices = cupy.empty((n_queries, k), uint64), cupy.empty((n_queries, k), int32)
            arguments = (
                *(*cell_arguments, *packed_references, device_slot_starts),
                *(_make_contiguous(rows, int64), int64(n_queries), probes, int32(n_probes)),
                *(probe_order, int32(queries_per_block), int32(k), saved_heaps, indices),
            )
            n_blocks = ceil_div(n_queries, queries_per_block)
            for probe in range(n_probes):
                self.device.launch_kernel(plan, "search_lists", n_blocks, *arguments, int32(probe))
            return indices

        return search_lists

    @translate_memory_errors
    def count_neighbor_votes(self, queries: Array, references: Array, labels: Array, k: int) -> NeighborVotes:
        self.implementations["neighbour_vote"] = _IMPLEMENTATION
        n_queries, n_columns = len(queries), labels.shape[1]
        vote = NeighborVotes(
            *(cupy.empty((n_queries, n_columns), int32) for _ in range(3)),
            *(cupy.empty(n_queries, float32) for _ in range(2)),
        )
        self._launch_search(
            "count_neighbor_votes",
            queries,
            references,
            k,
            _make_contiguous(labels, int32),
            int32(n_columns),
            *vote,
        )
        return vote

    @translate_memory_errors
    def count_shared_neighbors(self, graph: Array, /) -> tuple[Array, Array]:
        self.implementations["shared_neighbours"] = _IMPLEMENTATION
        n_cells, k = graph.shape
        plan = plans.plan_jaccard(k)
        shared_counts, is_mutual = cupy.empty(graph.shape, int32), cupy.empty(graph.shape, bool_)
        n_blocks = ceil_div(n_cells, plan.thread_count // WARP_SIZE)
        self.device.launch_kernel(
            plan,
            "count_shared_neighbors",
            n_blocks,
            *(_make_contiguous(graph, int32), int64(n_cells), int32(k), shared_counts, is_mutual),
        )
        return shared_counts, is_mutual

    @translate_memory_errors
    def detect_communities(
        self, graph: Graph, leiden: bool, resolution: float, keys: Sequence[np.uint64]
    ) -> list[Array]:
        partitions = self.host_backend.detect_communities(
            self._download_graph(graph), leiden, resolution, keys
        )
        self.implementations["communities"] = self.host_backend.implementations["communities"]
        return [self.asarray(labels) for labels in partitions]

    def optimize_layout(
        self, graph: Graph, start: Array, n_fixed: int, n_epochs: int, key: np.uint64
    ) -> Array:
        embedding = self.host_backend.optimize_layout(
            self._download_graph(graph), self.to_host(start), n_fixed, n_epochs, key
        )
        self.implementations["layout"] = self.host_backend.implementations["layout"]
        return self.asarray(embedding)

    def map_array_tasks[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        return list(map(task, items))

    @translate_memory_errors
    def blur_channels(
        self,
        read_channel: Callable[[int], np.ndarray],
        shape: Sequence[int],
        factors: np.ndarray,
        sigma: float,
    ) -> Array:
        self.implementations["blur"] = "cupy"
        return pixels.blur_channels(self, read_channel, shape, factors, sigma)

    @translate_memory_errors
    def sum_channels(self, stack: Array) -> Array:
        return pixels.sum_channels(stack)

    @translate_memory_errors
    def gather_pixels(self, stack: Array, indices: Array, weights: Array, factors: np.ndarray) -> Array:
        return pixels.gather_pixels(self, stack, indices, weights, factors)

    @translate_memory_errors
    def sum_pixels_by_node(
        self, rows: Array, nodes: Array, node_count: int, scales: np.ndarray
    ) -> np.ndarray:
        return pixels.sum_pixels_by_node(self, rows, nodes, node_count, scales)

    def _download_graph(self, graph: Graph) -> Graph:
        return Graph(graph.n_nodes, *map(self.to_host, graph[1:]))

    def _pack_codebooks(
        self, plan: LaunchPlan, codes: Array, map_sizes: Array, center: Array, totals: tuple
    ) -> Array:
        """Return `codes` as packed codebooks. The same launch zeroes `totals`, the sums and counts."""
        n_maps, n_nodes, n_markers = codes.shape
        codebooks = cupy.empty((n_maps, plans.count_codebook_floats(n_nodes, n_markers)), float32)
        n_slots = ceil_div(n_nodes, GROUP_SIZE) * GROUP_SIZE
        shape = int64(n_maps), int32(n_nodes), int32(n_markers)
        self.device.launch_packing(
            plan, "pack_codes", n_maps * n_slots, codes, map_sizes, center, *shape, codebooks, *totals
        )
        return codebooks

    def _run_neighbor_search(
        self, queries: Array, references: Array, k: int, exclude_self: bool
    ) -> tuple[Array, Array]:
        indices, distances = cupy.empty((len(queries), k), int32), cupy.empty((len(queries), k), float32)
        self._launch_search("find_neighbors", queries, references, k, int32(exclude_self), indices, distances)
        return indices, distances

    def _launch_search(
        self, kernel_name: str, queries: Array, references: Array, k: int, *extra_arguments: Any
    ) -> None:
        """Pack `references`, and launch a kernel that finds the `k` nearest to each of `queries`."""
        n_references, n_markers = references.shape
        if not 1 <= k <= n_references:  # the vote would read labels out of bounds
            raise ValueError(f"k must be in [1, {n_references}] for {n_references} references; got {k}.")
        plan = plans.plan_neighbor_search(n_markers, k, self.device.max_shared_bytes)
        n_slots = ceil_div(n_references, PASS_SIZE) * PASS_SIZE
        packed_references = _allocate_packed_references(n_slots, n_markers)
        stride = int(n_references * 0.618)  # the golden ratio distributes consecutive slots evenly
        while gcd(stride, n_references) != 1:
            stride += 1
        self.device.launch_packing(
            plan,
            "pack_references",
            n_slots,
            *(*_make_cell_arguments(references), int64(stride), int64(n_slots), *packed_references),
        )
        self.device.launch_kernel(
            plan,
            kernel_name,
            ceil_div(len(queries), plan.tile_size),
            *(*_make_cell_arguments(queries), *packed_references, int64(n_slots), int32(k), *extra_arguments),
        )
