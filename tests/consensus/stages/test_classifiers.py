import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.svm import SVC

from conclave_gpu import Conclave
from conclave_gpu.algorithms.graph.umap import fit_umap, transform_umap
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.classify import TemplateClassifier
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.consensus.stages.template import Template
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key
from conclave_gpu.evaluation.dummy import simulate_dummy_cells
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    fit_annotated_model,
    get_correct_mask,
    make_cohort_table,
    write_true_annotations,
)

CPU = select_backend("cpu")
DATASET = simulate_dummy_cells("dummy25", 3400, overlap=0.25)
TEMPLATE_CELLS, QUERY_CELLS = DATASET.values[:600], DATASET.values[600:]
TEMPLATE_LABELS = np.column_stack([DATASET.truth, DATASET.truth % 2, DATASET.truth * 0 + 3, DATASET.truth])[
    :600
]
SMALL_FOREST = {"parameters": {"forest": {"n_estimators": 20}}}


def classify_cells(name, cells=QUERY_CELLS, backend=CPU):
    settings = Settings.build(SMALL_FOREST, {"classify": name, "safeguards": False})
    identity_normalizer = Normalizer("none", np.empty(0), np.empty(0))
    return TemplateClassifier(
        backend, identity_normalizer, Template(TEMPLATE_CELLS, TEMPLATE_LABELS, np.inf, np.inf), 15, settings
    )(cells)


@pytest.mark.parametrize(
    ("name", "reference_model"),
    [
        ("neighbours", KNeighborsClassifier(25)),
        ("forest", RandomForestClassifier(20, random_state=derive_library_seed(derive_rng_key(0, "forest")))),
        ("svm", SVC()),
        ("lda", LinearDiscriminantAnalysis()),
    ],
)
def test_classifier_matches_sklearn(name, reference_model):
    labels = classify_cells(name)
    for column in 0, 1, 3:
        expected = reference_model.fit(TEMPLATE_CELLS.astype("f8"), TEMPLATE_LABELS[:, column]).predict(
            QUERY_CELLS
        )
        np.testing.assert_array_equal(labels.types[:, column], expected)
    assert (labels.types[:, 2] == 3).all()
    neighbor_indices = (
        NearestNeighbors(n_neighbors=25).fit(TEMPLATE_CELLS.astype("f8")).kneighbors(QUERY_CELLS)[1]
    )
    expected_fractions = (TEMPLATE_LABELS[neighbor_indices, 0] == labels.types[:, :1]).mean(axis=1)
    np.testing.assert_allclose(labels.neighbour_share, expected_fractions, rtol=1e-6)


def test_umap_vote_uses_25_neighbors_in_three_dimensions():
    embedding = fit_umap(CPU, TEMPLATE_CELLS, 0, n_components=3)
    coordinates = transform_umap(CPU, QUERY_CELLS, TEMPLATE_CELLS, embedding, 0)
    labels = classify_cells("umap_vote")
    reference_model = KNeighborsClassifier(25).fit(embedding, TEMPLATE_LABELS[:, 0])
    np.testing.assert_array_equal(labels.types[:, 0], reference_model.predict(coordinates))
    np.testing.assert_allclose(
        labels.confidence, reference_model.predict_proba(coordinates).max(axis=1), rtol=1e-6
    )


@pytest.mark.parametrize("name", ["forest", "svm", "lda"])
def test_labels_are_independent_of_threads_and_chunks(name):
    all_labels = classify_cells(name)
    chunk_labels = classify_cells(name, QUERY_CELLS[777:], select_backend("cpu", 1))
    np.testing.assert_array_equal(all_labels.types[777:], chunk_labels.types)


@pytest.mark.parametrize("name", ["umap_vote", "forest", "svm", "lda"])
def test_classifier_applies_safeguards_and_is_stored_as_arrays(name, tmp_path):
    table = make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS})
    table.loc[table["sample"] == "b", "Ki67"] = np.nan
    model = fit_annotated_model(table, classify=name, settings=SMALL_FOREST)
    assert get_correct_mask(model, table).groupby(table["sample"]).mean().min() > 0.98
    assert ((model.cells_["flag"] == "missing_markers") == (table["sample"] == "b")).all()
    assert (model.cells_["kmeans_type"].astype(str) == table["truth"]).mean() > 0.98
    assert model.qc_["samples"][["disagreement_pct", "mean_confidence", "jsd"]].notna().all(axis=None)
    model.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["arrays.npz", "model.json"]
    loaded_model = Conclave.load(tmp_path)
    predictions = loaded_model.predict_table(table[PANEL], samples=table["sample"])
    pd.testing.assert_frame_equal(predictions, model.cells_[predictions.columns])
    assert (loaded_model.predict(table.loc[:20, PANEL].assign(Ki67=60.0)) == -1).all()
    assert (loaded_model.predict(table.loc[:20, PANEL].assign(Ki67=np.nan)) == model.labels_[:21]).all()


@pytest.mark.parametrize("name", ["umap_vote", "svm"])
def test_cuda_without_rapids_matches_cpu_labels(cuda, name):
    options = {"preset": "paper", "methods": ["kmeans"], "reduce": "pca", "classify": name}
    options["settings"] = {"parameters": {"kmeans": {"n_clusters": 6}}}
    cells = make_cohort_table({"a": dict.fromkeys(MIXED_TYPE_COUNTS, 30)})[PANEL]
    gpu_model, cpu_model = (Conclave(device=device, **options).fit(cells) for device in ("cuda", "cpu"))
    pd.testing.assert_frame_equal(gpu_model.cells_, cpu_model.cells_)


def test_paper_preset_clusters_labels_and_applies_from_cli(conclave, tmp_path):
    table, run_directory = (
        make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS}),
        tmp_path / "run",
    )
    table.drop(columns="truth").to_parquet(tmp_path / "in.parquet")
    conclave(
        "cluster", tmp_path / "in.parquet", "--out", run_directory, "--preset", "paper", "--sample-size", 800
    )
    write_true_annotations(run_directory, table["truth"])
    conclave("label", run_directory)
    conclave("apply", run_directory, tmp_path / "in.parquet", "--out", tmp_path / "applied")
    cells = pd.read_parquet(run_directory / "cells.parquet")
    stages = json.loads((run_directory / "run.json").read_text())["stages"]
    assert (cells["cell_type"] == table["truth"]).mean() > 0.98
    assert cells["confidence"].equals(cells["neighbour_share"])
    assert cells.equals(pd.read_parquet(tmp_path / "applied" / "cells.parquet"))
    assert "online_som" in stages["flowsom"]["implementation"]
    assert "layout" in stages["vote"]["implementation"].keys() & stages["classify"]["implementation"].keys()


def test_svm_rejects_template_above_cell_limit(monkeypatch):
    from conclave_gpu.consensus.stages.classifiers import CLASSIFIERS

    monkeypatch.setitem(CLASSIFIERS, "svm", replace(CLASSIFIERS["svm"], max_cells=550))
    with pytest.raises(ValueError, match=r"up to 550 cells.*template_size"):
        fit_annotated_model(make_cohort_table({"a": MIXED_TYPE_COUNTS}), classify="svm")
