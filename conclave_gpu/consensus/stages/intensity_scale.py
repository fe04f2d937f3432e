"""Detection of samples on another intensity scale, such as 16-bit scans among 8-bit ones.

Alignment matches similar cells, which fails when a batch is many times brighter and forms separate classes.
A change of scale affects both the background and the signal, whereas composition affects at most one.
"""

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label

_MIN_SCALE_FACTOR = 2.5
"""Alignment corrects smaller factors, and composition can cause them."""
_MIN_MARKERS = 6
"""With fewer markers, a sample's cells may be positive for all of them and show no background."""
_MAX_CELLS_PER_SAMPLE = 300
_SIGNAL_COLUMN = 1


def measure_sample_intensities(values: np.ndarray, samples: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the background and signal (samples, 2) of float32 `values`; NaN where they are unknown.

    The background is the 0.1 quantile of the non-zero magnitudes. The signal is the median cell's maximum.
    """
    intensities = np.full((sample_count, 2), np.nan, np.float32)
    if values.shape[1] >= _MIN_MARKERS:
        for sample_intensities, rows in zip(
            intensities, group_indices_by_label(samples, sample_count), strict=True
        ):
            cells = values.take(rows[:: 1 + len(rows) // _MAX_CELLS_PER_SAMPLE], axis=0)
            magnitudes = np.abs(cells if np.isfinite(cells).all() else np.nan_to_num(cells))
            # Non-negative floats have the same order as their bit patterns, and integer maxima are faster.
            maxima = magnitudes.view(np.int32).max(axis=1).view(np.float32)
            if maxima.any():
                # NumPy's selection is fast only on sorted values.
                sorted_values = np.sort(magnitudes, axis=None)
                positive_values = sorted_values[sorted_values.searchsorted(np.float32(0), side="right") :]
                background = np.quantile(positive_values, 0.1, overwrite_input=True)
                sample_intensities[:] = background, np.median(maxima[maxima > 0])
    return intensities


def select_intensity_reference(intensities: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the row of `intensities` with the cell-weighted median signal.

    A mean could fall between two batches.
    """
    signals = intensities[:, _SIGNAL_COLUMN]
    order = np.argsort(signals, kind="stable")
    cell_counts = np.bincount(samples, minlength=len(intensities)) * np.isfinite(signals)
    cumulative_counts = np.cumsum(cell_counts[order])
    return intensities[order[np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2)]]


def compute_scale_factors(intensities: np.ndarray, reference: np.ndarray | None) -> np.ndarray:
    """Return each sample's scale relative to `reference`; 1 unless both columns show a large factor."""
    if reference is None:
        return np.ones(len(intensities), np.float32)
    ratios = intensities / reference
    min_ratios, max_ratios = ratios.min(axis=1), ratios.max(axis=1)
    is_brighter, is_dimmer = min_ratios > _MIN_SCALE_FACTOR, max_ratios < 1 / _MIN_SCALE_FACTOR
    return np.select([is_brighter, is_dimmer], [min_ratios, max_ratios], np.float32(1))
