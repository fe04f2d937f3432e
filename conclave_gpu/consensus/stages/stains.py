"""Detection of failed stains, which an input file records as zeros instead of missing values.

If a marker has a background signal, even negative cells are rarely exactly zero, so a sample with only zeros
was not measured. Sparse counts have no background, and their zeros are treated as measurements.
"""

import numpy as np

from conclave_gpu.backends.cpu.marker_sums import ZeroCounts
from conclave_gpu.consensus.qc.flags import MIN_SAMPLE_CELLS

_MAX_ZERO_FRACTION = 0.05


def find_background_markers(counts: ZeroCounts) -> np.ndarray | None:
    """Return a mask of the markers that are rarely zero; all False unless more than half are.

    Return None if all-zero cells are common, or if more than half of the complete cells would lose a marker.
    """
    is_blank = _find_blank_markers(counts)
    has_signal = ~is_blank.all(axis=1)
    if counts.all_zero_rows[has_signal].sum() >= _MAX_ZERO_FRACTION * counts.rows[has_signal].sum():
        return None
    blank_counts = counts.rows @ is_blank
    is_rarely_zero = counts.zeros.sum(axis=0) - blank_counts < _MAX_ZERO_FRACTION * (
        counts.rows.sum() - blank_counts
    )
    has_background = is_rarely_zero & (is_rarely_zero.mean() > 0.5)
    has_failed = find_failed_stains(counts, has_background).any(axis=1)
    return (
        has_background if counts.complete_rows[has_failed].sum() <= counts.complete_rows.sum() / 2 else None
    )


def find_failed_stains(counts: ZeroCounts, has_background: np.ndarray | None) -> np.ndarray:
    """Return a mask (samples, markers) of failed stains. In an all-zero sample, every stain has failed."""
    if has_background is None:
        return np.zeros(counts.zeros.shape, np.bool_)
    is_blank = _find_blank_markers(counts)
    return is_blank & (has_background | is_blank.all(axis=1, keepdims=True))


def _find_blank_markers(counts: ZeroCounts) -> np.ndarray:
    row_counts = counts.rows[:, None]
    return (counts.zeros == row_counts) & (row_counts >= MIN_SAMPLE_CELLS)
