"""An approximate k-nearest-neighbour graph from an inverted file index, with measured recall.

Cells are partitioned into lists by their nearest k-means centre, and a query probes only its nearest lists.
The probe count depends on the data, so it is calibrated on a subsample against the exact search.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.backends.protocol import MAX_NEIGHBORS, Array, Backend
from conclave_gpu.core.progress import report_progress
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key

MIN_RECALL = 0.96
"""The minimum of the subsample's mean recall minus three standard errors."""

_VALIDATION_CELLS = 2_000
_EXHAUSTIVE_QUERIES_PER_BATCH = 2_000
_TRAINING_CELLS_PER_LIST = 40
_TRAINING_ITERATIONS = 5
_QUERIES_PER_BATCH = {"cpu": 1 << 17, "cuda": 1 << 21}
"""A GPU needs a large batch to have enough queries per list."""
_PROBE_COUNTS = np.unique(np.geomspace(2, MAX_NEIGHBORS, 37).round()).astype(int).tolist()


class OrderedNeighborGraph(NamedTuple):
    """A neighbour graph whose node i is the cell `order[i]`. Similar cells are close in that order."""

    neighbors: Array  # int32 (cells, k), node indices
    order: Array
    recall: float
    """On a subsample, the fraction of neighbours that are no farther than the true k-th neighbour."""


def build_exact_graph(backend: Backend, cells: Array, k: int) -> tuple[Array, Array]:
    """Return the backend's exact neighbour graph, or cuML's if the offload policy selects it."""
    return (select_offloads(backend, len(cells)).build_neighbor_graph or backend.build_neighbor_graph)(
        cells, k
    )


def build_approximate_graph(backend: Backend, cells: Array, k: int, seed: int) -> OrderedNeighborGraph:
    """Return each cell's approximate `k` nearest neighbours. Requires more than `k` cells, all finite."""
    n_lists = 2 * math.isqrt(len(cells))
    validation_rows = backend.asarray(
        choose_random_indices(derive_rng_key(seed, "recall"), len(cells), _VALIDATION_CELLS)
    )
    while True:  # terminates, because all lists are probed once `n_lists` is small enough
        centers = _train_centers(backend, cells, n_lists, derive_rng_key(seed, "lists"))
        index = _InvertedFileIndex(backend, cells, centers, k)
        validator = _RecallValidator(index, validation_rows)
        if n_probes := validator.find_min_probe_count():
            break
        n_lists //= 2
    if offload := select_offloads(backend, len(cells)).build_ivf_graph:
        # The library builds a separate index, so its recall must be validated too.
        while n_probes < len(index.centers):
            neighbors = index.fill_missing_neighbors(offload(index.cells, k, len(index.centers), n_probes))
            if validator.meets_recall_threshold(neighbors[validation_rows]):
                recall = float(validator.compute_recalls(neighbors[validation_rows]).mean())
                return OrderedNeighborGraph(neighbors, index.order, recall)
            n_probes *= 2
        return OrderedNeighborGraph(build_exact_graph(backend, index.cells, k)[0], index.order, recall=1.0)
    neighbors = backend.xp.empty((len(cells), k), np.int32)
    batch_size = _QUERIES_PER_BATCH[backend.name]
    for start in range(0, len(cells), batch_size):
        stop = min(start + batch_size, len(cells))
        neighbors[start:stop] = index.search(backend.xp.arange(start, stop), n_probes)
        report_progress("Finding neighbours", stop, len(cells))
    recall = float(validator.compute_recalls(neighbors[validation_rows]).mean())
    return OrderedNeighborGraph(neighbors, index.order, recall)


def _train_centers(backend: Backend, cells: Array, n_centers: int, rng_key: np.uint64) -> Array:
    """Run a few Lloyd iterations on a subsample. Unlike in `fit_kmeans`, `n_centers` has no upper limit."""
    subsample = cells[
        backend.asarray(choose_random_indices(rng_key, len(cells), _TRAINING_CELLS_PER_LIST * n_centers))
    ]
    host_subsample = backend.to_host(subsample)
    centers = host_subsample[
        choose_random_indices(derive_rng_key(int(rng_key)), len(host_subsample), n_centers)
    ]
    for _ in range(_TRAINING_ITERATIONS):
        labels = backend.to_host(backend.find_neighbors(subsample, backend.asarray(centers), 1)[0])[:, 0]
        sizes = np.bincount(labels)
        sums = np.stack([np.bincount(labels, column) for column in host_subsample.T], axis=1)
        centers = (sums[sizes > 0] / sizes[sizes > 0, None]).astype(np.float32)
    return backend.asarray(centers)


class _InvertedFileIndex:
    """Cells sorted by their nearest centre. Row and neighbour indices refer to that order."""

    def __init__(self, backend: Backend, cells: Array, centers: Array, k: int) -> None:
        xp = backend.xp
        list_indices, squared_distances = (array[:, 0] for array in backend.find_neighbors(cells, centers, 1))
        order = xp.argsort(
            list_indices.astype(np.int64) << 32 | squared_distances.view(np.int32), kind="stable"
        )
        # Duplicates are now adjacent. Only k + 1 of them enter a list, or the search would be quadratic.
        sorted_cells = cells[order]
        run_ids = xp.zeros(len(cells), np.int64)
        run_ids[1:] = xp.cumsum((sorted_cells[1:] != sorted_cells[:-1]).any(axis=1))
        is_excess = xp.zeros(len(cells), np.bool_)
        is_excess[k + 1 :] = run_ids[k + 1 :] == run_ids[: -k - 1]
        list_sizes = np.bincount(backend.to_host(list_indices[order[~is_excess]]), minlength=len(centers))
        self.backend, self.k, self.centers = backend, k, centers
        self.order = xp.concatenate([order[~is_excess], order[is_excess]])
        self.cells = cells[self.order] if is_excess.any() else sorted_cells
        self._search_lists = backend.create_list_search(
            self.cells, np.concatenate([[0], np.cumsum(list_sizes)])
        )

    def search(self, rows: Array, n_probes: int) -> Array:
        """Return the neighbours of `rows` within their `n_probes` nearest lists."""
        probes, _ = self.backend.find_neighbors(
            self.cells[rows], self.centers, min(n_probes, len(self.centers))
        )
        return self.fill_missing_neighbors(self._search_lists(rows, probes, self.k), rows)

    def search_exhaustively(self, rows: Array) -> Array:
        """Return the exact neighbours of `rows`."""
        xp = self.backend.xp
        probes = xp.tile(xp.arange(len(self.centers), dtype=np.int32), (len(rows), 1))
        return self._search_lists(rows, probes, self.k)

    def fill_missing_neighbors(self, neighbors: Array, rows: Array | None = None) -> Array:
        """Update `neighbors` by exhaustive search for isolated cells whose lists gave fewer than k."""
        incomplete_indices = self.backend.xp.flatnonzero(neighbors.min(axis=1) < 0)
        for start in range(0, len(incomplete_indices), _EXHAUSTIVE_QUERIES_PER_BATCH):
            batch = incomplete_indices[start : start + _EXHAUSTIVE_QUERIES_PER_BATCH]
            neighbors[batch] = self.search_exhaustively(batch if rows is None else rows[batch])
        return neighbors


class _RecallValidator:
    """Measures recall on `rows` by distance, so that equidistant neighbours are interchangeable."""

    def __init__(self, index: _InvertedFileIndex, rows: Array) -> None:
        self.index, self.rows = index, rows
        self.queries = index.backend.to_host(index.cells[rows])
        exact_distances = self._compute_squared_distances(index.search_exhaustively(rows))
        self.max_squared_distances = exact_distances.max(axis=1, keepdims=True)

    def find_min_probe_count(self) -> int | None:
        """Return the smallest of `_PROBE_COUNTS` that reaches `MIN_RECALL` (by bisection), or None."""
        i = bisect_left(
            _PROBE_COUNTS,
            True,
            key=lambda count: self.meets_recall_threshold(self.index.search(self.rows, count)),
        )
        return _PROBE_COUNTS[i] if i < len(_PROBE_COUNTS) else None

    def compute_recalls(self, neighbors: Array) -> np.ndarray:
        """Return the recall of each row of `neighbors`."""
        return (self._compute_squared_distances(neighbors) <= self.max_squared_distances).mean(axis=1)

    def meets_recall_threshold(self, neighbors: Array) -> bool:
        recalls = self.compute_recalls(neighbors)
        return bool(recalls.mean() - 3 * recalls.std() / math.sqrt(len(recalls)) >= MIN_RECALL)

    def _compute_squared_distances(self, neighbors: Array) -> np.ndarray:
        offsets = self.index.backend.to_host(self.index.cells[neighbors]) - self.queries[:, None]
        return np.einsum("qkm,qkm->qk", offsets, offsets)
