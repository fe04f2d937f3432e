import pytest

from tests.consensus.cohorts import MIXED_TYPE_COUNTS, make_cohort_table


@pytest.fixture
def table():
    return make_cohort_table(
        {1: MIXED_TYPE_COUNTS, 2: MIXED_TYPE_COUNTS, 10: MIXED_TYPE_COUNTS}, gain_sigma=0.1
    )


@pytest.fixture
def cells_file(table, tmp_path):
    table.drop(columns="truth").to_parquet(path := tmp_path / "cells.parquet")
    return path


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def clustered(conclave, cells_file, run):
    conclave("cluster", cells_file, "--out", run, "--device", "cpu")
    return run
