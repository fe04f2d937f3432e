"""CSV output with minimal quoting, empty fields for missing values and escaped formulas."""

import re
from io import BufferedIOBase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conclave_gpu.io.arrays import (
    cast_to_string,
    combine_chunks,
    factorize_column,
    from_numpy,
    make_string_column,
)

# Text that already starts with apostrophes gets one more, so that removing one is always correct.
_FORMULA = r"^['\s]*[=+@-]"
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|inf)$"
_NEEDS_QUOTES = '[",;\t\r\n]'
_EMPTY, _COMMA, _NEWLINE = make_string_column(["", ",", "\n"])  # given a str, Arrow would import pandas


def append_csv(file: BufferedIOBase, table: pa.Table, write_bom: bool = False) -> None:
    """Append `table` to `file`, with a header if the file is empty.

    `write_bom` adds a byte order mark, without which Excel assumes the system's legacy encoding.
    """
    if not file.tell():
        header = ",".join(map(_format_field, table.column_names))
        file.write(f"{header}\n".encode("utf-8-sig" if write_bom else "utf-8"))
    if len(table):
        fields = [_format_column(combine_chunks(column)) for column in table.columns]
        rows = pc.binary_join_element_wise(*fields, _COMMA, null_handling="replace")
        list_offsets = np.array([0, len(rows)], np.int32)
        lines = pc.binary_join(pa.ListArray.from_arrays(from_numpy(list_offsets), rows), _NEWLINE)
        file.writelines([lines[0].as_buffer(), b"\n"])


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if re.match(_FORMULA, text) and not re.match(_NUMBER, text) else text


def unescape_formula(text: str) -> str:
    """Reverse `escape_formula`."""
    return text[1:].strip() if text.startswith("'") and re.match(_FORMULA, text) else text


def _format_field(text: str) -> str:
    text = escape_formula(text)
    return '"{}"'.format(text.replace('"', '""')) if re.search(_NEEDS_QUOTES, text) else text


def _format_column(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return _format_column(column.dictionary).take(column.indices)
    strings = cast_to_string(column)
    if pa.types.is_boolean(column.type):
        return pc.ascii_capitalize(strings)
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), _EMPTY, strings)
    escape_candidates = strings.filter(pc.match_substring_regex(strings, f"^[^0-9A-Za-z]|{_NEEDS_QUOTES}"))
    if pc.all(pc.match_substring_regex(escape_candidates, _NUMBER), min_count=0).as_py():
        return strings
    unique_strings, codes = factorize_column(strings)
    return make_string_column(list(map(_format_field, unique_strings))).take(from_numpy(codes))
