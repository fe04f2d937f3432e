"""A cell's type, confidence and flag do not depend on how types are spelled or ordered."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

from conclave_gpu import Conclave
from conclave_gpu.annotation.naming import transfer_labels
from conclave_gpu.consensus.stages.classifiers import CLASSIFIERS

METHODS = ("phenograph", "kmeans", "flowsom")
# A template smaller than each type makes results depend on its subsample; 4 neighbours often tie.
SETTINGS = {"template_size": 30, "n_neighbours": 4, "parameters": {"forest": {"n_estimators": 4}}}
NAMES = np.array(["", "A", "B", "C", "D", "E"])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_results_are_independent_of_type_names(classifier, preset, seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(len(NAMES), size=500)
    values = rng.normal(rng.normal(0, 1.5, (len(NAMES), 5))[truth]).astype("f4")
    values[::20, 0] = np.nan
    model = Conclave(classify=classifier, preset=preset, settings=SETTINGS, random_state=seed, device="cpu")
    clusters = model.fit(values).clusters_
    codes = {
        method: pd.crosstab(clusters[method], truth[clusters["row"]]).idxmax(axis=1).to_numpy()
        for method in METHODS[: 3 - seed]  # the last method may be named by overlap
    }

    def label_cells(names):
        cells = model.annotate(values, {method: names[codes[method]] for method in codes}).cells_
        original_names = dict(zip(names, NAMES, strict=True))
        return cells.astype({name: str for name in cells if name.endswith("_type")}).replace(original_names)

    expected = label_cells(NAMES)
    assert expected["cell_type"].nunique() >= 3
    assert expected["neighbour_share"].min() <= 0.5
    new_names = np.array(["zz", "Vv", "t 2", "T 10", "0"])
    for permuted_names in new_names, rng.permutation(new_names):
        pd.testing.assert_frame_equal(label_cells(np.append("", permuted_names)), expected, check_exact=True)


def test_format_1_model_breaks_ties_alphabetically(tmp_path):
    values, new_values = np.random.default_rng(0).normal(size=(2, 400, 4)).astype("f4")
    settings = SETTINGS | {"safeguards": False, "parameters": {"kmeans": {"n_clusters": 5}}}
    model = Conclave(methods=["kmeans"], normalize="none", classify="neighbours", settings=settings)
    model.fit(values).annotate(values, {"kmeans": NAMES[1:]}).save(tmp_path)
    template = model.model_.template
    # scikit-learn resolves a tie to the lowest label.
    expected = KNeighborsClassifier(4).fit(template.values, template.labels[:, 0]).predict(new_values)
    assert (model.predict(new_values) != expected).any()

    description = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(description | {"format_version": 1}))
    with np.load(tmp_path / "arrays.npz") as archive:
        arrays = {key: archive[key] for key in archive if key != "template.type_order"}
    np.savez(tmp_path / "arrays.npz", **arrays)
    np.testing.assert_array_equal(Conclave.load(tmp_path).predict(new_values), expected)
    Conclave.load(tmp_path).save(tmp_path / "resaved")
    np.testing.assert_array_equal(Conclave.load(tmp_path / "resaved").predict(new_values), expected)


@pytest.mark.parametrize("names", [["A", "B"], ["B", "A"]])
def test_overlap_tie_resolves_to_first_cluster(names):
    assert transfer_labels(names, np.array([0, 1, 0, 1]), np.zeros(4, int)) == names[:1]
