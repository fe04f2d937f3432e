import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import yaml

from conclave_gpu import InputError, jobs
from tests.imaging.tissue import CHANNELS, SMALL_SOM_SETTINGS, write_cohort, write_field

SETTINGS = {"seed": 3, "sample_size": 600}
PIXEL_SETTINGS = {"pixels": {**SMALL_SOM_SETTINGS, "grid": list(SMALL_SOM_SETTINGS["grid"])}}
JOB_OPTIONS = {"device": "cpu", "write_reports": False}
CLI_OPTIONS = ("--device", "cpu", "--no-report")


def read_cells(run_directory):
    return pd.read_parquet(run_directory / "cells.parquet")


def write_yaml(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def test_run_matches_command(conclave, cells_file, tmp_path):
    settings_file = write_yaml(tmp_path / "settings.yaml", SETTINGS)
    conclave("run", cells_file, "--out", tmp_path / "cli", "--config", settings_file, *CLI_OPTIONS)
    from_dict = jobs.run(cells_file, tmp_path / "dict", settings=SETTINGS, **JOB_OPTIONS)
    from_file = jobs.run(
        [str(cells_file)], str(tmp_path / "file"), settings=settings_file, threads=1, **JOB_OPTIONS
    )
    assert (from_dict, from_file) == (tmp_path / "dict", tmp_path / "file")
    for run_directory in from_dict, from_file:
        pd.testing.assert_frame_equal(read_cells(run_directory), read_cells(tmp_path / "cli"))
        assert not list(run_directory.glob("*.html"))


def test_jobs_run_in_sequence_on_relocated_input(table, run, tmp_path):
    table.to_parquet(original_file := tmp_path / "original.parquet")
    assert jobs.cluster(original_file, run, settings=SETTINGS, **JOB_OPTIONS) == run
    relocated_file = original_file.rename(tmp_path / "relocated.parquet")
    assert jobs.annotate(run, from_column="truth", inputs=relocated_file, **JOB_OPTIONS) == run
    assert jobs.label(run, inputs=relocated_file, **JOB_OPTIONS) == run
    assert (read_cells(run)["cell_type"] == table["truth"]).mean() > 0.95

    subrun = jobs.subcluster(run, "Tumour", settings={"seed": 9}, **JOB_OPTIONS)
    assert subrun.parent == run / "subclusters"
    subrun_settings = json.loads((subrun / "run.json").read_text())["settings"]
    assert (subrun_settings["seed"], subrun_settings["sample_size"]) == (9, SETTINGS["sample_size"])
    assert "cell_subtype" in read_cells(run)

    (merge_table := tmp_path / "merge.csv").write_text("cell_type,new_name\nStroma,Fibroblast\n")
    assert jobs.merge(run, merge_table, **JOB_OPTIONS) == run
    assert "Fibroblast" in set(read_cells(run)["cell_type"])

    table.rename(columns={"sample": "batch"}).to_parquet(new_file := tmp_path / "new.parquet")
    applied_run = jobs.apply(run, new_file, tmp_path / "applied", sample_column="batch", **JOB_OPTIONS)
    assert applied_run == tmp_path / "applied"
    columns = ["sample", "cell_type"]
    pd.testing.assert_frame_equal(read_cells(applied_run)[columns], read_cells(run)[columns])

    assert not list(run.glob("*.html"))
    assert jobs.report(run) == run
    assert {path.name for path in run.glob("*.html")} == {"annotate.html", "report.html"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"sample_sise": 600}}, "Did you mean 'sample_size'"),
        ({"settings": ["seed"]}, "settings must be a dict"),
        ({"settings": "missing.yaml"}, "missing.yaml"),
        ({"device": "gpu"}, "device must be one of"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"workers": 2, "scheduler": "unused"}, "not both"),
        ({"memory_limit": 4}, "^memory_limit.*'4'"),
        ({"memory_limit": "1MB"}, "memory-limit"),
        ({"gpu_memory_limit": "large"}, "^gpu_memory_limit.*'large'"),
        ({"signatures": "missing.csv"}, "missing.csv"),
        ({"output_directory": "memory://runs/first"}, "output_directory must be a local path"),
    ],
)
def test_invalid_argument_raises_input_error(cells_file, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        jobs.run(cells_file, **{"output_directory": "run", **JOB_OPTIONS, **arguments})
    assert list(tmp_path.iterdir()) == [cells_file]


def test_cluster_pixels_matches_pixie_command(conclave, tmp_path):
    write_cohort(tmp_path)
    images, run_directory = tmp_path / "images", tmp_path / "run"
    settings_file = write_yaml(tmp_path / "settings.yaml", PIXEL_SETTINGS)
    options = "--settings", settings_file, "--channels", ",".join(CHANNELS[:3]), "--seed", 2, *CLI_OPTIONS
    conclave("pixie", images, "--masks", tmp_path / "masks", "--out", run_directory, *options)
    for name, settings in ("dict", PIXEL_SETTINGS), ("file", settings_file):
        result = jobs.cluster_pixels(
            images, tmp_path / name, channels=CHANNELS[:3], settings=settings, seed=2, device="cpu"
        )
        assert (result.field_names, result.channels) == (["fov1", "fov2"], CHANNELS[:3])
        assert result.codes.shape == result.node_means.shape == (16, 3)
        for field_name in result.field_names:
            expected = tifffile.imread(run_directory / "pixel_masks" / f"{field_name}_pixel_mask.tiff")
            np.testing.assert_array_equal(result.read_metaclusters(field_name), expected)
        nodes = np.concatenate([result.read_nodes(field_name).ravel() for field_name in result.field_names])
        np.testing.assert_array_equal(np.bincount(nodes, minlength=17)[1:], result.node_counts)
    with pytest.raises(InputError, match="got 'fov3'"):
        result.read_nodes("fov3")
    with pytest.raises(InputError, match="is inside"):
        jobs.cluster_pixels(images, images, device="cpu")


def test_examples_in_documentation_run(cells_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cohort").mkdir()
    cells_file.rename(tmp_path / "cohort" / cells_file.name)
    stack = np.random.default_rng(0).poisson(5, (2, 40, 40)).astype(np.float32)
    write_field(tmp_path, "fov1", stack, channels=["SMA", "Vimentin"])
    for page_name in "scale.md", "imaging.md":
        page = (Path(__file__).parents[2] / "docs" / page_name).read_text()
        (example,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        exec(example, {"__name__": "__main__"})
    assert (tmp_path / "run" / "cells.parquet").is_file()
    assert (tmp_path / "nodes" / "fov1_pixel_nodes.tiff").is_file()


def test_jobs_is_imported_lazily_and_without_imaging_extra():
    script = (
        "import sys, conclave_gpu; assert 'numpy' not in sys.modules;"
        "conclave_gpu.jobs.run; assert 'tifffile' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
