"""Neighbour searches within a field, on a uniform grid so that distant cells are never compared."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.core.errors import InputError

MAX_MEAN_NEIGHBORS = 2_000
"""The limit on the mean, over cells, of the cell count in a bin whose side is the radius."""
_RAY_COUNT = 32


class NeighborGrid(NamedTuple):
    """Cells sorted by square bin. A bin's key is `column * height + row + 1`."""

    order: np.ndarray
    keys: np.ndarray
    x: np.ndarray
    y: np.ndarray
    height: int


def make_grid(x: np.ndarray, y: np.ndarray, min_bin_size: float) -> NeighborGrid:
    """Sort the cells at `x`, `y` into square bins with a side of at least `min_bin_size`."""
    # Slightly larger, so that rounding never puts cells exactly `min_bin_size` apart two bins apart.
    bin_size = max(min_bin_size * (1 + 1e-6), float(max(np.ptp(x), np.ptp(y))) / 2**30)
    column, row = (((axis - axis.min()) / bin_size).astype(np.int64) for axis in (x, y))
    height = int(row.max()) + 3
    keys = column * height + row + 1
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    bin_counts = np.diff(np.flatnonzero(np.diff(keys, prepend=-1, append=-1)))
    if (mean_neighbors := (bin_counts**2).sum() / len(x)) > MAX_MEAN_NEIGHBORS:
        raise InputError(
            f"Cells have on average {mean_neighbors:,.0f} neighbours within about {min_bin_size:g}; "
            f"the limit is {MAX_MEAN_NEIGHBORS:,}. "
            "Lengths are in the units of x and y: lower radius and area_reach, or check --field-column."
        )
    return NeighborGrid(order, keys, x[order], y[order], height)


def count_neighbors(
    grid: NeighborGrid, leaves: np.ndarray, n_leaves: int, radius: float, is_strict: bool
) -> np.ndarray:
    """Return int32 counts (cells, n_leaves) of the other cells within `radius`.

    If `is_strict`, cells at a distance of exactly 0 or `radius` are not counted.
    """
    counts = np.zeros((len(leaves), n_leaves), np.int32)
    _fill_neighbor_counts(grid, leaves[grid.order], float(radius) ** 2, is_strict, counts)
    return counts


def compute_voronoi_areas(x: np.ndarray, y: np.ndarray, radius: float) -> np.ndarray:
    """Return the area of each cell's Voronoi region within `radius`, estimated along 32 rays."""
    angles = (np.arange(_RAY_COUNT) + 0.5) * 2 * np.pi / _RAY_COUNT
    areas, grid = np.empty(len(x)), make_grid(x, y, 2 * radius)
    _fill_voronoi_areas(grid, float(radius), np.cos(angles), np.sin(angles), np.empty(_RAY_COUNT), areas)
    return areas


def compute_nearest_distances(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each point's distance to the nearest of `targets` at another position; NaN if there is none."""
    from scipy.spatial import KDTree

    unique_targets = np.unique(np.ascontiguousarray(targets).view(np.complex128))
    tree = KDTree(unique_targets.view(np.float64).reshape(-1, 2), balanced_tree=False)
    distances = tree.query(points)[0]
    if (is_coincident := distances == 0).any():
        distances[is_coincident] = tree.query(points[is_coincident], k=[2])[0][:, 0]
    return np.where(np.isinf(distances), np.nan, distances)


@jit_inline
def _advance_bounds(grid: NeighborGrid, cell: int, bounds: np.ndarray) -> None:
    """Advance `bounds`, the start and stop indices of the three columns of bins around `cell`."""
    for column in range(3):
        center_key = grid.keys[cell] + (column - 1) * grid.height
        for end in range(2):
            while (
                bounds[column, end] < len(grid.keys)
                and grid.keys[bounds[column, end]] < center_key - 1 + 3 * end
            ):
                bounds[column, end] += 1


@jit_cached
def _fill_neighbor_counts(
    grid: NeighborGrid, leaves: np.ndarray, squared_radius: float, is_strict: bool, counts: np.ndarray
) -> None:
    bounds = np.zeros((3, 2), np.int64)
    for cell in range(len(leaves)):
        _advance_bounds(grid, cell, bounds)
        cell_counts = counts[grid.order[cell]]
        for column in range(3):
            for neighbor in range(bounds[column, 0], bounds[column, 1]):
                squared_distance = (grid.x[neighbor] - grid.x[cell]) ** 2 + (
                    grid.y[neighbor] - grid.y[cell]
                ) ** 2
                cell_counts[leaves[neighbor]] += (
                    0 < squared_distance < squared_radius
                    if is_strict
                    else (squared_distance <= squared_radius and neighbor != cell)
                )


@jit_cached
def _fill_voronoi_areas(
    grid: NeighborGrid,
    radius: float,
    ray_x: np.ndarray,
    ray_y: np.ndarray,
    inverse_lengths: np.ndarray,
    areas: np.ndarray,
) -> None:
    bounds = np.zeros((3, 2), np.int64)
    for cell in range(len(areas)):
        _advance_bounds(grid, cell, bounds)
        inverse_lengths[:] = 1 / radius
        n_coincident = 0
        for column in range(3):
            for neighbor in range(bounds[column, 0], bounds[column, 1]):
                dx, dy = grid.x[neighbor] - grid.x[cell], grid.y[neighbor] - grid.y[cell]
                squared_distance = dx * dx + dy * dy
                if squared_distance == 0:
                    n_coincident += 1
                elif squared_distance < 4 * radius * radius:
                    dx, dy = 2 * dx / squared_distance, 2 * dy / squared_distance
                    for ray in range(len(inverse_lengths)):
                        inverse_lengths[ray] = max(inverse_lengths[ray], dx * ray_x[ray] + dy * ray_y[ray])
        total = 0.0
        for inverse_length in inverse_lengths:
            total += 1 / inverse_length**2
        areas[grid.order[cell]] = np.pi * total / len(inverse_lengths) / n_coincident
