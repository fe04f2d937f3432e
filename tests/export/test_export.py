import anndata
import flowio
import numpy as np
import pandas as pd
import pytest

from tests.io.helpers import MARKERS, make_cell_table, make_fcs_bytes, read_inputs
from tests.io.test_formats import FIRST_MARKER_BY_EXPORT

SMALL_SAMPLE_OPTIONS = "--sample-size", 400


def make_three_type_cells(cell_count=450):
    input_table = make_cell_table(cell_count)
    input_table[MARKERS] = (input_table[MARKERS] / 6 + 6 * np.eye(3)[np.arange(cell_count) % 3]).round(4)
    return input_table


@pytest.fixture
def gated_run(tmp_path, conclave):
    """The directory, input table and labels of a gated run on CSV and Parquet files with a sample sheet."""
    input_table = make_three_type_cells().assign(
        cell_type="mine", note="=SUM(A1)", area=np.arange(450) % 7 - 1.5
    )
    input_table[:200].to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    input_table[200:].assign(extra=True).to_parquet(tmp_path / "b.parquet", index=False)
    (tmp_path / "sheet.csv").write_text("sample,patient\n01,a\n1,a\nMüller 2,b\nNA,c\n", "utf-8")
    inputs = tmp_path / "a.csv", tmp_path / "b.parquet", "--sample-sheet", tmp_path / "sheet.csv"
    conclave("run", *inputs, "--out", tmp_path / "run", "--gate", "area>-1", *SMALL_SAMPLE_OPTIONS)
    return tmp_path / "run", input_table, pd.read_parquet(tmp_path / "run" / "cells.parquet")


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz"])
def test_csv_contains_input_columns_and_labels(name, gated_run, tmp_path, conclave):
    run_directory, input_table, labels = gated_run
    conclave("export", run_directory, "--out", tmp_path / name)
    exported = pd.read_csv(tmp_path / name, dtype={"sample": str}, keep_default_na=False)
    input_columns = ["cell_id", "sample", "x", "y", *MARKERS, "area"]
    assert exported[input_columns].to_dict("list") == input_table[input_columns].to_dict("list")
    assert list(exported["cell_type"]) == list(labels["cell_type"])
    assert set(exported["input_cell_type"]) == {"mine"}
    assert set(exported["note"]) == {"'=SUM(A1)"} and list(exported["extra"]) == [""] * 200 + ["True"] * 250
    assert list(exported["cell_type"] == "Excluded") == list(input_table["area"] < -1)


def test_h5ad_contains_markers_coordinates_and_labels(gated_run, tmp_path, conclave):
    run_directory, input_table, labels = gated_run
    conclave("export", run_directory, "--out", tmp_path / "out.h5ad")
    adata = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(adata.to_df()[MARKERS], input_table[MARKERS].astype(np.float32))
    np.testing.assert_array_equal(adata.obsm["spatial"], input_table[["x", "y"]])
    assert all(
        list(adata.obs[name]) == list(input_table[name]) for name in ("cell_id", "sample", "area", "note")
    )
    assert list(adata.obs["cell_type"].cat.as_ordered()) == list(labels["cell_type"])


def test_counts_match_label_crosstab(gated_run, tmp_path, conclave):
    run_directory, _, labels = gated_run
    conclave("export", run_directory, "--out", tmp_path / "counts.csv", "--format", "counts")
    exported = pd.read_csv(
        tmp_path / "counts.csv", dtype={"sample": str}, keep_default_na=False, na_values=[""]
    )
    expected = pd.crosstab(labels["sample"].astype(str), labels["cell_type"].astype(str))
    pivoted = exported.pivot(index="sample", columns="cell_type")
    np.testing.assert_array_equal(pivoted["n_cells"], expected)
    analyzed_counts = expected.drop(columns="Excluded")
    np.testing.assert_allclose(
        pivoted["proportion"].drop(columns="Excluded"),
        analyzed_counts.div(analyzed_counts.sum(axis=1), axis=0),
    )
    assert list(exported["patient"].unique()) == list("abc")


def test_fcs_export_of_tables_writes_one_file_per_input_and_a_key(gated_run, tmp_path, conclave):
    run_directory, input_table, labels = gated_run
    assert (
        "must be a directory"
        in conclave("export", run_directory, "--out", tmp_path / "out.fcs", status=2).output
    )
    conclave("export", run_directory, "--out", tmp_path / "out", "--format", "fcs")
    files = [flowio.FlowData(tmp_path / "out" / name) for name in ("a.fcs", "b.fcs")]
    events = pd.concat(pd.DataFrame(file.as_array(), columns=file.pnn_labels) for file in files)
    np.testing.assert_array_equal(
        events[[*MARKERS, "x", "area"]], input_table[[*MARKERS, "x", "area"]].astype(np.float32)
    )
    key_table = pd.read_csv(tmp_path / "out" / "key.csv", dtype={"name": str}, keep_default_na=False)
    for channel, names in key_table.set_index("value").groupby("channel")["name"]:
        assert list(events[channel].map(names)) == list(labels[channel])


def test_fcs_export_preserves_channels_and_spillover(tmp_path, conclave):
    events = np.column_stack([np.arange(450), 300 * make_three_type_cells()[MARKERS]])
    keywords = {"$SPILLOVER": "2,FL1-A,FL2-A,1,0.2,0,1", "$P4G": 2}
    content = make_fcs_bytes(events, ["Time", "FL1-A", "FL2-A", "FL3-A"], ["", *MARKERS], keywords=keywords)
    (path := tmp_path / "a.fcs").write_bytes(content)
    conclave("run", path, "--out", tmp_path / "run", *SMALL_SAMPLE_OPTIONS)
    conclave("export", tmp_path / "run", "--out", output_path := tmp_path / "out.fcs")
    exported = flowio.FlowData(output_path)
    np.testing.assert_array_equal(exported.as_array()[:, :4], flowio.FlowData(path).as_array())
    np.testing.assert_array_equal(read_inputs(output_path).values, read_inputs(path).values)
    names = [exported.text[f"conclave_type_{code:.0f}"] for code in exported.as_array()[:, 4]]
    assert names == list(pd.read_parquet(tmp_path / "run" / "cells.parquet")["cell_type"])


def test_existing_output_and_modified_input_are_rejected(gated_run, tmp_path, conclave):
    run_directory, _, _ = gated_run
    original_content = (tmp_path / "a.csv").read_bytes()
    for file_format in "csv", "counts", "h5ad":
        result = conclave(
            "export", run_directory, "--out", tmp_path / "a.csv", "--format", file_format, status=2
        )
        assert "already exists" in result.output and (tmp_path / "a.csv").read_bytes() == original_content
    assert "--format" in conclave("export", run_directory, "--out", tmp_path / "a.doc", status=2).output
    (tmp_path / "a.csv").write_bytes(original_content.replace(b"mine", b"ours"))
    assert "a.csv" in conclave("export", run_directory, "--out", tmp_path / "new.csv", status=2).output
    assert not list(tmp_path.glob("*new*"))


FCS_FILE_STEMS = ["attune_G11", "bd_68983", "bd_fortessa", "cytof_krieg_patient15", "facscalibur_data1"]
FILES_WITH_TOO_FEW_CELLS = {"halo_object_results.csv"}


@pytest.mark.parametrize("name", [*FIRST_MARKER_BY_EXPORT, *(f"fcs/{name}.fcs" for name in FCS_FILE_STEMS)])
def test_published_exports_are_labeled_with_default_options(name, public_data, tmp_path, conclave):
    path = public_data / "exports" / name
    result = conclave(
        "run", path, "--out", tmp_path / "run", status=2 if name in FILES_WITH_TOO_FEW_CELLS else 0
    )
    if name in FILES_WITH_TOO_FEW_CELLS:
        assert "cells" in result.output.splitlines()[-1]
        return
    conclave("export", tmp_path / "run", "--out", tmp_path / "out.h5ad")
    adata = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(adata.X, read_inputs(path).values)
    assert (adata.obs["cell_type"] != "Unknown").mean() > 0.5
