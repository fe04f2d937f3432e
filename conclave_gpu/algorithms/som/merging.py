"""Merging of maps. Each training ends in a different local optimum, and their median varies far less."""

import numpy as np

_MATCHING_ITERATIONS = 8
_WEISZFELD_ITERATIONS = 10


def merge_maps(maps: np.ndarray) -> np.ndarray:
    """Return the geometric median of matched nodes of `maps` (maps, nodes, markers), on the first grid."""
    if len(maps) == 1:
        return maps[0].copy()
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    merged_codes = maps[0].astype(np.float64)
    for _ in range(_MATCHING_ITERATIONS):
        matched_codes = np.array(
            [codes[linear_sum_assignment(cdist(merged_codes, codes))[1]] for codes in maps], np.float64
        )
        merged_codes = _compute_geometric_medians(matched_codes, np.ones(matched_codes.shape[:2]))
    # Matches from different populations would put a node between them, so only the nearer half is used.
    distances = _compute_distances(matched_codes, merged_codes)
    is_near = distances <= np.median(distances, axis=0)
    return _compute_geometric_medians(matched_codes, is_near).astype(np.float32)


def _compute_geometric_medians(points: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Run Weiszfeld's algorithm for each node on the `points` selected by `mask`, from their mean."""
    weights = mask
    for _ in range(_WEISZFELD_ITERATIONS):
        medians = np.einsum("rn,rnm->nm", weights / weights.sum(axis=0), points)
        weights = mask / (_compute_distances(points, medians) + 1e-100)
    return medians


def _compute_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    differences = points - centers
    return np.sqrt(np.einsum("rnm,rnm->rn", differences, differences))
