"""The simulated datasets dummy_6 and dummy_25 of Nazari et al. 2025: each marker is one of two Gaussians."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.errors import InputError, require_choice
from conclave_gpu.core.rng import derive_rng_key, generate_permutation, generate_uniform

DESIGNS = {
    # The number of markers, and each type's percentage of the cells.
    "dummy6": (6, (40, 30, 20, 7.5, 2.5)),
    "dummy25": (25, (25, 17, 12, 10, 8, 7, 6, 5.3, 2.5, 2, 1.6, 1.3, 1, 0.8, 0.5)),
}
DEFAULT_CELL_COUNT, DEFAULT_OVERLAP = 50_000, 0.1
MIN_CELLS, MAX_CELLS = 200, 20_000_000
_NEGATIVE_MEAN = 4
"""In standard deviations, so that almost no intensity is negative."""
_MIN_OVERLAP = 1e-6
"""Used for an overlap of 0, because two Gaussians always overlap."""
_BLOCK_ROWS = 1 << 16


class SimulatedCells(NamedTuple):
    markers: list[str]
    values: np.ndarray  # float32 (cells, markers)
    types: list[str]
    truth: np.ndarray  # int32 indices into `types`
    is_positive: np.ndarray  # bool (types, markers)


def simulate_dummy_cells(
    name: str, n_cells: int = DEFAULT_CELL_COUNT, overlap: float = DEFAULT_OVERLAP, seed: int = 0
) -> SimulatedCells:
    """Simulate the dataset `name`, in which the two Gaussians have an area of `overlap` in common.

    `seed` determines each type's positive markers as well as the cells.
    """
    require_choice("The data set", name, DESIGNS)
    validate_cell_count(n_cells)
    validate_overlap(overlap)
    n_markers, type_percentages = DESIGNS[name]
    is_positive = _generate_marker_masks(len(type_percentages), n_markers, derive_rng_key(seed, name))
    cumulative_counts = np.rint(np.cumsum(type_percentages) / 100 * n_cells).astype(np.int64)
    truth = np.repeat(np.arange(len(type_percentages), dtype=np.int32), np.diff(cumulative_counts, prepend=0))
    truth = truth[generate_permutation(derive_rng_key(seed, name, "order"), n_cells)]
    mean_difference = -2 * NormalDist().inv_cdf(max(overlap, _MIN_OVERLAP) / 2)
    means = (_NEGATIVE_MEAN + mean_difference * is_positive).astype(np.float32)
    values = _add_noise_in_place(means[truth], np.ones(n_markers), derive_rng_key(seed, name, "cells"))
    markers = [f"marker_{index + 1:02}" for index in range(n_markers)]
    type_names = [f"type_{index + 1:02}" for index in range(len(type_percentages))]
    return SimulatedCells(markers, values, type_names, truth, is_positive)


def add_noise(
    values: np.ndarray, noise_level: float, seed: int, marker_stds: np.ndarray, first_row: int = 0
) -> np.ndarray:
    """Return `values` plus Gaussian noise of `noise_level` times `marker_stds`, as in the paper."""
    validate_noise_level(noise_level)
    return (
        _add_noise_in_place(
            values.copy(), noise_level * marker_stds, derive_rng_key(seed, "noise"), first_row
        )
        if noise_level
        else values
    )


def _add_noise_in_place(
    values: np.ndarray, noise_stds: np.ndarray, rng_key: np.uint64, first_row: int = 0
) -> np.ndarray:
    """Add Gaussian noise to `values`. It depends only on the row, offset by `first_row`, not on chunking."""
    for start in range(0, len(values), _BLOCK_ROWS):
        block = values[start : start + _BLOCK_ROWS]
        first_step = 2 * (first_row + start) * block.shape[1]
        # Box-Muller transform.
        radius_uniforms, angle_uniforms = (
            generate_uniform(rng_key, 2 * block.size, first_step).reshape(-1, 2).T
        )
        normals = np.sqrt(-2 * np.log1p(-radius_uniforms)) * np.cos(2 * np.pi * angle_uniforms)
        block += normals.reshape(block.shape) * noise_stds
    return values


def validate_cell_count(n_cells: int) -> None:
    if not MIN_CELLS <= n_cells <= MAX_CELLS:
        raise InputError(f"--cells must be between {MIN_CELLS} and {MAX_CELLS:,}; got {n_cells:,}.")


def validate_overlap(overlap: float) -> None:
    if not 0 <= overlap < 1:
        raise InputError(f"--overlap must be a fraction in [0, 1), such as 0.1 for 10%; got {overlap:g}.")


def validate_noise_level(noise_level: float) -> None:
    if not 0 <= noise_level <= 2:
        raise InputError(f"--noise must be in [0, 2], such as 0.25 for 25%; got {noise_level:g}.")


def _generate_marker_masks(n_types: int, n_markers: int, rng_key: np.uint64) -> np.ndarray:
    """Return distinct masks of one to four positive markers, with each size about equally frequent."""
    rng = np.random.default_rng(rng_key)
    sizes = rng.permutation(np.resize(rng.permutation(4) + 1, n_types))
    while True:
        is_positive = rng.permuted(np.arange(n_markers) < sizes[:, None], axis=1)
        if len(np.unique(is_positive, axis=0)) == n_types:
            return is_positive
