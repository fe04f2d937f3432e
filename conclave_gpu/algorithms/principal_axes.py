"""Principal component analysis of a moderate number of cells, on the host."""

import numpy as np


def compute_principal_axes(cells: np.ndarray, n_axes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of `cells`, the leading axes (n_axes, markers) and their standard deviations.

    Axes beyond the number of markers are zero. The sign of each axis is chosen so that the sum of its
    maximum and minimum is non-negative.
    """
    mean = cells.mean(axis=0, dtype=np.float64)
    centered = cells - mean
    # Unlike BLAS, einsum has the same summation order at any thread count.
    variances, eigenvectors = np.linalg.eigh(np.einsum("ci,cj->ij", centered, centered) / len(cells))
    axes, stds = eigenvectors.T[::-1][:n_axes], np.sqrt(np.maximum(variances[::-1][:n_axes], 0))
    axes = axes * np.where(axes.max(axis=1) + axes.min(axis=1) < 0, -1, 1)[:, None]
    n_missing = n_axes - len(axes)
    return mean, np.pad(axes, ((0, n_missing), (0, 0))), np.pad(stds, (0, n_missing))
