"""Tests of the data in the HTML pages, and of when the pages are written or deleted."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.consensus.report.methods_text import describe_methods
from conclave_gpu.io.row_groups import ParquetRowGroups
from conclave_gpu.plotting import tissue_maps
from conclave_gpu.plotting.colors import assign_type_colors
from conclave_gpu.plotting.heatmaps import order_by_similarity
from tests.consensus.cohorts import PANEL

METHODS = ["phenograph", "kmeans", "flowsom"]


def read_manifest(run):
    return json.loads((run / "run.json").read_text())


def list_pages(run):
    return sorted(path.stem for path in run.glob("*.html"))


def test_pages_are_up_to_date_or_absent_and_render_without_inputs(conclave, table, tmp_path):
    table.to_parquet(path := tmp_path / "in.parquet")
    run, options = tmp_path / "run", ["--markers", ",".join(PANEL), "--sample-size", 500]
    conclave("run", path, "--out", run, *options)
    original_report = (run / "report.html").read_bytes()
    conclave("label", run, "--no-report")
    assert list_pages(run) == []
    path.rename(tmp_path / "moved.parquet")
    conclave("report", run)
    assert list_pages(run) == ["annotate", "report"]
    assert (run / "report.html").read_bytes() == original_report
    conclave("cluster", tmp_path / "moved.parquet", "--out", run, *options, "--seed", 1, "--no-report")
    assert list_pages(run) == []
    assert list((run / "qc").iterdir()) == []
    conclave("report", run)
    assert list_pages(run) == ["annotate"]


def test_error_names_corrupt_qc_table(conclave, run):
    (run / "qc/types.csv").write_text("sample,n_cells\na,many\n")
    assert "types.csv" in conclave("report", run, status=2).output


def test_report_does_not_import_pandas_matplotlib_or_sklearn(run):
    script = (
        "import sys, pathlib; from conclave_gpu.consensus import jobs;"
        "jobs.write_run_reports(pathlib.Path(sys.argv[1]));"
        "print(*{'pandas', 'matplotlib', 'sklearn'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True).strip() == ""


def test_qc_tables_match_cell_tables(finished_run):
    cells, clusters = (
        pd.read_parquet(finished_run / "cells.parquet"),
        pd.read_parquet(finished_run / "clusters.parquet"),
    )
    labeled_cells = cells.query("cell_type != 'Unknown'")
    agreement = pd.DataFrame(
        {
            f"{method}_agrees": labeled_cells[f"{method}_type"] == labeled_cells["cell_type"]
            for method in METHODS
        }
    )
    agreement_counts = pd.read_csv(finished_run / "qc/agreement.csv").set_index(list(agreement))["n_cells"]
    assert agreement_counts.to_dict() == agreement.value_counts().to_dict()
    overlaps = pd.read_csv(finished_run / "qc/overlaps.csv").query(
        "first == 'kmeans' and second == 'flowsom'"
    )
    counts = overlaps.set_index(["first_cluster", "second_cluster"])["n_cells"]
    assert counts.to_dict() == clusters[["kmeans", "flowsom"]].value_counts().to_dict()
    types = cells["cell_type"].to_numpy()[clusters["row"]]
    assert pd.read_parquet(finished_run / "qc/embedding.parquet")["cell_type"].tolist() == types.tolist()
    expected = (
        pd.DataFrame(np.load(finished_run / "clustering.npz")["values"], columns=PANEL)
        .groupby(types)
        .median()
    )
    medians = pd.read_csv(finished_run / "qc/markers.csv").pivot(
        index="cell_type", columns="marker", values="median"
    )
    np.testing.assert_allclose(medians.loc[expected.index, PANEL], expected, atol=1e-6)


def test_region_neighbor_counts_include_every_cell(finished_run):
    (region,) = pd.read_csv(finished_run / "qc/regions.csv").itertuples()
    assert (region.sample, region.x, region.y) == ("c", 0, 0)
    totals = pd.read_csv(finished_run / "qc/region_neighbours.csv").groupby("labelling")["n_neighbours"].sum()
    assert totals.to_dict() == dict.fromkeys(["consensus", *METHODS], 25 * region.n_cells)


def test_methods_paragraph_reflects_settings(finished_run):
    manifest = read_manifest(finished_run)
    paragraph, references = describe_methods(manifest)
    assert f"k-means (Lloyd 1982; {manifest['clusters']['kmeans']} clusters)" in paragraph
    assert "All cells were clustered" in paragraph
    assert "UMAP" not in paragraph + "".join(references)
    assert "labelled by a neural network with one hidden layer" in paragraph
    manifest |= {"n_sampled": 100, "clusters": {"mine": 4}}
    manifest["applied_steps"]["alignment"] = False
    manifest["settings"] |= {
        "normalize": "zscore",
        "reduce": "pca",
        "classify": "oracle",
        "safeguards": False,
    }
    manifest["settings"]["input"] |= {"transform": "arcsinh", "cofactor": 5}
    paragraph, references = describe_methods(manifest)
    for phrase in "cofactor 5, then z-scored", "100 cells", "by PCA", "mine (4 clusters)", "method 'oracle'":
        assert phrase in paragraph
    assert not any(
        word in paragraph + "".join(references) for word in ("Levine", "aligned", "plurality", "network")
    )


def test_type_colors_are_unique_and_order_independent():
    names = [f"type {number}" for number in range(90)]
    colors = assign_type_colors([*names, "Unknown", "Excluded"])
    assert len(set(colors)) == 92
    assert assign_type_colors(names[::-1]) == colors[:90][::-1]


@given(st.integers(0, 99), st.integers(1, 5))
def test_similar_rows_are_adjacent(seed, n_patterns):
    patterns = np.random.default_rng(seed).integers(n_patterns, size=15)
    order = order_by_similarity(np.eye(5)[patterns] + np.random.default_rng(seed).random((15, 5)) / 20)
    assert sorted(order) == list(range(15))
    assert np.count_nonzero(np.diff(patterns[order])) == len(set(patterns)) - 1


def write_row_groups(directory, frame, row_group_size):
    frame.to_parquet(path := directory / "table.parquet", row_group_size=row_group_size)
    string_columns = list(frame.select_dtypes("category"))
    return ParquetRowGroups(path, string_columns, list(frame.columns.difference(string_columns)))


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_cell_maps_preserve_coordinates_and_types(tmp_path, row_group_size):
    rng, samples, types = np.random.default_rng(0), ["a", "empty", "b"], ["T", "B"]
    cells = pd.DataFrame({"x": rng.normal(0, 500, 60), "y": rng.random(60), "confidence": rng.random(60)})
    cells["sample"], cells["type"] = (pd.Categorical(rng.choice(names, 60)) for names in (["a", "b"], types))
    cells.loc[3, "x"] = np.nan
    sizes = cells["sample"].value_counts().reindex(samples, fill_value=0).to_numpy()
    maps = tissue_maps.build_cell_maps(
        write_row_groups(tmp_path, cells, row_group_size),
        samples,
        sample_sizes=sizes,
        is_flagged=np.zeros(3, bool),
        label_columns=["type"],
        types=types,
    )
    expected_cells, (left, _, right, _) = cells.dropna().query("sample == 'b'"), maps["boxes"][2]
    sample_rows = slice(*maps["starts"][2:])
    np.testing.assert_allclose(
        left + (right - left) * (maps["x"][sample_rows] / 65_535), expected_cells["x"], atol=0.05
    )
    assert [types[code] for code in maps["labels"][0][sample_rows]] == expected_cells["type"].tolist()


def test_tiles_are_merged_for_outlying_coordinates(tmp_path):
    tiles = pd.DataFrame({"x": [-50, 0, 10**14], "y": [0, 0, 10**14], "n_cells": [1, 3, 1]})
    tiles = tiles.assign(sample=pd.Categorical(["a"] * 3), mean_confidence=[0.0, 1.0, 1.0])
    maps = tissue_maps.build_tile_maps(write_row_groups(tmp_path, tiles, 2), ["none", "a"])
    assert len(maps["confidence"]) <= tissue_maps.MAX_TILES
    assert maps["confidence"][maps["confidence"] > 0].tolist() == [1 + round(0.75 * 254), 255]
