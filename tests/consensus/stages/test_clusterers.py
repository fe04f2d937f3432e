import json
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from conclave_gpu import Conclave, InputError
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.clustering import validate_method_settings
from conclave_gpu.consensus.settings import Settings, assign_method_names
from conclave_gpu.consensus.stages.cluster import Clusterings
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table

CPU = select_backend("cpu")
TABLE = make_cohort_table({"a": MIXED_TYPE_COUNTS})
CELLS = np.ascontiguousarray(TABLE[PANEL].to_numpy()[:300])


def compute_clusters(method, cells=CELLS, **parameters):
    name = Settings.build({"methods": [method]}).methods[0]
    settings = Settings.build({"methods": [method], "seed": 7, "parameters": {name: parameters}})
    validate_method_settings(settings)
    return Clusterings(CPU, cells, settings)[name]


@pytest.fixture
def input_path(tmp_path):
    TABLE.drop(columns="truth").to_parquet(tmp_path / "cells.parquet")
    return tmp_path / "cells.parquet"


@pytest.mark.parametrize(
    ("name", "estimator_class", "parameters"),
    [
        ("meanshift", cluster.MeanShift, {"bandwidth": 5, "bin_seeding": True}),
        ("minibatch_kmeans", cluster.MiniBatchKMeans, {"n_clusters": 9}),
        ("agglomerative", cluster.AgglomerativeClustering, {"n_clusters": 9}),
        ("birch", cluster.Birch, {"n_clusters": 9}),
        ("spectral", cluster.SpectralClustering, {"n_clusters": 9, "gamma": 0.05}),
        ("dbscan", cluster.DBSCAN, {"eps": 4.5}),
        ("affinity_propagation", cluster.AffinityPropagation, {}),
        ("sklearn.mixture.GaussianMixture", GaussianMixture, {"n_components": 9}),
    ],
)
def test_library_clusterer_matches_sklearn(name, estimator_class, parameters):
    estimator = estimator_class(**parameters)
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=derive_library_seed(derive_rng_key(7, estimator_class.__name__)))
    expected = estimator.fit_predict(CELLS)
    assert expected.max() > 2
    assert adjusted_rand_score(expected, compute_clusters(name, **parameters)) == 1


def test_n_clusters_defaults_to_phenograph_cluster_count():
    cluster_count, default_estimator = compute_clusters("phenograph").max() + 1, cluster.KMeans()
    assert cluster_count == 6
    for method in "birch", "sklearn.cluster:KMeans", cluster.KMeans, default_estimator:
        assert compute_clusters(method).max() + 1 == cluster_count
    assert default_estimator.get_params() == cluster.KMeans().get_params()
    assert not hasattr(default_estimator, "labels_")
    assert (
        compute_clusters(cluster.KMeans(4)).max()
        == compute_clusters(default_estimator, n_clusters=4).max()
        == 3
    )


def test_estimator_is_seeded_unless_random_state_is_set():
    np.testing.assert_array_equal(compute_clusters(cluster.KMeans(20)), compute_clusters(cluster.KMeans(20)))
    seeded_estimator = cluster.KMeans(20, random_state=5)
    assert adjusted_rand_score(compute_clusters(seeded_estimator), seeded_estimator.fit_predict(CELLS)) == 1


def test_noise_points_are_assigned_to_nearest_cluster():
    dbscan_labels = cluster.DBSCAN(2.5).fit_predict(CELLS)
    labels = compute_clusters("dbscan", eps=2.5)
    assert dbscan_labels.min() == -1
    assert adjusted_rand_score(TABLE["truth"][:300], labels) > 0.98


class FakeClusterer:
    def __init__(self, compute_labels):
        self.compute_labels = compute_labels

    def fit(self, cells):
        self.labels_ = self.compute_labels(cells)


@pytest.mark.parametrize(
    ("compute_labels", "expected_message"),
    [
        (lambda cells: 1 / 0, "failed with ZeroDivisionError"),
        (lambda cells: cells[:, 0], "integer label"),
        (lambda cells: [0, 1], "integer label"),
        (lambda cells: [-1] * len(cells), "found no cluster"),
        (lambda cells: np.arange(len(cells)), "up to 1,024"),
    ],
)
def test_failing_clusterer_raises_input_error(compute_labels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Conclave(methods=["phenograph", "kmeans", FakeClusterer(compute_labels)]).fit(
            np.tile(TABLE[PANEL], (2, 1))
        )


def test_estimators_get_unique_names_and_are_not_serialized(tmp_path):
    methods = ["kmeans", cluster.KMeans(), cluster.KMeans(9), ("Ward", cluster.AgglomerativeClustering())]
    model = Conclave(methods=methods, min_votes=3).fit(TABLE[PANEL])
    names = ["kmeans", "sklearn_kmeans", "sklearn_kmeans_2", "ward"]
    assert list(model.cells_.filter(like="_type")) == ["cell_type", *(f"{name}_type" for name in names)]
    model.save(tmp_path)
    np.testing.assert_array_equal(Conclave.load(tmp_path).predict(TABLE[PANEL]), model.labels_)


@given(st.lists(st.text().map(lambda text: f"{text.replace('=', '')}.x"), min_size=1, max_size=6))
def test_import_paths_get_unique_ascii_identifiers(paths):
    names, _ = assign_method_names(paths * 2, {})
    assert len(set(names)) == len(names)
    assert all(name.isascii() and name.isidentifier() for name in Settings(methods=names).methods)


def test_stored_run_does_not_import_clusterer_modules(conclave, input_path, tmp_path, monkeypatch):
    (tmp_path / "lab_methods.py").write_text("from sklearn.cluster import KMeans as Custom\n")
    monkeypatch.syspath_prepend(tmp_path)
    run_directory = tmp_path / "run"
    method_options = ("--methods", "phenograph,lab_methods.Custom")
    conclave(
        "run", input_path, "--out", run_directory, *method_options, "--set", "lab_methods.Custom.tol=1e-3"
    )
    stored_settings = json.loads((run_directory / "run.json").read_text())["settings"]
    assert stored_settings["parameters"]["labmethods_custom"] == {"tol": 0.001}
    assert (run_directory / "annotations" / "annotation_template_labmethods_custom.csv").exists()
    del sys.modules["lab_methods"]
    conclave("label", run_directory)
    conclave("apply", run_directory, input_path, "--out", tmp_path / "applied")
    Conclave.load(run_directory).predict(TABLE[PANEL])
    assert "lab_methods" not in sys.modules
    conclave("run", input_path, "--out", tmp_path / "rerun", "--config", run_directory / "settings.yaml")
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(tmp_path / name / "cells.parquet") for name in ("run", "rerun"))
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--methods kmean", "Did you mean 'kmeans'"),
        ("--methods sklearn.cluster.Absent", "cannot be imported"),
        ("--methods math.sqrt", "not a class with fit_predict"),
        ("--methods cell=sklearn.cluster.Birch", "cannot be a method's name"),
        ("--methods a/b=sklearn.cluster.Birch", "cannot be a method's name"),
        ("--methods pca=sklearn.cluster.Birch", "built-in"),
        ("--methods birch --set birch.treshold=1", "Did you mean 'threshold'"),
        ("--methods birch --set birch.threshold=-1", "'threshold' parameter"),
        ("--methods agglomerative --set agglomerative.metric=cosine", "agglomerative failed"),
        ("--methods depeche --set depeche.penalty=high", "must be a number from 0 to 10,000, or null"),
        ("--set kmeans.n_clusters=true", "must be an integer"),
        ("--classify forest --set forest.n_estimators=0", "from 1 to 5,000"),
        ("--set svm.C=.nan", "svm.C must be a number from"),
        ("--set forrest.n_estimators=5", "Did you mean 'forest'"),
        ("--set clusterers=3", "clusterers must be a mapping"),
        ("--set methods=3", "methods takes"),
        ("--set reduce=[1]", "reduce must be a name"),
        ("--reduce tsne --set tsne.n_components=15", "from 2 to 3"),
        ("--classify knn", "classify must be one of"),
        ("--set relabel=svm", "relabel must be one of"),
        ("--min-votes 4", "only 3 methods"),
    ],
)
def test_invalid_options_are_reported_without_creating_output(
    conclave, input_path, tmp_path, options, expected_message
):
    assert (
        expected_message
        in conclave("run", input_path, "--out", tmp_path / "run", *options.split(), status=2).output
    )
    assert not (tmp_path / "run").exists()


class AffinityPropagationSubclass(cluster.AffinityPropagation):
    pass


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"methods": ["kmeans", "spectral"]}, "10,000"),
        ({"methods": ["sklearn.cluster.MeanShift"], "sample_size": 20_001}, "20,000"),
        ({"methods": [AffinityPropagationSubclass()]}, "10,000"),
        ({"reduce": "tsne", "sampling": "none"}, "100,000"),
        ({"classify": "svm", "sampling": "none", "settings": {"template_size": 60_000}}, "50,000"),
    ],
)
def test_quadratic_method_is_rejected_before_subsampling(options, limit, monkeypatch):
    monkeypatch.delattr("conclave_gpu.streaming.cohort.Cohort.subsample_cells")
    with pytest.raises(InputError, match=f"takes up to {limit} cells"):
        Conclave(**options).fit(np.ones((100_001, 2), "f4"))
