"""The release's FlowSOM, Pixie, MIBI and study results load in the commands that accept them.

test_unchanged_outputs.py also reads stored results: `flowsom --model`, `associate` and `normalize --curve`.
"""

from pathlib import Path

import pandas as pd
import pytest
import tifffile

from conclave_gpu import FlowSOM
from conclave_gpu.consensus.settings import PRESETS
from tests.formats.commands import run_commands
from tests.formats.contents import assert_equal_cells
from tests.formats.inputs import FIELDS, MARKERS

pytestmark = pytest.mark.usefixtures("working_copy")


@pytest.mark.parametrize(
    ("directory", "input_path"), [("flowsom", "inputs/cells.csv"), ("mapped", "inputs/new_cells.csv")]
)
def test_flowsom_model_reproduces_every_column(conclave, directory, input_path):
    conclave("flowsom", input_path, "--model", directory, "--out", "output", "--plots", "none")
    assert_equal_cells("output", directory)


@pytest.mark.parametrize("model_path", ["estimators/flowsom.json", "flowsom/model.json"])
def test_flowsom_model_is_saved_again_unchanged(model_path):
    FlowSOM.load(model_path).save("copy.json")
    assert Path("copy.json").read_text() == Path(model_path).read_text()


def test_saved_flowsom_estimator_reproduces_its_predictions():
    cells = pd.read_csv("inputs/new_cells.csv")[MARKERS].dropna()
    expected = pd.read_parquet("estimators/flowsom.parquet")["metacluster"]
    assert FlowSOM.load("estimators/flowsom.json").predict(cells).tolist() == expected.tolist()


def test_remap_reproduces_cells_and_masks(conclave, release_directory):
    masks = sorted(Path("pixie").glob("*_masks/*.tiff"))
    assert len(masks) == 2 * len(FIELDS)
    for path in Path("pixie/cells.parquet"), *masks:
        path.unlink()
    conclave("remap", "pixie")
    assert_equal_cells("pixie", release_directory / "pixie")
    for path in masks:
        assert tifffile.imread(path).tolist() == tifffile.imread(release_directory / path).tolist()


def test_features_reads_a_pixie_run(conclave):
    conclave("features", "pixie", "--out", "output", "--set", "neighbourhoods=0")
    assert pd.read_csv("output/fields.csv")["n_cells"].tolist() == [9] * len(FIELDS)


def test_quantified_table_is_an_input(conclave):
    output = conclave("inspect", "quantified/cell_table.parquet").output
    assert "CD3" in output and FIELDS[0] in output


@pytest.mark.parametrize("directory", ["compensated", "normalized", "mibi_qc"])
def test_mibi_output_is_the_input_of_qc(conclave, directory):
    conclave("mibi", "qc", directory, "--out", "output", "--controls", "Tonsil")
    assert pd.read_csv("output/slide_effects.csv")["channel"].tolist().count("CD3") == 2


def test_study_with_unchanged_settings_resumes_without_repeating_a_run(
    conclave, release_directory, monkeypatch
):
    release_preset = {
        "sampling": "stratified_proportional",
        "parameters": {"phenograph": {"n_neighbors": 20}},
    }
    monkeypatch.setitem(PRESETS, "default", release_preset)
    Path("study/scores.csv").unlink()
    run_commands(conclave, "study")
    for path in Path("study/finished.jsonl"), Path("study/scores.csv"):
        assert path.read_text() == (release_directory / path).read_text()


def test_study_with_earlier_defaults_is_archived_and_repeated(conclave, release_directory):
    for _ in range(2):
        run_commands(conclave, "study")
        for path in (release_directory / "study").iterdir():
            assert Path("study/format_1", path.name).read_bytes() == path.read_bytes()
        assert pd.read_json("study/finished.jsonl", lines=True)["sampling"].tolist() == ["balanced"] * 2
