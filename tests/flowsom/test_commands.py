import errno
import json
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from conclave_gpu import FlowSOM
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.flowsom.overview import PLOT_NAMES

MARKERS = ["CD3", "CD4", "CD8", "CD19", r"$\oops{$"]
FAST_OPTIONS = ("--grid", "4x3", "--rlen", 5, "--metaclusters", 4, "--plots", "none", "--device", "cpu")


@pytest.fixture
def table(blobs):
    cells, types = blobs(900)
    return pd.DataFrame(5 * np.sinh(cells), columns=MARKERS).assign(
        sample=np.repeat(["a", "=b", "c"], 300), cell_type=np.array(list("TBNM"))[types]
    )


@pytest.fixture
def flowsom(conclave, table, tmp_path):
    """A function that runs the command on the current `table`, and returns its directory or error output."""

    def run_command(*options, output_name="out", status=0):
        table.to_parquet(tmp_path / "cells.parquet")
        result = conclave(
            "flowsom", tmp_path / "cells.parquet", "--out", tmp_path / output_name, *options, status=status
        )
        return result.output if status else tmp_path / output_name

    return run_command


def read_cells(directory):
    return pd.read_parquet(directory / "cells.parquet")


def test_command_matches_estimator_labels_and_tables(flowsom, table):
    output_directory = flowsom(
        *FAST_OPTIONS, "--cofactor", 5, "--scale", "--importance", "CD4=2", "--seed", 3
    )
    cells, values = read_cells(output_directory), np.arcsinh(table[MARKERS].astype(float) / 5)
    expected = FlowSOM(4, grid=(4, 3), rlen=5, scale=True, importance={"CD4": 2}, random_state=3).fit(values)
    np.testing.assert_array_equal(cells["node"], expected.nodes_)
    np.testing.assert_array_equal(cells["metacluster"], expected.labels_)
    np.testing.assert_array_equal(cells["outlier"], expected.outliers(values))
    assert cells["sample"].tolist() == table["sample"].tolist()
    metaclusters = pd.read_csv(output_directory / "metaclusters.csv")
    np.testing.assert_array_equal(metaclusters["n_cells"], np.bincount(expected.labels_))
    np.testing.assert_allclose(
        metaclusters.filter(like="median_"), values.groupby(expected.labels_).median(), 1e-5
    )
    counts = pd.read_csv(output_directory / "per_sample/node_counts.csv", index_col="sample")
    assert counts.sum(axis=1).to_dict() == {"a": 300, "'=b": 300, "c": 300}
    assert json.loads((output_directory / "flowsom.json").read_text())["n_steps"] == 4500


def test_missing_and_gated_cells_keep_their_rows_and_are_not_trained_on(flowsom, table):
    table.loc[[3, 400], "CD4"] = np.nan
    table.loc[5, MARKERS] = np.nan
    table["DNA1"] = np.where(table["sample"] == "c", 1, 200)
    output_directory = flowsom(*FAST_OPTIONS, "--markers", ",".join(MARKERS), "--gate", "DNA1>100")
    cells = read_cells(output_directory)
    assert cells["row"].tolist() == list(range(900))
    assert cells.index[cells["outcome"] == "missing"].tolist() == [3, 5, 400]
    assert (cells["outcome"][600:] == "excluded").all()
    for column in "node", "metacluster":
        assert ((cells[column] == -1) == (cells["outcome"] != "mapped")).all()
    assert pd.read_csv(output_directory / "per_sample/samples.csv")["n_mapped"].tolist() == [298, 299, 0]
    assert json.loads((output_directory / "flowsom.json").read_text())["n_training_cells"] == 597


def test_saved_model_reproduces_training_assignments(flowsom, conclave, table, tmp_path):
    output_directory = flowsom(*FAST_OPTIONS, "--cofactor", 5, "--scale")
    expected = read_cells(output_directory)[table["cell_type"] == "T"].reset_index()
    new_table = table[table["cell_type"] == "T"][table.columns[::-1]]
    new_table.to_parquet(tmp_path / "new.parquet", index=False)
    conclave(
        "flowsom",
        tmp_path / "new.parquet",
        "--model",
        output_directory,
        "--out",
        tmp_path / "cli",
        "--plots",
        "none",
    )
    model = FlowSOM.load(output_directory)
    model.map_files(tmp_path / "new.parquet", tmp_path / "python", plots="none")
    result_columns = ["node", "metacluster", "distance", "outlier"]
    for directory_name in "cli", "python":
        pd.testing.assert_frame_equal(
            read_cells(tmp_path / directory_name)[result_columns], expected[result_columns]
        )
    np.testing.assert_array_equal(model.predict_nodes(new_table), expected["node"])


def test_changing_metacluster_count_preserves_nodes(flowsom):
    model_directory = flowsom(*FAST_OPTIONS)
    reclustered_cells = read_cells(
        flowsom("--model", model_directory, "--metaclusters", 2, "--plots", "none", output_name="two")
    )
    assert reclustered_cells["node"].equals(read_cells(model_directory)["node"])
    assert set(reclustered_cells["metacluster"]) == {0, 1}


def test_options_that_conflict_with_model_are_rejected(flowsom):
    model_options = ("--model", flowsom(*FAST_OPTIONS, "--cofactor", 5))
    assert "fixes --cofactor" in flowsom(*model_options, "--cofactor", 150, output_name="new", status=2)
    assert "fixes --markers" in flowsom(*model_options, "--markers", "CD3,CD4", output_name="new", status=2)
    assert "--rlen is for training" in flowsom(*model_options, "--rlen", 3, output_name="new", status=2)
    assert "another directory" in flowsom(*model_options, status=2)
    flowsom(*model_options, "--cofactor", 5, "--transform", "Arcsinh", "--plots", "none", output_name="new")


def test_model_fitted_in_python_requires_transform(flowsom, table, tmp_path):
    estimator = FlowSOM(4, grid=(4, 3), rlen=5).fit(np.arcsinh(table[MARKERS].astype(float) / 5))
    estimator.save(tmp_path / "model.json")
    options = ("--model", tmp_path / "model.json", "--plots", "none")
    assert "Give --transform" in flowsom(*options, status=2)
    np.testing.assert_array_equal(read_cells(flowsom(*options, "--cofactor", 5))["node"], estimator.nodes_)


def test_results_are_independent_of_chunk_size_and_device(flowsom, cuda, monkeypatch):
    options = (*FAST_OPTIONS, "--rlen", 1, "--train-cells", 100, "--cofactor", 5)
    unchunked_directory = flowsom(*options)
    monkeypatch.setattr("conclave_gpu.io.file_source.CHUNK_ROWS", 250)
    chunked_directory = flowsom(*options, "--device", "cuda", output_name="chunked")
    pd.testing.assert_frame_equal(read_cells(chunked_directory), read_cells(unchunked_directory))
    for name in "model.json", "nodes.csv", "per_sample/node_medians.csv":
        assert (chunked_directory / name).read_bytes() == (unchunked_directory / name).read_bytes()


def test_plots_accept_any_marker_name_and_stale_plots_are_removed(flowsom):
    output_directory = flowsom(
        *FAST_OPTIONS, "--grid", "3x1", "--metaclusters", 2, "--cofactor", 5, "--plots", "svg"
    )
    assert {path.stem for path in (output_directory / "plots").iterdir()} == set(PLOT_NAMES)
    assert MARKERS[-1] in (output_directory / "plots/heatmap.svg").read_text()
    assert (
        pd.read_csv(output_directory / "nodes.csv")["mixed_marker"].count() == 1
    )  # four populations in three nodes
    assert not list((flowsom(*FAST_OPTIONS) / "plots").iterdir())


@pytest.mark.parametrize("plot_name", ["star_tree", "star_grid", "metaclusters", "heatmap"])
def test_single_constant_node_can_be_plotted(plot_name, tmp_path):
    FlowSOM(1, grid=(1, 1), rlen=1).fit(np.ones((5, 1))).plot(plot_name).savefig(tmp_path / "plot.svg")
    assert "(100.0%)" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--grid", "ten"), "--grid takes a value such as 10x10"),
        (("--grid", "32x32"), "needs at least as many cells"),
        (("--alpha", "0.05"), "alpha must be a list of 2 values, each a number"),
        (("--metaclusters", "many"), "a number or auto"),
        (("--metaclusters", 95), "up to 90 metaclusters"),
        (("--importance", "cd4=2"), "Did you mean 'CD4'"),
        (("--plots", "gif"), "--plots must be one of"),
        (("--model", "nowhere"), "no model at nowhere"),
    ],
)
def test_invalid_option_is_reported_and_nothing_is_written(flowsom, tmp_path, options, expected_message):
    assert expected_message in flowsom(*options, status=2)
    assert not (tmp_path / "out").exists()


def test_error_names_marker_missing_in_all_cells(flowsom, table):
    table["CD8"] = np.nan
    assert "'CD8'" in flowsom("--markers", "CD3,CD8", status=2)


def test_output_directory_with_other_files_is_rejected(flowsom):
    assert "already contains other files" in flowsom(*FAST_OPTIONS, output_name=".", status=2)


def test_tune_recommends_valid_flowsom_options(conclave, flowsom, table, tmp_path):
    table.to_parquet(tmp_path / "input.parquet")
    sweep_options = (
        "--grid",
        "3x2,4x3",
        "--alpha",
        "0.1,0.05",
        "--rlen",
        "1,5,10",
        "--repeats",
        2,
        "--cells",
        450,
    )
    output = conclave(
        "tune", tmp_path / "input.parquet", "--out", tmp_path / "tune", *sweep_options, "--cofactor", 5
    ).output
    recommendation = json.loads((tmp_path / "tune/tune.json").read_text())["recommended"]
    assert recommendation["options"] in output
    assert recommendation["rlen"] == ceil_div(recommendation["rlen_in_sweep"], 2)
    assert len(pd.read_csv(tmp_path / "tune/sweep.csv")) == 6
    assert len(list((tmp_path / "tune").glob("*.png"))) == 3
    output_directory = flowsom(
        *shlex.split(recommendation["options"]), "--metaclusters", 4, "--cofactor", 5, "--plots", "none"
    )
    assert adjusted_rand_score(table["cell_type"], read_cells(output_directory)["metacluster"]) == 1


@pytest.mark.parametrize("is_rerun", [False, True])
@pytest.mark.parametrize("failing_function", ["write_csv", "save_plots"])
def test_interrupted_tune_has_no_recommendation_and_can_be_rerun(
    conclave, table, tmp_path, monkeypatch, failing_function, is_rerun
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    table.to_parquet(tmp_path / "input.parquet")
    manifest_path = tmp_path / "tune/tune.json"
    command = ("tune", tmp_path / "input.parquet", "--out", manifest_path.parent, "--cofactor", 5)
    command += ("--grid", "3x2", "--alpha", "0.1,0.05", "--rlen", "1,2", "--repeats", 2)
    if is_rerun:
        conclave(*command, "--plots", "none")
    with monkeypatch.context() as patch:
        patch.setattr(f"conclave_gpu.flowsom.tune.{failing_function}", raise_disk_full)
        conclave(*command, status=2)
    assert "recommended" not in json.loads(manifest_path.read_text())

    conclave(*command, "--plots", "none")
    assert "recommended" in json.loads(manifest_path.read_text())
    assert len(pd.read_csv(tmp_path / "tune/sweep.csv")) == 2


def test_metaclusters_match_manual_gates_of_public_data(conclave, public_data, tmp_path):
    path = public_data / "labelled/mem_pbmc_cytof.parquet"
    markers = json.loads((path.parent / "datasets.json").read_text())[path.stem]["markers"]
    conclave(
        "flowsom",
        path,
        "--out",
        tmp_path,
        "--markers",
        ",".join(markers),
        "--cofactor",
        15,
        "--plots",
        "none",
    )
    assert adjusted_rand_score(pd.read_parquet(path)["cell_type"], read_cells(tmp_path)["metacluster"]) > 0.9
