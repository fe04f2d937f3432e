"""Features of cell proximity: neighbour diversity, distances, mixing and neighbourhoods."""

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key
from conclave_gpu.spatial.catalog import Feature, FeatureFamily
from conclave_gpu.spatial.features.abundance import format_density_name, resolve_population_pairs
from conclave_gpu.spatial.features.neighbors import compute_nearest_distances
from conclave_gpu.spatial.field import RegionTotals, compute_entropies, divide_or_nan, sum_by_population
from conclave_gpu.spatial.populations import CellTypeHierarchy, TypeLevel
from conclave_gpu.spatial.settings import FeatureSettings

_KMEANS_RESTARTS = 10


def make_cell_diversity_family(level: TypeLevel, settings: FeatureSettings) -> FeatureFamily:
    """Return the features of the entropy of each cell's neighbour types, averaged by cell type."""
    column = f"diversity_{level.name}"
    features = [Feature(f"{column}__{name}", "cell_diversity", level.name, name) for name in level.type_names]

    def compute_values(totals: RegionTotals) -> np.ndarray:
        totals.cell_columns[column] = entropies = compute_entropies(
            sum_by_population(totals.get_neighbor_counts(), level.membership), settings.empty_region_diversity
        )
        return totals.compute_means(totals.sum_values(entropies[:, None]), level.membership)

    return FeatureFamily(features, compute_values)


def make_distance_family(types: CellTypeHierarchy, settings: FeatureSettings) -> FeatureFamily:
    """Return the features of the mean distance from a broad type to the field's nearest cell of another."""
    level = types.broad_level
    pair_mask = ~np.eye(len(level.type_names), dtype=bool) | settings.own_type_distances
    features = [
        Feature(
            f"{level.type_names[source]}__distance_to__{level.type_names[target]}",
            feature_type="linear_distance",
            cell_pop_level=level.name,
            cell_pop=level.type_names[source],
            redundant_with=(format_density_name(level.type_names[target], level.name),),
        )
        for source, target in np.argwhere(pair_mask)
    ]

    def compute_values(totals: RegionTotals) -> np.ndarray:
        cells = totals.cells
        points = np.column_stack([cells.x, cells.y])
        distances = np.full((len(points), len(level.type_names)), np.nan)
        for target, leaf_mask in enumerate(level.membership):
            if (is_target := leaf_mask[cells.leaves] > 0).any():
                query_rows = slice(None) if settings.own_type_distances else ~is_target
                distances[query_rows, target] = compute_nearest_distances(
                    points[query_rows], points[is_target]
                )
        return totals.compute_means(totals.sum_values(distances), level.membership)[:, pair_mask]

    return FeatureFamily(features, compute_values)


def make_mixing_family(types: CellTypeHierarchy, settings: FeatureSettings) -> FeatureFamily:
    """Return the mixing scores: neighbours of the other population over neighbours of the same one."""
    pairs = resolve_population_pairs(types, settings, settings.mixing_pairs, "mixing_pairs")
    features = [
        Feature(
            f"{first.name}_{second.name}_mixing_score", "mixing_score", types.broad_level.name, first.name
        )
        for first, second in pairs
    ]
    leaf_masks = {population.name: population.leaf_mask for pair in pairs for population in pair}
    membership = np.array(list(leaf_masks.values()))
    # The population indices of the first and of the second element of each pair.
    i, j = (np.array([list(leaf_masks).index(pair[element].name) for pair in pairs]) for element in range(2))

    def compute_values(totals: RegionTotals) -> np.ndarray:
        neighbor_counts = sum_by_population(
            totals.get_neighbor_counts(is_strict=settings.strict_radius), membership
        )
        sums, counts = np.zeros((2, len(totals.counts), len(membership), len(membership)))
        for index, leaf_mask in enumerate(membership):
            rows = np.flatnonzero(leaf_mask[totals.cells.leaves])
            values = neighbor_counts[rows]
            if settings.mixing == "cell":
                values = divide_or_nan(values, neighbor_counts[rows, index, None])
            sums[:, index], counts[:, index] = (
                array.sum(axis=1) for array in totals.sum_values(values, rows)
            )
        numerator, denominator = {
            "cell": (sums[:, i, j] + sums[:, j, i], counts[:, i, j] + counts[:, j, i]),
            "homogeneous": (sums[:, i, j], sums[:, i, i] + sums[:, j, j]),
            "percent": (sums[:, i, j], sums[:, i, j] + sums[:, i, i]),
        }[settings.mixing]
        sizes = totals.counts @ membership.T
        min_sizes, max_sizes = np.minimum(sizes[:, i], sizes[:, j]), np.maximum(sizes[:, i], sizes[:, j])
        is_balanced = (min_sizes > 0) & (max_sizes <= settings.mixing_max_ratio * min_sizes)
        has_enough_cells = min_sizes + max_sizes >= settings.mixing_min_cells
        return divide_or_nan(numerator, denominator, is_balanced & has_enough_cells)

    return FeatureFamily(features, compute_values)


def compute_neighbor_proportions(totals: RegionTotals) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of typed cells with a typed neighbour, and their float32 neighbour type proportions."""
    settings = totals.settings
    type_counts = sum_by_population(
        totals.get_neighbor_counts(settings.neighbourhood_radius, settings.strict_radius),
        totals.types.main_level.membership,
    )
    neighbor_counts = type_counts.sum(axis=1)
    rows = np.flatnonzero((neighbor_counts > 0) & (totals.cells.leaves != totals.types.unknown_leaf))
    return rows, (type_counts[rows] / neighbor_counts[rows, None]).astype(np.float32)


def fit_best_centers(backend: Backend, points: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    """Return the non-empty centres, largest cluster first, of the lowest-inertia of ten k-means fits."""
    inertias, candidates = [], []
    for restart in range(_KMEANS_RESTARTS):
        restart_seed = derive_library_seed(derive_rng_key(seed, "neighbourhoods", restart))
        centers, labels = fit_kmeans(backend, points, min(n_clusters, len(points)), restart_seed)
        sizes = np.bincount(labels, minlength=len(centers))
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        inertias.append(np.square(points - centers[labels]).sum(dtype=np.float64))
        candidates.append(centers[order])
    return candidates[inertias.index(min(inertias))]


def make_neighborhood_family(
    types: CellTypeHierarchy, centers: np.ndarray, backend: Backend
) -> FeatureFamily:
    """Return the features of each neighbourhood's proportion of the cells that have a neighbourhood."""
    features = [
        Feature(f"cluster_{label}__proportion", "kmeans_cluster", types.main_level.name, cohort_fitted=True)
        for label in range(1, len(centers) + 1)
    ]

    def compute_values(totals: RegionTotals) -> np.ndarray:
        rows, proportions = compute_neighbor_proportions(totals)
        labels = np.zeros(len(totals.cells.x), np.int32)
        labels[rows] = find_nearest_codes(backend, proportions, centers)[0] + 1
        totals.cell_columns["neighbourhood"] = labels
        counts = totals.count_labels(labels, len(centers) + 1)[:, 1:]
        return divide_or_nan(counts, counts.sum(axis=1, keepdims=True))

    return FeatureFamily(features, compute_values)
