import pytest

from tests.consensus.cohorts import MIXED_TYPE_COUNTS, make_cohort_table
from tests.streaming.commands import FAST_RUN_OPTIONS, set_small_chunks


@pytest.fixture(scope="session")
def cells_file(tmp_path_factory):
    """Twelve chunks in six partitions under `set_small_chunks`, with missing values and some empty cells."""
    table = make_cohort_table(dict.fromkeys("abcd", MIXED_TYPE_COUNTS), gain_sigma=0.1).drop(columns="truth")
    table.loc[::50, "CD8"] = None
    table.iloc[400:630, :10] = None
    table.to_parquet(path := tmp_path_factory.mktemp("scale") / "cells.parquet", row_group_size=400)
    return path


@pytest.fixture(scope="session")
def reference_run(cells_file):
    """The directory of a run without interruptions, memory limits or workers."""
    from conclave_gpu.cli.app import app

    output_directory = cells_file.parent / "reference" / "run"
    app(["run", str(cells_file), "--out", str(output_directory), *FAST_RUN_OPTIONS], standalone_mode=False)
    return output_directory


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    set_small_chunks(monkeypatch.setattr)
