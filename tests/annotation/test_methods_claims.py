"""The methods paragraph states what a run did, and credits each name to its source."""

import json

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.consensus.report.methods_text import describe_methods
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table
from tests.consensus.stages.test_alignment import MARKERS, replace_with_background, simulate_table
from tests.io.helpers import make_fcs_bytes

SPILLOVER = "2,CD3,CD4,1,0.1,0,1"


def read_paragraph(run_directory):
    return describe_methods(json.loads((run_directory / "run.json").read_text()))[0]


@pytest.fixture
def cells():
    return make_cohort_table({"a": MIXED_TYPE_COUNTS}).drop(columns="truth")


@pytest.fixture
def run_inputs(conclave, tmp_path):
    """A function that runs the pipeline with its arguments and returns the methods paragraph."""

    def run_and_read_paragraph(*arguments):
        conclave("run", *arguments, "--out", tmp_path / "out", "--markers", ",".join(PANEL), "--no-report")
        return read_paragraph(tmp_path / "out")

    return run_and_read_paragraph


def write_fcs_files(directory, cells, spillovers):
    paths = [directory / f"tube{index}.fcs" for index in range(len(spillovers))]
    events = np.column_stack([100 * cells[PANEL], cells[["x", "y"]]])
    for path, spillover in zip(paths, spillovers, strict=True):
        keywords = {"$SPILLOVER": spillover} if spillover else {}
        path.write_bytes(make_fcs_bytes(events, [*PANEL, "Dump", "Live"], keywords=keywords))
    return paths


@pytest.mark.parametrize(
    ("spillovers", "options"),
    [
        ([None], []),
        (["2,CD3,CD4,1,0,0,1"], []),
        (["2,Dump,Live,1,0.1,0,1"], []),
        ([SPILLOVER], ["--compensation", "none"]),
    ],
)
def test_compensation_is_not_claimed_unless_a_marker_changed(
    run_inputs, tmp_path, cells, spillovers, options
):
    paragraph = run_inputs(*write_fcs_files(tmp_path, cells, spillovers), "--cofactor", 150, *options)
    assert "Marker values were transformed by arcsinh with cofactor 150," in paragraph
    assert "compensated" not in paragraph


@pytest.mark.parametrize(
    ("spillovers", "expected"),
    [([SPILLOVER] * 2, "own matrix, then"), ([None, SPILLOVER], "own matrix in 1 of the 2 files (tube1)")],
)
def test_compensated_files_are_identified(run_inputs, tmp_path, cells, spillovers, expected):
    paragraph = run_inputs(*write_fcs_files(tmp_path, cells, spillovers))
    assert f"compensated for spillover with each file's {expected}" in paragraph


def test_given_matrix_is_named(run_inputs, tmp_path, cells):
    (tmp_path / "matrix.csv").write_text("CD3,CD4\n1,0.1\n0,1\n")
    paths = write_fcs_files(tmp_path, cells, [None])
    assert "with the matrix in matrix.csv" in run_inputs(*paths, "--compensation", tmp_path / "matrix.csv")


def test_steps_that_did_not_occur_are_omitted(run_inputs, tmp_path, cells):
    cells.to_parquet(tmp_path / "cells.parquet")
    paragraph = run_inputs(tmp_path / "cells.parquet", "--methods", "kmeans", "--gate", "x>100")
    assert f"We phenotyped {(cells['x'] > 100).sum()} cells" in paragraph
    assert "All cells were clustered" in paragraph
    for claim in "were aligned", "lacked a marker", "relabelled", "Jensen", "analyst":
        assert claim not in paragraph


def test_cells_with_missing_markers_are_described(run_inputs, tmp_path, cells):
    cells.loc[:9, "CD3"] = np.nan
    cells.to_parquet(tmp_path / "cells.parquet")
    paragraph = run_inputs(tmp_path / "cells.parquet")
    assert "A subset of 590 cells that had every marker was clustered" in paragraph
    assert "lacked a marker took the majority of its 25 nearest cells" in paragraph


@pytest.mark.parametrize("expected", [None, "same correction", "rescaled", "treated as missing"])
def test_corrections_of_staining_are_described(conclave, tmp_path, expected):
    table = simulate_table("abcdef", cells_per_sample=300).drop(columns="truth")
    if expected == "same correction":
        table["batch"] = np.where(table["sample"] < "d", "first", "second")
    elif expected == "rescaled":
        table.loc[table["sample"] == "b", MARKERS] *= 10
    elif expected == "treated as missing":
        replace_with_background(table, "b", "CD3")
    table.to_parquet(tmp_path / "cells.parquet")
    conclave("run", tmp_path / "cells.parquet", "--out", tmp_path / "out", "--no-report")
    paragraph = read_paragraph(tmp_path / "out")
    for claim in "same correction", "rescaled", "treated as missing":
        assert (claim in paragraph) == (claim == expected)


def test_accepted_suggestions_are_credited_to_their_source(conclave, run, page_loader, tmp_path):
    def label_from_page(page):
        with page.expect_download() as download_info:
            page.click("#download")
        download_info.value.save_as(tmp_path / "names.csv")
        conclave("label", run, "--annotations", tmp_path / "names.csv")
        return json.loads((run / "run.json").read_text())["named_by"]

    page_loader(run / "annotate.html").click("#accept")
    counts = label_from_page(page_loader(run / "annotate.html"))  # reloaded from localStorage
    assert "person" not in counts and counts["accepted_starter"] >= 3
    assert "starter signatures, as accepted suggestions" in read_paragraph(run)
    assert "analyst" not in read_paragraph(run)

    path = run / "annotations" / "annotation_template_phenograph.csv"
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    first_id, second_id = np.flatnonzero(table["suggested_by"] == "starter")[:2]
    page = page_loader(run / "annotate.html")
    page.get_by_label(f"Name of PhenoGraph {first_id}", exact=True).fill("Typed in the page")
    table.loc[second_id, "annotation"] = "Typed in the file"
    table.to_csv(path, index=False)
    edited_counts = label_from_page(page)
    assert (edited_counts["person"], edited_counts["accepted_starter"]) == (2, counts["accepted_starter"] - 2)
