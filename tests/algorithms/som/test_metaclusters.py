import shutil
import subprocess
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from bench.algorithms.som_metaclusters import compute_mean_ari, run_r_consensus
from conclave_gpu.algorithms.agglomerative import (
    compute_correlation_distances,
    compute_linkage,
    compute_pairwise_squared_distances,
    cut_linkage,
)
from conclave_gpu.algorithms.som.metaclusters import (
    METACLUSTERING_METHODS,
    MetaclusterSettings,
    compute_code_partitions,
    compute_metaclusters,
    find_elbow,
)
from conclave_gpu.algorithms.som.spanning_tree import (
    build_spanning_tree,
    compute_hop_counts,
    compute_tree_layout,
)
from conclave_gpu.core.errors import InputError

point_sets = st.builds(
    lambda seed, n_points: np.random.default_rng(seed).normal(size=(n_points, 4)),
    st.integers(0, 10**6),
    st.integers(2, 40),
)


@given(point_sets, st.sampled_from(["average", "ward"]))
def test_linkage_cuts_match_scipy(points, method):
    squared_matrix = compute_pairwise_squared_distances(points)
    merges = compute_linkage(
        (squared_matrix if method == "ward" else np.sqrt(squared_matrix))[None], use_ward=method == "ward"
    )
    for n_clusters, expected in zip(
        range(len(points), 0, -1), cut_tree(linkage(points, method)).T, strict=True
    ):
        np.testing.assert_array_equal(cut_linkage(merges, n_clusters)[0], expected)


@given(st.integers(0, 10**6))
def test_linkage_ties_merge_first_pair(seed):
    upper_triangles = np.triu(np.random.default_rng(seed).integers(0, 3, (3, 7, 7)), 1)
    matrices = (
        upper_triangles + upper_triangles.transpose(0, 2, 1)
    ) * 720_720.0  # so that averages are exact
    for distances, merges in zip(matrices, compute_linkage(matrices), strict=True):
        groups = {point: [point] for point in range(7)}
        for merge in merges.tolist():
            heights = {
                (a, b): distances[np.ix_(groups[a], groups[b])].mean() for a, b in combinations(groups, 2)
            }
            parent, child = min(heights, key=heights.get)
            assert merge == [parent, child]
            groups[parent] += groups.pop(child)


@given(point_sets)
def test_correlation_distances_match_scipy(points):
    np.testing.assert_allclose(
        compute_correlation_distances(points), cdist(points, points, "correlation"), atol=1e-12
    )


@pytest.mark.parametrize("method", ["consensus", "correlation"])
def test_consensus_matches_r_within_seed_variation(method):
    check_command = ["Rscript", "-e", "library(ConsensusClusterPlus)"]
    if (
        not shutil.which("Rscript")
        or subprocess.run(check_command, capture_output=True, check=False).returncode
    ):
        pytest.skip("needs R with ConsensusClusterPlus (Debian: r-bioc-consensusclusterplus)")
    codes, cluster_counts = np.random.default_rng(0).gamma(1, size=(40, 6)), range(2, 9)
    r_partitions = run_r_consensus(codes, 8, 4, "pearson" if method == "correlation" else "euclidean")
    actual_partitions = [compute_code_partitions(codes, cluster_counts, method, seed) for seed in range(4)]
    # With four seeds, each mean has an error of about 0.03.
    assert (
        compute_mean_ari(product(actual_partitions, r_partitions))
        >= compute_mean_ari(combinations(r_partitions, 2)) - 0.05
    )


@pytest.mark.parametrize("method", METACLUSTERING_METHODS)
@pytest.mark.parametrize("n_clusters", [1, 2, 4])
def test_small_cluster_counts_recover_populations(blobs, method, n_clusters):
    codes, types = blobs(60, n_types=n_clusters)
    assert (
        adjusted_rand_score(types, compute_metaclusters(codes, MetaclusterSettings(n_clusters, method), 0))
        == 1
    )


@given(point_sets, st.sampled_from(METACLUSTERING_METHODS), st.integers(1, 30))
def test_labels_are_numbered_by_first_occurrence(points, method, n_clusters):
    n_clusters = min(n_clusters, len(points) * 9 // 10)
    labels = compute_metaclusters(points.round(), MetaclusterSettings(n_clusters, method), 0)
    assert list(dict.fromkeys(labels)) == list(range(n_clusters))


@given(st.lists(st.floats(0.01, 100), min_size=5, max_size=30, unique=True))
def test_elbow_minimizes_residuals_of_two_lines(decrements):
    curve = np.cumsum(sorted(decrements))[::-1]
    smoothed, x = curve.copy(), np.arange(len(curve))
    for k in x[1:-1]:
        smoothed[k] = np.dot(smoothed[k - 1 : k + 2], [0.1, 0.8, 0.1])

    def sum_residuals(segment):
        line = np.polyfit(x[segment], smoothed[segment], min(1, len(x[segment]) - 1))
        return np.abs(np.polyval(line, x[segment]) - smoothed[segment]).sum()

    residuals = {
        i: sum_residuals(slice(i - 1)) + sum_residuals(slice(i - 1, None)) for i in range(2, len(curve))
    }
    assert residuals[find_elbow(curve)] == pytest.approx(min(residuals.values()), abs=1e-8)


def test_elbow_is_near_true_cluster_count(blobs):
    codes = blobs(100, 8, n_types=8)[0]
    labels = compute_metaclusters(codes, MetaclusterSettings(None, max_clusters=30), 3)
    assert 8 <= labels.max() + 1 <= 10
    np.testing.assert_array_equal(
        labels, compute_metaclusters(codes, MetaclusterSettings(labels.max() + 1), 3)
    )


def test_n_clusters_above_resample_size_raises_input_error(blobs):
    with pytest.raises(InputError, match="up to 18 metaclusters; got 19"):
        compute_metaclusters(blobs(20)[0], MetaclusterSettings(19), 0)


@given(point_sets)
def test_spanning_tree_matches_scipy(points):
    expected, tree = minimum_spanning_tree(cdist(points, points)), build_spanning_tree(points)
    assert set(map(frozenset, tree.edges)) == set(map(frozenset, zip(*expected.nonzero(), strict=True)))
    assert tree.lengths.sum() == pytest.approx(expected.sum())
    np.testing.assert_array_equal(
        compute_hop_counts(points), shortest_path(expected, directed=False, unweighted=True)
    )


def test_layout_is_collinear_for_path_graph_and_separates_duplicate_codes():
    coordinates = compute_tree_layout(build_spanning_tree(np.arange(10.0)[:, None]))
    # A slight curvature adds almost no energy, so it converges slowly.
    np.testing.assert_allclose(cdist(coordinates, coordinates)[0], np.arange(10), rtol=0.03)
    coordinates = compute_tree_layout(build_spanning_tree(np.zeros((6, 2))))
    assert np.sort(cdist(coordinates, coordinates))[:, 1].min() > 0.5
