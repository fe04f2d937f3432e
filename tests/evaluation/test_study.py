from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import matthews_corrcoef

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import clustering
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages import cluster
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.evaluation import grid
from conclave_gpu.evaluation.datasets import add_cohort_noise, open_study_dataset
from conclave_gpu.evaluation.simulation import simulate_table
from tests.consensus.cohorts import fit_annotated_model

CPU = select_backend("cpu")
SMALL_SAMPLE_OPTIONS = ("--sample-size", 400, "--set", "landmarks=200")
CELL_TABLE = simulate_table("dummy6", 800, overlap=0.2).to_pandas()


@pytest.fixture
def call_counts(monkeypatch):
    """The number of calls to each expensive stage, by function name."""
    counts = Counter()

    def count_calls(module, name):
        def call_and_count(*arguments, original=getattr(module, name), **options):  # noqa: B008
            counts[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(module, name, call_and_count)

    for name in "fit_normalizer", "embed_landmarks", "select_subsample_rows", "reduce_cells":
        count_calls(clustering, name)
    for module, name in (
        (cluster, "run_phenograph"),
        (cluster, "fit_kmeans"),
        (grid, "build_model"),
        (grid, "CellClassifier"),
    ):
        count_calls(module, name)
    return counts


@pytest.fixture
def disabled_plots(monkeypatch):
    monkeypatch.setattr("conclave_gpu.evaluation.study.make_study_figures", lambda tables, steps: {})


def test_shared_stages_run_once_and_scores_match_separate_runs(call_counts):
    choices = {
        "normalize": ["zscore", "aligned"],
        "sampling": ["random", "stratified_equal"],
        "reduce": ["none", "pca"],
        "voters": ["kmeans", "phenograph+kmeans+flowsom"],
        "classify": ["neighbours", "lda"],
    }
    base_settings = {"sample_size": 400, "landmarks": 200, "parameters": {"pca": {"n_components": 3}}}
    pipeline_grid = grid.PipelineGrid.build(Settings.build(base_settings), choices)
    labeled_cells = open_study_dataset(CPU, ["dummy6"], InputSettings(), n_cells=800).get_cells(0.2, 0)
    scores = list(
        grid.PipelineScorer(labeled_cells, pipeline_grid, 0, 1000).score_pipelines(pipeline_grid.pipelines)
    )
    assert call_counts == {
        **{"fit_normalizer": 2, "embed_landmarks": 2, "select_subsample_rows": 4, "reduce_cells": 4},
        **{"run_phenograph": 8, "fit_kmeans": 8, "build_model": 16, "CellClassifier": 32},
    }
    table = CELL_TABLE.assign(truth=CELL_TABLE["cell_type"], sample="all", x=0, y=0)
    for pipeline, metrics in scores[::5]:
        options = pipeline._asdict()
        estimator = fit_annotated_model(
            table,
            CELL_TABLE.columns[:6],
            methods=options.pop("voters").split("+"),
            settings=base_settings,
            **options,
        )
        assert metrics["mcc"] == pytest.approx(
            matthews_corrcoef(table["truth"], estimator.cells_["cell_type"])
        )
        assert metrics["clusters"] == sum(map(len, estimator.annotations_.values()))


def test_overlap_and_noise_series_write_tables_and_plots(conclave, tmp_path):
    series_options = ("--overlap", "0.01,0.35", "--noise", "0,1", "--repeats", 2)
    options = (*series_options, "--cells", 600, *SMALL_SAMPLE_OPTIONS)
    conclave(
        "benchmark", "dummy6", "--voters", "kmeans,kmeans+sklearn.cluster.Birch", *options, "--out", tmp_path
    )
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert len(scores) == 16
    assert set(scores["voters"]) == {"kmeans", "kmeans+sklearn_birch"}
    mcc = scores.groupby(["overlap", "noise"])["mcc"].mean()
    assert mcc[0.01, 0] > max(0.9, mcc[0.35, 0], mcc[0.01, 1])
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "ranking",
        "steps",
        "top_shares",
        "overlap",
        "noise",
    }
    assert {path.stem for path in tmp_path.glob("*.csv")} == {"scores", "ranking", "methods", "tests"}


def test_study_resumes_and_computes_only_new_pipelines(conclave, tmp_path, call_counts, disabled_plots):
    options = ("--cells", 600, *SMALL_SAMPLE_OPTIONS, "--normalize", "none,log")
    command = ("benchmark", "dummy6", *options, "--out", tmp_path)
    conclave(*command, "--classify", "neighbours,lda")
    expected_csv = (tmp_path / "scores.csv").read_text()
    journal_path = tmp_path / "finished.jsonl"
    journal_path.write_bytes(journal_path.read_bytes()[:-30])
    call_counts.clear()
    conclave(*command, "--classify", "neighbours,lda")
    assert (tmp_path / "scores.csv").read_text() == expected_csv
    assert (call_counts["fit_normalizer"], call_counts["CellClassifier"]) == (1, 1)
    conclave(*command, "--classify", "neighbours,lda,svm", "--set", "svm.C=3")
    assert call_counts["CellClassifier"] == 3
    for override, name in ("svm.C=4", "method svm"), ("template_size=9", "template_size"):
        assert (
            f"differs in {name}"
            in conclave(*command, "--classify", "svm", "--set", override, status=2).output
        )


def test_file_input_scores_match_the_simulated_dataset(conclave, tmp_path, disabled_plots):
    """A numeric `--truth` column must not be detected as a marker."""
    CELL_TABLE.assign(cell_type=CELL_TABLE["cell_type"].str[-1].astype(int) + 0.5).rename(
        columns={"cell_type": "CD99"}
    ).to_csv(tmp_path / "in.csv", sep=";", index=False)
    options = ("--voters", "phenograph", "--noise", "0,0.5", *SMALL_SAMPLE_OPTIONS, "--out")
    conclave("benchmark", tmp_path / "in.csv", "--truth", "cd99", *options, tmp_path / "a")
    conclave("benchmark", "dummy6", "--cells", 800, "--overlap", 0.2, *options, tmp_path / "b")
    file_mcc, simulated_mcc = (pd.read_csv(tmp_path / name / "scores.csv")["mcc"] for name in "ab")
    assert file_mcc.equals(simulated_mcc)
    CELL_TABLE[:700].to_csv(tmp_path / "in.csv", header=[*CELL_TABLE.columns[:6], "cd99"], index=False)
    result = conclave("benchmark", tmp_path / "in.csv", "--truth", "cd99", *options, tmp_path / "a", status=2)
    assert "differs in input" in result.output


def test_truth_labels_are_normalized_for_case_and_whitespace(tmp_path):
    CELL_TABLE[:400].assign(cell_type=["B cell", "b cell ", "T", "", "Unlabeled"] * 80).to_csv(
        tmp_path / "a.csv", index=False
    )
    CELL_TABLE[400:].assign(cell_type=["T", None] * 200).to_parquet(tmp_path / "b.parquet")
    inputs = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    labeled_cells = open_study_dataset(CPU, inputs, InputSettings(), "cell_type", ["unlabeled"]).get_cells(
        None, 0
    )
    assert labeled_cells.vocabulary.types == ["B cell", "T", "Unknown"]
    assert labeled_cells.truth.tolist() == [0, 0, 1, 2, 2] * 80 + [1, 2] * 200
    noisy_cohort = add_cohort_noise(labeled_cells, 0.5, 0).cohort
    np.testing.assert_array_equal(noisy_cohort.counts.cells, [400, 400])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("FILE", "--truth"),
        ("FILE --truth celltype2", "Did you mean 'cell_type'"),
        ("FILE --truth marker_01", "over 500 types"),
        ("FILE --truth marker_01 --markers marker_01,marker_02", "cannot also be"),
        ("FILE --truth cell_type --ignore none", "no cell has"),
        ("FILE --truth cell_type --overlap 0.1", "apply only to dummy6"),
        ("dummy6 --noise 5%", "must be comma-separated numbers"),
        ("dummy6 --noise 25", "0.25 for 25%"),
        ("dummy6 --markers a", "no effect"),
        ("dummy6 --normalize zscore,z", "normalize must be one of"),
        ("dummy6 --voters kmeans+kmeans", "different methods"),
        ("dummy6 --voters kmeans,spectral", "up to 10,000 cells"),
        ("dummy6 --repeats 100000", "1,000,000 runs"),
    ],
)
def test_invalid_options_are_rejected_without_output(conclave, tmp_path, options, expected_message):
    CELL_TABLE.to_parquet(tmp_path / "in.parquet")
    arguments = [tmp_path / "in.parquet" if argument == "FILE" else argument for argument in options.split()]
    assert expected_message in conclave("benchmark", *arguments, "--out", tmp_path / "out", status=2).output
    assert not (tmp_path / "out").exists()


def test_output_directory_with_unrelated_files_is_rejected(conclave, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    assert "other files" in conclave("benchmark", "dummy6", "--out", tmp_path, status=2).output
