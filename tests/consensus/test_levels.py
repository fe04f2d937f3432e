"""Subclustering, merging and the hierarchy."""

import shutil

import flowio
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from conclave_gpu import InputError
from conclave_gpu.annotation.hierarchy import Hierarchy
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table, write_true_annotations


def make_cohort_with_tregs(seed):
    table = make_cohort_table(
        {sample: {**MIXED_TYPE_COUNTS, "CD4 T": 400} for sample in "abc"}, seed, gain_sigma=0.1
    )
    rng = np.random.default_rng(seed)
    is_treg = (table["truth"] == "CD4 T") & (rng.random(len(table)) < 0.08)
    treg_markers = {marker: rng.normal(2 + 6 * is_treg, 0.8) for marker in ("FoxP3", "CD25")}
    return table.assign(
        **treg_markers, PD1=rng.normal(2, 0.8, len(table)), subtype=table["truth"].mask(is_treg, "Treg")
    )


def read_cells(run_directory):
    return pd.read_parquet(run_directory / "cells.parquet")


@pytest.fixture
def table():
    return make_cohort_with_tregs(0)


@pytest.fixture
def labeled_run(conclave, table, cells_file, run):
    conclave("cluster", cells_file, "--out", run, "--markers", ",".join(PANEL), "--no-report")
    write_true_annotations(run, table["truth"])
    conclave("label", run, "--no-report")
    return run


@pytest.fixture
def subrun(conclave, table, labeled_run):
    conclave("subcluster", labeled_run, "--type", "cd4 t", "--markers", "FoxP3,CD25,PD1")
    (subrun_directory,) = (labeled_run / "subclusters").iterdir()
    return subrun_directory


@pytest.fixture
def subclustered_run(conclave, table, labeled_run, subrun):
    write_true_annotations(subrun, table["subtype"].replace("CD4 T", "Helper"))
    conclave("label", subrun)
    return labeled_run


@pytest.fixture
def run_merge(conclave, tmp_path, run):
    def merge_rows(*rows, status=0):
        (path := tmp_path / "types.csv").write_text("\n".join(rows))
        return conclave("merge", run, "--table", path, "--no-report", status=status).output

    return merge_rows


def test_subclustering_adds_subtype_and_preserves_cell_types(conclave, table, labeled_run):
    previous_cells = read_cells(labeled_run)
    conclave("subcluster", labeled_run, "--type", "CD4 T", "--markers", "FoxP3,CD25,PD1")
    cells = read_cells(labeled_run)
    assert cells[previous_cells.columns].equals(previous_cells)
    is_predicted_treg = cells["cell_subtype"].str.startswith("CD4 T FoxP3+ CD25+")
    assert f1_score(table["subtype"] == "Treg", is_predicted_treg) >= 0.95
    other_cells = cells[cells["cell_type"] != "CD4 T"]
    assert other_cells["cell_subtype"].equals(other_cells["cell_type"])
    assert other_cells["subtype_confidence"].equals(other_cells["confidence"])


def test_manual_subtype_names_persist_after_relabeling(conclave, table, subclustered_run):
    cells = read_cells(subclustered_run)
    assert (cells["cell_subtype"] == table["subtype"].replace("CD4 T", "Helper")).mean() >= 0.99
    conclave("label", subclustered_run)
    assert read_cells(subclustered_run).equals(cells)


def test_stored_model_predicts_types_and_subtypes(conclave, subclustered_run, run_merge, tmp_path):
    run_merge("cell_type,broad", "CD4 T,Immune")
    shutil.rmtree(subclustered_run / "subclusters")
    new_table = make_cohort_with_tregs(1)
    new_table.to_parquet(tmp_path / "new.parquet")
    new_table[new_table["truth"] == "Tumour"].to_parquet(tmp_path / "tumour.parquet")
    conclave("apply", subclustered_run, tmp_path / "new.parquet", "--out", tmp_path / "new")
    cells = read_cells(tmp_path / "new")
    assert f1_score(new_table["subtype"] == "Treg", cells["cell_subtype"] == "Treg") >= 0.95
    assert set(cells["cell_type_broad"][cells["cell_type"] == "CD4 T"]) == {"Immune"}
    conclave("apply", subclustered_run, tmp_path / "tumour.parquet", "--out", tmp_path / "tumour")
    assert list(read_cells(tmp_path / "tumour")) == list(cells)


def test_exports_contain_subtypes(conclave, subclustered_run, tmp_path):
    conclave(
        "export",
        subclustered_run,
        "--out",
        tmp_path / "n.csv",
        "--format",
        "counts",
        "--level",
        "cell_subtype",
    )
    counts = pd.read_csv(tmp_path / "n.csv").groupby("cell_subtype")["n_cells"].sum()
    assert counts.to_dict() == read_cells(subclustered_run)["cell_subtype"].value_counts().to_dict()
    conclave("export", subclustered_run, "--out", tmp_path / "cells.fcs")
    fcs, key_table = flowio.FlowData(str(tmp_path / "cells.fcs")), pd.read_csv(tmp_path / "cells_key.csv")
    subtype_codes = fcs.as_array()[:, fcs.pnn_labels.index("cell_subtype")]
    assert (
        key_table["name"][subtype_codes.astype(int) - 1].tolist()
        == read_cells(subclustered_run)["cell_subtype"].tolist()
    )


def test_merge_repeats_vote_and_preserves_annotation_files(table, labeled_run, run_merge):
    previous_contents = {path: path.read_bytes() for path in (labeled_run / "annotations").iterdir()}
    run_merge("Cell_Type;New name", "cd4 t;T cell", "CD8 T;T cell", "Stroma;")
    run_merge("cell_type,new_name", "T cell,T lymphocyte", "Tumour,Cancer")
    expected = table["truth"].replace({"CD4 T": "T lymphocyte", "CD8 T": "T lymphocyte", "Tumour": "Cancer"})
    assert (read_cells(labeled_run)[["cell_type", "kmeans_type"]].eq(expected, axis=0).mean() >= 0.99).all()
    assert previous_contents == {path: path.read_bytes() for path in previous_contents}


def test_hierarchy_levels_cover_types_and_subtypes(subclustered_run, run_merge):
    run_merge(
        "cell_type,broad,intermediate,detailed",
        "CD4 T,Immune,T cell,",
        "Treg,,Suppressor,Regulatory T",
        "CD8 T,immune,T cell,",
        "Tumour,Cancer,,",
    )
    levels = ["cell_type_broad", "cell_type_intermediate", "cell_type_detailed"]
    groups_by_subtype = (
        read_cells(subclustered_run).groupby("cell_subtype")[levels].agg(lambda names: "/".join(set(names)))
    )
    assert groups_by_subtype.loc[["Treg", "Helper", "CD8 T", "Tumour", "Stroma"]].to_numpy().tolist() == [
        ["Immune", "Suppressor", "Regulatory T"],
        ["Immune", "T cell", "Helper"],
        ["Immune", "T cell", "CD8 T"],
        ["Cancer", "Tumour", "Tumour"],
        ["Stroma", "Stroma", "Stroma"],
    ]


def test_subtypes_persist_after_rename_and_are_dropped_after_merge(subclustered_run, run_merge):
    is_treg = read_cells(subclustered_run)["cell_subtype"] == "Treg"
    run_merge("cell_type,new_name", "CD4 T,CD4+ T cell")
    assert (read_cells(subclustered_run)["cell_subtype"] == "Treg").equals(is_treg)
    assert "Skipping" in run_merge("cell_type,new_name", "CD4+ T cell,T cell", "CD8 T,T cell")
    assert "cell_subtype" not in read_cells(subclustered_run)


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (["cell_type,new_name", "Tumor,Cancer"], "Did you mean 'Tumour'"),
        (["cell_type,new_name", "Tumour,A", "tumour,B"], "twice"),
        (["cell_type,colour", "Tumour,red"], "needs a column"),
        (["cell_type,new_name", "Unknown,Other"], "cannot be renamed"),
        (["cell_type,new_name,broad", "CD4 T,T,Immune", "CD8 T,T,Killer"], "two broad groups"),
    ],
)
def test_invalid_merge_table_leaves_manifest_unchanged(labeled_run, run_merge, rows, expected_message):
    previous_manifest = (labeled_run / "run.json").read_bytes()
    assert expected_message in run_merge(*rows, status=2)
    assert (labeled_run / "run.json").read_bytes() == previous_manifest


def test_subclustering_unknown_type_is_rejected(conclave, labeled_run):
    assert "Did you mean 'CD4 T'" in conclave("subcluster", labeled_run, "--type", "CD4-T", status=2).output


def read_cd4_subtypes(run_directory):
    return set(read_cells(run_directory).query("cell_type in ('CD4 T', 'Helper')")["cell_subtype"])


def test_subtype_keeps_new_name_and_group_when_parent_type_is_renamed(subrun, labeled_run, run_merge):
    treg_name = next(name for name in sorted(read_cd4_subtypes(labeled_run)) if "FoxP3+ CD25+" in name)
    is_treg = read_cells(labeled_run)["cell_subtype"] == treg_name
    run_merge("cell_type,new_name,intermediate", "CD4 T,Helper,", f"{treg_name},Treg,Suppressor")
    assert (read_cells(labeled_run)["cell_subtype"] == "Treg").equals(is_treg)
    assert (read_cells(labeled_run)["cell_type_intermediate"] == "Suppressor").equals(is_treg)


def test_renaming_type_does_not_rename_subtypes_with_same_markers(
    conclave, table, labeled_run, subrun, run_merge
):
    write_true_annotations(subrun, table["subtype"].replace({"Treg": "FoxP3+", "CD4 T": "No high marker"}))
    write_true_annotations(
        labeled_run, table["truth"].replace({"Tumour": "FoxP3+", "Stroma": "No high marker"})
    )
    run_merge("cell_type,new_name", "FoxP3+,Tumour", "No high marker,Stroma")
    assert read_cd4_subtypes(labeled_run) == {"CD4 T", "CD4 T FoxP3+"}


def apply_merge_tables(tmp_path, *tables):
    hierarchy = Hierarchy()
    for rows in tables:
        (path := tmp_path / "types.csv").write_text(f"cell_type,new_name,broad\n{rows}")
        hierarchy = hierarchy.apply_merge_table(path, "ABC")
    return hierarchy


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (["A,X\nB,A", "A,Y"], "XYC"),  # current names take precedence over original names
        (["A,B\nB,A", "A,B\nB,A"], "BAC"),
        (["A,X\nB,A", "A,Y\nB,A"], "YAC"),
        (["A,B", "B,X"], "XXC"),
        (["A,B", "A,A"], "ABC"),
    ],
)
def test_successive_merge_tables_compose(tmp_path, tables, expected):
    assert "".join(map(apply_merge_tables(tmp_path, *tables).get_current_name, "ABC")) == expected


def test_group_persists_after_rename_and_conflicting_groups_are_rejected(tmp_path):
    assert apply_merge_tables(tmp_path, "A,X,Immune", "A,Y,").get_group("broad", "Y", "Y") == "Immune"
    with pytest.raises(InputError, match="two broad groups"):
        apply_merge_tables(tmp_path, "A,,Immune\nB,,Stroma", "A,B,")


def test_undoing_rename_and_merge_restores_subtypes(subclustered_run, run_merge):
    previous_subtypes = read_cells(subclustered_run)["cell_subtype"]
    run_merge("cell_type,new_name", "CD4 T,CD4+ T cell")
    run_merge("cell_type,new_name", "CD4+ T cell,T cell", "CD8 T,T cell")
    assert "Skipping" not in run_merge("cell_type,new_name", "CD4 T,CD4 T", "CD8 T,CD8 T")
    assert read_cells(subclustered_run)["cell_subtype"].equals(previous_subtypes)


def test_type_that_reuses_a_name_gets_separate_subrun(conclave, subclustered_run, run_merge):
    is_treg = read_cells(subclustered_run)["cell_subtype"] == "Treg"
    run_merge("cell_type,new_name", "CD4 T,Th", "CD8 T,CD4 T")
    conclave("subcluster", subclustered_run, "--type", "CD4 T", "--markers", "FoxP3,PD1", "--no-report")
    assert len(list((subclustered_run / "subclusters").iterdir())) == 2
    assert (read_cells(subclustered_run)["cell_subtype"] == "Treg").equals(is_treg)
