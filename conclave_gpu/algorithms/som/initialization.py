"""The grid of a self-organizing map, and the initialization of its codes."""

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.algorithms.principal_axes import compute_principal_axes
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.rng import generate_permutation, generate_uniform

_MAX_PCA_CELLS = 16_384
_PLANE_WIDTH_STDS = 5
"""The extent of the PCA initialization along each axis, in standard deviations, as in BL-FlowSOM."""


def compute_grid_coordinates(grid: tuple[int, int]) -> np.ndarray:
    """Return the (x, y) of each node of `grid`, with x varying fastest."""
    return np.indices(grid[::-1]).reshape(2, -1).T[:, ::-1]


def compute_grid_distances(grid: tuple[int, int]) -> np.ndarray:
    """Return the int32 (nodes, nodes) Chebyshev distances on `grid`, which is not toroidal."""
    x, y = compute_grid_coordinates(grid).T.astype(np.int32)
    return np.maximum(np.abs(x[:, None] - x), np.abs(y[:, None] - y))


def initialize_codes(
    backend: Backend, cells: Array, grid: tuple[int, int], init: str, rng_key: np.uint64
) -> np.ndarray:
    """Return float32 (nodes, markers): by `init`, on the principal plane, random cells or farthest cells."""
    n_nodes = grid[0] * grid[1]
    subsample_size = {"pca": _MAX_PCA_CELLS, "random": n_nodes, "spread": 1}[init]
    rows = _sample_distinct_rows(rng_key, len(cells), subsample_size)
    subsample = cells[backend.asarray(rows)]
    if init == "spread":
        subsample = _select_farthest_cells(backend, cells, subsample, n_nodes)
    host_subsample = backend.to_host(subsample)
    return _make_pca_codes(host_subsample, grid) if init == "pca" else host_subsample


def _sample_distinct_rows(rng_key: np.uint64, n_cells: int, count: int) -> np.ndarray:
    """Return up to `count` row indices in random order, with memory use bounded for any `n_cells`."""
    if n_cells <= 4 * _MAX_PCA_CELLS:
        return generate_permutation(rng_key, n_cells)[:count]
    rows = (generate_uniform(rng_key, 2 * count + 64) * n_cells).astype(np.int64)
    _, first_occurrences = np.unique(rows, return_index=True)
    return rows[np.sort(first_occurrences)[:count]]


def _make_pca_codes(cells: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Return evenly spaced codes on the principal plane, with the longer side of `grid` on the first axis."""
    mean, axes, stds = compute_principal_axes(cells, 2)
    offsets = ((compute_grid_coordinates(grid) + 0.5) / grid - 0.5)[:, :: 1 if grid[0] >= grid[1] else -1]
    return (mean + np.einsum("na,am->nm", offsets * _PLANE_WIDTH_STDS * stds, axes)).astype(np.float32)


def _select_farthest_cells(backend: Backend, cells: Array, first_cell: Array, count: int) -> Array:
    """Return `count` of `cells` by farthest-first traversal from `first_cell`."""
    xp, selected_cells = backend.xp, [first_cell]
    min_distances = xp.full(len(cells), np.inf, np.float32)
    while len(selected_cells) < count:
        min_distances = xp.minimum(min_distances, find_nearest_codes(backend, cells, selected_cells[-1])[1])
        selected_cells.append(cells[min_distances.argmax(axis=0, keepdims=True)])
    return xp.concatenate(selected_cells)
