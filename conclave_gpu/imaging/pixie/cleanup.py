"""Post-processing of cell clusters: threshold rules, the type hierarchy and the cancer-neighbour audit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.strings import NameIndex, make_natural_sort_key
from conclave_gpu.imaging.settings import AuditSettings, NameTuple, RelabelRule, TypeRoles

UNASSIGNED = "Unassigned"


class CategoricalLabels(NamedTuple):
    """Categorical cell labels: `codes` has each cell's index into `names`."""

    names: list[str]
    codes: np.ndarray

    def rename_categories(self, new_names: Sequence[str]) -> "CategoricalLabels":
        """Return labels with `names` replaced by `new_names`, deduplicated and sorted."""
        name_by_key = {make_label_key(name): name for name in reversed(new_names)}
        names = sorted(
            name_by_key.values(),
            key=lambda name: (name == UNASSIGNED, make_natural_sort_key(make_label_key(name))),
        )
        code_by_key = {make_label_key(name): code for code, name in enumerate(names)}
        new_codes = np.array([code_by_key[make_label_key(name)] for name in new_names], np.int32)
        return CategoricalLabels(names, new_codes[self.codes])

    def match_names(self, names: Iterable[str]) -> np.ndarray:
        """Return a mask of the cells whose label is in `names`."""
        keys = set(map(make_label_key, names))
        return np.array([make_label_key(name) in keys for name in self.names])[self.codes]


def _require_known_types(names: Iterable[str], known_names: Sequence[str], setting_name: str) -> None:
    """Raise `InputError` if one of `names` is not in `known_names`, since it is probably mistyped."""
    known_keys = set(map(make_label_key, known_names))
    for name in names:
        if make_label_key(name) not in known_keys:
            raise InputError(
                f"{setting_name} names {name!r}, which is not a cluster or type of these cells."
                f"{format_suggestions(name, known_names)} Correct it, or annotate the clusters first."
            )


def apply_rules(
    labels: CategoricalLabels, rules: Sequence[RelabelRule], intensities: Mapping[str, np.ndarray]
) -> tuple[CategoricalLabels, list[int]]:
    """Apply `rules` to `labels` in sequence; return the new labels and the number of matches per rule."""
    markers, match_counts = list(intensities), []
    for number, rule in enumerate(rules, 1):
        _require_known_types(rule.clusters, labels.names, f"Rule {number}")
        is_match = labels.match_names(rule.clusters)
        if rule.marker is not None:
            if len(marker_indices := NameIndex(markers).find_indices(rule.marker)) != 1:
                raise InputError(
                    f"Rule {number} requires the marker {rule.marker!r}, which is not in the cell table."
                    f"{format_suggestions(rule.marker, markers)} Correct it."
                )
            values = intensities[markers[marker_indices[0]]]
            is_match &= True if rule.above is None else values > rule.above
            is_match &= True if rule.below is None else values < rule.below
        names = [*labels.names, rule.name]
        labels = CategoricalLabels(
            names, np.where(is_match, len(labels.names), labels.codes)
        ).rename_categories(names)
        match_counts.append(int(is_match.sum()))
    return labels, match_counts


def map_types_to_groups(
    level: str, groups: Mapping[str, NameTuple], required_types: Iterable[str]
) -> dict[str, str]:
    """Map the label key of each member of `groups` to its group. All `required_types` must be members."""
    parents: dict[str, str] = {}
    for group, members in groups.items():
        for member in members or (group,):
            if (first_group := parents.setdefault(make_label_key(member), group)) != group:
                raise InputError(
                    f"hierarchy.{level} has {member!r} in both {first_group!r} and {group!r}. Remove it from "
                    "one group."
                )
    if missing := sorted({name for name in required_types if make_label_key(name) not in parents}):
        raise InputError(f"hierarchy.{level} has no group for {', '.join(missing)}. Add each to a group.")
    return parents


def apply_hierarchy(
    labels: CategoricalLabels, hierarchy: Mapping[str, Mapping[str, NameTuple]]
) -> dict[str, CategoricalLabels]:
    """Return the labels at each level of `hierarchy`. Every type in use needs a group, except Unassigned."""
    levels = {}
    for level, groups in hierarchy.items():
        used_names = (labels.names[code] for code in np.flatnonzero(np.bincount(labels.codes)))
        required_types = (name for name in used_names if make_label_key(name) != make_label_key(UNASSIGNED))
        parents = map_types_to_groups(level, groups, required_types)
        names = [*(parents.get(make_label_key(name), UNASSIGNED) for name in labels.names), *groups]
        labels = levels[level] = labels.rename_categories(names)
    return levels


def _match_role(levels: Sequence[CategoricalLabels], type_names: NameTuple, role: str) -> np.ndarray:
    """Return a mask of the cells whose label at any of `levels` is in the `type_names` of `role`."""
    _require_known_types(type_names, [name for level in levels for name in level.names], f"cell_types.{role}")
    return np.any([level.match_names(type_names) for level in levels], axis=0)


def audit_cancer_neighbors(
    levels: Sequence[CategoricalLabels],
    field_indices: np.ndarray,
    coordinates: np.ndarray,
    roles: TypeRoles,
    settings: AuditSettings,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each ambiguous cell's fraction of cancer cells among neighbours of other types, and its flag.

    The fraction is NaN for other cells and for cells without such neighbours. Types are those of `levels[0]`.
    """
    from scipy.spatial import KDTree

    is_cancer = _match_role(levels, roles.cancer, "cancer")
    is_audited = ~is_cancer & (_match_role(levels, roles.ambiguous, "ambiguous") if roles.ambiguous else True)
    other_type_counts, cancer_counts = np.zeros((2, len(field_indices)), np.int64)

    def count_neighbors(query_cells: np.ndarray, target_cells: np.ndarray) -> np.ndarray:
        tree = KDTree(coordinates[target_cells])
        return tree.query_ball_point(coordinates[query_cells], settings.radius, return_length=True)

    for cells in group_indices_by_label(field_indices, int(field_indices.max()) + 1):
        audited_cells, type_codes = cells[is_audited[cells]], levels[0].codes[cells]
        other_type_counts[audited_cells] = count_neighbors(audited_cells, cells)
        cancer_counts[audited_cells] = count_neighbors(audited_cells, cells[is_cancer[cells]])
        for type_code in np.unique(type_codes[is_audited[cells]]):
            same_type_cells = cells[type_codes == type_code]
            other_type_counts[same_type_cells] -= count_neighbors(same_type_cells, same_type_cells)
    fractions = cancer_counts / np.where(is_audited & (other_type_counts > 0), other_type_counts, np.nan)
    return fractions, 100 * cancer_counts > settings.cancer_percent * other_type_counts
