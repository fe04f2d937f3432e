"""The default classifier in end-to-end fits: labels, settings and stored arrays."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from conclave_gpu import Conclave, InputError
from conclave_gpu.backends import select_backend
from conclave_gpu.backends.labeler import CellBatch, Flag, Network
from conclave_gpu.consensus.model import make_labeler_parameters
from conclave_gpu.consensus.stages.network import TrainingSet, select_training_set, train_network
from conclave_gpu.consensus.stages.normalize import NORMALIZATIONS
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    fit_annotated_model,
    get_correct_mask,
    make_cohort_table,
)

CPU = select_backend("cpu")
TABLE = make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS}, gain_sigma=0.1)


@pytest.fixture(scope="module")
def fitted_model():
    return fit_annotated_model(TABLE)


@pytest.fixture(scope="module")
def saved_directory(fitted_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    fitted_model.save(directory)
    return directory


def compute_logits(network, features):
    """Return the float64 logits of `network` for `features`, with shape (heads, cells, outputs)."""
    inputs = features.astype("f8") - network.origin
    hidden = np.maximum(inputs @ network.hidden_weights + network.hidden_bias, 0)
    return hidden @ network.output_weights.transpose(0, 2, 1) + network.output_bias[:, None]


def test_typical_unanimous_cell_has_confidence_near_0_9(fitted_model):
    assert get_correct_mask(fitted_model, TABLE).all()
    assert fitted_model.cells_["confidence"].median() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("options", "has_network"),
    [({}, True), ({"classify": "neighbours"}, False), ({"preset": "paper"}, False)],
)
def test_only_the_default_classifier_has_a_network(options, has_network):
    model = Conclave(device="cpu", **options).fit(TABLE[PANEL][:300]).model_
    assert (model.network is not None) == has_network


def test_weights_are_independent_of_thread_count():
    serial_network, parallel_network = (
        fit_annotated_model(TABLE, n_jobs=thread_count).model_.network for thread_count in (1, 2)
    )
    assert [array.tobytes() for array in serial_network] == [array.tobytes() for array in parallel_network]


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_labeler_parameters_reproduce_the_normalizer(normalize):
    table = TABLE.assign(CD3=TABLE["CD3"].where(TABLE.index % 9 > 0, 0))
    model = fit_annotated_model(table, normalize=normalize).model_
    values = np.ascontiguousarray(table[PANEL], "f4")
    values[::50, 1:3] = -30, 400  # beyond every clipping bound
    samples = (table["sample"] == "b").to_numpy("i4")
    labeler = CPU.create_labeler(make_labeler_parameters(model, model.normalizer))
    labels, _ = labeler.label_batch(CellBatch(values, np.arange(2, dtype="i4"), samples, None, 0, None))
    features = model.normalizer.compute_features(CPU, model.normalizer.standardize(CPU, values, samples))
    logits = compute_logits(model.network, features)
    np.testing.assert_array_equal(labels.types[1:], model.network.type_codes[logits[1:].argmax(axis=2)])
    expected_probability = 1 / np.exp(logits[0] - logits[0].max(axis=1, keepdims=True)).sum(axis=1)
    np.testing.assert_allclose(labels.neighbour_share, expected_probability, atol=1e-4)  # rounded to 2**-15
    assert (labels.flags == Flag.NONE).mean() > 0.8


@pytest.mark.parametrize(("factor", "offset"), [(1e12, 0), (1, 1e5), (1e-9, 0)])
def test_unnormalized_values_of_any_magnitude_are_labeled(factor, offset):
    table = TABLE.assign(**TABLE[PANEL] * factor + offset)
    model = fit_annotated_model(table, normalize="none")
    assert get_correct_mask(model, table).mean() >= 0.99
    assert model.cells_["confidence"].median() == pytest.approx(0.9, abs=0.02)


def test_single_type_labels_every_cell():
    cells = fit_annotated_model(TABLE.assign(truth="T cell")).cells_
    # The prototypes cover a high quantile of the training cells, so the most extreme cell may be outside.
    is_novel = cells["flag"] == "unlike_template"
    assert is_novel.sum() <= 1
    assert set(cells["cell_type"][~is_novel]) == {"T cell"}
    assert (cells["neighbour_share"] == 1).all()


def test_consensus_of_single_method_equals_its_labels():
    model = fit_annotated_model(TABLE, methods=["kmeans"])
    assert get_correct_mask(model, TABLE).all()
    assert (model.cells_["kmeans_type"].astype(str) == TABLE["truth"]).all()


def test_tiny_training_set_generalizes():
    model = fit_annotated_model(
        make_cohort_table({"a": {"Tumour": 20, "Stroma": 20}}), methods=["kmeans"], normalize="none"
    )
    new_table = make_cohort_table({"a": {"Tumour": 200, "Stroma": 200}}, seed=1)
    assert (
        model.predict_table(new_table[PANEL])["cell_type"].astype(str) == new_table["truth"]
    ).mean() >= 0.98


def test_without_safeguards_confidence_is_the_probability_and_no_cell_is_novel():
    model = fit_annotated_model(TABLE, settings={"safeguards": False})
    cells = model.predict_table(TABLE[PANEL].assign(Ki67=60.0), samples=TABLE["sample"])
    assert "Unknown" not in set(cells["cell_type"])
    np.testing.assert_allclose(cells["confidence"], cells["neighbour_share"], atol=2**-15)


def test_rare_type_that_differs_in_one_marker_is_learned():
    rng = np.random.default_rng(0)
    centers = (rng.random((12, 30)) < 0.25).astype("f4")
    centers[11] = centers[0]
    centers[11, 0] = 1 - centers[0, 0]
    labels, new_labels = np.repeat(np.arange(12), [1800] * 11 + [10]), np.arange(2400) % 12
    features, new_features = (rng.normal(centers[codes], 0.13).astype("f4") for codes in (labels, new_labels))
    network = train_network(TrainingSet(features, np.column_stack([labels] * 2), np.arange(12), 0), seed=0)
    is_correct = compute_logits(network, new_features)[0].argmax(axis=1) == new_labels
    assert is_correct[new_labels == 11].mean() >= 0.9
    assert is_correct[new_labels != 11].mean() >= 0.995


def test_method_head_predicts_only_types_annotated_for_that_method():
    model = fit_annotated_model(
        TABLE,
        rename=lambda method, names: names.replace("Stroma", "Pericyte") if method == "kmeans" else names,
    )
    values = pd.DataFrame(np.random.default_rng(0).normal(0, 100, (2000, len(PANEL))), columns=PANEL)
    cells = model.predict_table(values)
    assert "Pericyte" in set(cells["kmeans_type"]) - {*cells["cell_type"], *cells["flowsom_type"]}
    assert "Stroma" not in set(cells["kmeans_type"])


def test_training_set_is_bounded_and_keeps_every_rare_cell():
    labels = np.repeat([0, 2], [300_000, 7])
    features = np.arange(len(labels), dtype="f4")[:, None]
    training_set = select_training_set(
        CPU,
        features,
        np.column_stack([labels] * 2),
        type_order=np.array([2, 0, 1, 3]),
        min_squared_radius=0,
        seed=0,
    )
    assert np.bincount(training_set.labels[:, 0]).tolist() == [100_000 - 7, 7]
    assert training_set.type_codes.tolist() == [2, 1]
    assert (training_set.features[training_set.labels[:, 0] == 1] >= 300_000).all()


def test_parameters_set_the_network_size():
    parameters = {"network": {"n_hidden": 16, "n_prototypes": 1, "n_epochs": 5, "noise": 0}}
    model = fit_annotated_model(TABLE, settings={"parameters": parameters})
    assert model.model_.network.hidden_weights.shape == (len(PANEL), 16)
    assert len(model.model_.network.prototypes) == len(MIXED_TYPE_COUNTS)
    assert get_correct_mask(model, TABLE).mean() >= 0.99


@pytest.mark.parametrize(("hidden_count", "expected_message"), [(40, "multiple of 16"), (144, "16 to 128")])
def test_invalid_hidden_count_raises_input_error(hidden_count, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Conclave(settings={"parameters": {"network": {"n_hidden": hidden_count}}}).fit(TABLE[PANEL])


def test_stored_network_gives_equal_results(fitted_model, saved_directory):
    assert json.loads((saved_directory / "model.json").read_text())["format_version"] == 2
    cells = Conclave.load(saved_directory, device="cpu").predict_table(TABLE[PANEL], samples=TABLE["sample"])
    pd.testing.assert_frame_equal(cells, fitted_model.cells_[cells.columns], check_exact=True)


CORRUPTIONS = {
    "missing": None,
    "truncated": lambda array: array[:-1],
    "scalar": lambda array: array.flat[0],
    "extra axis": lambda array: array[..., None],
    "text": lambda array: array.astype(str),
    "out of range": lambda array: array + (np.nan if array.dtype.kind == "f" else 100),
    "negative": lambda array: array - (np.inf if array.dtype.kind == "f" else 1),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "key", [*(f"network.{name}" for name in Network._fields), "template.type_order", "template.labels"]
)
def test_corrupt_array_raises_input_error(saved_directory, tmp_path, key, corruption):
    shutil.copy(saved_directory / "model.json", tmp_path)
    with np.load(saved_directory / "arrays.npz") as archive:
        arrays = dict(archive)
    array = arrays.pop(key)
    if corrupt_array := CORRUPTIONS[corruption]:
        arrays[key] = corrupt_array(array)
    np.savez(tmp_path / "arrays.npz", **arrays)
    with pytest.raises(InputError, match="is corrupt"):
        Conclave.load(tmp_path)
