"""Every command that writes a result directory locks it, protects its inputs and writes durably."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.evaluation.study import StudyDirectory
from conclave_gpu.flowsom.job import FlowSomDirectory
from conclave_gpu.flowsom.tune import TuneDirectory
from conclave_gpu.results.lock import lock_output_directory
from tests.formats.commands import COMMANDS

pytestmark = pytest.mark.usefixtures("working_copy")

MANIFEST_NAMES = {
    "paper": "run.json",
    "applied": "run.json",
    "pixie": "run.json",
    "flowsom": "flowsom.json",
    "mapped": "flowsom.json",
    "tune": "tune.json",
    "study": "study.json",
    "features": "features.json",
    "outcomes": "outcomes.json",
    "compensated": "mibi.json",
    "calibrated": "mibi.json",
    "normalized": "mibi.json",
    "mibi_qc": "mibi.json",
}
"""By output directory, as in `COMMANDS`."""


def get_arguments(directory):
    (command,) = COMMANDS[directory]
    return shlex.split(command)


def get_single_thread_arguments(directory):
    """Background writes would race with the assertions. `mibi calibrate` has no --threads."""
    return get_arguments(directory) + ([] if directory == "calibrated" else ["--threads", "1"])


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("directory", MANIFEST_NAMES)
def test_locked_directory_is_rejected(conclave, directory):
    expected_files = read_files(directory)
    with lock_output_directory(Path(directory), MANIFEST_NAMES[directory]):
        assert "Another conclave command" in conclave(*get_arguments(directory), status=2).output
    assert read_files(directory) == expected_files


@pytest.mark.parametrize("directory", MANIFEST_NAMES)
def test_later_format_is_not_overwritten(conclave, directory):
    manifest_path = Path(directory, MANIFEST_NAMES[directory])
    manifest = json.loads(manifest_path.read_bytes())
    manifest["format" if "format" in manifest else "format_version"] = 99
    manifest_path.write_text(json.dumps(manifest))
    expected_files = read_files(directory)
    assert "Upgrade conclave-gpu" in conclave(*get_arguments(directory), status=2).output
    assert read_files(directory) == expected_files


@pytest.mark.parametrize(
    ("command", "original_path", "input_path"),
    [
        ("run {} --out paper", "inputs/cells.csv", "paper/mine.csv"),
        ("apply run {} --out applied", "inputs/new_cells.csv", "applied/mine.csv"),
        ("merge run --table {}", "inputs/hierarchy.csv", "run/qc/types.csv"),
        ("label run --input {}", "inputs/cells.csv", "run/qc/samples.csv"),
        ("flowsom {} --out flowsom", "inputs/cells.csv", "flowsom/nodes.csv"),
        ("flowsom {} --model flowsom --out mapped", "inputs/cells.csv", "mapped/codes.csv"),
        ("flowsom inputs/cells.csv --model {} --out mapped", "flowsom/model.json", "mapped/model.json"),
        (
            "flowsom inputs/cells.csv --sample-sheet {} --out flowsom",
            "flowsom/per_sample/samples.csv",
            "flowsom/per_sample/node_counts.csv",
        ),
        ("tune {} --out tune", "inputs/cells.csv", "tune/sweep.csv"),
        ("benchmark {} --truth truth --out study", "inputs/cells.csv", "study/scores.csv"),
        ("features {} --out features", "inputs/patient_cells.csv", "features/fields.csv"),
        ("associate features --outcomes {} --out outcomes", "inputs/outcomes.csv", "outcomes/patients.csv"),
        ("pixie inputs/images --masks {} --out pixie", "inputs/masks", "pixie/masks"),
        ("mibi qc {} --out mibi_qc", "inputs/images", "mibi_qc/images"),
        ("mibi qc {} --out mibi_qc", None, "mibi_qc"),
        (
            "mibi normalize inputs/images --panel inputs/panel.csv --pulse-heights {} --out normalized",
            None,
            "normalized/pulse_height_fits.csv",
        ),
    ],
)
def test_input_in_output_directory_is_rejected(conclave, command, original_path, input_path):
    if original_path:
        (shutil.copytree if Path(original_path).is_dir() else shutil.copy)(original_path, input_path)
    directory = Path(input_path).parts[0]
    expected_files = read_files(directory)
    assert "would be replaced" in conclave(*shlex.split(command.format(input_path)), status=2).output
    assert read_files(directory) == expected_files


def test_symbolic_link_to_an_output_file_is_rejected(conclave):
    shutil.copy("inputs/cells.csv", "tune/sweep.csv")
    Path("link.csv").symlink_to("tune/sweep.csv")
    assert "would be replaced" in conclave("tune", "link.csv", "--out", "tune", status=2).output


@pytest.mark.parametrize("directory", ["flowsom", "tune", "features"])
def test_input_that_is_not_an_output_file_is_accepted(conclave, directory):
    command, original_path, *options = get_arguments(directory)
    input_path = shutil.copy(original_path, Path(directory, "mine.csv"))
    conclave(command, input_path, *options)
    assert input_path.read_bytes() == Path(original_path).read_bytes()


@pytest.mark.parametrize("directory", MANIFEST_NAMES)
def test_files_and_directories_are_synced_in_order(conclave, monkeypatch, directory):
    """Each file is synced before its rename, and its directory before the next manifest is renamed."""
    shutil.rmtree(directory)
    synced_inodes, unsynced_directories, durable_paths = set(), set(), set()
    replace_path = Path.replace

    def record_fsync(descriptor):
        synced_inodes.add(inode := os.fstat(descriptor).st_ino)
        unsynced_directories.discard(inode)

    def check_replace(path, target):
        if ".checkpoints" not in target.parts:
            synced_inodes.remove(path.stat().st_ino)
            assert target.name != MANIFEST_NAMES[directory] or not unsynced_directories
            unsynced_directories.add(target.parent.stat().st_ino)
            durable_paths.add(target)
        return replace_path(path, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", check_replace)
    conclave(*get_single_thread_arguments(directory))
    assert not unsynced_directories
    for path in read_files(directory).keys() - durable_paths:
        assert path.name in ("finished.jsonl", ".conclave") and path.stat().st_ino in synced_inodes, path

    class_by_directory = {
        "paper": RunDirectory,
        "flowsom": FlowSomDirectory,
        "tune": TuneDirectory,
        "study": StudyDirectory,
    }
    if directory_class := class_by_directory.get(directory):  # the input guard must know every table
        tables = [path for path in durable_paths if path.suffix in (".csv", ".parquet")]
        names = {path.relative_to(directory).as_posix() for path in tables if "annotations" not in path.parts}
        assert names <= set(directory_class.output_names)


@pytest.mark.parametrize("directory", MANIFEST_NAMES)
def test_rerun_completes_an_interrupted_write(conclave, monkeypatch, release_directory, directory):
    shutil.rmtree(directory)
    manifest_path = Path(directory, MANIFEST_NAMES[directory])
    replace_path = Path.replace

    def interrupt_after_manifest(path, target):
        if manifest_path.exists() and target != manifest_path:
            raise KeyboardInterrupt
        return replace_path(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_after_manifest)
        conclave(*get_single_thread_arguments(directory), status=130)
    manifest = json.loads(manifest_path.read_bytes())
    assert manifest.get("state", "started") == "started"
    assert not manifest.get("complete") and not manifest.get("finished")
    assert not [path for path in read_files(directory) if path.name.startswith(".")]
    conclave(*get_arguments(directory))
    expected_paths = {
        path.relative_to(release_directory) for path in read_files(release_directory / directory)
    }
    assert expected_paths <= read_files(directory).keys()
    assert not Path(directory, ".checkpoints").exists()
