"""Writers of result files, and the checks that keep them from replacing a user's files."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.core.errors import InputError
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.io.writers.csv import append_csv


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_parquet(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write `tables`, which have one schema, atomically as one Parquet file."""
    with write_atomically(path) as temporary_path:
        write_tables(temporary_path, tables)


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write `tables` directly to the Parquet file `path`. Dictionary columns are read back as strings."""
    with open_parquet_writer(path) as append_table:
        for table in tables:
            append_table(table)


@contextmanager
def open_parquet_writer(path: Path) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a table to `path`.

    A background thread encodes each table while the next is computed, so it must not be modified afterwards.
    """
    with ExitStack() as exit_stack, ThreadPoolExecutor(1, "conclave-writing") as executor:
        writer = None
        pending_write = executor.submit(lambda: None)

        def append_table(table: pa.Table) -> None:
            nonlocal writer, pending_write
            if writer is None:
                encoded_columns = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
                writer = exit_stack.enter_context(
                    pq.ParquetWriter(path, table.schema, use_dictionary=encoded_columns, store_schema=False)
                )
            pending_write.result()
            pending_write = executor.submit(writer.write_table, table)
            if pa.cpu_count() == 1:
                pending_write.result()

        yield append_table
        pending_write.result()


def write_new_table(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write `tables` to a new Parquet or CSV file, according to the suffix of `path`."""
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"--out must end in .parquet or .csv; got {path}.")
    require_new_path(path)
    if path.suffix.lower() == ".parquet":
        write_parquet(path, tables)
        return
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for table in tables:
            append_csv(file, table)


def require_new_path(path: Path) -> None:
    """Raise `InputError` if `path` exists, even as a broken symbolic link."""
    if os.path.lexists(path):
        raise InputError(
            f"{path} already exists, and is never replaced. Remove it, or give --out a new name."
        )


def require_empty_or_result_directory(directory: Path, manifest_name: str) -> None:
    """Raise `InputError` if `directory` contains files but not `manifest_name`, from a previous run."""
    hint = "Give --out a new or empty directory."
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. {hint}")
    if directory.is_dir() and not (directory / manifest_name).exists():
        file_names = [entry.name for entry in directory.iterdir() if not entry.name.startswith(".")]
        if file_names:
            raise InputError(f"{directory} already contains other files, such as {min(file_names)!r}. {hint}")
