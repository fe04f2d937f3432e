"""End-to-end tests of the commands, from input files to run directories."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import jensenshannon
from sklearn.metrics import adjusted_rand_score

from conclave_gpu import Conclave
from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.consensus import calibration
from conclave_gpu.io import array_source
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    make_cohort_table,
    make_tissue_table,
    write_true_annotations,
)

METHODS = ["phenograph", "kmeans", "flowsom"]


def read_cells(run_directory):
    return pd.read_parquet(run_directory / "cells.parquet")


def test_cluster_then_label_writes_documented_files_and_correct_types(conclave, table, clustered):
    assert not (clustered / "cells.parquet").exists()
    annotation_table = pd.read_csv(clustered / "annotations" / "annotation_template_kmeans.csv")
    assert list(annotation_table)[:3] == ["cluster_id", "n_cells", "annotation"]
    cluster_sizes = np.bincount(pd.read_parquet(clustered / "clusters.parquet")["kmeans"])
    assert annotation_table["n_cells"].tolist() == cluster_sizes.tolist()
    write_true_annotations(clustered, table["truth"])
    assert "Labelled 1,800 cells" in conclave("label", clustered).output
    cells = read_cells(clustered)
    result_columns = [
        "cell_type",
        "confidence",
        "neighbour_share",
        *(f"{method}_type" for method in METHODS),
        "flag",
    ]
    assert list(cells) == ["row", "sample", "x", "y", *result_columns]
    assert cells["row"].tolist() == list(range(1800))
    assert cells["sample"].tolist() == table["sample"].astype(str).tolist()
    assert cells[["x", "y"]].equals(table[["x", "y"]])
    assert (cells["cell_type"] == table["truth"]).mean() >= 0.995
    manifest = json.loads((clustered / "run.json").read_text())
    assert manifest["stages"]["classify"]["implementation"]["labeller"]
    assert manifest["packages"]["numpy"] == np.__version__


def test_sample_qc_scores_match_values_computed_from_cells(conclave, tmp_path, run):
    table, markers = make_tissue_table(3000, 3)
    table[markers] += np.random.default_rng(0).normal(0, 4, (3000, len(markers)))
    table.to_parquet(tmp_path / "noisy.parquet")
    conclave("run", tmp_path / "noisy.parquet", "--out", run, "--markers", ",".join(markers))
    sample_qc = pd.read_csv(run / "qc" / "samples.csv")
    label_columns = ["cell_type", *(f"{method}_type" for method in METHODS)]
    assert ",".join(sample_qc) == "sample,n_cells,disagreement_pct,mean_confidence,jsd,flagged,reason"
    assert sample_qc["flagged"].dtype == bool
    assert sample_qc["disagreement_pct"].max() > 0
    for row, (sample, cells) in zip(sample_qc.itertuples(), read_cells(run).groupby("sample"), strict=True):
        type_counts = cells[label_columns].apply(pd.Series.value_counts).fillna(0).to_numpy().T
        divergences = [
            jensenshannon(type_counts[i], type_counts[j], base=2) ** 2 for i in range(4) for j in range(i)
        ]
        is_disputed = cells[label_columns[1:]].nunique(axis=1) == 3
        expected = 100 * is_disputed.mean(), cells["confidence"].mean(), np.mean(divergences)
        assert (row.sample, row.n_cells) == (sample, len(cells))
        assert (row.disagreement_pct, row.mean_confidence, row.jsd) == pytest.approx(expected, rel=1e-5)


def test_run_without_annotations_names_types_by_markers(conclave, table, cells_file, run):
    conclave("run", cells_file, "--out", run)
    names = read_cells(run)["cell_type"]
    assert adjusted_rand_score(table["truth"], names) >= 0.99
    assert names[table["truth"] == "CD8 T"].mode()[0] == "CD45+ CD3+ CD8+"


def test_demo_recovers_simulated_types(conclave, tmp_path):
    conclave("demo", "--out", tmp_path / "demo")
    truth = pd.read_parquet(tmp_path / "demo" / "simulated_cohort.parquet")["cell_type"]
    assert adjusted_rand_score(truth, read_cells(tmp_path / "demo" / "run")["cell_type"]) >= 0.95


def test_output_depends_on_seed_but_not_on_thread_count(conclave, tmp_path):
    table, _ = make_tissue_table(12_000, 4)
    table.to_parquet(path := tmp_path / "tissue.parquet")

    def run_and_read_bytes(thread_count, seed):
        output_directory = tmp_path / f"{thread_count}-{seed}"
        options = "--threads", thread_count, "--seed", seed, "--sample-size", 5000, "--device", "cpu"
        conclave("run", path, "--out", output_directory, *options)
        return (output_directory / "cells.parquet").read_bytes()

    expected = run_and_read_bytes(thread_count=1, seed=7)
    assert run_and_read_bytes(thread_count=2, seed=7) == expected
    assert run_and_read_bytes(thread_count=5, seed=7) == expected
    assert run_and_read_bytes(thread_count=2, seed=8) != expected


def test_results_are_independent_of_chunking_and_streaming(monkeypatch):
    table, markers = make_tissue_table(5000, 3)
    table.loc[::50, "CD3"] = np.nan
    monkeypatch.setattr(calibration, "_MIN_POOL_CELLS", 3000)

    def fit_model():
        model = Conclave(sample_size=1000, device="cpu")
        return model.fit(table[markers], samples=table["sample"], positions=table[["x", "y"]])

    resident_model = fit_model()
    monkeypatch.setattr(array_source, "CHUNK_ROWS", 333)
    monkeypatch.setattr(CpuBackend, "max_resident_bytes", 100_000)
    streamed_model = fit_model()
    assert streamed_model.cells_.equals(resident_model.cells_)
    assert all(streamed_model.qc_[name].equals(scores) for name, scores in resident_model.qc_.items())


def test_cli_and_estimator_results_are_equal(conclave, table, tmp_path, run):
    table[PANEL] = np.sinh(table[PANEL] / 2) * 5
    paths = [tmp_path / "first.csv", tmp_path / "second.parquet"]
    table[:1000].to_csv(paths[0], index=False)
    table[1000:][table.columns[::-1]].to_parquet(paths[1])
    conclave(
        "run", *paths, "--out", run, "--transform", "arcsinh", "--cofactor", 5, "--seed", 3, "--device", "cpu"
    )
    model = Conclave(cofactor=5, random_state=3, device="cpu").fit(table[PANEL], samples=table["sample"])
    assert read_cells(run)["cell_type"].tolist() == model.cells_["cell_type"].tolist()
    assert read_cells(run)["confidence"].tolist() == model.cells_["confidence"].tolist()
    loaded_model = Conclave.load(run, device="cpu")
    assert (
        loaded_model.predict(table[PANEL[::-1]], samples=table["sample"]).tolist() == model.labels_.tolist()
    )


def test_gated_and_empty_cells_keep_their_rows(conclave, table, tmp_path, run):
    table = table.assign(DNA=np.arange(len(table)) % 10)
    table.loc[1, PANEL] = np.nan
    table.to_csv(path := tmp_path / "gated.csv", index=False)
    conclave("run", path, "--out", run, "--markers", ",".join(PANEL), "--gate", "DNA>0")
    cells = read_cells(run)
    assert (cells["cell_type"] == "Excluded").tolist() == (table["DNA"] == 0).tolist()
    assert cells.loc[1, ["cell_type", "flag"]].tolist() == ["Unknown", "no_values"]
    assert (table["DNA"][pd.read_parquet(run / "clusters.parquet")["row"]] > 0).all()


def test_saved_settings_file_reproduces_run(conclave, cells_file, run, tmp_path):
    options = "--seed", 5, "--sample-size", 900
    options += "--methods", "kmeans,phenograph", "--set", "kmeans.n_clusters=9"
    conclave("run", cells_file, "--out", run, *options, "--markers", ",".join(PANEL[:8]), "--device", "cpu")
    assert pd.read_parquet(run / "clusters.parquet")["kmeans"].nunique() == 9
    conclave(
        "run", cells_file, "--out", tmp_path / "rerun", "--config", run / "settings.yaml", "--device", "cpu"
    )
    assert read_cells(tmp_path / "rerun").equals(read_cells(run))


def test_apply_reproduces_labels_of_training_sample(conclave, table, cells_file, run, tmp_path):
    conclave("run", cells_file, "--out", run)
    is_selected = table["sample"] == 2
    table[is_selected][table.columns[::-1]].to_parquet(tmp_path / "one_sample.parquet")
    conclave("apply", run, tmp_path / "one_sample.parquet", "--out", tmp_path / "applied")
    expected = read_cells(run)[is_selected].drop(columns="row").reset_index(drop=True)
    assert read_cells(tmp_path / "applied").drop(columns="row").equals(expected)


def test_apply_flags_sample_with_novel_cell_type(conclave, cells_file, run, tmp_path):
    conclave("run", cells_file, "--out", run)
    make_cohort_table(
        {"typical": MIXED_TYPE_COUNTS, "novel": {**MIXED_TYPE_COUNTS, "NK": 300}}, seed=4
    ).to_parquet(tmp_path / "new.parquet")
    conclave("apply", run, tmp_path / "new.parquet", "--out", tmp_path / "applied")
    sample_qc = pd.read_csv(tmp_path / "applied" / "qc" / "samples.csv", index_col="sample")
    assert sample_qc["flagged"].to_dict() == {"typical": False, "novel": True}
    assert "unlike the template" in sample_qc.loc["novel", "reason"]


def get_imported_packages(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "conclave_gpu", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}


def test_help_and_run_do_not_import_heavy_libraries(cells_file, run):
    assert not get_imported_packages("--help") & {"numpy", "numba", "pyarrow"}
    run_packages = get_imported_packages("run", cells_file, "--out", run, "--device", "cpu")
    assert not run_packages & {"sklearn", "pandas", "matplotlib"}
