import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import median_abs_deviation
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from conclave_gpu import SOM, FlowSOM, InputError
from conclave_gpu.algorithms.som.flowsom import compute_flowsom_labels
from conclave_gpu.algorithms.som.settings import DISTANCES
from conclave_gpu.flowsom import mapping_task

SMALL_SOM_OPTIONS = {"grid": (4, 3), "rlen": 5, "device": "cpu"}


@parametrize_with_checks([SOM((3, 1), rlen=10), FlowSOM(3, grid=(2, 2), rlen=20, algorithm="online")])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.fixture
def table(blobs):
    return pd.DataFrame(blobs()[0], columns=["CD3", "CD4", "CD8", "CD19", "$x_1$"])


@pytest.mark.parametrize("distance", DISTANCES)
def test_predict_uses_fitted_scaling_weights_and_distance(table, distance):
    som = SOM(scale=True, importance={"CD4": 3, "CD8": 0}, distance=distance, **SMALL_SOM_OPTIONS).fit(table)
    new_cells = table[:50] * 1.5 + 1
    scaled = (new_cells - table.mean()) / table.std() * [1, 3, 0, 1, 1]
    distances = cdist(scaled, som.codes_, distance.replace("manhattan", "cityblock"))
    np.testing.assert_array_equal(som.predict(new_cells[new_cells.columns[::-1]]), distances.argmin(axis=1))
    assert som.score(new_cells) == pytest.approx(-distances.min(axis=1).mean(), rel=1e-5)
    np.testing.assert_array_equal(som.labels_, som.predict(table))


@pytest.mark.parametrize(
    ("n_cells", "rlen", "n_maps"), [(50, 800, 1), (200, 1000, 10), (3000, 214, 32), (700_001, 1, 32)]
)
def test_default_rlen_and_n_maps_depend_on_cell_count(blobs, n_cells, rlen, n_maps):
    som = SOM((2, 2)).fit(blobs(n_cells)[0])
    assert (som.rlen_, som.n_maps_, som.n_steps_) == (rlen, n_maps, rlen * n_cells)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": (30, 30)}, "900 nodes needs at least as many cells"),
        ({"grid": (40, 40)}, "up to 1024 nodes"),
        ({"grid": 10}, "grid must be a list of 2 values, each an integer"),
        ({"rlen": 0}, "rlen must be an integer"),
        ({"alpha": (2, 0.1)}, "alpha must be a list of 2 values, each a number"),
        ({"alpha": (0, 0)}, "nothing is learned"),
        ({"radius": (np.nan, 0)}, "radius must be a list of 2 values, each a number"),
        ({"init": True}, "init must be one of"),
        ({"importance": [1, 2]}, "each of the 5 markers"),
        ({"importance": {"cd3": 2}}, "Did you mean 'CD3'"),
        ({"codes": np.zeros((3, 5))}, r"\(100, 5\)"),
        ({"n_clusters": 95}, "up to 90 metaclusters"),
    ],
)
def test_invalid_options_raise_input_error(table, options, message):
    with pytest.raises(InputError, match=message):
        FlowSOM(**options).fit(table)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_non_finite_or_overflowing_values_are_rejected(table, value):
    model = FlowSOM(2, **SMALL_SOM_OPTIONS).fit(table)
    table.iloc[3, 1] = np.float32(value)
    for method in model.predict, model.fit:
        with pytest.raises(ValueError, match=r"NaN|inf"):
            method(table)


def test_recluster_matches_fit_with_same_cluster_count(blobs):
    cells, types = blobs()
    model = FlowSOM(2, **SMALL_SOM_OPTIONS).fit(cells)
    assert set(model.labels_) == {0, 1}
    np.testing.assert_array_equal(
        model.recluster(4).labels_, FlowSOM(4, **SMALL_SOM_OPTIONS).fit_predict(cells)
    )
    assert adjusted_rand_score(types, model.recluster(6, "ward").labels_) > 0.8


def test_outliers_use_training_medians_and_mads(blobs):
    cells, new_cells = blobs(2000)[0], blobs(300)[0] * np.float32(1.1)
    model = FlowSOM(3, **SMALL_SOM_OPTIONS).fit(cells)
    nodes, is_outlier, signs = (
        model.predict_nodes(new_cells),
        model.outliers(new_cells),
        model.marker_outliers(new_cells, mads=3),
    )
    for node in np.unique(nodes):
        training_cells, query_cells, code = (
            cells[model.nodes_ == node],
            new_cells[nodes == node],
            model.codes_[node],
        )
        training_distances, query_distances = (
            np.linalg.norm(values - code, axis=1) for values in (training_cells, query_cells)
        )
        threshold = np.median(training_distances) + 4 * 1.4826 * median_abs_deviation(training_distances)
        np.testing.assert_array_equal(is_outlier[nodes == node], query_distances > threshold)
        scores = (query_cells - np.median(training_cells, axis=0)) / (
            1.4826 * median_abs_deviation(training_cells)
        )
        np.testing.assert_array_equal(signs[nodes == node], np.sign(scores) * (np.abs(scores) > 3))
    assert 0 < is_outlier.mean() < 1
    assert set(signs.ravel()) == {-1, 0, 1}


def test_cell_in_empty_node_is_outlier():
    cells = np.random.default_rng(0).normal(size=(100, 2))
    model = FlowSOM(1, grid=(2, 1), radius=(0, 0), rlen=1, codes=[[0, 0], [50, 50]]).fit(cells)
    assert model.outliers([[0, 0], [50, 50]]).tolist() == [False, True]
    assert np.isnan(model.node_medians_[1]).all()


def test_summarize_matches_pandas(table, monkeypatch):
    monkeypatch.setattr("conclave_gpu.io.array_source.CHUNK_ROWS", 70)
    samples = np.array(["a"] * 5 + ["b"] * 95 + ["c", "d"] * 250)
    model = FlowSOM(4, scale=True, **SMALL_SOM_OPTIONS).fit(table)
    tables = model.summarize(table, samples)
    for level, labels in ("node", model.nodes_), ("metacluster", model.labels_):
        counts = pd.crosstab(samples, labels).rename(columns=f"{level}_{{}}".format)
        np.testing.assert_array_equal(tables[f"{level}_counts"][counts.columns], counts)
        fractions = counts.div(counts.sum(axis=1), axis=0)
        np.testing.assert_allclose(tables[f"{level}_percentages"][counts.columns], 100 * fractions, rtol=1e-6)
        medians = tables[f"{level}_medians"].query("n_cells > 0").filter(like="median_")
        np.testing.assert_allclose(medians, table.groupby([samples, labels]).median(), rtol=1e-6)
    assert tables["node_medians"].query("n_cells == 0").filter(like="median_").isna().all(axis=None)


def test_large_sample_has_exact_counts_and_subsampled_medians(table, monkeypatch):
    model = FlowSOM(4, metaclustering="ward", **SMALL_SOM_OPTIONS).fit(table)
    exact_medians = model.summarize(table)["metacluster_medians"]
    monkeypatch.setattr(mapping_task, "MEDIAN_CELLS", 300)
    subsampled_medians = model.summarize(table)["metacluster_medians"]
    assert subsampled_medians["n_cells"].equals(exact_medians["n_cells"])
    assert 0 < (subsampled_medians - exact_medians).abs().max(axis=None) < 0.3


def test_loaded_model_predicts_identically(table, tmp_path):
    model = FlowSOM(
        4, scale=True, importance=[1.0, 2, 1, 1, 1], distance="manhattan", **SMALL_SOM_OPTIONS
    ).fit(table)
    model.save(tmp_path / "model.json")
    loaded_model, new_cells = FlowSOM.load(tmp_path / "model.json", device="cpu"), table * 1.2
    assert loaded_model.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded_model.codes_, model.codes_)
    for method in "predict", "outliers", "marker_outliers":
        np.testing.assert_array_equal(
            getattr(loaded_model, method)(new_cells), getattr(model, method)(new_cells)
        )
    np.testing.assert_array_equal(
        loaded_model.recluster(3).predict(new_cells), model.recluster(3).predict(new_cells)
    )


def test_save_overwrites_only_model_files(table, tmp_path):
    model, csv_path = FlowSOM(2, **SMALL_SOM_OPTIONS).fit(table), tmp_path / "cells.csv"
    table.to_csv(csv_path)
    for _ in range(2):
        model.save(tmp_path / "model.json")
    with pytest.raises(InputError, match="is not a FlowSOM model"):
        model.save(csv_path)


FORMAT_1_MODEL = {
    "kind": "conclave flowsom model",
    "format": 1,
    "markers": ["CD4"],
    "reading": {"markers": ["CD4"], "transform": "arcsinh", "cofactor": 5.0},
    "som": {"grid": [2, 1], "rlen": 1, "algorithm": "batch", "alpha": [0.05, 0.01], "distance": "euclidean"},
    "metaclustering": {"n_clusters": 2, "method": "ward", "max_clusters": 50},
    "seed": 0,
    "scale": True,
    "importance": None,
    "n_steps": 9,
    "metaclusters": [0, 1],
    "codes": [[-1.0], [1.0]],
    "centre": [2.0],
    "factor": [0.5],
    "counts": [9, 0],
    "medians": [[0.0], [None]],
    "mads": [[0.5], [None]],
    "distance_medians": [0.1, None],
    "distance_mads": [0.1, None],
}


def test_format_1_model_loads_and_applies_its_transform(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(FORMAT_1_MODEL))
    # The decision boundary is at 5 * sinh(2), which is 18.1.
    assert FlowSOM.load(tmp_path).predict(pd.DataFrame({"CD4": [0, 18, 19]})).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"format": 2}, "later release"), ({"codes": [[1]]}, "corrupt"), ({"metaclusters": [0, 9]}, "corrupt")],
)
def test_unsupported_or_corrupt_model_raises_input_error(tmp_path, overrides, message):
    (tmp_path / "model.json").write_text(json.dumps(FORMAT_1_MODEL | overrides))
    with pytest.raises(InputError, match=message):
        FlowSOM.load(tmp_path)


def test_device_input_returns_device_arrays_equal_to_cpu_results(cuda, blobs):
    cells, options = blobs(120)[0], {"grid": (3, 2), "rlen": 1, "scale": True}
    cpu_model = FlowSOM(3, device="cpu", **options).fit(cells)
    values = cuda.asarray(cells)
    gpu_model = FlowSOM(3, **options).fit(values)
    for name in "codes_", "nodes_", "labels_":
        assert not isinstance(getattr(gpu_model, name), np.ndarray)
        np.testing.assert_array_equal(cuda.to_host(getattr(gpu_model, name)), getattr(cpu_model, name))
    for method in "predict", "outliers", "marker_outliers":
        np.testing.assert_array_equal(
            cuda.to_host(getattr(gpu_model, method)(values)), getattr(cpu_model, method)(cells)
        )
    pd.testing.assert_frame_equal(
        gpu_model.summarize(values)["node_medians"], cpu_model.summarize(cells)["node_medians"]
    )


@pytest.mark.parametrize(
    "options", [{"n_clusters": 4}, {"n_clusters": None, "algorithm": "online", "metaclustering": "consensus"}]
)
def test_metaclusters_do_not_mix_separated_populations(cpu, blobs, options):
    cells, types = blobs(2000)
    labels = compute_flowsom_labels(cpu, cells, 0, rlen=10, **options)
    assert (pd.crosstab(labels, types) > 0).sum(axis=1).max() == 1


@pytest.mark.parametrize("metaclustering", ["ward", "consensus"])
@pytest.mark.parametrize(("n_distinct", "n_copies"), [(1, 1), (2, 1), (1, 200), (3, 100), (37, 1)])
def test_flowsom_labels_handles_few_or_duplicate_cells(cpu, blobs, metaclustering, n_distinct, n_copies):
    cells = np.repeat(blobs(n_distinct)[0], n_copies, axis=0)
    labels = compute_flowsom_labels(cpu, cells, 0, n_clusters=4, rlen=20, metaclustering=metaclustering)
    assert (labels.reshape(n_distinct, n_copies) == labels[::n_copies, None]).all()
    assert set(labels) == set(range(labels.max() + 1)) <= set(range(min(n_distinct, 4)))


def test_flowsom_module_does_not_import_slow_libraries():
    script = (
        "import sys, conclave_gpu.algorithms.som.flowsom;"
        "assert not {'scipy.cluster', 'scipy.spatial', 'sklearn', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
