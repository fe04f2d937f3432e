"""Invalid input is rejected with its cause, and rerunning a command never loses user data."""

import json

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.backends import select_backend
from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.consensus.stages.cluster import CLUSTERERS
from conclave_gpu.core.methods import Method
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table, write_true_annotations


def get_annotation_path(run_directory, method="kmeans"):
    return run_directory / "annotations" / f"annotation_template_{method}.csv"


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def annotated_run(clustered, table):
    write_true_annotations(clustered, table["truth"])
    return clustered


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--markers", "CD3,CD88"], "CD88"),
        (["--sample-column", "patient"], "patient"),
        (["--methods", "phenograph,kmaens"], "kmaens"),
        (["--methods", "kmeans,kmeans"], "different methods"),
        (["--preset", "fast"], "preset must be one of default, paper"),
        (["--sample-size", "3"], "sample_size must be an integer"),
        (["--set", "sample_sise=100"], "Did you mean 'sample_size'"),
        (["--set", "phenograph.k=5"], "Unknown setting 'phenograph.k'"),
        (["--set", "kmeans.n_clusters=many"], "kmeans.n_clusters"),
        (["--set", "min_votes=4"], "only 3 methods vote"),
        (["--set", "input=3"], "input must be a mapping"),
        (["--device", "gpu"], "device must be one of"),
        (["--config", "absent.yaml"], "no settings file absent.yaml"),
    ],
)
def test_invalid_option_is_reported_and_writes_nothing(conclave, cells_file, run, options, expected_message):
    assert expected_message in conclave("run", cells_file, "--out", run, *options, status=2).output
    assert not run.exists()


@pytest.mark.parametrize(
    ("corrupt_table", "expected_message"),
    [
        (
            lambda table: table.assign(CD3=table["CD3"].astype(object).mask(table.index == 1500, "high")),
            "'high'",
        ),
        (lambda table: table[:20], "Too few cells (n_samples=20)"),
        (lambda table: table.assign(CD3=np.nan), "CD3"),
        (lambda table: table.assign(CD3=table["CD3"].mask(table.index == 7, np.inf)), "CD3"),
    ],
)
def test_invalid_data_is_reported_and_writes_nothing(
    conclave, table, tmp_path, run, corrupt_table, expected_message
):
    corrupt_table(table).to_csv(path := tmp_path / "bad.csv", index=False)
    assert (
        expected_message in conclave("run", path, "--out", run, "--markers", ",".join(PANEL), status=2).output
    )
    assert not run.exists()


def test_missing_input_file_is_reported(conclave, run):
    assert "nowhere.csv" in conclave("run", "nowhere.csv", "--out", run, status=2).output


def test_cuda_device_without_gpu_is_rejected(conclave, cells_file, run):
    if select_backend("auto").name == "cuda":
        pytest.skip("this machine has a GPU")
    assert "cpu" in conclave("run", cells_file, "--out", run, "--device", "cuda", status=2).output
    assert not run.exists()


def test_unknown_key_in_settings_file_is_rejected(conclave, cells_file, run, tmp_path):
    (config_path := tmp_path / "settings.yaml").write_text("input:\n  cofacter: 5\n")
    assert (
        "Did you mean 'cofactor'"
        in conclave("run", cells_file, "--out", run, "--config", config_path, status=2).output
    )


def test_clusterer_exception_aborts_run(conclave, cells_file, run, monkeypatch):
    monkeypatch.setitem(CLUSTERERS, "flowsom", Method(lambda backend, cells, seed: 1 / 0))
    # A first JIT compilation can exceed the checkpoint interval, and checkpoints persist after a failure.
    monkeypatch.setattr("conclave_gpu.results.checkpoints.FLUSH_INTERVAL_SECONDS", 1e9)
    with pytest.raises(ZeroDivisionError):
        conclave("run", cells_file, "--out", run)
    assert not run.exists()


def test_empty_or_missing_annotation_file_is_rejected(conclave, clustered, table):
    empty_template = get_annotation_path(clustered).read_bytes()
    write_true_annotations(clustered, table["truth"])
    get_annotation_path(clustered).write_bytes(empty_template)
    assert "kmeans.csv has no cluster names" in conclave("label", clustered, status=2).output
    get_annotation_path(clustered).unlink()
    assert "annotation_template_kmeans.csv" in conclave("label", clustered, status=2).output


def test_rerun_preserves_manual_annotations(conclave, cells_file, table, annotated_run):
    previous_contents = read_all_files(annotated_run / "annotations")
    conclave("cluster", cells_file, "--out", annotated_run)
    conclave("run", cells_file, "--out", annotated_run)
    assert read_all_files(annotated_run / "annotations") == previous_contents
    assert (pd.read_parquet(annotated_run / "cells.parquet")["cell_type"] == table["truth"]).mean() > 0.99


def test_changed_settings_do_not_overwrite_annotated_clusters(conclave, cells_file, annotated_run):
    previous_contents = read_all_files(annotated_run)
    assert (
        "contains manual annotations"
        in conclave("run", cells_file, "--out", annotated_run, "--sample-size", 500, status=2).output
    )
    assert read_all_files(annotated_run) == previous_contents


def test_changed_input_of_same_shape_is_detected(conclave, cells_file, run):
    conclave("run", cells_file, "--out", run)
    new_table = make_cohort_table({1: MIXED_TYPE_COUNTS, 2: MIXED_TYPE_COUNTS, 10: MIXED_TYPE_COUNTS}, seed=1)
    new_table.drop(columns="truth").to_parquet(cells_file)
    assert "is not what" in conclave("label", run, status=2).output
    conclave("cluster", cells_file, "--out", run)
    assert not (run / "cells.parquet").exists()
    assert not (run / "qc" / "samples.csv").exists()
    write_true_annotations(run, new_table["truth"])
    conclave("label", run)
    assert (pd.read_parquet(run / "cells.parquet")["cell_type"] == new_table["truth"]).mean() > 0.99


@pytest.mark.parametrize("columns", [slice(None), slice(3)], ids=["all columns", "published format"])
def test_annotations_from_another_clustering_are_rejected(
    conclave, cells_file, table, annotated_run, tmp_path, columns
):
    conclave("cluster", cells_file, "--out", other_run := tmp_path / "other", "--sample-size", 900)
    write_true_annotations(other_run, table["truth"])
    pd.read_csv(get_annotation_path(other_run)).iloc[:, columns].to_csv(
        get_annotation_path(annotated_run), index=False
    )
    assert "belongs to another clustering" in conclave("label", annotated_run, status=2).output


@pytest.mark.parametrize(
    ("corrupt_rows", "expected_message"),
    [
        (lambda rows: rows[1:], "no row for cluster 0"),
        (lambda rows: pd.concat([rows, rows[:1]]), "lists cluster 0 twice"),
        (lambda rows: rows.assign(cluster_id=rows["cluster_id"] + 0.5), "cluster_id '0.5'"),
        (lambda rows: rows.rename(columns={"annotation": "name"}), "no column 'annotation'"),
    ],
)
def test_invalid_annotation_file_is_reported(conclave, annotated_run, corrupt_rows, expected_message):
    corrupt_rows(pd.read_csv(get_annotation_path(annotated_run))).to_csv(
        get_annotation_path(annotated_run), index=False
    )
    assert expected_message in conclave("label", annotated_run, status=2).output


def test_annotation_file_sorted_and_saved_by_spreadsheet_is_accepted(conclave, annotated_run):
    conclave("label", annotated_run)
    expected = (annotated_run / "cells.parquet").read_bytes()
    rows = pd.read_csv(get_annotation_path(annotated_run)).sort_values("annotation").rename(columns=str.upper)
    get_annotation_path(annotated_run).write_text(
        "My names\n\n" + rows.to_csv(sep=";", index=False), "utf-16", newline="\r\n"
    )
    conclave("label", annotated_run)
    assert (annotated_run / "cells.parquet").read_bytes() == expected


def test_labeling_failure_preserves_previous_result(conclave, annotated_run, monkeypatch):
    conclave("label", annotated_run, "--device", "cpu")
    previous_contents = read_all_files(annotated_run)
    monkeypatch.setattr(CpuBackend, "count_neighbor_votes", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        conclave("label", annotated_run, "--device", "cpu")
    assert read_all_files(annotated_run) == previous_contents


def test_input_option_records_relocated_input(conclave, cells_file, annotated_run):
    new_path = cells_file.rename(cells_file.with_name("elsewhere.parquet"))
    assert "--input" in conclave("label", annotated_run, status=2).output
    conclave("label", annotated_run, "--input", new_path)
    conclave("label", annotated_run)


def test_unrelated_directories_and_inputs_are_not_overwritten(conclave, cells_file, run, tmp_path):
    assert "already contains other files" in conclave("run", cells_file, "--out", tmp_path, status=2).output
    conclave("run", cells_file, "--out", run)
    previous_contents = read_all_files(run)
    assert (
        "is inside"
        in conclave("run", run / "cells.parquet", "--out", run, "--markers", "x,y", status=2).output
    )
    assert "contains the trained run" in conclave("apply", run, cells_file, "--out", run, status=2).output
    assert read_all_files(run) == previous_contents


def test_newer_format_version_is_rejected(conclave, annotated_run):
    manifest = json.loads((annotated_run / "run.json").read_text())
    (annotated_run / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    assert "Upgrade conclave-gpu" in conclave("label", annotated_run, status=2).output
