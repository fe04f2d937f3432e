"""A small cohort, written in each file layout that has a different partitioning scheme."""

import numpy as np

from conclave_gpu.consensus.qc import region_cells
from conclave_gpu.io.readers import columnar, delimited
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table
from tests.io.helpers import make_fcs_bytes


def make_tissue_with_artifact():
    table = make_cohort_table(
        dict.fromkeys("abc", dict.fromkeys(MIXED_TYPE_COUNTS, 300)), gain_sigma=0.1
    ).drop(columns="truth")
    is_shuffled = (table["sample"] == "b") & table["x"].between(200, 600) & table["y"].between(200, 400)
    table.loc[is_shuffled, PANEL] = np.random.default_rng(0).permuted(table.loc[is_shuffled, PANEL], axis=0)
    return table


def write_input(table, directory, layout):
    """Create `directory`, write `table` to it in `layout`, and return `directory`."""
    directory.mkdir()
    if layout == "fcs":
        for sample, cells in table.groupby("sample"):
            (directory / f"{sample}.fcs").write_bytes(make_fcs_bytes(cells[PANEL], PANEL))
    elif layout == "csv files":
        for sample, cells in table.groupby("sample"):
            cells.to_csv(directory / f"{sample}.csv", index=False)
    elif layout.startswith("csv"):
        table.to_csv(directory / f"cells.{layout}", index=False)
    else:
        table.to_parquet(
            directory / "cells.parquet", row_group_size=None if layout == "one row group" else 300
        )
    return directory


def split_small_files(monkeypatch, layout):
    """Lower the size thresholds so that a small cohort in `layout` is partitioned like a large one."""
    monkeypatch.setattr("conclave_gpu.io.readers.table.PART_ROWS", 400)
    monkeypatch.setattr(columnar, "MAX_GROUP_ROWS", 1000)
    monkeypatch.setattr(delimited, "LINE_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(delimited.DelimitedTable, "max_unsplit_bytes", 10**9 if layout == "csv files" else 0)
    monkeypatch.setattr(region_cells, "MAX_CANDIDATES", 500)
