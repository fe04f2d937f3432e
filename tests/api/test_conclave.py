import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from conclave_gpu import Conclave, InputError, PhenoGraph
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, fit_annotated_model, make_cohort_table

# scikit-learn's checks use as few as ten cells.
SMALL_DATA_SETTINGS = {
    "n_neighbours": 3,
    "parameters": {"phenograph": {"n_neighbors": 8, "min_cluster_size": 0}, "flowsom": {"rlen": 20}},
}


@parametrize_with_checks(
    [PhenoGraph(8, min_cluster_size=0, device="cpu"), Conclave(settings=SMALL_DATA_SETTINGS, device="cpu")]
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_loaded_model_predicts_identically(table, tmp_path):
    model = fit_annotated_model(table)
    model.save(tmp_path / "model")
    loaded_model = Conclave.load(tmp_path / "model", device="cpu")
    assert loaded_model.predict_table(table[PANEL]).equals(model.predict_table(table[PANEL]))
    assert (
        loaded_model.types_[loaded_model.predict(table[PANEL], samples=table["sample"])] == table["truth"]
    ).mean() > 0.99
    with pytest.raises(InputError, match="not empty"):
        model.save(tmp_path / "model")


def test_annotations_of_one_method_propagate_to_other_methods(table):
    cells = table[PANEL].set_axis([f"cell {row}" for row in table.index])
    model = Conclave(device="cpu").fit(cells)
    medians = model.cluster_medians("kmeans")
    model.annotate(cells, {"kmeans": np.where(medians["CD45"] > medians["CD45"].mean(), "Immune", "Other")})
    assert model.cells_.index.equals(cells.index)
    is_immune = ~table["truth"].isin(["Tumour", "Stroma"]).to_numpy()
    assert ((model.cells_["cell_type"] == "Immune") == is_immune).mean() > 0.99
    with pytest.raises(InputError, match="got a name for 99"):
        model.annotate(cells, {"kmeans": {99: "T cell"}})


def test_seed_and_markers_from_settings_are_applied(table):
    markers = PANEL[::-2]
    expected = Conclave(sample_size=300, random_state=5, device="cpu").fit(table[markers])
    settings = {"seed": 5, "input": {"markers": markers}}
    model = Conclave(sample_size=np.int64(300), settings=settings, device="cpu").fit(table)
    assert model.clusters_.equals(expected.clusters_) and model.cells_.equals(expected.cells_)
    assert model.predict_table(table).equals(expected.predict_table(table))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input": {"gates": ["CD45>1"]}}, "gates applies to files only"),
        ({"input": {"sample_column": "image"}}, "Pass 'image' as samples"),
        ({"input": {"markers": ["CD45", "CD999"]}}, "lists 'CD999'"),
        ("run/settings.yaml", "must be a dict"),
    ],
)
def test_inapplicable_settings_raise_input_error(table, settings, message):
    with pytest.raises(InputError, match=message):
        Conclave(settings=settings, device="cpu").fit(table[PANEL])


@pytest.mark.parametrize("classifier", ["network", "neighbours"])
@pytest.mark.parametrize("cofactor", [None, 5])
def test_predict_agrees_with_predict_table(monkeypatch, classifier, cofactor):
    monkeypatch.setattr("conclave_gpu.consensus.prediction._MAX_TRANSFORMED_VALUES", 2500)
    table = make_cohort_table(dict.fromkeys("ab", MIXED_TYPE_COUNTS), gain_sigma=0.3)
    model = Conclave(classify=classifier, cofactor=cofactor, device="cpu").fit(
        table[PANEL], samples=table["sample"]
    )
    new_cells = make_cohort_table(
        {sample: {**MIXED_TYPE_COUNTS, "NK": 20} for sample in "cd"}, seed=1, gain_sigma=0.3
    )
    incomplete_cells = new_cells.copy()
    incomplete_cells.loc[::7, "CD8"] = np.nan
    incomplete_cells.loc[5, PANEL] = np.nan
    for cells in new_cells, incomplete_cells, table.query("sample == 'b'"):
        for samples in None, cells["sample"]:
            expected = model.predict_table(cells[PANEL], samples=samples)["cell_type"]
            actual = np.append(model.types_, "Unknown")[model.predict(cells[PANEL], samples=samples)]
            assert actual.tolist() == expected.tolist()


def test_labels_index_types_and_mark_unknown_cells(table, monkeypatch):
    monkeypatch.setattr("conclave_gpu.io.array_source.CHUNK_ROWS", 500)
    table.loc[5, PANEL] = np.nan
    model = Conclave(device="cpu").fit(table[PANEL])
    assert model.labels_.dtype == np.int32 and model.labels_[5] == -1
    assert np.append(model.types_, "Unknown")[model.labels_].tolist() == model.cells_["cell_type"].tolist()
