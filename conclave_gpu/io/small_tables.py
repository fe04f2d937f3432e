"""Annotation files, signatures and sample sheets: small, manually edited tables."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.strings import NameIndex, casefold_name
from conclave_gpu.io.arrays import from_numpy, make_string_column
from conclave_gpu.io.limits import MAX_SMALL_TABLE_BYTES
from conclave_gpu.io.readers.text_layout import (
    HEADER_SEARCH_ROWS,
    Row,
    count_names,
    decode_text,
    find_delimiter,
    find_header,
    get_row_width,
    is_summary_row,
    split_rows,
)
from conclave_gpu.io.readers.workbooks import ZIP_MAGIC, open_sheets
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.io.writers.csv import append_csv, unescape_formula

_MAX_FIELDS = 20_000_000


class _SheetScore(NamedTuple):
    name_count: int
    field_count: int


def read_small_table(
    path: str | Path, required_names: Sequence[str] = (), optional_names: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Return the columns of a CSV, TSV or xlsx table as stripped strings.

    Columns that match `required_names` are returned under those names. `optional_names` only help to
    distinguish the header from a title above it. An unnamed first column is returned under "".
    Use `parse_number` to convert a value.
    """
    path = Path(path)
    rows = read_rows(path, [*required_names, *optional_names])
    header_index = find_header(rows, path, [*required_names, *optional_names])
    header, body = [unescape_formula(name) for name in rows[header_index]], rows[header_index + 1 :]
    if body and is_summary_row(rows[-1], rows[-2]):
        body.pop()
    if len(header) * len(body) > _MAX_FIELDS:
        raise InputError(f"{path} has more than {_MAX_FIELDS:,} fields, which is the limit. Check the path.")
    name_index = NameIndex(header)
    for name in required_names:
        if not (matches := name_index.find_indices(name)):
            raise InputError(
                f"{path} has no column {name!r}.{format_suggestions(name, header)} "
                f"Its header must include {', '.join(required_names)}."
            )
        folded_name = casefold_name(header[matches[0]])
        header = [
            name if index in matches or casefold_name(column_name) == folded_name else column_name
            for index, column_name in enumerate(header)
        ]
    if overlong_row := next((row for row in body if get_row_width(row) > get_row_width(header)), None):
        last_value = overlong_row[get_row_width(overlong_row) - 1]
        raise InputError(
            f"{path}: the row that starts with {overlong_row[0]!r} has a value, {last_value!r}, beyond "
            "the last column. Name that column, or quote values that contain the delimiter."
        )
    columns: dict[str, list[str]] = {}
    for index, name in enumerate(header):
        values = [unescape_formula(row[index]) if index < len(row) else "" for row in body]
        if name in columns and name:
            raise InputError(f"{path} has two columns named {name!r}. Remove or rename one.")
        if name or any(values):
            columns.setdefault(name, values)
    return columns


def read_names(path: str | Path) -> list[str]:
    """Return the names in `path`, one per line, skipping blank lines and lines that start with #."""
    path = Path(path)
    data = _read_bytes(path)
    if data.startswith(ZIP_MAGIC):
        lines = [next(filter(None, row)) for row in read_rows(path, ())]
    else:
        lines = [
            line.strip().strip(",;").strip('"').strip() for line in decode_text(data, path)[0].splitlines()
        ]
    if not (names := [line for line in lines if line and not line.startswith("#")]):
        raise InputError(f"{path} is empty. List one name per line.")
    return names


def write_csv(path: str | Path, columns: Mapping[str, Any]) -> None:
    """Write `columns` to `path` atomically. None and NaN become empty fields."""
    string_columns = {
        name: ["" if value is None or value != value else str(value) for value in values]
        for name, values in columns.items()
        if not (isinstance(values, np.ndarray) and values.dtype.kind in "iuf")
    }
    arrays = [
        make_string_column(string_columns[name]) if name in string_columns else from_numpy(columns[name])
        for name in columns
    ]
    table = pa.Table.from_arrays(arrays, list(columns))
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        append_csv(file, table, write_bom=not "".join(chain(columns, *string_columns.values())).isascii())


def extend_columns(table: dict[str, list[Any]], columns: Mapping[str, Any]) -> None:
    """Append the rows in `columns` to `table`. A scalar is repeated in every row."""
    sequences = {name: values for name, values in columns.items() if not np.isscalar(values)}
    row_count = max(map(len, sequences.values()), default=1)
    for name, values in columns.items():
        table.setdefault(name, []).extend(sequences.get(name, [values] * row_count))


def _read_bytes(path: Path) -> bytes:
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}. Check the path.")
    with path.open("rb") as file:
        data = file.read(MAX_SMALL_TABLE_BYTES + 1)
    if len(data) > MAX_SMALL_TABLE_BYTES:
        raise InputError(
            f"{path} exceeds the size limit of {MAX_SMALL_TABLE_BYTES >> 20} MB. Check the path."
        )
    return data


def read_rows(path: Path, required_names: Sequence[str]) -> list[Row]:
    """Return all rows of `path`, including titles. `required_names` select the delimiter or the sheet."""
    data = _read_bytes(path)
    if not data.startswith(ZIP_MAGIC):
        text = decode_text(data, path)[0]
        rows = [row for row, _ in split_rows(text, find_delimiter(text, path, required_names), path)]
        last_field = rows[-1][-1] if rows else ""
        if "\n" in last_field and text.count('"') % 2:
            raise InputError(
                f"{path}: the quote before {last_field[:30]!r} is never closed. Close or remove it."
            )
        return rows

    def score_sheet(rows: list[Row]) -> _SheetScore:
        name_count = max(
            (count_names(row, required_names) for row in islice(rows, HEADER_SEARCH_ROWS)), default=0
        )
        return _SheetScore(name_count, sum(map(get_row_width, rows)))

    with open_sheets(path, 4 * MAX_SMALL_TABLE_BYTES) as sheets:
        tables = {title: list(rows) for title, rows in sheets.items()}
    max_name_count = max((score_sheet(rows).name_count for rows in tables.values()), default=0)
    matching_titles = [
        title
        for title, rows in tables.items()
        if max_name_count and score_sheet(rows).name_count == max_name_count
    ]
    if len(matching_titles) > 1:
        raise InputError(f"{path} has this table on several sheets ({', '.join(matching_titles)}). Keep one.")
    return max(tables.values(), key=score_sheet, default=[])
