"""Feature names and metadata, and the families that compute them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.spatial.field import RegionTotals

FULL_FIELD = "all"


class Feature(NamedTuple):
    """A feature's metadata. The fields up to `cohort_fitted` are also output column names, from SpaceCat.

    `raw_values.npz` stores all fields by position.
    """

    feature_name: str
    feature_type: str
    cell_pop_level: str = ""
    cell_pop: str = FULL_FIELD
    marker: str = ""
    compartment: str = FULL_FIELD
    cohort_fitted: bool = False
    """Whether its definition, such as a threshold or a cluster, was fitted on the cells of all fields."""
    needs_expression: bool = False
    """Whether it is excluded when its field-wide mean is at most `min_positive`."""
    redundant_with: tuple[str, ...] = ()
    """Feature names; it is excluded if it correlates strongly with any of them."""

    @property
    def feature_name_unique(self) -> str:
        return add_compartment_suffix(self.feature_name, self.compartment)


class FeatureFamily(NamedTuple):
    """Field-wide features and their function, which returns (regions, features).

    There is only one region unless `is_regional`.
    """

    features: list[Feature]
    compute_values: Callable[[RegionTotals], np.ndarray]
    is_regional: bool = True


def add_compartment_suffix(name: str, compartment: str) -> str:
    return name if compartment == FULL_FIELD else f"{name}__{compartment}"


def list_features(families: Sequence[FeatureFamily], compartments: Sequence[str]) -> list[Feature]:
    """Return every feature of `families`, in the order of `compute_field_features`."""
    return [
        feature._replace(compartment=region)
        for family in families
        for region in ([FULL_FIELD, *compartments] if family.is_regional else [FULL_FIELD])
        for feature in family.features
    ]


def compute_field_features(families: Sequence[FeatureFamily], totals: RegionTotals) -> np.ndarray:
    """Return one field's feature values; NaN for a compartment without cells."""
    is_empty, family_values = totals.counts.sum(axis=1) == 0, []
    for family in families:
        values = family.compute_values(totals).reshape(-1, len(family.features))
        family_values.append(
            np.where(is_empty[:, None], np.nan, values).ravel() if family.is_regional else values[0]
        )
    return np.concatenate(family_values)


def require_unique_feature_names(features: Sequence[Feature]) -> None:
    """Raise `InputError` if type, marker and compartment names combine into a duplicate feature name."""
    name, count = Counter(feature.feature_name_unique for feature in features).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"Feature names must be unique; {count} features are named {name!r}. "
            "Rename a type, marker or compartment in that name."
        )
