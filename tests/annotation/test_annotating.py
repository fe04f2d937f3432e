"""Tests of cluster annotation through the CLI, and of precedence between annotation sources."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, POSITIVE_MARKERS_BY_TYPE, make_cohort_table

METHODS = ["phenograph", "kmeans", "flowsom"]
MARKER_OPTIONS = ["--markers", ",".join(PANEL)]


def read_annotations(run, method="phenograph"):
    return pd.read_csv(
        run / f"annotations/annotation_template_{method}.csv", dtype=str, keep_default_na=False
    )


def set_annotation(run, cluster_id, name, method="phenograph"):
    rows = read_annotations(run, method)
    rows.loc[cluster_id, "annotation"] = name
    rows.to_csv(run / f"annotations/annotation_template_{method}.csv", index=False)


def make_download(run):
    """Return the table that annotate.html would download without any edits."""
    rows = pd.concat(
        [read_annotations(run, method).assign(method=method) for method in METHODS], ignore_index=True
    )
    return rows.assign(previous=rows["annotation"])


def write_download(rows, path, names_by_row=None):
    """Write `rows` to `path` with the annotations in `names_by_row`, and return `path`."""
    rows = rows.copy()
    for row_index, name in (names_by_row or {}).items():
        rows.loc[row_index, "annotation"] = name
    rows.to_csv(path, index=False)
    return path


def get_input_path(run):
    return json.loads((run / "run.json").read_text())["inputs"][0]


def compute_accuracy(run, table):
    return (pd.read_parquet(run / "cells.parquet")["cell_type"] == table["truth"]).mean()


@pytest.fixture
def signature_path(tmp_path):
    rows = {
        name: ["+" if marker in POSITIVE_MARKERS_BY_TYPE[name] else "-" for marker in PANEL]
        for name in MIXED_TYPE_COUNTS
    }
    pd.DataFrame(rows, PANEL).T.to_csv(tmp_path / "signatures.csv")
    return tmp_path / "signatures.csv"


def test_signature_annotations_persist_after_rerun(conclave, run, table, signature_path):
    conclave("annotate", run, "--signatures", signature_path)
    annotations = read_annotations(run)
    assert (annotations.query("annotation != ''")["match_score"].astype(float) >= 0.5).all()
    conclave("run", get_input_path(run), "--out", run, *MARKER_OPTIONS)
    assert read_annotations(run).equals(annotations)
    assert compute_accuracy(run, table) > 0.95
    conclave("annotate", run)
    assert read_annotations(run)["annotation"][0].endswith("+")
    assert not any(read_annotations(run)["best_match"])


def test_signatures_preserve_manual_names_and_deletions(conclave, run, signature_path):
    set_annotation(run, 0, "Mine")
    set_annotation(run, 1, "")
    for _ in range(2):
        conclave("run", get_input_path(run), "--out", run, *MARKER_OPTIONS, "--signatures", signature_path)
        assert read_annotations(run)["annotation"][:2].tolist() == ["Mine", ""]
        assert read_annotations(run)["annotation"][2] in MIXED_TYPE_COUNTS


def test_invalid_signatures_fail_before_output_is_created(conclave, run, tmp_path):
    (invalid_path := tmp_path / "bad.csv").write_text("type,CD3\nT,yes please\n")
    result = conclave(
        "run",
        get_input_path(run),
        "--out",
        tmp_path / "new",
        *MARKER_OPTIONS,
        "--signatures",
        invalid_path,
        status=2,
    )
    assert "'yes please'" in result.output
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_partly_labeled_column_annotates_clusters(conclave, table, tmp_path, suffix):
    partial_labels = (
        table["truth"].where(np.arange(len(table)) % 8 == 0).mask(np.arange(len(table)) % 8 == 1, "Unlabeled")
    )
    path, run = tmp_path / f"in.{suffix}", tmp_path / "run"
    getattr(table.assign(gate=partial_labels), f"to_{suffix}")(path, index=False)
    conclave("cluster", path, "--out", run, *MARKER_OPTIONS, "--sample-size", 1000)
    assert "--from-column" in conclave("annotate", run, "--from-column", "gates", status=2).output
    conclave("annotate", run, "--from-column", "gate")
    conclave("label", run)
    assert compute_accuracy(run, table) > 0.93


def test_labels_in_samples_with_failed_markers_are_ignored(conclave, tmp_path):
    table, path, run = (
        make_cohort_table(dict.fromkeys("abc", MIXED_TYPE_COUNTS)),
        tmp_path / "in.csv",
        tmp_path / "run",
    )
    table.loc[table["sample"] == "c", [*PANEL, "truth"]] = [*[0] * len(PANEL), "Blank"]
    table.to_csv(path, index=False)
    conclave("cluster", path, "--out", run, *MARKER_OPTIONS)
    conclave("annotate", run, "--from-column", "truth")
    assert (
        set(read_annotations(run)["best_match"])
        == set(read_annotations(run)["annotation"])
        == set(MIXED_TYPE_COUNTS)
    )


def test_second_import_overwrites_first_import(conclave, run, tmp_path):
    download = make_download(run)
    for name in "Frist", "First":
        conclave("label", run, "--annotations", write_download(download, tmp_path / "names.csv", {0: name}))
        assert read_annotations(run)["annotation"][0] == name
    conclave("annotate", run, "--signatures", "starter")
    assert read_annotations(run).loc[0, ["annotation", "replaced"]].tolist() == ["First", "Frist"]


def test_independent_imports_merge_and_can_be_reverted(conclave, run, tmp_path):
    download, path = make_download(run), tmp_path / "names.csv"
    for names in {0: "Hers"}, {1: "His"}:
        conclave("label", run, "--annotations", write_download(download, path, names))
    assert read_annotations(run)["annotation"][:2].tolist() == ["Hers", "His"]
    download.loc[0, "edited"] = "yes"
    conclave("label", run, "--annotations", write_download(download, path))
    assert read_annotations(run)["annotation"][:2].tolist() == [download["annotation"][0], "His"]


def test_import_preserves_names_typed_into_table(conclave, run, tmp_path):
    stale_download, path = make_download(run), tmp_path / "names.csv"
    set_annotation(run, 0, "Typed", "flowsom")
    flowsom_row = stale_download.index[stale_download["method"] == "flowsom"][0]
    original = [read_annotations(run, method) for method in METHODS]
    result = conclave(
        "label",
        run,
        "--annotations",
        write_download(stale_download, path, {1: "New", flowsom_row: "Other"}),
        status=2,
    )
    assert "'Typed'" in result.output
    assert all(
        read_annotations(run, method).equals(rows) for method, rows in zip(METHODS, original, strict=True)
    )
    conclave("label", run, "--annotations", write_download(stale_download, path, {1: "New"}))
    assert (read_annotations(run)["annotation"][1], read_annotations(run, "flowsom")["annotation"][0]) == (
        "New",
        "Typed",
    )
    conclave("label", run, "--annotations", write_download(make_download(run), path, {flowsom_row: "Other"}))
    assert read_annotations(run, "flowsom").loc[0, ["annotation", "replaced"]].tolist() == ["Other", "Typed"]


@pytest.mark.parametrize(
    ("column_overrides", "expected_message"),
    [
        ({"clustering": "k0123456789"}, "another clustering"),
        ({"clustering": ""}, "'clustering'"),
        ({"method": "leiden"}, "must list clusters of"),
        ({"annotation": ""}, "every method must vote"),
    ],
)
def test_mismatched_or_empty_import_leaves_table_unchanged(
    conclave, run, tmp_path, column_overrides, expected_message
):
    original, path = (
        read_annotations(run),
        write_download(make_download(run).assign(**column_overrides), tmp_path / "names.csv"),
    )
    assert expected_message in conclave("label", run, "--annotations", path, status=2).output
    assert read_annotations(run).equals(original)


def test_median_table_matches_cluster_medians(finished_run):
    medians = pd.read_csv(finished_run / "annotations/cluster_medians_kmeans.csv", index_col="cluster_id")
    cells = pd.DataFrame(np.load(finished_run / "clustering.npz")["values"], columns=PANEL)
    expected = cells.groupby(pd.read_parquet(finished_run / "clusters.parquet")["kmeans"]).median()
    np.testing.assert_allclose(medians[PANEL], expected, atol=6e-4)
