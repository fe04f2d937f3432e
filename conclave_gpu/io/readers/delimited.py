"""CSV and TSV. Arrow parses blocks of lines; a block that it rejects is cleaned and read as text."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import csv

from conclave_gpu.backends.protocol import Backend, CsvLines
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import AMBIGUOUS_NUMBER_PATTERN, MISSING_VALUE_STRINGS
from conclave_gpu.io.arrays import make_string_column
from conclave_gpu.io.limits import MAX_LINE_BYTES
from conclave_gpu.io.readers import table
from conclave_gpu.io.readers.lines import (
    LineBlock,
    is_compressed,
    iter_line_blocks,
    make_line_length_error,
    open_bytes,
)
from conclave_gpu.io.readers.table import (
    Block,
    ColumnRequest,
    Columns,
    Part,
    ReadContext,
    Table,
    prefetch_items,
)
from conclave_gpu.io.readers.text_layout import (
    HEADER_SEARCH_ROWS,
    Row,
    decode_text,
    find_delimiter,
    find_header,
    get_row_width,
    is_summary_row,
    split_rows,
)

LINE_BLOCK_BYTES = 16 << 20
OFFLOAD_LINE_BLOCK_BYTES = 128 << 20
_HEAD_BYTES = 1 << 15
_MIN_HEAD_LINES = 24
_SUBSAMPLE_BLOCKS = 32
_MAX_SEPARATOR_SAMPLES = 200
_TYPICAL_COMPRESSION_RATIO = 3
_DECIMAL_NUMBER = re.compile(r"[+-]?[\d.,]*([.,])\d+([eE][+-]?\d+)?")


class _TextLocator(NamedTuple):
    content: bytes | range  # the lines, or their byte range in the file
    is_for_device: bool


class DelimitedTable(Table):
    file_format = "CSV"
    max_unsplit_bytes = 4 << 20

    def __init__(self, path: Path) -> None:
        text, self._encoding = _read_head(path)
        self._delimiter = find_delimiter(text, path)
        numbered_rows = split_rows(text, self._delimiter, path, HEADER_SEARCH_ROWS)
        rows = [row for row, _ in numbered_rows]
        header_index = find_header(rows, path)
        header, self._skip_lines = numbered_rows[header_index]
        body = rows[header_index + 1 :]
        require_column_names(header, path)
        width = Counter(map(len, body)).most_common(1)[0][0] if body else len(header)
        if width == len(header) + 1 > 2 and all(row[-1] for row in body) and _has_row_names(body):
            header = ["", *header]
        elif width >= get_row_width(header) >= max(map(get_row_width, body), default=0):
            header = (header + [""] * width)[:width]
        super().__init__(path, header)
        self.decimal_separator = detect_decimal_separator(body, self._delimiter, path)
        self._has_padded_quotes = f'{self._delimiter} "' in text
        self._row_bytes = 1 + sum(len(field) + 1 for row in body for field in row) // max(1, len(body))
        self._blank_line = re.compile(rb'\n[ \t\r"%b]*(?=\n)' % re.escape(self._delimiter.encode()))
        self._is_compressed = is_compressed(path)
        self._parts_by_block_bytes: dict[int, list[Part]] = {}

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        first_row = 0
        for line_block in prefetch_items(self._iter_line_blocks(self._get_block_bytes(batch_rows))):
            if batch := self._parse_lines(line_block.lines, columns, numeric_columns, first_row):
                first_row += len(batch[columns[0]])
                yield batch

    def iter_subsample_batches(
        self, columns: Sequence[int], min_rows: int, max_rows: int
    ) -> Iterator[Columns]:
        file_bytes, subsample_bytes = self.path.stat().st_size, min_rows * self._row_bytes
        batches = []
        if not self._is_compressed and self._encoding == "utf_8" and file_bytes > 2 * subsample_bytes:
            with self.open_binary() as file:
                for index in range(_SUBSAMPLE_BLOCKS):
                    file.seek(file_bytes * (2 * index + 1) // (2 * _SUBSAMPLE_BLOCKS))
                    block = file.read(subsample_bytes // _SUBSAMPLE_BLOCKS)
                    lines = block[block.find(b"\n") + 1 : block.rfind(b"\n") + 1]
                    if batch := self._parse_with_arrow(lines, columns, columns):
                        batches.append(batch)
        return iter(batches) if batches else super().iter_subsample_batches(columns, min_rows, 4 * min_rows)

    def _get_block_bytes(self, row_count: int) -> int:
        return min(LINE_BLOCK_BYTES, row_count * self._row_bytes)

    def estimate_row_count(self) -> int:
        text_bytes = self.path.stat().st_size * (_TYPICAL_COMPRESSION_RATIO if self._is_compressed else 1)
        return text_bytes // self._row_bytes

    def split(self, request: ColumnRequest, backend: Backend | None) -> Iterator[Part]:
        is_for_device = bool(backend and backend.offloads.read_csv) and self._is_device_readable(request)
        if self.is_unsplit() and not is_for_device:
            yield Part(None, None)
            return
        block_bytes = OFFLOAD_LINE_BLOCK_BYTES if is_for_device else self._get_block_bytes(table.BLOCK_ROWS)
        if block_bytes in self._parts_by_block_bytes:
            yield from self._parts_by_block_bytes[block_bytes]
        elif self._is_compressed or self._encoding != "utf_8":  # no random access
            yield from (
                Part(_TextLocator(line_block.lines, is_for_device), None)
                for line_block in self._iter_line_blocks(block_bytes)
            )
        else:
            parts = []
            for line_block in self._iter_line_blocks(block_bytes):
                byte_range = range(line_block.offset, line_block.offset + len(line_block.lines))
                parts.append(Part(_TextLocator(byte_range, is_for_device), None))
                yield parts[-1]
            self._parts_by_block_bytes[block_bytes] = parts

    def needs_file(self, locator: Any) -> bool:
        return locator is None or isinstance(locator.content, range)

    def _is_device_readable(self, request: ColumnRequest) -> bool:
        host_columns = {*request.numbers, *request.strings}
        is_supported = not self._has_padded_quotes and host_columns.isdisjoint(request.markers)
        return is_supported and self.path.stat().st_size >= table.OFFLOAD_BYTES

    def read_part(self, locator: Any, context: ReadContext) -> Iterator[Block]:
        if locator is None:
            yield from super().read_part(locator, context)
            return
        lines, request = locator.content, context.request
        if isinstance(lines, range):
            with self.open_binary() as file:
                file.seek(lines.start)
                lines = file.read(len(lines))
        if locator.is_for_device and (block := self._parse_on_device(lines, context)):
            yield block
        elif batch := self._parse_lines(lines, request.columns, request.numeric_columns, context.first_row):
            yield self.to_block(batch, request, context.first_row)

    def _parse_on_device(self, lines: bytes, context: ReadContext) -> Block | None:
        """Parse `lines` on the device; return None if the host must parse them."""
        backend, host_request = context.backend, context.request._replace(markers=())
        assert backend and backend.offloads.read_csv
        # Coordinates are returned as strings, because the device parses numbers only as float32.
        csv_lines = CsvLines(
            self._convert_to_utf8(lines),
            len(self.columns),
            self._delimiter,
            self.decimal_separator,
            MISSING_VALUE_STRINGS,
        )
        parsed = backend.offloads.read_csv(csv_lines, list(context.request.markers), host_request.columns)
        if parsed is None:
            return None
        markers, strings = parsed
        # A row without numbers may be blank, which only the host can detect.
        if bool(backend.xp.isnan(markers).all(axis=1).any()):
            return None
        if not host_request.columns:
            return Block(markers, {}, {})
        batch = dict(zip(host_request.columns, strings.columns, strict=True))
        return self.to_block(batch, host_request, context.first_row)._replace(markers=markers)

    def _iter_line_blocks(self, block_bytes: int) -> Iterator[LineBlock]:
        previous_lines = b""
        for line_block in iter_line_blocks(self.path, self._encoding, self._skip_lines, block_bytes):
            if line_block.is_last:
                line_block = line_block._replace(
                    lines=self._trim_final_block(line_block.lines, previous_lines)
                )
            if previous_lines := line_block.lines:
                yield line_block

    def _split_last_row(self, lines: bytes) -> tuple[bytes, bytes]:
        start = max(0, len(lines) - MAX_LINE_BYTES)
        content_end = start + len(lines[start:].rstrip(b"\r\n\t " + self._delimiter.encode()))
        row_start = max(lines.rfind(b"\n", 0, content_end), lines.rfind(b"\r", start, content_end)) + 1
        return lines[:row_start], lines[row_start:]

    def _trim_final_block(self, lines: bytes, previous_block: bytes) -> bytes:
        """Return the final `lines` without a summary row; raise `InputError` if they are truncated."""
        delimiter_bytes = self._delimiter.encode()
        leading_lines, last_row = self._split_last_row(lines)
        previous_row = self._split_last_row(leading_lines or previous_block)[1]
        last_fields, previous_fields = (
            row.decode("latin-1").replace('"', "").split(self._delimiter) for row in (last_row, previous_row)
        )
        if is_summary_row(last_fields, previous_fields):
            return leading_lines
        has_missing_value = (
            last_row.strip(delimiter_bytes) and last_row.endswith(delimiter_bytes) and self.columns[-1]
        )
        if has_missing_value and not previous_row.rstrip(b"\r\n").endswith(delimiter_bytes):
            raise InputError(
                f"{self.path} ends in the middle of a row, so it is probably truncated. Copy it again, "
                "or end it with a line break if it is complete."
            )
        return lines

    def _convert_to_utf8(self, lines: bytes) -> bytes:
        """Return `lines` as UTF-8. A file that starts as ASCII may use another encoding later."""
        if lines.isascii() or self._encoding != "utf_8":
            return lines
        return decode_text(lines, self.path)[0].encode()

    def _parse_lines(
        self, lines: bytes, columns: Sequence[int], numeric_columns: Collection[int], first_row: int
    ) -> Columns:
        """Parse `columns` from `lines`; return an empty dict if there are no rows."""
        batch = None
        if numeric_columns or lines.isascii():
            batch = self._parse_with_arrow(lines, columns, numeric_columns, allow_multiline=False)
        if batch is None or _may_have_blank_rows(batch, numeric_columns):
            lines = self._convert_to_utf8(lines).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            lines = self._blank_line.sub(b"", b"\n" + lines + b"\n")
            if not lines.strip():
                return {}
            batch = (
                self._parse_with_arrow(lines, columns, numeric_columns)
                or self._parse_with_arrow(lines, columns, ())
                or self._parse_ragged_rows(lines, columns, first_row)
            )
        return batch if len(batch[columns[0]]) else {}

    def _parse_with_arrow(
        self,
        lines: bytes,
        columns: Sequence[int],
        numeric_columns: Collection[int],
        allow_multiline: bool = True,
    ) -> Columns | None:
        """Parse `lines`, or return None if Arrow rejects them. It is faster without `allow_multiline`."""
        if self._has_padded_quotes:  # which Arrow would keep as part of the value
            return None
        types = {
            str(column): pa.float64() if column in numeric_columns else pa.string() for column in columns
        }
        names = [str(column) for column in range(len(self.columns))]
        try:
            parsed = csv.read_csv(
                pa.BufferReader(lines),
                csv.ReadOptions(column_names=names, block_size=MAX_LINE_BYTES),
                csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=allow_multiline),
                csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=MISSING_VALUE_STRINGS,
                    decimal_point=self.decimal_separator,
                ),
            )
        except pa.ArrowInvalid:
            return None
        return {column: parsed[str(column)] for column in columns}

    def _parse_ragged_rows(self, lines: bytes, columns: Sequence[int], first_row: int) -> Columns:
        rows = [row for row, _ in split_rows(decode_text(lines, self.path)[0], self._delimiter, self.path)]
        header_width = get_row_width(self.columns)
        for row_number, row in enumerate(rows, first_row + 1):
            if len(row) < header_width or get_row_width(row) > len(self.columns):
                cause = "The file is truncated, or that row has missing fields"
                if len(row) > header_width:
                    cause = "An unquoted value may contain the delimiter, such as a decimal comma"
                raise InputError(
                    f"{self.path}, data row {row_number}: {len(row)} values for the header's "
                    f"{header_width} columns. {cause}. It starts with {self._delimiter.join(row)[:60]!r}."
                )
        return {
            column: make_string_column([row[column] if column < len(row) else "" for row in rows])
            for column in columns
        }


def _may_have_blank_rows(batch: Columns, numeric_columns: Collection[int]) -> bool:
    """Return whether every column has an empty value, as a row of only delimiters would cause."""
    if numeric_columns:
        return all(batch[column].null_count for column in numeric_columns)
    return all(
        any(not text.strip(' \t\r"') for text in column.unique().to_pylist()) for column in batch.values()
    )


def _read_head(path: Path) -> tuple[str, str]:
    """Return enough complete lines of `path` to find the header, and the encoding."""
    with open_bytes(path) as read:
        data = read(_HEAD_BYTES)
        while max(data.count(b"\n"), data.count(b"\r")) < _MIN_HEAD_LINES and len(data) < 2 * MAX_LINE_BYTES:
            if not (new_data := read(len(data))):
                break
            data += new_data
        is_complete = not read(1)
    if not is_complete:
        end = max(data.rfind(b"\n"), data.rfind(b"\r"))
        if end < 0:
            raise make_line_length_error(path)
        data = data[: end - end % 4 if b"\0" in data else end]
    text, encoding = decode_text(data, path)
    return text if is_complete else text[: max(text.rfind("\n"), text.rfind("\r"), 0) or None], encoding


def _has_row_names(body: Sequence[Row]) -> bool:
    is_unique = len({row[0] for row in body}) == len(body)
    return is_unique and not any(_DECIMAL_NUMBER.fullmatch(row[0]) for row in body)


def require_column_names(header: Row, path: Path) -> None:
    """Raise `InputError` if `header` is a row of measurements."""
    if 2 * sum(bool(_DECIMAL_NUMBER.fullmatch(name)) for name in header) >= get_row_width(header):
        raise InputError(f"{path} starts with numbers, not column names. Add a header row.")


def detect_decimal_separator(body: Sequence[Row], delimiter: str, path: Path) -> str:
    """Infer the decimal separator from unambiguous numbers in `body`, or else from ambiguous ones."""
    separator_counts: Counter[str] = Counter()
    ambiguous_fields: list[tuple[int, str]] = []
    for row in body:
        for column, field in enumerate(row):
            if AMBIGUOUS_NUMBER_PATTERN.fullmatch(field):
                ambiguous_fields.append((column, field))
            elif (match := _DECIMAL_NUMBER.fullmatch(field)) and field.count(match[1]) == 1:
                separator_counts[match[1]] += 1
        if separator_counts.total() > _MAX_SEPARATOR_SAMPLES:
            break
    if separator_counts or not ambiguous_fields or delimiter == ",":
        return max(".,", key=separator_counts.__getitem__)
    integer_columns = {
        column for row in body for column, field in enumerate(row) if re.fullmatch(r"-?\d{1,3}", field)
    }
    separators = {field[-4] for _, field in ambiguous_fields}
    if example := next(
        (field for column, field in ambiguous_fields if column in integer_columns or len(separators) > 1),
        None,
    ):
        raise InputError(
            f"{path}: {example!r} could contain a decimal separator or a thousands separator. Save the "
            "file without thousands separators, as xlsx or with commas between the columns."
        )
    return separators.pop()
