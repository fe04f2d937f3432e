"""k-means: greedy k-means++ (Arthur and Vassilvitskii 2007), then Lloyd's algorithm."""

import numpy as np

from conclave_gpu.algorithms.fixed_point import FixedPointScaling, find_nearest_codes, fit_fixed_point_scaling
from conclave_gpu.backends import is_on_device
from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.backends.protocol import MAX_CODES, Array, Backend, MapBatch, Metric
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import choose_random_indices, derive_library_seed, derive_rng_key, generate_uniform

_MAX_ITERATIONS = 300
_DEVICE_CHECK_INTERVAL = 8
"""Iterations between convergence checks on a GPU, where each check waits for all queued work."""
_TOLERANCE = 1e-4
"""The centres' total squared shift as a fraction of the mean variance, as in scikit-learn."""
_SEEDING_CELLS_PER_CENTER = 200
_MAX_DIRECT_CELLS = 50_000
"""With more cells, the centres first converge on a 20% subsample, so that few full passes are needed."""


def fit_kmeans(
    backend: Backend, cells: Array, n_clusters: int, seed: int, *, prefer_seeded: bool = False
) -> tuple[Array, Array]:
    """Return the centres (n_clusters, markers) and the labels. Duplicate `cells` can leave a cluster empty.

    `prefer_seeded` is passed to `select_offloads`.
    """
    max_clusters = min(len(cells), MAX_CODES)
    if not 1 <= n_clusters <= max_clusters:
        raise InputError(
            f"n_clusters must be between 1 and {max_clusters} for k-means of {len(cells):,} cells; "
            f"got {n_clusters}."
        )
    rng_key = derive_rng_key(seed, "kmeans")
    if offload := select_offloads(backend, len(cells), prefer_seeded=prefer_seeded).fit_kmeans:
        centers = offload(cells, n_clusters, derive_library_seed(rng_key))
    else:
        centers = _fit_centers(backend, cells, n_clusters, rng_key)
    return centers, find_nearest_codes(backend, cells, centers)[0]


def _fit_centers(backend: Backend, cells: Array, n_clusters: int, rng_key: np.uint64) -> Array:
    fixed_point = fit_fixed_point_scaling(backend, cells)
    rows = choose_random_indices(rng_key, len(cells), _SEEDING_CELLS_PER_CENTER * n_clusters)
    candidates = backend.to_host(cells[backend.asarray(rows)])
    centers = backend.asarray(
        _initialize_centers(candidates, n_clusters, derive_rng_key(int(rng_key), "start"))
    )
    tolerance = _TOLERANCE * candidates.var(axis=0, dtype=np.float64).mean()
    return _run_lloyd(backend, cells, centers, fixed_point, tolerance=tolerance, rng_key=rng_key)


def _run_lloyd(
    backend: Backend,
    cells: Array,
    centers: Array,
    fixed_point: FixedPointScaling,
    *,
    tolerance: float,
    rng_key: np.uint64,
) -> Array:
    """Return the centres of the first iteration whose total squared shift is at most `tolerance`."""
    xp, center_counts = backend.xp, backend.asarray([len(centers)], np.int32)
    if len(cells) > _MAX_DIRECT_CELLS:
        rng_key = derive_rng_key(int(rng_key), "fifth")
        rows = backend.asarray(choose_random_indices(rng_key, len(cells), len(cells) // 5))
        centers = _run_lloyd(backend, cells[rows], centers, fixed_point, tolerance=tolerance, rng_key=rng_key)
    check_interval = _DEVICE_CHECK_INTERVAL if is_on_device(cells) else 1
    # The flag stays on the device. Once it is false, the centres are frozen and their shift of 0 keeps it
    # false, so `check_interval` cannot change the result.
    is_moving = xp.ones((), np.bool_)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        maps = MapBatch(centers[None], center_counts)
        sums, counts = backend.compute_code_sums(cells, maps, *fixed_point, Metric.EUCLIDEAN, None)
        counts = counts[0, :, None]
        means = (sums[0] / xp.maximum(counts, 1) / fixed_point.scale + fixed_point.center).astype(np.float32)
        centers, previous_centers = xp.where((counts > 0) & is_moving, means, centers), centers
        is_moving = ((centers - previous_centers).astype(np.float64) ** 2).sum() > tolerance
        if iteration % check_interval == 0 and not is_moving:
            break
    return centers


def _initialize_centers(cells: np.ndarray, n_centers: int, rng_key: np.uint64) -> np.ndarray:
    """Select `n_centers` of `cells` by greedy k-means++.

    Each step samples a few cells in proportion to their squared distance from the selected centres, and
    selects the one that gives the lowest inertia.
    """
    n_trials = 2 + int(np.log(n_centers))
    random_values = generate_uniform(rng_key, n_centers * n_trials).reshape(n_centers, n_trials)
    centered = np.ascontiguousarray(cells.T - cells.mean(axis=0, dtype=np.float64)[:, None])
    squared_norms = (centered**2).sum(axis=0)
    min_squared_distances = np.full(len(cells), np.inf)
    selected_rows: list[int] = []
    for step_values in random_values:
        # The first centre is a single uniform sample.
        cumulative = np.cumsum(min_squared_distances) if selected_rows else np.arange(1.0, len(cells) + 1)
        trial_rows = np.searchsorted(cumulative, step_values * cumulative[-1])[: None if selected_rows else 1]
        # Unlike BLAS, einsum has the same summation order at any thread count.
        squared_distances = (
            squared_norms
            + squared_norms[trial_rows, None]
            - 2 * np.einsum("mt,mc->tc", centered[:, trial_rows], centered)
        )
        trial_minima = np.clip(squared_distances, 0, min_squared_distances)
        best_trial = trial_minima.sum(axis=1).argmin()
        min_squared_distances = trial_minima[best_trial]
        selected_rows.append(trial_rows[best_trial])
    return cells[selected_rows]
