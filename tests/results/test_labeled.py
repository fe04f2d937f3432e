"""The interface to a labelled result, on the results that the release wrote."""

import json
from pathlib import Path

import pandas as pd
import pytest

from conclave_gpu.core.errors import InputError
from conclave_gpu.results.labeled import open_labeled_result

pytestmark = pytest.mark.usefixtures("working_copy")


@pytest.mark.parametrize(
    ("directory", "workflow", "levels"),
    [
        ("paper", "consensus", ["cell_type"]),
        ("run", "consensus", ["cell_type", "cell_subtype", "cell_type_broad"]),
        ("applied", "consensus", ["cell_type", "cell_subtype", "cell_type_broad"]),
        ("flowsom", "FlowSOM", ["node", "metacluster"]),
        ("mapped", "FlowSOM", ["node", "metacluster"]),
        ("pixie", "Pixie", ["cell_meta_cluster", "cell_type"]),
    ],
)
def test_result_describes_its_cells(directory, workflow, levels):
    result = open_labeled_result(directory)
    cells = pd.read_parquet(result.cells_path)
    assert (result.workflow, result.levels) == (workflow, levels)
    assert result.label_column in levels
    assert result.sample_names == cells[result.sample_column].unique().tolist()
    labels = set(cells[result.label_column].convert_dtypes().dropna().astype(str))
    assert labels - {"Excluded", "-1"} <= set(result.type_names)


@pytest.mark.parametrize("directory", ["run", "flowsom"])
def test_inputs_are_reopened_and_verified(directory):
    inputs = open_labeled_result(directory).inputs
    assert inputs.locations == ["inputs/cells.csv"]
    assert inputs.open_verified_source().markers == list(inputs.settings.markers)
    relocated_path = Path("inputs/cells.csv").rename("relocated.csv")
    with pytest.raises(InputError, match="--input"):
        inputs.open_verified_source()
    assert inputs.open_verified_source([relocated_path]).files == [relocated_path.absolute()]
    with pytest.raises(InputError, match=r"new_cells\.csv is not what"):
        inputs.open_verified_source(["inputs/new_cells.csv"])


def test_pixie_result_has_no_input_tables():
    assert open_labeled_result("pixie").inputs is None


@pytest.mark.parametrize(
    ("manifest_path", "changes", "expected_message"),
    [
        ("run/run.json", {"state": "clustered"}, "conclave label"),
        ("pixie/run.json", {"state": "started"}, "conclave pixie"),
        ("flowsom/flowsom.json", {"complete": False}, "conclave flowsom"),
        ("flowsom/flowsom.json", {"format": 99}, "Upgrade"),
        ("tune/tune.json", {}, "not a run directory"),
    ],
)
def test_unusable_result_is_rejected(manifest_path, changes, expected_message):
    path = Path(manifest_path)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(InputError, match=expected_message):
        open_labeled_result(path.parent)


@pytest.mark.parametrize("command", ["export", "features"])
def test_unsupported_workflow_is_named(conclave, command):
    assert "contains a FlowSOM run" in conclave(command, "flowsom", "--out", "output.csv", status=2).output
    assert not Path("output.csv").exists()
