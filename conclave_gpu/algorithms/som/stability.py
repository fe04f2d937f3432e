"""Agreement of two maps on the same cells (Tao et al. 2024), from a contingency table of their nodes."""

from typing import Any

import numpy as np

from conclave_gpu.core.errors import InputError


def best_jaccard(table: Any) -> np.ndarray:
    """Return the maximum Jaccard index of each node of the first map with any node of the second.

    Parameters
    ----------
    table : array of shape (n_first_nodes, n_second_nodes)
        The cell counts for each pair of nodes of two maps, as returned by `contingency`.

    Returns
    -------
    float64 array of shape (n_first_nodes,)
        Values in [0, 1]; 0 for an empty node.
    """
    counts = np.asarray(table, np.float64)
    if counts.ndim != 2 or not counts.size or not (np.isfinite(counts) & (counts >= 0)).all():
        raise InputError(
            "table must be a non-empty 2-D contingency table of finite, non-negative counts; "
            f"got an array of shape {counts.shape}."
        )
    unions = counts.sum(axis=1, keepdims=True) + counts.sum(axis=0) - counts
    return np.divide(counts, unions, out=np.zeros_like(counts), where=unions > 0).max(axis=1)


def amji(table: Any) -> float:
    """Return the average maximum Jaccard index (AMJI) of two maps. It is not symmetric.

    Parameters
    ----------
    table : array of shape (n_first_nodes, n_second_nodes)
        The cell counts for each pair of nodes of two maps, as returned by `contingency`.

    Returns
    -------
    float
        The mean of `best_jaccard`, in [0, 1]. Higher is more stable.
    """
    return float(best_jaccard(table).mean())


def pmjiot(table: Any, threshold: float = 0.5) -> float:
    """Return the percentage of maximum Jaccard indices over a threshold (PMJIOT).

    Parameters
    ----------
    table : array of shape (n_first_nodes, n_second_nodes)
        The cell counts for each pair of nodes of two maps, as returned by `contingency`.
    threshold : float
        The value in [0, 1] that a node's maximum Jaccard index must exceed.

    Returns
    -------
    float
        The percentage of the first map's nodes, from 0 to 100.
    """
    if not 0 <= threshold <= 1:
        raise InputError(f"threshold must be between 0 and 1; got {threshold}.")
    return float(100 * (best_jaccard(table) > threshold).mean())
