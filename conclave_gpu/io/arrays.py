"""Conversions between Arrow and NumPy. Arrow's import pandas, which takes longer than most reads."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_MIN_COMPILED_VALUES = 1 << 18
"""A smaller block fits in the cache, so importing Numba costs more than it saves."""


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one contiguous array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert a numeric `column` to NumPy. It is copied only if it has nulls, which become NaN."""
    column = combine_chunks(column)
    type_code = (
        "f" if pa.types.is_floating(column.type) else "i" if pa.types.is_signed_integer(column.type) else "u"
    )
    dtype = np.dtype(f"{type_code}{column.type.byte_width}")
    if not len(column):
        return np.empty(0, dtype)
    validity, data = column.buffers()
    rows = slice(column.offset, column.offset + len(column))
    values = np.frombuffer(data, dtype, rows.stop)[rows]
    if not column.null_count:
        return values
    is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=rows.stop, bitorder="little")[rows]
    return np.where(is_valid, values, np.nan)


def from_numpy(values: np.ndarray) -> pa.Array:
    """Convert a numeric vector `values` to an Arrow array."""
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def make_string_column(strings: Sequence[str]) -> pa.Array:
    """Convert `strings` to an Arrow array."""
    encoded = [text.encode(errors="replace") for text in strings]
    offsets = np.cumsum([0, *map(len, encoded)]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)


def make_dictionary_column(codes: np.ndarray, strings: Sequence[str]) -> pa.Array:
    """Return a column of strings, encoded as `codes`, which must be indices into `strings`."""
    indices = from_numpy(codes.astype(np.int32, copy=False))
    return pa.DictionaryArray.from_arrays(indices, make_string_column(strings), safe=False)


def cast_to_string(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert `column`, of any type, to strings."""
    try:
        return combine_chunks(column.cast(pa.string()))
    except pa.ArrowException:  # nested and binary types
        return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())


def factorize_column(column: pa.Array | pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the unique values of `column` as strings ("" for null) in input order, and each row's code."""
    column = combine_chunks(column)
    if pa.types.is_dictionary(column.type):
        codes = column.indices.dictionary_encode(null_encoding="encode")
        values = column.dictionary.take(codes.dictionary)
    else:
        if column.type in (pa.null(), pa.float16()):
            column = column.cast(pa.float32())
        codes = column.dictionary_encode(null_encoding="encode")
        values = codes.dictionary
    return [text or "" for text in values.cast(pa.string()).to_pylist()], to_numpy(codes.indices)


def factorize_columns(
    columns: Sequence[pa.Array | pa.ChunkedArray],
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Apply `factorize_column` to the combinations of values in one or more `columns`."""
    strings, codes = factorize_column(columns[-1])
    if len(columns) == 1:
        return [(text,) for text in strings], codes
    rows, row_codes = factorize_columns(columns[:-1])
    encoded_pairs = from_numpy(row_codes * np.int64(len(strings)) + codes).dictionary_encode()
    code_pairs = (divmod(pair, len(strings)) for pair in encoded_pairs.dictionary.to_pylist())
    return [(*rows[row], strings[code]) for row, code in code_pairs], to_numpy(encoded_pairs.indices)


def stack_columns(columns: Sequence[np.ndarray], output: np.ndarray) -> None:
    """Write vectors as the columns of the C-ordered float32 `output`."""
    with np.errstate(over="ignore"):  # the caller reports values that overflow
        columns = [np.ascontiguousarray(column, np.float32) for column in columns]
    if output.size >= _MIN_COMPILED_VALUES:
        from conclave_gpu.backends.cpu.blocks import interleave_columns

        interleave_columns(columns, output)
    elif columns:
        np.stack(columns, axis=1, out=output)
