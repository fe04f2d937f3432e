"""FlowSOM's outlier test: more than 4 MADs from the median of a node's training cells."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.medians import compute_medians_and_mads
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError

DEFAULT_MAX_MADS = 4.0


class NodeProfile(NamedTuple):
    """Statistics of each node's training cells. The medians and MADs of an empty node are NaN."""

    counts: np.ndarray  # int64 (nodes,)
    medians: np.ndarray  # float32 (nodes, markers), of the unscaled values
    mads: np.ndarray
    distance_medians: np.ndarray  # float32 (nodes,)
    distance_mads: np.ndarray


def compute_node_profile(
    backend: Backend, cells: Array, nodes: Array, distances: Array, n_nodes: int
) -> NodeProfile:
    """Return the statistics of the training `cells` and their `distances`, grouped by `nodes`."""
    medians, mads = compute_medians_and_mads(backend, cells, nodes, n_nodes)
    distance_medians, distance_mads = compute_medians_and_mads(backend, distances[:, None], nodes, n_nodes)
    counts = np.bincount(backend.to_host(nodes), minlength=n_nodes).astype(np.int64)
    return NodeProfile(counts, medians, mads, distance_medians[:, 0], distance_mads[:, 0])


def find_distance_outliers(
    backend: Backend, profile: NodeProfile, nodes: Array, distances: Array, max_mads: float = DEFAULT_MAX_MADS
) -> Array:
    """Return a mask of the `distances` over `max_mads` above their node's median, or in an empty node."""
    max_distances = profile.distance_medians + _validate_mads(max_mads) * profile.distance_mads
    return ~(distances <= backend.asarray(max_distances)[nodes])


def find_marker_outliers(
    backend: Backend, profile: NodeProfile, nodes: Array, cells: Array, max_mads: float = DEFAULT_MAX_MADS
) -> Array:
    """Return int8 (cells, markers): -1 or +1 if over `max_mads` below or above the node's median, else 0.

    Cells in a node without training cells get 0.
    """
    max_deviations = _validate_mads(max_mads) * profile.mads
    is_above = cells > backend.asarray(profile.medians + max_deviations)[nodes]
    is_below = cells < backend.asarray(profile.medians - max_deviations)[nodes]
    return is_above.astype(np.int8) - is_below.astype(np.int8)


def _validate_mads(mads: float) -> np.float32:
    if not 0 <= mads < np.inf:
        raise InputError(f"mads must be finite and non-negative; got {mads}.")
    return np.float32(mads)
