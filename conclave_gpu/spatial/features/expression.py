"""Features that average a per-cell measurement: marker positivity, marker ratios and morphology."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.spatial.catalog import Feature, FeatureFamily
from conclave_gpu.spatial.field import RegionTotals, divide_or_nan
from conclave_gpu.spatial.populations import CellTypeHierarchy, Population
from conclave_gpu.spatial.settings import FeatureSettings


class FunctionalMarker(NamedTuple):
    """A marker in `FieldData.measurements`. A cell is positive if its value is at least `threshold`."""

    name: str
    column_index: int
    threshold: float
    threshold_source: str
    """The rule that gave `threshold`, or "settings"."""

    @property
    def is_fitted(self) -> bool:
        return self.threshold_source != "settings"


def _stack_leaf_masks(populations: Sequence[Population]) -> np.ndarray:
    return np.array([population.leaf_mask for population in populations])


def make_marker_frequency_family(
    types: CellTypeHierarchy, settings: FeatureSettings, markers: Sequence[FunctionalMarker]
) -> FeatureFamily:
    """Return the features of each type's fraction of cells positive for one or two `markers`."""
    populations = [*types.populations, types.all_cells]
    pairs = [(index, index) for index in range(len(markers))]
    pairs += combinations(range(len(markers)), 2) if settings.double_positives else ()
    always_keep_masks = {
        make_label_key(marker): types.get_leaf_mask(names, "always_keep")
        if names
        else types.all_cells.leaf_mask
        for marker, names in settings.always_keep.items()
    }
    features = []
    for population in populations:
        for first, second in pairs:
            pair_markers = [markers[index] for index in dict.fromkeys((first, second))]
            name = "__".join(marker.name for marker in pair_markers)
            single_marker_features = tuple(f"{marker.name}+__{population.name}" for marker in pair_markers)
            features.append(
                Feature(
                    f"{name}+__{population.name}",
                    feature_type="functional_marker",
                    cell_pop_level=population.level_name,
                    cell_pop=population.name,
                    marker=name,
                    cohort_fitted=any(marker.is_fitted for marker in pair_markers),
                    needs_expression=not (
                        population.leaf_mask <= always_keep_masks.get(make_label_key(name), 0)
                    ).all(),
                    redundant_with=single_marker_features if first != second else (),
                )
            )
    column_indices = [marker.column_index for marker in markers]
    membership, pair_indices = _stack_leaf_masks(populations), np.array(pairs)
    # Values are stored as float32, so a threshold must round the same way as a value that equals it.
    thresholds = np.array([marker.threshold for marker in markers], np.float32)

    def compute_values(totals: RegionTotals) -> np.ndarray:
        values = totals.cells.measurements.take(column_indices, axis=1)
        positivity = np.where(np.isnan(values), values, values >= thresholds)
        return totals.compute_means(totals.sum_products(positivity, pair_indices), membership)

    return FeatureFamily(features, compute_values)


def make_marker_ratio_family(
    types: CellTypeHierarchy, settings: FeatureSettings, column_indices: Mapping[str, int]
) -> FeatureFamily:
    """Return the features of the mean per-cell log2 ratio of two markers, after adding `marker_floors`."""
    populations = [*types.populations, types.all_cells]
    features = [
        Feature(
            f"{first}_{second}_ratio__{population.name}",
            feature_type="functional_marker",
            cell_pop_level=population.level_name,
            cell_pop=population.name,
            marker=f"{first}_{second}_ratio",
        )
        for population in populations
        for first, second in settings.marker_ratios
    ]
    pair_indices = np.array([[column_indices[name] for name in pair] for pair in settings.marker_ratios])
    floors = np.array([[settings.marker_floors[name] for name in pair] for pair in settings.marker_ratios])

    def compute_values(totals: RegionTotals) -> np.ndarray:
        values = totals.cells.measurements[:, pair_indices]
        shifted = np.maximum(values, 0) + floors
        log_ratios = np.log2(divide_or_nan(shifted[..., 0], shifted[..., 1], (values >= floors).any(axis=2)))
        return totals.compute_means(totals.sum_values(log_ratios), _stack_leaf_masks(populations))

    return FeatureFamily(features, compute_values)


def make_morphology_family(
    populations: Sequence[Population], column_indices: Mapping[str, int]
) -> FeatureFamily:
    """Return the features of the mean of each shape metric in `column_indices`."""
    features = [
        Feature(f"{metric}__{population.name}", "morphology", population.level_name, population.name)
        for population in populations
        for metric in column_indices
    ]
    indices, membership = list(column_indices.values()), _stack_leaf_masks(populations)

    def compute_values(totals: RegionTotals) -> np.ndarray:
        return totals.compute_means(totals.sum_values(totals.cells.measurements[:, indices]), membership)

    return FeatureFamily(features, compute_values)
