"""The release's consensus runs and models load in every command that accepts them."""

import shlex
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

from conclave_gpu import Conclave, pl
from tests.formats.commands import CLUSTER
from tests.formats.contents import assert_equal_cells, read_entries
from tests.formats.inputs import MARKERS

pytestmark = pytest.mark.usefixtures("working_copy")

INPUT_BY_RUN = {
    "run": "inputs/cells.csv",
    "applied": "inputs/new_cells.csv",
    "paper": "inputs/cells.csv",
    "forest": "inputs/cells.csv",
}


def read_cells(directory):
    return pd.read_parquet(f"{directory}/cells.parquet")


def test_archive_covers_optional_arrays_and_borderline_cells():
    optional_keys = {"template.ballots", "normalizer.background", "normalizer.anchors", "normalizer.levels"}
    assert optional_keys <= read_entries(Path("run/model/arrays.npz")).keys()
    assert not optional_keys & read_entries(Path("paper/model/arrays.npz")).keys()
    flags = {flag for directory in INPUT_BY_RUN for flag in read_cells(directory)["flag"]}
    assert flags >= {"low_confidence", "missing_markers", "unlike_template", "no_values", "excluded"}
    assert read_cells("applied")["confidence"].between(0.4, 0.6).sum() >= 10


@pytest.mark.parametrize("directory", INPUT_BY_RUN)
def test_apply_reproduces_every_column(conclave, directory):
    conclave("apply", directory, INPUT_BY_RUN[directory], "--out", "output", "--no-report")
    assert_equal_cells("output", directory)


def test_apply_reproduces_the_labels_of_new_samples(conclave):
    conclave("apply", "run", "inputs/new_cells.csv", "--out", "output", "--no-report")
    assert_equal_cells("output", "applied")


def test_saved_estimator_reproduces_its_predictions():
    cells = pd.read_csv("inputs/new_cells.csv")
    labels = Conclave.load("estimators/conclave").predict_table(cells[MARKERS], samples=cells["sample"])
    expected = pd.read_parquet("estimators/conclave.parquet")
    # The release assigned a type to this cell, whose only value is the zero of a failed stain.
    empty_row = 200
    assert cells.loc[empty_row, MARKERS].dropna().to_dict() == {"SMA": 0}
    assert labels.loc[empty_row, ["cell_type", "flag"]].tolist() == ["Unknown", "no_values"]
    pd.testing.assert_frame_equal(labels.drop(empty_row), expected.drop(empty_row), check_exact=True)


def test_estimator_loads_a_run_directory():
    cells = pd.read_csv("inputs/cells.csv")
    labels = Conclave.load("paper").predict_table(cells[MARKERS], samples=cells["sample"])
    expected = read_cells("paper")
    for column in "cell_type", "confidence", "flag":
        assert labels[column].tolist() == expected[column].tolist()


@pytest.mark.parametrize("result_path", ["run", "estimators/cells.h5ad"])
def test_plots_read_the_stored_result(result_path):
    result = anndata.read_h5ad(result_path) if result_path.endswith(".h5ad") else result_path
    plots = [pl.composition, pl.heatmap, pl.confidence, pl.disagreement, pl.jsd, pl.agreement]
    figures = [plot(result) for plot in plots]
    figures += [pl.tissue(result, "a"), pl.confidence_tiles(result, "a")]
    figures.append(pl.overlaps(result, "kmeans", "flowsom"))
    figures.append(pl.embedding(result) if result_path == "run" else pl.flowsom(result))
    assert all(figure.axes[0].has_data() for figure in figures)


@pytest.mark.parametrize("directory", [*INPUT_BY_RUN, "run/subclusters/tumour-8ee39d"])
def test_report_is_rebuilt(conclave, directory):
    report_path = Path(directory, "report.html")
    report_path.unlink(missing_ok=True)
    conclave("report", directory)
    cell_types = set(read_cells(directory)["cell_type"]) - {"Excluded"}
    assert all(cell_type in report_path.read_text() for cell_type in cell_types)


@pytest.mark.parametrize("directory", INPUT_BY_RUN)
def test_export_writes_the_stored_labels(conclave, directory):
    expected = read_cells(directory)["cell_type"]
    for suffix in "csv", "h5ad", "fcs":
        conclave("export", directory, "--out", f"exported.{suffix}")
    conclave("export", directory, "--out", "counts.csv", "--format", "counts")
    assert pd.read_csv("exported.csv")["cell_type"].tolist() == expected.tolist()
    assert anndata.read_h5ad("exported.h5ad").obs["cell_type"].tolist() == expected.tolist()
    assert Path("exported.fcs").read_bytes().startswith(b"FCS")
    assert pd.read_csv("counts.csv")["n_cells"].sum() == len(expected)


@pytest.mark.parametrize("directory", ["run", "applied"])
def test_features_reads_the_labels(conclave, directory):
    conclave("features", directory, "--out", "output", "--set", "neighbourhoods=0")
    expected = read_cells(directory).query("cell_type != 'Excluded'").groupby("sample", observed=True).size()
    assert pd.read_csv("output/fields.csv")["n_cells"].tolist() == expected.tolist()


@pytest.mark.parametrize("directory", ["run", "paper", "forest"])
def test_label_keeps_the_classifier_and_most_labels(conclave, directory):
    expected = read_cells(directory)
    classifier = read_entries(Path(directory, "run.json"))["settings/classify"]
    conclave("label", directory, "--no-report")
    cells = read_cells(directory)
    assert read_entries(Path(directory, "model/model.json"))["settings/classify"] == classifier
    assert list(cells) == list(expected)
    # `label` builds a new model from another template, and a fifth of the cells are mixtures of two types.
    assert np.mean(cells["cell_type"] == expected["cell_type"]) > 0.9


def test_merge_extends_the_stored_hierarchy(conclave):
    Path("more.csv").write_text("cell_type,new_name,broad\nMacrophage,Myeloid,Immune\n")
    conclave("merge", "run", "--table", "more.csv", "--no-report")
    cells = read_cells("run")
    groups = dict(zip(cells["cell_type"], cells["cell_type_broad"], strict=True))
    assert (groups["Myeloid"], groups["B cell"], groups["Fibroblast"]) == ("Immune", "Immune", "Other")
    assert cells["cell_subtype"].str.startswith("Tumour ").any()


def test_subrun_is_relabeled_after_its_sampled_cells_change_type(conclave):
    conclave("subcluster", "paper", "--type", "PanCK+", "--methods", "kmeans", "--no-report")
    conclave("label", "paper")
    (subrun,) = Path("paper/subclusters").iterdir()
    embedding = pd.read_parquet(subrun / "qc/embedding.parquet")
    has_changed_type = read_cells("paper")["cell_type"][embedding["row"]] != "PanCK+"
    assert has_changed_type.any()
    assert (embedding["cell_type"] == "Excluded").tolist() == has_changed_type.tolist()
    assert pl.embedding(subrun).axes[0].has_data()


def test_subcluster_adds_to_the_stored_subtypes(conclave):
    conclave("subcluster", "run", "--type", "CD4 T", "--methods", "kmeans", "--no-report")
    manifest = read_entries(Path("run/run.json"))
    assert {"subtypes/Tumour", "subtypes/CD4 T"} <= manifest.keys()


def test_settings_file_reproduces_the_settings(conclave):
    conclave("cluster", "inputs/cells.csv", "--config", "run/settings.yaml", "--out", "output", "--no-report")
    # The preset supplies a parameter that the release did not store.
    settings_text = Path("output/settings.yaml").read_text().replace("    resolution: 1.6\n", "")
    assert settings_text == Path("run/settings.yaml").read_text()


@pytest.mark.parametrize("directory", ["clustered", "interrupted_label"])
def test_clustered_run_is_annotated_and_labeled(conclave, directory):
    conclave("report", directory)
    conclave("annotate", directory, "--from-column", "truth", "--no-report")
    conclave("label", directory, "--no-report")
    assert_accurate_labels(directory)


@pytest.mark.parametrize("directory", ["interrupted_cluster", "started"])
def test_interrupted_clustering_is_completed(conclave, directory):
    conclave(*shlex.split(CLUSTER), "--out", directory, "--no-report")
    conclave("annotate", directory, "--from-column", "truth", "--no-report")
    conclave("label", directory, "--no-report")
    assert_accurate_labels(directory)


def assert_accurate_labels(directory):
    cells, truth = read_cells(directory), pd.read_csv("inputs/cells.csv")["truth"]
    is_complete = cells["flag"] == ""
    assert np.mean(cells["cell_type"][is_complete] == truth[is_complete]) > 0.9
    assert not Path(directory, ".checkpoints").exists()
