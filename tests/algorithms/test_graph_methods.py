import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_blobs
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier

from conclave_gpu import InputError, PhenoGraph
from conclave_gpu.algorithms.graph.phenograph import build_jaccard_graph, run_phenograph
from conclave_gpu.algorithms.graph.umap import compute_membership_strengths, fit_umap, transform_umap
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.algorithms.labels import allocate_even_quotas, relabel_by_size
from conclave_gpu.algorithms.principal_axes import compute_principal_axes
from conclave_gpu.core import rng


def make_cells(n_cells, n_types, cluster_std=1.0):
    cells, types = make_blobs(n_cells, 12, centers=n_types, cluster_std=cluster_std, random_state=0)
    return cells.astype("f4"), types


@pytest.fixture(scope="module")
def digits():
    cells, types = load_digits(return_X_y=True)
    return np.ascontiguousarray(cells, "f4"), types


def test_jaccard_graph_matches_published_definition(cpu):
    cells, k = make_cells(150, 3, cluster_std=5)[0], 7
    neighbor_sets = [set(row) for row in cdist(cells, cells).argsort()[:, 1 : k + 1]]
    directed_weights = np.zeros((150, 150))
    for cell, neighbors in enumerate(neighbor_sets):
        for neighbor in neighbors:
            directed_weights[cell, neighbor] = len(neighbors & neighbor_sets[neighbor]) / len(
                neighbors | neighbor_sets[neighbor]
            )
    graph, actual = build_jaccard_graph(cpu, cpu.build_neighbor_graph(cells, k)[0]), np.zeros((150, 150))
    np.add.at(actual, (graph.sources, graph.targets), graph.weights)
    np.testing.assert_allclose(actual, (directed_weights + directed_weights.T) / 2)


@pytest.mark.parametrize("algorithm", ["louvain", "leiden"])
def test_modularity_matches_networkx_and_is_not_below_its_louvain(cpu, digits, algorithm):
    result = run_phenograph(cpu, digits[0][:900], 0, n_neighbors=10, algorithm=algorithm, min_cluster_size=0)
    graph = nx.Graph()
    graph.add_nodes_from(range(900))
    graph.add_weighted_edges_from(zip(*(array.tolist() for array in result.graph[1:]), strict=True))
    groups = [np.flatnonzero(result.labels == label).tolist() for label in np.unique(result.labels)]
    assert result.modularity == pytest.approx(nx.community.modularity(graph, groups))
    assert (
        result.modularity
        >= nx.community.modularity(graph, nx.community.louvain_communities(graph, seed=0)) - 1e-3
    )


def test_phenograph_recovers_blobs_and_orders_labels_by_size():
    cells, types = make_cells([300, 100, 200], None)
    labels = PhenoGraph(random_state=0, device="cpu").fit_predict(cells)
    assert labels.tolist() == np.array([0, 2, 1])[types].tolist()


def test_small_communities_are_labeled_minus_one():
    cells, types = make_cells([100, 100, 8], None)
    labels = PhenoGraph(5, device="cpu").fit_predict(cells)
    assert (labels[types == 2] == -1).all()


def test_duplicate_cells_form_one_community():
    cells = np.repeat(make_cells(4, 4)[0], 200, axis=0)
    assert np.bincount(PhenoGraph(device="cpu").fit_predict(cells)).tolist() == [200] * 4


def test_too_few_cells_for_n_neighbors_raises_input_error():
    with pytest.raises(InputError, match="n_neighbors=30 requires more than 30 cells"):
        PhenoGraph(device="cpu").fit(make_cells(30, 2)[0])


def test_kmeans_inertia_matches_scikit_learn(cpu, digits):
    cells = digits[0]

    def compute_inertia(seed):
        centers, labels = fit_kmeans(cpu, cells, 20, seed)
        assert (labels == cdist(cells, centers).argmin(axis=1)).all()
        return ((cells - centers[labels]) ** 2).sum()

    baseline = np.mean([KMeans(20, n_init=1, random_state=seed).fit(cells).inertia_ for seed in range(5)])
    # The inertia varies by about 1% between seeds.
    assert np.mean([compute_inertia(seed) for seed in range(5)]) <= 1.01 * baseline


def test_kmeans_recovers_clusters_with_large_offset(cpu):
    cells, types = make_cells(600, 5)
    assert adjusted_rand_score(types, fit_kmeans(cpu, cells + np.float32(1e5), 5, 0)[1]) == 1


def test_umap_preserves_neighborhoods_and_transforms_new_cells(cpu, digits):
    (reference_cells, new_cells), (reference_types, new_types) = (np.split(array, [1300]) for array in digits)
    embedding = fit_umap(cpu, reference_cells, 0)
    # umap-learn reaches 0.985 to 0.99 on these digits, and two principal components 0.83.
    assert trustworthiness(reference_cells, embedding, n_neighbors=10) >= 0.975
    new_embedding = transform_umap(cpu, new_cells, reference_cells, embedding, 0)
    assert KNeighborsClassifier().fit(embedding, reference_types).score(new_embedding, new_types) >= 0.92


def test_membership_strengths_sum_to_log2_n_neighbors():
    distances = np.sort(np.random.default_rng(0).gamma(5, size=(200, 14)))
    weights = compute_membership_strengths(distances**2)
    np.testing.assert_allclose(weights.sum(axis=1), np.log2(15), rtol=1e-4)
    assert (weights[:, 0] == 1).all()


def test_principal_axes_match_scikit_learn(digits):
    _, axes, stds = compute_principal_axes(digits[0], 3)
    pca = PCA(3).fit(digits[0].astype("f8"))
    np.testing.assert_allclose(np.abs(axes), np.abs(pca.components_), atol=1e-6)
    np.testing.assert_allclose(stds**2, pca.explained_variance_ * 1796 / 1797)


def test_random_generator_matches_splitmix64():
    reference_outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert rng.generate_uniform(np.uint64(1234567), 3).tolist() == [
        (bits >> 11) / 2**53 for bits in reference_outputs
    ]


@given(st.lists(st.integers(0, 50), min_size=1, max_size=12), st.integers(0, 400))
def test_quotas_are_even_and_bounded_by_group_sizes(sizes, total):
    sizes = np.array(sizes)
    quotas = allocate_even_quotas(sizes, total)
    assert quotas.sum() == min(total, sizes.sum())
    assert ((quotas == sizes) | ((quotas < sizes) & (quotas >= quotas.max() - 1))).all()


@given(st.lists(st.integers(-1, 6), min_size=1, max_size=40))
def test_relabeling_by_size_preserves_partition(labels):
    renumbered = relabel_by_size(np.array(labels))
    assert len(set(zip(labels, renumbered, strict=True))) == len(set(labels)) == renumbered.max() + 1
    assert (np.diff(np.bincount(renumbered)) <= 0).all()
