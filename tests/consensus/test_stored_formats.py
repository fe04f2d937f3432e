"""Result directories in format 1 (from simulated cells) must load completely in every later release."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

LABEL_COLUMNS = ["cell_type", "cell_subtype", "cell_type_broad", "phenograph_type"]


@pytest.fixture(autouse=True)
def format_1_results(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def read_cells(directory):
    return pd.read_parquet(f"{directory}/cells.parquet")


def test_format_1_model_reproduces_stored_labels(conclave):
    conclave("apply", "run", "cells.csv", "--out", "applied")
    assert read_cells("applied")[LABEL_COLUMNS].equals(read_cells("run")[LABEL_COLUMNS])


def test_format_1_run_can_be_reported_exported_and_relabeled(conclave):
    previous_cells = read_cells("run")
    conclave("report", "run")
    assert "Fibroblast" in Path("run/report.html").read_text()
    conclave("export", "run", "--out", "exported.csv")
    assert pd.read_csv("exported.csv")["cell_subtype"].tolist() == previous_cells["cell_subtype"].tolist()
    conclave("label", "run")
    assert read_cells("run")[LABEL_COLUMNS].equals(previous_cells[LABEL_COLUMNS])


def test_format_1_flowsom_model_reproduces_stored_mapping(conclave):
    conclave("flowsom", "cells.csv", "--model", "som", "--out", "mapped")
    assert read_cells("mapped")[["node", "metacluster"]].equals(read_cells("som")[["node", "metacluster"]])
