"""The primitives that every backend provides, with the arithmetic that makes their results agree.

Unless stated, arrays are C-ordered and are on the backend's device, cells and codes are finite
float32 of shape (rows, markers), and ties go to the lowest index. Sums over markers run from the first
marker to the last, one float32 fused multiply-add each, so all backends give the same bits.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from conclave_gpu.backends.labeler import Labeler, LabelerParameters
from conclave_gpu.core.limits import MemoryLimits

type Array = Any
"""A NumPy array on the CPU backend, a CuPy array on the CUDA backend."""


MAX_MARKERS = 256
MAX_CODES = 1024
MAX_NEIGHBORS = 128


class Metric(IntEnum):
    """Distances between a cell and a code, numbered as in R's FlowSOM."""

    MANHATTAN = 1
    EUCLIDEAN = 2
    CHEBYSHEV = 3
    COSINE = 4


class StepRanges(NamedTuple):
    """The training steps of each map: step t in [start, stop) samples the row
    `int(uniform(rng_key, t) * n_cells)`. A map with an empty range samples no cells."""

    rng_keys: Array  # uint64 (maps,)
    starts: Array  # int64 (maps,)
    stops: Array  # int64 (maps,)


class MapBatch(NamedTuple):
    """The codebooks of several maps, padded to one size. Padding rows are never matched or updated."""

    codes: Array  # float32 (maps, nodes, markers)
    sizes: Array  # int32 (maps,)


class OnlineSchedule(NamedTuple):
    """Linearly decaying rates: at step t, `start - (start - end) * (t / total_steps)` in float64."""

    total_steps: Array  # int64 (maps,)
    alpha: Array  # float64 (maps, 2): start and end; rounded to float32 at each step
    radius: Array  # float64 (maps, 2): start and end
    node_distances: Array  # int32 (maps, nodes, nodes), symmetric


class BatchUpdate(NamedTuple):
    """The parameters and state of one batch update, besides the sums."""

    rates: Array  # float64 (maps, 3): alpha, radius, and reseed mode (1, -1 or 0)
    node_distances: Array  # int32 (maps, nodes, nodes)
    hit_counts: Array  # int64 (maps, nodes): recent cell counts, which the update increments


class NeighborVotes(NamedTuple):
    """The majority vote of each query's k nearest references, per label column."""

    majority_labels: Array  # int32 (queries, columns): the most frequent label; the lowest on a tie
    vote_counts: Array  # int32 (queries, columns): neighbours with that label
    agreement_counts: (
        Array  # int32 (queries, columns): neighbours whose label in this column is column 0's majority
    )
    min_distances: Array  # float32 (queries,): squared distance to the first neighbour
    max_distances: Array  # float32 (queries,): squared distance to the k-th neighbour


class Graph(NamedTuple):
    """A weighted undirected graph without loops. Every edge is listed once in each direction."""

    n_nodes: int
    sources: Array  # int32 (edges,)
    targets: Array  # int32 (edges,)
    weights: Array  # float64 (edges,), positive


type ListSearch = Callable[[Array, Array, int], Array]
"""(rows, probes, k) -> int32 (rows, k): each row's nearest other cells in the distinct lists that its row of
`probes` (int32) indexes, ordered as by `find_neighbors`, and padded with -1 if there are fewer than k."""


class CsvLines(NamedTuple):
    """Complete data lines of a UTF-8 table, without its header."""

    text: bytes
    n_columns: int
    delimiter: str
    decimal_separator: str
    missing_strings: tuple[str, ...]  # strings that denote a missing value


@dataclass(frozen=True)
class Offloads:
    """Complete algorithms that a library runs on the device. None selects the built-in implementation.

    `offload_policy.select_offloads` decides whether a problem uses them.
    """

    build_neighbor_graph: Callable[[Array, int], tuple[Array, Array]] | None = None
    """Like `Backend.build_neighbor_graph`, but nearly equal distances may be ordered differently."""
    detect_communities: Callable[[Graph, bool, float, Sequence[np.uint64]], list[Array]] | None = None
    """Like `Backend.detect_communities`."""
    fit_kmeans: Callable[[Array, int, int], Array] | None = None
    """(cells, n_clusters, seed below 2**32) -> float32 centres (n_clusters, markers)."""
    compute_umap: Callable[[Array, int, int, int], Array] | None = None
    """(cells, n_neighbours, n_components, seed below 2**32) -> finite float32 (cells, n_components)."""
    compute_pca: Callable[[Array, int], Array] | None = None
    """(cells, n_components) -> float32 scores (cells, n_components)."""
    compute_tsne: Callable[[Array, float, int, int], Array] | None = None
    """(cells, perplexity, iterations, seed below 2**32) -> finite float32 (cells, 2)."""
    train_forest: Callable[[Array, Array, int, int, int], Callable[[Array], Array]] | None = None
    """(cells, consecutive int32 labels from 0, n_trees, max_depth, seed below 2**32) -> predictor."""
    train_svm: Callable[[Array, Array, float, float], Callable[[Array], Array]] | None = None
    """(cells, labels as for `train_forest`, C, gamma of the RBF kernel) -> predictor."""
    build_ivf_graph: Callable[[Array, int, int, int], Array] | None = None
    """(cells, k, n_lists, n_probes) -> int32 (cells, k): approximate neighbours, padded with -1."""
    read_parquet: Callable[[str, list[str], list[int]], Array] | None = None
    """(path, numeric columns, row groups) -> float32 (rows, columns), NaN for null."""
    read_csv: Callable[[CsvLines, list[int], list[int]], tuple[Array, Any] | None] | None = None
    """(lines, numeric column indices, string column indices) -> the numbers as float32 (rows, columns), NaN
    where missing, and the strings as an Arrow table. None if a field is neither a number nor missing, or a
    line has too few fields: the host's reader then reports the error."""


type TaskFactory = Callable[[Backend], Callable[..., Any]]
"""Creates a task function, once per process. The factory and the task results must be picklable."""


class WorkerPool(Protocol):
    """Worker processes, each with its own backend."""

    capacity: int
    """The number of pending tasks that keeps all workers busy."""

    def create_submitter(
        self, backend: "Backend", task_factory: TaskFactory
    ) -> Callable[..., Callable[[], Any]]:
        """Return a function that submits a task with its arguments, and returns a blocking result getter."""


class Backend(Protocol):
    """A device, and the primitives that are implemented separately for it."""

    name: str
    """"cpu" or "cuda"."""
    description: str
    """A human-readable summary of the hardware and libraries."""
    xp: Any
    """The array namespace: NumPy or CuPy."""
    offloads: Offloads
    threads: Any
    """The host's thread pool, for work that does not run on the device."""
    max_resident_bytes: int
    """The maximum size of the input that stays in GPU memory between passes."""
    limits: MemoryLimits
    workers: WorkerPool | None
    """The processes on which `tasks.map_tasks` runs tasks; None for this process."""
    implementations: dict[str, str]
    """Operation key -> implementation ("numba", "cuda kernel", "cuml"). Manifests store these keys."""

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        """Return `values` (NumPy, or this backend's arrays and tables) on the device, copying if needed."""

    def synchronize(self) -> None:
        """Wait for the work that the calling thread has queued on the device."""

    def upload(self, values: Any) -> Array:
        """Return one chunk as float32 on the device, complete on return. Any thread may call this."""

    def use_thread_stream(self) -> AbstractContextManager[None]:
        """Make this backend's GPU and the calling thread's own stream current for one task of a pool.

        The task runs after the work already queued on the thread's previous stream, usually the default
        one. Arrays that it creates are complete on exit. Freed memory is reused by the stream that allocated
        it, so keep a reference to such an array until the work of other streams on it has finished.
        """

    def create_labeler(self, parameters: LabelerParameters) -> Labeler:
        """Copy a classifier to the device. `labeler.py` defines its arithmetic."""

    def to_host(self, values: Array) -> np.ndarray:
        """Return the device array `values` as a NumPy array."""

    def find_nearest_codes(
        self, cells: Array, codes: Array, center: Array, metric: Metric
    ) -> tuple[Array, Array]:
        """Return each cell's nearest code (int32) and its unsquared distance (float32).

        The nearest code has the lowest score. With x and w minus `center` (float32 (markers,), which only
        keeps the sums small), the Euclidean score starts at `0.5 * sum(w * w)` and adds `x * -w` per marker.
        The other metrics ignore `center`: Manhattan adds `|x - w|`, Chebyshev takes its maximum, and cosine
        adds `x * -(w / sqrt(sum(w * w)))`, a zero code scoring 0. The distance is then computed from the
        uncentred differences, or as one minus the cosine (1 if either vector is zero).
        """

    def compute_code_sums(
        self,
        cells: Array,
        maps: MapBatch,
        center: Array,
        scale: Array,
        metric: Metric,
        step_ranges: StepRanges | None,
    ) -> tuple[Array, Array]:
        """Return the sum (int64 (maps, nodes, markers)) and count (int64 (maps, nodes)) of each node's cells.

        Cells are sampled by `step_ranges`, or used once each if it is None, and assigned as by
        `find_nearest_codes`. A value is summed as the integer `rint((x - center) * scale)`, computed in
        float32 and at most 2**30 in magnitude; `scale` is float32 (markers,). Integer sums are exact, so
        their order cannot change the result.
        """

    def update_codes(
        self, maps: MapBatch, sums: Array, counts: Array, center: Array, scale: Array, update: BatchUpdate
    ) -> None:
        """Apply one batch update to `maps.codes` in place, from the results of `compute_code_sums`.

        For each node, sums and counts are added as integers over the nodes within `floor(radius)`, and over
        the next ring. In float64, s and c are the first plus the radius's fraction times the second. If c is
        positive, a code w gains `(s * (1 / scale) - c * (w - center)) * (alpha / (1 - alpha + alpha * c))`.

        If the reseed mode is not 0, a node without `hit_counts` is instead set to the mean of the closest
        node with a count, if any. A tie goes to the highest count in mode 1, and the lowest in mode -1.
        Counts are below 2**31.
        """

    def train_online_som(
        self, cells: Array, maps: MapBatch, schedule: OnlineSchedule, metric: Metric, step_ranges: StepRanges
    ) -> None:
        """Apply Kohonen's online rule to `maps.codes` in place.

        At each step the best match has the lowest `sum((x - w)**2)`, Manhattan or Chebyshev distance, or
        `-sum(x * w) / sqrt(sum(w * w))` (0 for a zero code). Every node whose `node_distances` to it is at
        most the radius becomes `fma(alpha, x - w, w)`.
        """

    def find_neighbors(self, queries: Array, references: Array, k: int) -> tuple[Array, Array]:
        """Return each query's `k` nearest references, nearest first: int32 indices and float32 squared
        distances `sum((x - r)**2)`, both (queries, k). A query's NaN markers are excluded from the sum."""

    def build_neighbor_graph(self, cells: Array, k: int) -> tuple[Array, Array]:
        """Return `find_neighbors` of `cells` among themselves, excluding each cell's own index."""

    def create_list_search(self, cells: Array, offsets: np.ndarray) -> ListSearch:
        """Return a search of the lists `cells[offsets[i] : offsets[i + 1]]`. Later cells are query-only."""

    def count_neighbor_votes(self, queries: Array, references: Array, labels: Array, k: int) -> NeighborVotes:
        """Count the `labels` (non-negative int32 (references, columns)) of each query's `k` neighbours."""

    def count_shared_neighbors(self, graph: Array, /) -> tuple[Array, Array]:
        """Return, for each entry j of row i of the neighbour `graph` (int32 (cells, k)), the size of the
        intersection of rows i and j (int32), and whether row j contains i (bool)."""

    def detect_communities(
        self, graph: Graph, use_leiden: bool, resolution: float, rng_keys: Sequence[np.uint64]
    ) -> list[Array]:
        """Return Louvain or Leiden partitions: one per entry of `rng_keys`, or one if the method is unseeded.

        Each has a community per node (int32 below the number of nodes, numbered in any order).
        """

    def optimize_layout(
        self, graph: Graph, initial_points: Array, n_fixed: int, n_epochs: int, rng_key: np.uint64
    ) -> Array:
        """Return UMAP's layout of `graph` (weights at most 1) from `initial_points`, float32 (nodes, axes).

        The first `n_fixed` nodes do not move; if there are any, the others are embedded relative to them.
        """

    def map_array_tasks[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Return `task(item)` for all `items`: in threads on the CPU, sequentially on a GPU.

        `task` may use the backend's arrays, but not its primitives or `threads`.
        """

    def blur_channels(
        self,
        read_channel: Callable[[int], np.ndarray],
        shape: Sequence[int],
        factors: np.ndarray,
        sigma: float,
    ) -> Array:
        """Return float32 (channels, *shape): each channel's Gaussian blur, times its entry of `factors`.

        `read_channel(channel)` runs on the host's threads, and returns a float32 image with a halo of
        `get_blur_radius(sigma)`. Columns are convolved before rows. A sum starts at the centre pixel and adds
        `(a + b) * weight` per distance, in float32 without fused multiply-adds, so tiling cannot change it.
        """

    def sum_channels(self, stack: Array) -> Array:
        """Return each pixel's float32 sum over `stack` (channels, pixels), in channel order."""

    def gather_pixels(self, stack: Array, indices: Array, weights: Array, factors: np.ndarray) -> Array:
        """Return float32 (indices, channels): `stack[channel, index] * weights[index] * factors[channel]`.

        `stack` is (channels, pixels), and `factors` is a float32 host array.
        """

    def sum_pixels_by_node(
        self, rows: Array, nodes: Array, node_count: int, scales: np.ndarray
    ) -> np.ndarray:
        """Return int64 (node_count, channels + 1) on the host: each node's sums, then its row count.

        `rows` is float32 (pixels, channels), not empty, and `nodes` is int32 (pixels,). A value is summed as
        `floor(value * scale)`, which must be in [0, 2**31); `scales` is a float32 host array. The sums are
        exact below 2**53, so their order cannot change them.
        """
