"""Every cell-table feature against a brute-force calculation over all pairs of cells."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.stats import entropy
from sklearn.cluster import KMeans

from conclave_gpu.spatial.features.neighbors import compute_voronoi_areas, count_neighbors, make_grid
from conclave_gpu.spatial.features.positivity import fit_threshold
from conclave_gpu.spatial.features.thresholds import compute_column_statistics
from tests.spatial.tissues import BROAD_TYPE_BY_CLUSTER, TYPE_COLUMNS, make_spatial_cohort

SETTINGS = {
    "cell_types": {"cancer": ["Cancer"]},
    "features": {
        "ratios": [["CD8T", "CD4T"]],
        "thresholds": {"PD1": 2.0},
        "marker_ratios": [["Ki67", "PD1"]],
        "marker_floors": {"Ki67": 0.5, "PD1": 1.0},
        "mixing_min_cells": 100,
        "neighbourhoods": 4,
    },
}
TYPE_NAMES = {"cell_cluster": sorted(BROAD_TYPE_BY_CLUSTER), "cell_cluster_broad": ["B", "Cancer", "T"]}


def compute_mean(values):
    values = pd.Series(values, dtype=float).dropna()
    return values.mean() if len(values) >= 5 else np.nan


def compute_entropy(names, is_spacecat):
    counts = np.unique(names[names != "Unknown"], return_counts=True)[1]
    return entropy(counts, base=2) if len(counts) else (0 if is_spacecat else np.nan)


def compute_neighbor_proportions(cells, is_spacecat):
    distances = cdist(cells[["x", "y"]], cells[["x", "y"]])
    is_neighbor = (
        (distances > 0) & (distances < 100)
        if is_spacecat
        else (distances <= 50) & ~np.eye(len(cells), dtype=bool)
    )
    counts = is_neighbor @ (cells.cell_cluster.to_numpy()[:, None] == TYPE_NAMES["cell_cluster"]).astype(int)
    is_valid = counts.any(axis=1) & (cells.cell_cluster != "Unknown").to_numpy()
    return is_valid, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def compute_expected_features(cells, thresholds, centers, is_spacecat):
    """Return the expected features of one field, with SpaceCat's definitions if `is_spacecat`."""
    distances = cdist(cells[["x", "y"]], cells[["x", "y"]])
    is_neighbor = (distances <= 50) & ~np.eye(len(cells), dtype=bool)
    type_masks = {
        name: (cells[level] == name).to_numpy() for level in TYPE_COLUMNS for name in TYPE_NAMES[level]
    }
    names = {level: cells[level].to_numpy(str) for level in TYPE_COLUMNS}
    diversity = {
        level: np.array([compute_entropy(names[level][row], is_spacecat) for row in is_neighbor])
        for level in TYPE_COLUMNS
    }
    positivity = {
        name: (cells[name] >= threshold).where(cells[name].notna()).astype(float)
        for name, threshold in thresholds.items()
    }
    if is_spacecat:
        positivity["Ki67__PD1"] = positivity["Ki67"] * positivity["PD1"]
    log_ratios = np.log2((cells.Ki67 + 0.5) / (cells.PD1.clip(0) + 1)).where(
        (cells.Ki67 >= 0.5) | (cells.PD1 >= 1)
    )
    is_valid, proportions = compute_neighbor_proportions(cells, is_spacecat)
    clusters = cdist(proportions, centers).argmin(axis=1) + 1
    result = {}
    for region in ("all", "cancer_core", "stroma_core"):
        is_in_region = (cells.compartment == region).to_numpy() | (region == "all")
        density = {
            name: 1000 * (is_member & is_in_region).sum() / cells.area[is_in_region].sum()
            for name, is_member in type_masks.items()
        }
        region_values = {"all__total_density": 1000 * is_in_region.sum() / cells.area[is_in_region].sum()}
        for level in TYPE_COLUMNS:
            for name in TYPE_NAMES[level]:
                region_values[f"{name}__{level}_density"] = density[name]
                region_values[f"diversity_{level}__{name}"] = compute_mean(
                    diversity[level][is_in_region & type_masks[name]]
                )
        for first, second in [("B", "T"), ("B", "Cancer"), ("T", "Cancer"), ("CD8T", "CD4T")]:
            numerator, denominator = (
                density[name] + 0.0005 if is_spacecat else max(density[name], 0.0005)
                for name in (first, second)
            )
            region_values[f"{first}__{second}__ratio"] = np.log2(numerator / denominator)
        for child, parent in BROAD_TYPE_BY_CLUSTER.items():
            if parent != "B":
                region_values[f"{child}__proportion_of__{parent}"] = density[child] / density[parent]
                region_values[f"{parent}_diversity"] = compute_entropy(
                    names["cell_cluster"][is_in_region & type_masks[parent]], is_spacecat
                )
        region_values["cell_cluster_broad_diversity"] = compute_entropy(
            names["cell_cluster_broad"][is_in_region], is_spacecat
        )
        for name, is_member in {**type_masks, "all": True}.items():
            region_values |= {
                f"{marker}+__{name}": compute_mean(is_positive[is_member & is_in_region])
                for marker, is_positive in positivity.items()
            }
            region_values[f"Ki67_PD1_ratio__{name}"] = compute_mean(log_ratios[is_member & is_in_region])
            if region == "all" or not is_spacecat:
                for metric in ("area", "eccentricity")[: 1 + name.startswith("Cancer")]:
                    region_values[f"{metric}__{name}"] = compute_mean(cells[metric][is_member & is_in_region])
        if region == "all" or not is_spacecat:
            for first in TYPE_NAMES["cell_cluster_broad"]:
                for second in (
                    second for second in TYPE_NAMES["cell_cluster_broad"] if is_spacecat or second != first
                ):
                    nearest_distances = np.where(distances > 0, distances, np.inf)[
                        type_masks[first] & is_in_region
                    ][:, type_masks[second]].min(axis=1)
                    region_values[f"{first}__distance_to__{second}"] = compute_mean(nearest_distances)
            for first, second in combinations(["Cancer", "B", "T"], 2):
                is_mixing_neighbor = (distances > 0) & (distances < 50) if is_spacecat else is_neighbor
                region_values[f"{first}_{second}_mixing_score"] = compute_mixing_score(
                    is_mixing_neighbor, type_masks[first], type_masks[second], is_in_region, is_spacecat
                )
        for label in range(1, len(centers) + 1):
            region_values[f"cluster_{label}__proportion"] = np.mean(
                clusters[is_valid & is_in_region] == label
            )
        result |= {
            name if region == "all" else f"{name}__{region}": value for name, value in region_values.items()
        }
    fractions = cells.groupby("compartment").area.sum() / cells.area.sum()
    result |= {f"{name}__proportion": value for name, value in fractions.items()}
    result["cancer_core__stroma_core__log2_ratio"] = np.log2(
        (fractions.cancer_core + 0.01) / (fractions.stroma_core + 0.01)
    )
    return pd.Series(result)


def compute_mixing_score(is_neighbor, first, second, is_in_region, is_spacecat):
    sizes = sorted([(first & is_in_region).sum(), (second & is_in_region).sum()])
    if sum(sizes) < 100 or sizes[1] > 5 * sizes[0]:
        return np.nan
    if is_spacecat:
        return is_neighbor[first][:, second].sum() / (
            is_neighbor[first][:, first].sum() + is_neighbor[second][:, second].sum()
        )
    counts = [
        (row[is_other].sum(), row[is_same].sum())
        for is_same, is_other in ((first, second), (second, first))
        for row in is_neighbor[is_same & is_in_region]
    ]
    return np.mean([n_other / n_same for n_other, n_same in counts if n_same])


@pytest.mark.parametrize("preset", ["protocol", "spacecat"])
def test_every_feature_equals_brute_force(features, preset):
    cells, is_spacecat = make_spatial_cohort(), preset == "spacecat"
    actual = features(cells, "--preset", preset, settings=SETTINGS)
    thresholds = {"Ki67": cells.Ki67.median() + cells.Ki67.std(ddof=0), "PD1": 2}
    if not is_spacecat:
        thresholds["Ki67"] = fit_threshold(cells.Ki67.to_numpy(np.float32)).value
    centers = pd.read_csv(features.output_directory / "neighbourhoods.csv", index_col=0)
    centers = centers[[f"{name}_share" for name in TYPE_NAMES["cell_cluster"]]].to_numpy()
    fields = dict(list(cells.groupby("fov")))
    expected = pd.DataFrame(
        {
            fov: compute_expected_features(field_cells, thresholds, centers, is_spacecat)
            for fov, field_cells in fields.items()
        }
    )
    assert sorted(actual.index) == sorted(expected.index)
    assert expected.filter(like="mixing", axis=0).notna().any(axis=None)
    np.testing.assert_allclose(actual.loc[expected.index], expected, rtol=1e-9, atol=1e-12)
    neighborhoods = [
        compute_neighbor_proportions(field_cells, is_spacecat) for field_cells in fields.values()
    ]
    points = np.concatenate([proportions[is_valid] for is_valid, proportions in neighborhoods])
    inertia = (cdist(points, centers).min(axis=1) ** 2).sum()
    # Either implementation may converge to a slightly worse local optimum.
    assert inertia < 1.02 * KMeans(4, n_init=10, random_state=0).fit(points).inertia_


@pytest.mark.parametrize(("preset", "expected"), [("spacecat", 21), ("protocol", 20)])
def test_density_ratio_with_zero_denominator_uses_min_density(features, preset, expected):
    cells = pd.DataFrame(
        {"fov": ["a"] * 10 + ["b"], "x": range(11), "y": 0, "cell_type": [*"A" * 10, "B"], "area": 1e5}
    )
    assert features(cells, "--preset", preset).loc["A__B__ratio", "a"] == pytest.approx(np.log2(expected))


@pytest.mark.parametrize(("variant", "expected"), [("homogeneous", 1), ("percent", 4 / 6), ("cell", 2)])
def test_mixing_score_of_four_mutual_neighbors(features, variant, expected):
    cells = pd.DataFrame({"x": [0, 0, 9, 9], "y": [0, 9, 0, 9], "cell_type": [*"AABB"]})
    actual = features(
        cells, "--preset", "spacecat", "--set", "mixing_min_cells=0", "--set", f"mixing={variant}"
    )
    assert actual.loc["A_B_mixing_score"].item() == pytest.approx(expected)


@given(
    arrays(np.int64, st.tuples(st.integers(1, 60), st.just(2)), elements=st.integers(-12, 12)), st.booleans()
)
def test_grid_neighbor_counts_equal_brute_force(coordinates, is_strict):
    x, y = coordinates.T * 10.0 + 1e6
    leaves, distances = np.arange(len(x), dtype=np.int32) % 3, cdist(coordinates, coordinates)
    is_neighbor = (
        (distances > 0) & (distances < 5) if is_strict else (distances <= 5) & ~np.eye(len(x), dtype=bool)
    )
    actual = count_neighbors(make_grid(x, y, 50), leaves, 3, 50, is_strict)
    np.testing.assert_array_equal(actual, is_neighbor @ np.eye(3)[leaves])


def test_voronoi_areas_sum_to_area_within_radius():
    points = np.random.default_rng(0).uniform(0, 500, (200, 2))
    points[:5] = points[5:10]
    pixels = np.mgrid[-25:526, -25:526].reshape(2, -1).T
    # Both the rays and the pixels approximate the boundary.
    assert compute_voronoi_areas(*points.T, 25).sum() == pytest.approx(
        (KDTree(points).query(pixels)[0] <= 25).sum(), rel=0.005
    )


@given(
    arrays(np.float32, (25, 2), elements=st.floats(-1e6, 1e6, width=32) | st.just(np.nan)), st.integers(0, 25)
)
def test_streaming_median_is_exact(values, split_index):
    statistics = compute_column_statistics(lambda: (values[:split_index], values[split_index:]), 2)
    table = pd.DataFrame(values, dtype=float)
    np.testing.assert_array_equal(statistics.median, table.median())
    np.testing.assert_allclose(statistics.std, table.std(ddof=0), atol=1e-6)
