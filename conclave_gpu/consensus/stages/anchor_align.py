"""Alignment of new samples to a stored model that has anchors but no `class_reference`.

Such a model must give the labels that it gave when it was stored, so this algorithm must not change. Cells
are assigned to the nearest anchor, and a line is fitted per sample and marker from the anchors to the means.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.algorithms.row_blocks import find_incomplete_rows, map_row_blocks
from conclave_gpu.backends.cpu.marker_sums import ClassSums, sum_by_class
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.stages.normalize import LOWER, OFFSET, SCALE, UPPER, Normalizer

_ITERATION_COUNT = 3
_PRIOR_CELLS, _PRIOR_FRACTION = 50, 0.1
"""Weight of the ridge prior (no correction), which dominates for tiny samples and constant markers."""
_MAX_GAIN = 3.0


class CalibrationCells(NamedTuple):
    """A subsample of the cells of each of `sample_count` samples."""

    values: Array
    samples: np.ndarray
    sample_count: int
    observed: np.ndarray
    """`values` standardized with the pooled parameters, on the host."""


def prepare_calibration_cells(
    backend: Backend, normalizer: Normalizer, values: Array, samples: np.ndarray, sample_count: int
) -> CalibrationCells:
    """Return `values` together with their standardization by the pooled parameters of `normalizer`."""
    pooled_normalizer = normalizer.replace_parameters(normalizer.pooled_parameters[None])
    first_sample = np.zeros(1, np.int32)
    observed = map_row_blocks(
        backend, lambda block: pooled_normalizer.standardize(backend, block, first_sample), values
    )
    return CalibrationCells(values, samples, sample_count, backend.to_host(observed))


class AnchorAligner:
    """Fits each sample's gain and shift against anchors common to all samples."""

    def __init__(self, backend: Backend, normalizer: Normalizer, cells: CalibrationCells) -> None:
        self.backend, self.cells = backend, cells
        self.unaligned_normalizer = normalizer.replace_parameters(
            np.repeat(normalizer.pooled_parameters[None], cells.sample_count, axis=0)
        )
        self.is_incomplete = find_incomplete_rows(backend, cells.observed)
        self.is_complete = ~self.is_incomplete

    def fit_parameters(self) -> np.ndarray:
        """Return the parameters of new samples, each fitted independently against the stored anchors."""
        normalizer = self.unaligned_normalizer
        for _ in range(_ITERATION_COUNT):
            gains, shifts = self._fit_lines(normalizer, self._compute_features(normalizer))
            normalizer = self._correct_parameters(normalizer, gains, shifts)
        return normalizer.parameters

    def _select_cells(self, is_selected: np.ndarray) -> tuple[Array, np.ndarray]:
        """Return the values and samples of the selected cells."""
        if is_selected.all():
            return self.cells.values, self.cells.samples
        rows = np.flatnonzero(is_selected)
        return self.cells.values.take(self.backend.asarray(rows), axis=0), self.cells.samples[rows]

    def _compute_features(self, normalizer: Normalizer) -> Array:
        """Return the features of the complete cells."""
        backend = self.backend

        def compute_block(values: Array, samples: np.ndarray) -> Array:
            return normalizer.compute_features(backend, normalizer.standardize(backend, values, samples))

        values, samples = self._select_cells(self.is_complete)
        return map_row_blocks(backend, compute_block, values, samples) if len(samples) else values

    def _sum_by_class(self, labels: np.ndarray, class_count: int) -> ClassSums:
        return sum_by_class(
            self.backend.threads,
            self.cells.observed,
            bounds=self.unaligned_normalizer.pooled_parameters[[LOWER, UPPER]],
            samples=self.cells.samples,
            sample_count=self.cells.sample_count,
            labels=labels,
            class_count=class_count,
        )

    def _assign_anchors(self, normalizer: Normalizer, features: Array) -> np.ndarray:
        """Return the index of each cell's nearest anchor. `features` are those of the complete cells."""
        backend, anchors = self.backend, self.backend.asarray(normalizer.anchors)
        labels = np.empty(len(self.is_complete), np.int32)
        if len(features):
            indices, _ = find_nearest_codes(backend, features, normalizer.compute_features(backend, anchors))
            labels[self.is_complete] = backend.to_host(indices)
        if self.is_incomplete.any():
            values, samples = self._select_cells(self.is_incomplete)
            standardized = map_row_blocks(backend, partial(normalizer.standardize, backend), values, samples)
            indices, _ = backend.find_neighbors(standardized, anchors, 1)
            labels[self.is_incomplete] = backend.to_host(indices)[:, 0]
        return labels

    def _fit_lines(self, normalizer: Normalizer, features: Array) -> tuple[np.ndarray, np.ndarray]:
        """Return gains and shifts (samples, 1, markers) of observed = gain * anchor + shift, by ridge."""
        anchors = np.asarray(normalizer.anchors, np.float64)
        counts, sums = self._sum_by_class(self._assign_anchors(normalizer, features), len(anchors))

        def sum_classes(table: np.ndarray) -> np.ndarray:
            return table.sum(axis=1, keepdims=True)

        # Weight each class by the square root of its size, so that a large tumour class does not dominate.
        weights = 1 / np.sqrt(counts + 10)
        weights *= sum_classes(counts) / np.maximum(sum_classes(weights * counts), 1e-12)
        prior_weight = _PRIOR_CELLS + _PRIOR_FRACTION * sum_classes(counts)
        residuals = weights * (sums - counts * anchors)
        # Entries of the 2 x 2 normal equations, with x the anchor's value.
        sum_weights = sum_classes(counts) + prior_weight
        sum_x = sum_classes(weights * counts * anchors)
        sum_xx = sum_classes(weights * counts * anchors**2) + prior_weight
        determinant = sum_xx * sum_weights - sum_x**2
        slopes = (
            sum_weights * sum_classes(residuals * anchors) - sum_x * sum_classes(residuals)
        ) / determinant
        gains = np.clip(1 + slopes, 1 / _MAX_GAIN, _MAX_GAIN)
        shifts = (sum_classes(residuals) - sum_x * (gains - 1)) / sum_weights
        return gains, shifts

    def _correct_parameters(
        self, normalizer: Normalizer, gains: np.ndarray, shifts: np.ndarray
    ) -> Normalizer:
        parameters = self.unaligned_normalizer.parameters.astype(np.float64)
        parameters[:, OFFSET] += shifts[:, 0] * parameters[:, SCALE]
        parameters[:, SCALE] *= gains[:, 0]
        return normalizer.replace_parameters(parameters)
