"""One Parquet file from parts that are encoded in parallel. Arrow's own writer uses a single thread."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.io.writers.thrift import Field, Struct, WireType, decode_struct, encode_struct

_MAGIC = b"PAR1"
_TRAILER = struct.Struct("<I4s")  # the footer's length, and the magic
_WRITE_BATCH_ROWS = 1 << 14
_FILTER_COLUMNS = ("row", "sample")
"""Readers skip row groups by the statistics of these. The other columns span their range in every group."""

# Field ids of the Parquet format's FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_FILE_SCHEMA, _FILE_ROW_COUNT, _FILE_ROW_GROUPS = 2, 3, 4
_GROUP_COLUMNS, _GROUP_OFFSET, _GROUP_ORDINAL = 1, 5, 7
_COLUMN_OFFSET, _COLUMN_METADATA = 2, 3
_PAGE_OFFSETS = (9, 10, 11)


def encode_part(table: pa.Table, *, keep_categories: bool) -> pa.Buffer:
    """Return a table of cells as a complete Parquet file in memory.

    Without `keep_categories`, dictionary columns read back as plain strings.
    """
    dictionary_columns = [field.name for field in table.schema if _is_low_cardinality(field.type)]
    # Floats shrink by a quarter at best, for twice the time.
    codecs = {field.name: "none" if pa.types.is_floating(field.type) else "snappy" for field in table.schema}
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        use_dictionary=dictionary_columns,
        column_encoding={"row": "DELTA_BINARY_PACKED"},
        compression=codecs,
        write_statistics=list(_FILTER_COLUMNS),
        write_batch_size=_WRITE_BATCH_ROWS,
        write_page_index=False,  # its offsets would have to be shifted too
        store_schema=keep_categories,
    )
    return sink.getvalue()


def _is_low_cardinality(data_type: pa.DataType) -> bool:
    """Return whether to dictionary-encode `data_type`. Only nodes and metaclusters are int32."""
    return pa.types.is_dictionary(data_type) or pa.types.is_int32(data_type)


@contextmanager
def open_part_writer(path: Path) -> Iterator[Callable[[pa.Buffer], None]]:
    """Yield a function that appends a result of `encode_part` to the file. Call it at least once."""
    with path.open("wb") as file:
        concatenator = _Concatenator(file)
        yield concatenator.append
        concatenator.write_footer()


class _Concatenator:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._row_count = file, 0
        self._first_footer: Struct = {}
        self._row_groups: list[bytes] = []
        file.write(_MAGIC)

    def append(self, part: pa.Buffer) -> None:
        content = memoryview(part)
        footer_length, _ = _TRAILER.unpack(content[-_TRAILER.size :])
        footer_start = len(content) - _TRAILER.size - footer_length
        footer = decode_struct(bytes(content[footer_start : -_TRAILER.size]))
        self._first_footer = self._first_footer or footer
        if footer[_FILE_SCHEMA] != self._first_footer[_FILE_SCHEMA]:
            raise ValueError("A part's schema differs from that of the first part.")
        shift = self._file.tell() - len(_MAGIC)
        for row_group in footer[_FILE_ROW_GROUPS].value.value:
            _shift_row_group(row_group, shift)
            self._row_groups.append(encode_struct(row_group))
        self._row_count += footer[_FILE_ROW_COUNT].value
        self._file.write(content[len(_MAGIC) : footer_start])

    def write_footer(self) -> None:
        totals = {
            _FILE_ROW_COUNT: Field(WireType.INT64, self._row_count),
            _FILE_ROW_GROUPS: Field(WireType.LIST, Field(WireType.STRUCT, self._row_groups)),
        }
        footer = encode_struct(self._first_footer | totals)
        self._file.write(footer + _TRAILER.pack(len(footer), _MAGIC))


def _shift_row_group(row_group: Struct, shift: int) -> None:
    row_group.pop(_GROUP_ORDINAL, None)  # optional, and only 16 bits wide
    _shift_offset(row_group, _GROUP_OFFSET, shift)
    for column in row_group[_GROUP_COLUMNS].value.value:
        _shift_offset(column, _COLUMN_OFFSET, shift)
        for field_id in _PAGE_OFFSETS:
            _shift_offset(column[_COLUMN_METADATA].value, field_id, shift)


def _shift_offset(fields: Struct, field_id: int, shift: int) -> None:
    if field_id in fields and fields[field_id].value:  # 0 means unset
        fields[field_id] = Field(WireType.INT64, fields[field_id].value + shift)
