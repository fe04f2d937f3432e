"""The implementation of `conclave_gpu.stability`."""

from typing import Any

import numpy as np

from conclave_gpu.algorithms import labels
from conclave_gpu.algorithms.fixed_point import compute_value_range, find_nearest_codes
from conclave_gpu.algorithms.som.scaling import fit_marker_scaling
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.stability import amji, best_jaccard, pmjiot
from conclave_gpu.algorithms.som.sweep import (
    PAPER_ALPHAS,
    PAPER_GRIDS,
    PAPER_RLENS,
    SomSweepResult,
    SweepSettings,
    run_som_sweep,
)
from conclave_gpu.backends import is_on_device, select_backend
from conclave_gpu.backends.protocol import MAX_CODES, Array, Backend
from conclave_gpu.core.errors import InputError

__all__ = ["PAPER_RLENS", "amji", "average_distance", "best_jaccard", "contingency", "pmjiot", "tune"]


def contingency(first: Any, second: Any, n_nodes: int | None = None) -> np.ndarray:
    """Count the cells that have each pair of nodes in two maps.

    Parameters
    ----------
    first, second : integer array of shape (n_cells,)
        Each cell's node in the two maps, numbered from 0.
    n_nodes : int, optional
        The number of nodes of each map. By default, trailing empty nodes are omitted from the table.

    Returns
    -------
    integer array of shape (n_first_nodes, n_second_nodes)
        The contingency table, for `best_jaccard`, `amji` and `pmjiot`.
    """
    first_nodes, second_nodes = (
        select_backend("cuda").to_host(nodes) if is_on_device(nodes) else np.asarray(nodes)
        for nodes in (first, second)
    )
    if first_nodes.ndim != 1 or first_nodes.shape != second_nodes.shape or not first_nodes.size:
        raise InputError(
            "first and second must be non-empty 1-D arrays of equal length; "
            f"got shapes {first_nodes.shape} and {second_nodes.shape}."
        )
    node_limit = min(n_nodes or 4 * MAX_CODES, 4 * MAX_CODES)
    for name, nodes in ("first", first_nodes), ("second", second_nodes):
        if not (nodes.dtype.kind in "iu" and 0 <= nodes.min() <= nodes.max() < node_limit):
            raise InputError(
                f"{name} must contain integers from 0 to {node_limit - 1}. Omit cells that have no node."
            )
    shape = (node_limit, node_limit) if n_nodes else None
    return labels.compute_contingency_table(first_nodes, second_nodes.astype(np.int64), shape)


def average_distance(X: Any, codes: Any, device: str = "auto") -> float:
    """Return the average distance (AD) from the cells to their nearest code vectors.

    Parameters
    ----------
    X : array or DataFrame of shape (n_cells, n_markers)
        The marker values, as NumPy, pandas, CuPy or cuDF data.
    codes : array of shape (n_nodes, n_markers)
        The code vectors, on the same scale as `X`.
    device : {"auto", "cpu", "cuda"}
        Where to compute. "auto" selects a GPU if one is usable.

    Returns
    -------
    float
        The mean Euclidean distance, not squared.
    """
    backend = select_backend(device)
    cells, codebook = _validate_matrix(backend, X, "X"), _validate_matrix(backend, codes, "codes")
    if codebook.shape[1] != cells.shape[1] or len(codebook) > MAX_CODES:
        raise InputError(
            f"codes must have at most {MAX_CODES} rows and {cells.shape[1]} columns; "
            f"got shape {codebook.shape}."
        )
    _, distances = find_nearest_codes(backend, cells, codebook)
    return float(distances.mean(dtype=np.float64))


def tune(
    X: Any,
    *,
    grids: Any = PAPER_GRIDS,
    alphas: Any = PAPER_ALPHAS,
    rlens: Any = None,
    repeats: int = 3,
    scale: bool = False,
    random_state: int = 0,
    device: str = "auto",
    n_jobs: int | None = None,
    **som_options: Any,
) -> SomSweepResult:
    """Run the parameter sweep of `conclave tune` on all cells of `X`.

    Parameters
    ----------
    X : array or DataFrame of shape (n_cells, n_markers)
        The marker values, as NumPy, pandas, CuPy or cuDF data.
    grids : list of (int, int)
        The grid sizes to compare; by default, the paper's.
    alphas : list of (float, float)
        The initial and final learning rates to compare; by default, the paper's.
    rlens : list of int, optional
        The values of rlen to compare, such as `PAPER_RLENS`. By default, 1, 2, 5, 10, ... until a plateau.
    repeats : int
        The number of maps per combination, each with its own seed and bootstrap resample; 2 to 100.
    scale : bool
        Whether to z-score each marker first.
    random_state : int
        The random seed.
    device : {"auto", "cpu", "cuda"}
        Where to compute. "auto" selects a GPU if one is usable.
    n_jobs : int, optional
        The number of CPU threads. None and -1 use all available.
    **som_options
        Other parameters of `SOM`, for all maps: `algorithm`, `radius`, `mst`, `init` and `distance`.

    Returns
    -------
    sweep result
        Its method `recommend()` returns the recommended settings, and `table()` all scores as columns.
        `help(result)` describes its attributes `grids`, `alphas`, `rlens`, `ad`, `amji` and `pmjiot`.
    """
    settings = SweepSettings(grids, alphas, rlens, repeats, SomSettings(**som_options))
    backend = select_backend(device, None if n_jobs == -1 else n_jobs)
    cells = _validate_matrix(backend, X, "X")
    scaled_cells = fit_marker_scaling(backend, cells, scale).apply(backend, cells)
    return run_som_sweep(backend, scaled_cells, settings, random_state)


def _validate_matrix(backend: Backend, values: Any, parameter_name: str) -> Array:
    """Return `values` as a float32 matrix on `backend`."""
    matrix = backend.asarray(values, np.float32)
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{parameter_name} must be a non-empty 2-D array; got shape {matrix.shape}.")
    compute_value_range(backend, matrix)  # raises for non-finite values
    return matrix
