"""Positivity and automatic names with debris, saturated values, rare types and common markers."""

import numpy as np
import pytest

from conclave_gpu.annotation.naming import MOST_MARKERS_NAME, NO_MARKER_NAME, name_clusters_by_markers
from conclave_gpu.annotation.positivity import compute_cluster_profiles, compute_positivity

MARKERS = ["CD45", "CD3", "CD4", "CD8", "CD20", "CD14", "CD56", "FoxP3", "CD34", "CD38"]
CELL_COUNT_BY_NAME = {
    "CD3+ CD4+": 4000,
    "CD3+ CD8+": 2500,
    "CD20+": 1500,
    "CD14+": 1500,
    "CD56+": 800,
    "CD3+ CD4+ FoxP3+": 300,
}
NAMES = list(CELL_COUNT_BY_NAME)
SIGNAL = 8


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def simulate_cluster(rng, name, cell_count):
    return rng.normal(SIGNAL * np.isin(MARKERS, name.replace("+", "").split()), 1, (cell_count, len(MARKERS)))


@pytest.fixture
def clusters(rng):
    """The cells of each cluster in `NAMES`. All are positive for CD45."""
    return [simulate_cluster(rng, f"CD45 {name}", count) for name, count in CELL_COUNT_BY_NAME.items()]


def compute_profiles(clusters):
    cluster_ids = np.repeat(np.arange(len(clusters)), [len(cells) for cells in clusters])
    return compute_cluster_profiles(np.concatenate(clusters), cluster_ids)


def compute_names(clusters, markers=MARKERS):
    return name_clusters_by_markers(compute_profiles(clusters), markers)


@pytest.mark.parametrize("brightness", [1.5, 5, 1000])
@pytest.mark.parametrize("debris_counts", [[30], [600, 300, 20]])
def test_debris_gets_its_own_name_and_changes_no_other(rng, clusters, brightness, debris_counts):
    debris = [
        (1 + index) * brightness * SIGNAL * rng.uniform(0.5, 1, (count, len(MARKERS)))
        for index, count in enumerate(debris_counts)
    ]
    assert compute_names(clusters + debris) == NAMES + [MOST_MARKERS_NAME] * len(debris)
    np.testing.assert_array_equal(
        compute_positivity(compute_profiles(clusters + debris))[: len(NAMES)] > 0,
        compute_positivity(compute_profiles(clusters)) > 0,
    )


@pytest.mark.parametrize("saturated_value", [40, 65535])
def test_saturated_cluster_erases_no_type(rng, clusters, saturated_value):
    saturated = simulate_cluster(rng, "CD45 CD3 CD4", 25)
    saturated[:, MARKERS.index("FoxP3")] = saturated_value
    assert compute_names([*clusters, saturated]) == [*NAMES, "CD3+ CD4+ FoxP3++"]


@pytest.mark.parametrize("marker", ["FoxP3", "CD3"])
def test_saturated_cells_within_clusters_erase_no_type(clusters, marker):
    for cells in clusters:
        cells[::200, MARKERS.index(marker)] = 65535
    assert compute_names(clusters) == NAMES


def test_far_negative_cluster_makes_no_other_cluster_positive(rng, clusters):
    outliers = simulate_cluster(rng, "CD45 CD14", 40)
    outliers[:, MARKERS.index("CD3")] = -200
    is_positive = compute_positivity(compute_profiles([*clusters, outliers])) > 0
    assert list(is_positive[:, MARKERS.index("CD3")]) == [*("CD3+" in name for name in NAMES), False]


def test_tiny_cluster_is_named_by_its_own_marker(rng, clusters):
    stem_cells = simulate_cluster(rng, "CD34", 3)
    assert compute_names([*clusters, stem_cells]) == [*NAMES, "CD34+"]


def test_marker_of_nearly_all_cells_names_only_clusters_without_another(rng, clusters):
    clusters += [simulate_cluster(rng, "CD45", 300), simulate_cluster(rng, "", 200)]
    assert compute_names(clusters) == [*NAMES, "CD45+", NO_MARKER_NAME]
    assert (compute_positivity(compute_profiles(clusters))[:-1, MARKERS.index("CD45")] > 0).all()


def test_lineage_marker_is_named_although_some_clusters_mix_its_modes(rng):
    positive_fractions = [1, 1, 1, 1, 0, 0, 0.4, 0.4, 0.4, 0.3]
    clusters = [rng.normal(0, 1, (1000, 2)) for _ in positive_fractions]
    for cells, fraction in zip(clusters, positive_fractions, strict=True):
        cells[:, 0] += 5 * (rng.random(len(cells)) < fraction)
    clusters[0][:, 1] += SIGNAL
    assert compute_names(clusters, ["CD3", "CD4"])[:5] == ["CD3+ CD4+", *["CD3+"] * 3, NO_MARKER_NAME]


def test_dim_cluster_is_named_and_slightly_brighter_cluster_is_not(rng):
    clusters = [rng.normal([level, 0], 1, (500, 2)) for level in (0, 0, 4, 20, 25)]
    assert compute_names(clusters, ["CD56", "CD3"]) == [*[NO_MARKER_NAME] * 2, "CD56-/+", *["CD56+"] * 2]


def test_type_with_several_dim_markers_gets_its_own_name(rng, clusters):
    clusters += [simulate_cluster(rng, "CD45", 2000) for _ in range(2)]
    clusters[-1][:, 4:] += 1.4
    *_, negative_name, dim_name = compute_names(clusters)
    assert negative_name == NO_MARKER_NAME and "-/+" in dim_name


def test_clusters_that_split_noise_share_a_name(rng, clusters):
    noise_markers = [f"N{index}" for index in range(100)]
    padded = [np.column_stack([cells, rng.normal(size=(len(cells), 100))]) for cells in clusters]
    halves = [
        cells[sign * cells[:, -1 - index] > 0] for index, cells in enumerate(padded) for sign in (-1, 1)
    ]
    assert compute_names(halves, MARKERS + noise_markers) == list(np.repeat(NAMES, 2))
