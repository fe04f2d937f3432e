import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, trustworthiness
from threadpoolctl import threadpool_limits

from conclave_gpu import Conclave, InputError
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.reduce import reduce_cells
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key
from conclave_gpu.evaluation.dummy import simulate_dummy_cells
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    fit_annotated_model,
    get_correct_mask,
    make_cohort_table,
)

CELLS = simulate_dummy_cells("dummy25", 300, overlap=0.02).values


def run_reduction(name, cells=CELLS, **parameters):
    settings = Settings.build({"reduce": name, "parameters": {name: parameters}})
    return reduce_cells(select_backend("cpu"), cells, settings)


def test_pca_matches_sklearn_up_to_sign():
    actual, expected = run_reduction("pca"), PCA(15).fit_transform(CELLS.astype("f8"))
    np.testing.assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=1e-5)
    assert run_reduction("pca", CELLS[:, :6]).shape == (300, 6)


def test_tsne_matches_sklearn():
    reference_model = TSNE(3, max_iter=300, random_state=derive_library_seed(derive_rng_key(0, "tsne")))
    with threadpool_limits(1):
        expected = reference_model.fit_transform(CELLS[:120])
    np.testing.assert_array_equal(run_reduction("tsne", CELLS[:120], max_iter=300), expected)


def test_pacmap_matches_library():
    pacmap = pytest.importorskip("pacmap")
    with threadpool_limits(1):
        reference_model = pacmap.PaCMAP(15, random_state=derive_library_seed(derive_rng_key(0, "pacmap")))
        expected = reference_model.fit_transform(CELLS.copy())
    np.testing.assert_array_equal(run_reduction("pacmap"), expected)


def test_missing_library_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("conclave_gpu.core.extras.find_spec", lambda name: None)
    with pytest.raises(InputError, match="the extra pacmap"):
        Conclave(reduce="pacmap").fit(CELLS)


def test_umap_preserves_neighbors_in_15_dimensions():
    embedding = run_reduction("umap")
    assert embedding.shape == (300, 15)
    assert trustworthiness(CELLS, embedding, n_neighbors=15) > 0.93


@pytest.mark.parametrize("name", ["pca", "umap"])
def test_clusterers_receive_reduced_cells_and_template_keeps_markers(name):
    class AlternatingClusterer:
        def fit_predict(self, cells):
            assert cells.shape == (600, 5)
            return np.arange(600) % 2

    table, settings = make_cohort_table({"a": MIXED_TYPE_COUNTS}), {"parameters": {name: {"n_components": 5}}}
    model = fit_annotated_model(
        table, methods=["phenograph", "kmeans", AlternatingClusterer()], reduce=name, settings=settings
    )
    assert model.model_.template.values.shape[1] == len(PANEL)
    assert get_correct_mask(model, table).mean() > 0.98
