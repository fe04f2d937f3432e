"""Automatic cluster names, derived from markers or transferred between clustering methods."""

from collections import defaultdict

import numpy as np

from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.annotation.positivity import (
    CLEAR_EXCESS,
    MINOR_CELL_FRACTION,
    ClusterProfiles,
    compute_positivity,
    find_extreme_clusters,
    split_by_otsu,
)
from conclave_gpu.core.cell_types import Vocabulary, compute_type_order, invert_order

NO_MARKER_NAME = "No high marker"
MOST_MARKERS_NAME = "Most markers high"

_MARKERS_PER_NAME = 3
_MAX_LINEAGE_MARKERS = 2
_LINEAGE_CELL_FRACTION = 1 / 3
"""A marker that is positive in this fraction of the cells marks a lineage, as CD3 does in blood."""
_MIN_SIGN_DIFFERENCE = 1.5
"""In units of `noise_std`: a positive and a negative cluster that are closer may share a name."""
_MAX_NAMED_DIAMETER = 3.0
"""In units of `noise_std`: clusters that are farther apart over all markers get different names."""
_MAX_UNNAMED_DIAMETER = 2.0
"""The same for clusters without a positive marker, as types with several dim markers are."""
_MIN_BRIGHT_RATIO = 2.0
_MIN_CELLS_FOR_DIM_MARKER = 10
"""A smaller cluster may consist of the few cells in the tail of a negative marker."""
_DEBRIS_MARKER_FRACTION = 0.85
_MIN_DEBRIS_PANEL_SIZE = 8
"""In a smaller panel, a cell type may be positive for every marker."""
_DIM, _POSITIVE, _BRIGHT = 1, 2, 3
"""Levels of a marker in a name. A name omits the markers of level 0."""
_SUFFIXES = ("", "-/+", "+", "++")


def name_clusters_by_markers(profiles: ClusterProfiles, markers: list[str]) -> list[str]:
    """Return a name such as "CD3+ CD8+" for each cluster in `profiles`.

    A name lists the most positive `markers`, the lineage markers, and any that separate clusters which would
    share a name. Clusters that are bright in nearly every marker get `MOST_MARKERS_NAME`.
    """
    positivity = compute_positivity(profiles)
    is_debris = find_extreme_clusters(profiles)
    if len(markers) >= _MIN_DEBRIS_PANEL_SIZE:
        is_debris |= (positivity >= CLEAR_EXCESS).mean(axis=1) >= _DEBRIS_MARKER_FRACTION
    names = [MOST_MARKERS_NAME] * len(positivity)
    if is_debris.all():
        return names
    positivity, sizes = positivity[~is_debris], profiles.sizes[~is_debris]
    positive_fractions = (sizes[:, None] * (positivity > 0)).sum(axis=0) / sizes.sum()
    # Clustering splits even pure noise, so a marker needs a clearly positive cluster.
    is_informative = positivity.max(axis=0) >= CLEAR_EXCESS
    if profiles.is_bimodal is not None:
        # Clusters that mix both modes of a common marker inflate its `noise_std`.
        is_informative |= profiles.is_bimodal & (positive_fractions >= _LINEAGE_CELL_FRACTION)
    levels = _select_marker_levels(positivity, positive_fractions, is_informative)
    signals = _subtract_background(profiles.medians[~is_debris] / profiles.noise_std, positivity > 0)
    signals *= (positivity > 0) | (sizes >= _MIN_CELLS_FOR_DIM_MARKER)[:, None]
    _separate_shared_names(levels, signals, positivity > 0, is_informative)
    for cluster_id, cluster_levels in zip(np.flatnonzero(~is_debris), levels, strict=True):
        names[cluster_id] = _format_name(markers, cluster_levels)
    return names


def _select_marker_levels(
    positivity: np.ndarray, positive_fractions: np.ndarray, is_informative: np.ndarray
) -> np.ndarray:
    """Return (clusters, markers) levels: `_POSITIVE` for each cluster's lineage and most positive markers."""
    # A marker that nearly all cells have, such as CD45 in blood, would displace a more specific one.
    is_preferred = is_informative & (positive_fractions < 1 - MINOR_CELL_FRACTION)
    is_lineage = is_preferred & (positive_fractions >= _LINEAGE_CELL_FRACTION)
    lineage_order = np.argsort(-positive_fractions, kind="stable")
    levels = np.zeros(positivity.shape, np.int64)
    for excesses, cluster_levels in zip(positivity, levels, strict=True):
        candidates = (excesses * is_preferred, excesses * is_informative, excesses)
        scores = next((candidate for candidate in candidates if candidate.any()), excesses)
        lineage_indices = [j for j in lineage_order if is_lineage[j] and scores[j]][:_MAX_LINEAGE_MARKERS]
        other_indices = [
            j for j in np.argsort(-scores, kind="stable") if scores[j] and j not in lineage_indices
        ]
        other_count = _MARKERS_PER_NAME - max(len(lineage_indices) - 1, 0)
        cluster_levels[lineage_indices + other_indices[:other_count]] = _POSITIVE
    return levels


def _subtract_background(intensities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return `intensities` above each marker's median negative cluster. Values below it are no signal."""
    backgrounds = [
        np.median(column[~signs]) if not signs.all() else 0
        for column, signs in zip(intensities.T, is_positive.T, strict=True)
    ]
    return np.maximum(intensities - backgrounds, 0)


def _separate_shared_names(
    levels: np.ndarray, signals: np.ndarray, is_positive: np.ndarray, is_informative: np.ndarray
) -> None:
    """Raise `levels` in place until clusters with equal levels do not differ clearly in `signals`.

    A negative marker reaches at most `_DIM`, and a positive one `_BRIGHT`.
    """
    max_levels = np.where(is_positive, _BRIGHT, _DIM)
    for _ in range(len(levels)):
        previous_levels = levels.copy()
        clusters_by_levels = defaultdict(list)
        for cluster_id, cluster_levels in enumerate(levels):
            clusters_by_levels[cluster_levels.tobytes()].append(cluster_id)
        for cluster_ids in map(np.array, clusters_by_levels.values()):
            shared_levels = previous_levels[cluster_ids[0]]
            can_increase = shared_levels < max_levels[cluster_ids].max(axis=0)
            marker_index = _find_separating_marker(
                signals[cluster_ids] * can_increase,
                is_positive[cluster_ids],
                is_informative,
                _MAX_NAMED_DIAMETER if shared_levels.max() >= _POSITIVE else _MAX_UNNAMED_DIAMETER,
            )
            if marker_index is None:
                continue
            column, signs = signals[cluster_ids, marker_index], is_positive[cluster_ids, marker_index]
            if signs.any() and not signs.all():
                is_upper, level = signs, _POSITIVE
            else:
                is_upper = column > split_by_otsu(column).max_negative
                level = _BRIGHT if signs.all() else _DIM
            levels[cluster_ids[is_upper], marker_index] = level
        if np.array_equal(levels, previous_levels):
            return


def _find_separating_marker(
    signals: np.ndarray, is_positive: np.ndarray, is_informative: np.ndarray, max_diameter: float
) -> int | None:
    """Return the marker index that best separates the clusters in `signals`, or None if they are alike."""
    # Untransformed values vary in proportion to their level, so positive clusters are compared by ratio.
    is_shared = is_positive.all(axis=0) & (signals.max(axis=0) < _MIN_BRIGHT_RATIO * signals.min(axis=0))
    signals = signals * ~is_shared
    ranges = np.ptp(signals, axis=0)
    has_both_signs = is_positive.any(axis=0) & ~is_positive.all(axis=0)
    separations = ranges / np.where(is_informative & has_both_signs, _MIN_SIGN_DIFFERENCE, CLEAR_EXCESS)
    if separations.max() > 1:
        return int(separations.argmax())
    return int(ranges.argmax()) if _compute_diameter(signals) > max_diameter else None


def _compute_diameter(points: np.ndarray) -> float:
    """Return the greatest Euclidean distance between two rows of `points`, ignoring differences below 1.

    Those are sampling error, which would otherwise accumulate over a large panel.
    """
    squared_differences = ((points - point) ** 2 for point in points)
    return max((squares * (squares >= 1)).sum(axis=1).max() for squares in squared_differences) ** 0.5


def _format_name(markers: list[str], levels: np.ndarray) -> str:
    words = [marker + _SUFFIXES[level] for marker, level in zip(markers, levels, strict=True) if level]
    return " ".join(words) or NO_MARKER_NAME


def transfer_labels(names: list[str], source_ids: np.ndarray, target_ids: np.ndarray) -> list[str]:
    """Return the most frequent name among the cells of each cluster in `target_ids`.

    `source_ids` and `target_ids` are cluster ids per cell; `names` are those of the source clusters.
    """
    vocabulary = Vocabulary.from_names(names)
    codes = vocabulary.encode(names)
    type_order = compute_type_order(codes, len(vocabulary.types))
    counts = compute_contingency_table(target_ids, invert_order(type_order)[codes][source_ids])
    target_codes = type_order[counts.argmax(axis=1)]
    return ["" if code == vocabulary.unknown_index else vocabulary.types[code] for code in target_codes]
