"""Per-marker standardization and weights, applied both in training a map and in mapping new cells."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import compute_value_range
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError, format_suggestions

_ROWS_PER_BLOCK = 1 << 16


class MarkerScaling(NamedTuple):
    """The transform `(value - center) * factor`. Both fields are float32 (markers,)."""

    center: np.ndarray
    factor: np.ndarray

    def apply(self, backend: Backend, cells: Array) -> Array:
        """Return a scaled copy of `cells`, or `cells` itself if the transform is the identity."""
        if not self.center.any() and (self.factor == 1).all():
            return cells
        scaled_cells = cells - backend.asarray(self.center)
        scaled_cells *= backend.asarray(self.factor)
        return scaled_cells


def get_marker_weights(importance: Mapping[str, float], markers: list[str]) -> list[float]:
    """Return the weight of each of `markers`: its value in `importance`, or 1."""
    for name in importance:
        if name not in markers:
            raise InputError(
                f"importance keys must be markers; got {name!r}.{format_suggestions(name, markers)}"
            )
    return [importance.get(marker, 1.0) for marker in markers]


def fit_marker_scaling(
    backend: Backend, cells: Array, standardize: bool, importance: Any = None
) -> MarkerScaling:
    """Return a scaling that computes z-scores if `standardize`, then multiplies by `importance`.

    Standardization centres a constant marker without scaling it.
    """
    n_markers = cells.shape[1]
    weights = np.asarray(1 if importance is None else importance, np.float64)
    if importance is not None and not (
        weights.shape == (n_markers,) and np.isfinite(weights).all() and weights.min() >= 0 < weights.max()
    ):
        raise InputError(
            f"importance must have a finite, non-negative weight for each of the {n_markers} markers, and "
            f"at least one must be positive; got {weights.tolist()}."
        )
    center, std = np.zeros(n_markers), np.ones(n_markers)
    if standardize:
        xp = backend.xp
        minimum, maximum = compute_value_range(backend, cells)
        blocks = [cells[start : start + _ROWS_PER_BLOCK] for start in range(0, len(cells), _ROWS_PER_BLOCK)]
        sums = [block.sum(axis=0, dtype=np.float64) for block in blocks]
        mean = xp.stack(sums).sum(axis=0) / len(cells)
        squared_deviations = xp.stack([xp.square(block - mean).sum(axis=0) for block in blocks])
        center = backend.to_host(mean)
        variance = backend.to_host(squared_deviations).sum(axis=0) / max(len(cells) - 1, 1)
        std = np.where(maximum > minimum, np.maximum(np.sqrt(variance), 1e-18), 1)
    return MarkerScaling(center.astype(np.float32), (weights / std).astype(np.float32))
