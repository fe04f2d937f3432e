"""Parquet and CSV readers that run on the GPU through cuDF."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from conclave_gpu.backends.protocol import Array, CsvLines
from conclave_gpu.core.errors import InputError

_NUMBER_PATTERN = r"^[+\-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+\-]?[0-9]+)?$"


def convert_table_to_array(table: Any, dtype: Any) -> Array:
    """Return a cuDF `table` or column as a C-ordered array. Nulls become NaN if `dtype` is a float type."""
    if dtype is None or np.dtype(dtype).kind != "f":
        return cupy.ascontiguousarray(table.to_cupy(dtype=dtype))
    try:
        float_table = table.astype(dtype)  # an integer column cannot be filled with NaN
    except ValueError as error:
        raise InputError(
            f"The table has a non-numeric column ({error}). Pass only its marker columns."
        ) from error
    return cupy.ascontiguousarray(float_table.to_cupy(dtype=dtype, na_value=np.nan))


def read_parquet(path: str, columns: list[str], row_groups: list[int]) -> Array:
    """Return `columns` of `row_groups` as a float32 array.

    This uses pylibcudf, since `cudf.read_parquet` expands `path` as a glob and, regardless of its
    arguments, removes the columns of a stored pandas index from the table.
    """
    import cudf
    from pylibcudf.io import SourceInfo, parquet

    with _open_utf8_path(path) as utf8_path:
        builder = parquet.ParquetReaderOptions.builder(SourceInfo([utf8_path]))
        options = builder.use_pandas_metadata(False).build()
        options.set_column_names(columns)
        options.set_row_groups([row_groups])
        table = cudf.DataFrame.from_pylibcudf(parquet.read_parquet(options))
    return convert_table_to_array(table[columns], np.float32)


@contextmanager
def _open_utf8_path(path: str) -> Iterator[str]:
    """Yield `path`, or a descriptor's path if it has bytes that are not UTF-8, which pylibcudf rejects."""
    if path.encode(errors="ignore").decode() == path:
        yield path
    else:
        with Path(path).open("rb") as file:
            yield f"/proc/self/fd/{file.fileno()}"


def read_csv(
    lines: CsvLines, numeric_indices: list[int], string_indices: list[int]
) -> tuple[Array, Any] | None:
    """Return the numeric and string columns of `lines`, or None if a row or number is malformed.

    Fields are read as strings and validated, since cuDF silently converts a malformed number to null.
    """
    import cudf
    import pyarrow as pa

    csv_bytes = lines.text if lines.text.endswith(b"\n") else lines.text + b"\n"
    if not (n_rows := _count_complete_rows(csv_bytes, lines)) or not (numeric_indices or string_indices):
        return None
    column_names = [str(index) for index in range(lines.n_columns)]
    requested_columns = [column_names[index] for index in sorted({*numeric_indices, *string_indices})]
    table = cudf.read_csv(
        BytesIO(csv_bytes),
        sep=lines.delimiter,
        header=None,
        names=column_names,
        usecols=requested_columns,
        dtype=dict.fromkeys(requested_columns, "str"),
        na_filter=False,
        compression=None,
    )
    if len(table) != n_rows:
        return None
    numbers = cupy.empty((n_rows, len(numeric_indices)), np.float32)
    for output_index, index in enumerate(numeric_indices):
        if (values := _parse_numbers(table[column_names[index]].fillna(""), lines)) is None:
            return None
        numbers[:, output_index] = values
    string_columns = [
        table[column_names[index]].fillna("").to_arrow().cast(pa.string()) for index in string_indices
    ]
    return numbers, pa.table(string_columns, names=[column_names[index] for index in string_indices])


def _count_complete_rows(csv_bytes: bytes, lines: CsvLines) -> int:
    """Return the row count, or 0 if a row has the wrong field count: cuDF would pad or truncate it."""
    if not lines.delimiter.isascii():
        return 0
    device_bytes = cupy.asarray(np.frombuffer(csv_bytes, np.uint8))
    field_ends = cupy.flatnonzero((device_bytes == ord(lines.delimiter)) | (device_bytes == ord("\n")))
    if b'"' in csv_bytes:
        field_ends = field_ends[
            cupy.searchsorted(cupy.flatnonzero(device_bytes == ord('"')), field_ends) % 2 == 0
        ]
    if len(field_ends) % lines.n_columns:
        return 0
    is_row_end = (device_bytes[field_ends] == ord("\n")).reshape(
        len(field_ends) // lines.n_columns, lines.n_columns
    )
    return len(is_row_end) if is_row_end[:, -1].all() and not is_row_end[:, :-1].any() else 0


def _parse_numbers(fields: Any, lines: CsvLines) -> Array | None:
    """Return `fields` as float64 with NaN for missing values, or None if one is not a number."""
    fields = fields.str.strip()
    is_missing = fields.isin(list(lines.missing_strings))
    if lines.decimal_separator != ".":
        if (fields.str.contains(".", regex=False) & ~is_missing).any():
            return None
        fields = fields.str.replace(lines.decimal_separator, ".", regex=False)
    if not (is_missing | fields.str.match(_NUMBER_PATTERN)).all():
        return None
    # Parse as float64: for float32, cuDF accumulates the digits in float32 and rounds incorrectly.
    return cupy.where(
        is_missing.to_cupy(), np.nan, fields.where(~is_missing, "0").astype(np.float64).to_cupy()
    )
