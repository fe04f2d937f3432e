import errno
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conclave_gpu.results.outputs import write_tables, write_text

TABLES = [pa.table({"row": range(start, start + 100)}) for start in range(0, 2000, 100)]


def make_failing_fsync(error_number):
    def raise_error(_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


def test_background_writes_preserve_table_order(tmp_path):
    write_tables(tmp_path / "cells.parquet", TABLES)
    assert pq.read_table(tmp_path / "cells.parquet")["row"].to_pylist() == list(range(2000))


@pytest.mark.parametrize("index", [1, len(TABLES)])
def test_background_write_error_is_raised(tmp_path, index):
    tables = [*TABLES[:index], pa.table({"other": [1]}), *TABLES[index:]]
    with pytest.raises(ValueError, match="schema"):
        write_tables(tmp_path / "cells.parquet", tables)


def test_write_succeeds_where_fsync_is_unsupported(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", make_failing_fsync(errno.EINVAL))
    write_text(tmp_path / "qc" / "notes.txt", "new")
    assert (tmp_path / "qc" / "notes.txt").read_text() == "new"


def test_fsync_error_preserves_previous_content(tmp_path, monkeypatch):
    write_text(tmp_path / "notes.txt", "old")
    monkeypatch.setattr(os, "fsync", make_failing_fsync(errno.EIO))
    with pytest.raises(OSError, match="Input/output error"):
        write_text(tmp_path / "notes.txt", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "old"}
