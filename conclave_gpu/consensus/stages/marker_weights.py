"""The weight of each marker in the distance between cells, chosen from the values.

Standard deviations are a poor common unit: they give a marker of pure noise the weight of a bimodal one. The
range from background to the brightest cells is comparable between markers, whatever their units or transform.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.algorithms.quantiles import compute_inlier_bounds, compute_quantiles
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key

_BACKGROUND_QUANTILE = 0.05
_MAX_CELLS = 8_000
_GROUP_COUNT, _MIN_CELLS_PER_GROUP = 30, 20
_ITERATION_COUNT = 2
_RADIUS_PER_MEDIAN_NORM = 0.7
"""At this radius, dim cells, whose pattern is mostly noise, stay near the origin."""
_MIN_PATTERN_MARKERS = 4
"""With fewer markers, cells differ mainly in brightness, which must not be compressed."""
_MIN_RADIUS = 3.0
"""No cell is bright within this many standard deviations of noise, however low the median norm is."""


class MarkerWeights(NamedTuple):
    """The features of a cell are `weights * (standardized - background)`, compressed beyond `radius`."""

    background: np.ndarray  # float32 (markers,)
    weights: np.ndarray  # float32 (markers,), positive
    radius: float


def fit_marker_weights(backend: Backend, standardized: np.ndarray, seed: int) -> MarkerWeights:
    """Fit the weights to the host array `standardized` (cells, markers), in which NaN is missing.

    A weight is the fraction of the marker's variance that k-means groups explain, divided by its range.
    """
    lower, upper = compute_inlier_bounds(backend.threads, standardized)
    rows = choose_random_indices(derive_rng_key(seed, "marker weights"), len(standardized), _MAX_CELLS)
    # Clipping keeps debris from forming groups. The median, 0, replaces missing values.
    cells = np.nan_to_num(np.clip(standardized[rows], lower, upper))
    (background,) = compute_quantiles(backend.threads, cells, [_BACKGROUND_QUANTILE])
    cells = (cells - background).astype(np.float64)
    variances = cells.var(axis=0)
    is_variable = variances > 0
    weights = np.ones(cells.shape[1])
    group_count = min(_GROUP_COUNT, len(cells) // _MIN_CELLS_PER_GROUP)
    if group_count > 1 and is_variable.any():
        ranges = (upper - background)[is_variable]
        variable_cells = cells[:, is_variable]
        for _ in range(_ITERATION_COUNT):
            groups = _group_cells(backend, variable_cells * weights[is_variable], group_count, seed)
            weights[is_variable] = _compute_weights(variable_cells, groups, ranges)
    radius = _measure_radius(cells * weights) if is_variable.sum() >= _MIN_PATTERN_MARKERS else 0.0
    return MarkerWeights(background.astype(np.float32), weights.astype(np.float32), radius)


def _measure_radius(weighted: np.ndarray) -> float:
    median_norm = float(np.median(np.sqrt(np.square(weighted).sum(axis=1))))
    return max(_RADIUS_PER_MEDIAN_NORM * median_norm, _MIN_RADIUS)


def _group_cells(backend: Backend, weighted: np.ndarray, group_count: int, seed: int) -> np.ndarray:
    squared_radius = _measure_radius(weighted) ** 2
    features = weighted / np.sqrt(np.square(weighted).sum(axis=1, keepdims=True) + squared_radius)
    _, groups = fit_kmeans(
        backend, backend.asarray(features, np.float32), group_count, seed, prefer_seeded=True
    )
    return backend.to_host(groups)


def _compute_weights(cells: np.ndarray, groups: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return weights under which the noise of a typical informative marker has a standard deviation of 1."""
    sizes = np.maximum(np.bincount(groups), 1)
    means = np.stack([np.bincount(groups, column) / sizes for column in cells.T], axis=1)
    variances = cells.var(axis=0)
    # The lower bound applies to a marker with a few discrete values.
    noise_variances = np.maximum((cells - means[groups]).var(axis=0), 0.01 * variances)
    explained = np.clip(1 - noise_variances / variances, 1e-3, 1)
    noise_stds = np.sqrt(noise_variances)
    weights = explained / np.maximum(ranges, noise_stds)
    weights /= np.average(weights * noise_stds, weights=explained**2)
    # A marker of cells too rare to form a group explains nothing. So its noise keeps the typical weight, but
    # less if there are so many such markers that together they would outweigh the others.
    min_noise_std = min(1.0, np.sqrt(explained.sum() / (1 - explained).sum()))
    return np.maximum(weights, min_noise_std / noise_stds)
