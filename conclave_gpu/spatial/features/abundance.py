"""Features of cell type abundance per region, and of compartment areas."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from conclave_gpu.spatial.catalog import FULL_FIELD, Feature, FeatureFamily
from conclave_gpu.spatial.field import RegionTotals, compute_entropies, divide_or_nan
from conclave_gpu.spatial.populations import CellTypeHierarchy, Population
from conclave_gpu.spatial.settings import FeatureSettings

_DENSITY_AREA_UNITS = 1000
_MIN_AREA_FRACTION = 0.01


class _DiversityGroup(NamedTuple):
    """The types whose entropy is one feature. `membership` is (types, leaves + 1)."""

    name: str
    level_name: str
    population_name: str
    membership: np.ndarray


def format_density_name(type_name: str, level_name: str) -> str:
    return f"{type_name}__{level_name}_density"


def make_density_family(types: CellTypeHierarchy) -> FeatureFamily:
    """Return the features of cell counts per 1,000 units of area."""
    features = [Feature("all__total_density", "density", FULL_FIELD)] + [
        Feature(format_density_name(name, level.name), "density", level.name, name)
        for level in types.levels
        for name in level.type_names
    ]

    def compute_values(totals: RegionTotals) -> np.ndarray:
        counts = np.column_stack([totals.counts.sum(axis=1), *map(totals.count_types, types.levels)])
        return divide_or_nan(_DENSITY_AREA_UNITS * counts, totals.areas[:, None])

    return FeatureFamily(features, compute_values)


def resolve_population_pairs(
    types: CellTypeHierarchy,
    settings: FeatureSettings,
    name_pairs: Sequence[Sequence[str]],
    setting_name: str,
) -> list[tuple[Population, Population]]:
    """Resolve `name_pairs` of types or groups, omitting pairs in which either has no cells."""
    populations = {
        name: Population(name, "", types.get_leaf_mask(settings.groups.get(name, [name]), setting_name))
        for name in dict.fromkeys(name for pair in name_pairs for name in pair)
    }
    return [
        (populations[first], populations[second])
        for first, second in name_pairs
        if populations[first].leaf_mask.any() and populations[second].leaf_mask.any()
    ]


def make_density_ratio_family(
    types: CellTypeHierarchy, settings: FeatureSettings, denominator_masks: Sequence[np.ndarray]
) -> FeatureFamily:
    """Return the features of log2 density ratios.

    Broad types within the leaf masks `denominator_masks` are sorted last, in that order, so that they
    become the denominators.
    """
    broad_level = types.broad_level
    broad_populations = [
        Population(name, broad_level.name, leaf_mask)
        for name, leaf_mask in zip(broad_level.type_names, broad_level.membership, strict=True)
    ]
    for denominator_mask in denominator_masks:
        broad_populations = [
            population
            for is_denominator in (False, True)
            for population in broad_populations
            if (population.leaf_mask <= denominator_mask).all() == is_denominator
        ]
    pairs = [
        *combinations(broad_populations, 2),
        *resolve_population_pairs(types, settings, settings.ratios, "ratios"),
    ]
    pairs_by_name = {f"{first.name}__{second.name}__ratio": (first, second) for first, second in pairs}
    features = [
        Feature(name, "density_ratio", first.level_name or types.main_level.name, first.name)
        for name, (first, _) in pairs_by_name.items()
    ]
    pair_masks = np.array([[first.leaf_mask, second.leaf_mask] for first, second in pairs_by_name.values()])
    min_density = settings.min_density

    def compute_values(totals: RegionTotals) -> np.ndarray:
        counts = np.einsum("psl,rl->srp", pair_masks, totals.counts)
        densities = divide_or_nan(_DENSITY_AREA_UNITS * counts, totals.areas[:, None])
        numerator, denominator = (
            densities + min_density if settings.add_min_density else np.maximum(densities, min_density)
        )
        return np.log2(divide_or_nan(numerator, denominator, (densities > min_density).any(axis=0)))

    return FeatureFamily(features, compute_values)


def _iter_parent_types(types: CellTypeHierarchy) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each broad type that has several children, with their indices in the main level."""
    for name, leaf_mask in zip(types.broad_level.type_names, types.broad_level.membership, strict=True):
        if len(child_indices := np.flatnonzero(types.main_level.membership @ leaf_mask)) > 1:
            yield name, child_indices


def make_proportion_family(types: CellTypeHierarchy) -> FeatureFamily:
    """Return the features of each type's proportion of its broad type."""
    level, parents = types.main_level, list(_iter_parent_types(types))
    features = [
        Feature(
            f"{level.type_names[index]}__proportion_of__{parent}",
            feature_type="density_proportion",
            cell_pop_level=level.name,
            cell_pop=level.type_names[index],
        )
        for parent, child_indices in parents
        for index in child_indices
    ]

    def compute_values(totals: RegionTotals) -> np.ndarray:
        child_counts = [totals.count_types(level)[:, child_indices] for _, child_indices in parents]
        return np.hstack(
            [divide_or_nan(counts, counts.sum(axis=1, keepdims=True)) for counts in child_counts]
        )

    return FeatureFamily(features, compute_values)


def make_region_diversity_family(types: CellTypeHierarchy, settings: FeatureSettings) -> FeatureFamily:
    """Return the entropy features of the broad types, and of the types within each broad type or group."""
    broad_level, main_level = types.broad_level, types.main_level
    groups = [_DiversityGroup(broad_level.name, broad_level.name, FULL_FIELD, broad_level.membership)]
    groups += [
        _DiversityGroup(name, main_level.name, name, main_level.membership[child_indices])
        for name, child_indices in _iter_parent_types(types)
    ]
    for name, type_names in settings.groups.items():
        is_in_group = main_level.membership @ (1 - types.get_leaf_mask(type_names, f"The group {name}")) == 0
        if is_in_group.sum() > 1 and name not in broad_level.type_names:
            groups.append(_DiversityGroup(name, main_level.name, name, main_level.membership[is_in_group]))
    features = [
        Feature(f"{group.name}_diversity", "region_diversity", group.level_name, group.population_name)
        for group in groups
    ]

    def compute_values(totals: RegionTotals) -> np.ndarray:
        return np.column_stack(
            [
                compute_entropies(totals.counts @ group.membership.T, settings.empty_region_diversity)
                for group in groups
            ]
        )

    return FeatureFamily(features, compute_values)


def make_compartment_area_family(compartments: Sequence[str]) -> FeatureFamily:
    """Return the features of each compartment's fraction of the tissue area, and of their log2 ratios."""
    features = [Feature(f"{name}__proportion", "compartment_area") for name in compartments]
    features += [
        Feature(f"{first}__{second}__log2_ratio", "compartment_area_ratio")
        for first, second in combinations(compartments, 2)
    ]
    first_indices, second_indices = np.triu_indices(len(compartments), 1)

    def compute_values(totals: RegionTotals) -> np.ndarray:
        fractions = divide_or_nan(totals.areas[1:], totals.areas[0])
        numerator, denominator = fractions[first_indices], fractions[second_indices]
        is_valid = np.maximum(numerator, denominator) > _MIN_AREA_FRACTION
        ratios = divide_or_nan(numerator + _MIN_AREA_FRACTION, denominator + _MIN_AREA_FRACTION, is_valid)
        return np.concatenate([fractions, np.log2(ratios)])

    return FeatureFamily(features, compute_values, is_regional=False)
