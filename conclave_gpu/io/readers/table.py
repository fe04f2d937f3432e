"""The base class of readers: named columns, read in blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import AMBIGUOUS_NUMBER_PATTERN, normalize_whitespace, parse_number
from conclave_gpu.io import remote
from conclave_gpu.io.arrays import factorize_column, stack_columns, to_numpy
from conclave_gpu.io.limits import MAX_COLUMNS

BLOCK_ROWS = 1 << 16
PART_ROWS = 1 << 18
"""Binary files are split into parts of about this many rows, where their layout allows it."""
OFFLOAD_BYTES = 256 << 20
"""Files of at least this size are parsed on the device, if the backend supports it."""

Columns = dict[int, pa.Array | pa.ChunkedArray]
"""The same rows of several columns, by column index."""


class ColumnRequest(NamedTuple):
    """Indices of the columns to read."""

    markers: Sequence[int]
    numbers: Sequence[int] = ()
    strings: Sequence[int] = ()

    @property
    def columns(self) -> list[int]:
        return sorted({*self.markers, *self.numbers, *self.strings})

    @property
    def numeric_columns(self) -> set[int]:
        """The columns that are needed only as numbers."""
        return {*self.markers, *self.numbers} - set(self.strings)


class Block(NamedTuple):
    """Consecutive rows of the requested columns."""

    markers: Array  # float32 (rows, markers), C-ordered, NaN where missing
    numbers: dict[int, np.ndarray]  # float64
    strings: Columns  # as stored


class Part(NamedTuple):
    """Consecutive rows of a file that can be decoded without the others."""

    locator: Any  # for `Table.read_part`; it can be pickled
    row_count: int | None  # None if it is known only after decoding


class ReadContext(NamedTuple):
    """The arguments for reading one part."""

    request: ColumnRequest
    first_row: int  # the file index of the part's first row, for error messages
    backend: Backend | None  # needed by the parts that `split` assigned to the device
    use_threads: bool  # whether Arrow may decode columns in parallel


class Table(ABC):
    """A file with a row per cell. It is open only while it is being read."""

    file_format = "table"
    decimal_separator = "."
    labels: Sequence[str] = ()
    """A secondary name for each column, if the format has one."""
    measurement_columns: range | None = None
    """The columns that the file format identifies as measurements."""
    notes: Sequence[str] = ()
    """Automatic reading decisions to report to the user."""
    compensated_columns: Sequence[int] = ()
    """The columns whose values a spillover matrix changes."""
    max_unsplit_bytes = 0
    """A local file up to this size is one part, read entirely by one thread or worker."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(columns):,} columns; the limit is {MAX_COLUMNS:,}.")
        self.path, self.files, self.origin = path, [path], remote.get_origin(path)
        self.columns = [normalize_whitespace(name) for name in columns]

    @abstractmethod
    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        """Yield `columns` as stored, about `batch_rows` at a time. `numeric_columns` may be parsed."""

    def iter_subsample_batches(
        self, columns: Sequence[int], min_rows: int, max_rows: int
    ) -> Iterator[Columns]:
        """Yield numeric `columns` for about `min_rows` to `max_rows` rows, or all rows if there are fewer.

        A reader with random access takes them from across the file. The default takes the first rows.
        """
        return limit_batches(self.iter_batches(columns, min(max_rows, BLOCK_ROWS), columns), max_rows)

    def has_integer_type(self, column: int) -> bool:
        """Return whether `column` is stored as an integer type that fits in int64."""
        return False

    def get_full_scale(self, columns: Sequence[int]) -> float | None:
        """Return the instrument's maximum value for `columns`, or None if the file does not state it."""
        return None

    def read_head(self, columns: Sequence[int], row_count: int = 256) -> dict[int, list[str]]:
        """Return the first `row_count` values of `columns` as strings."""
        batch = next(self.iter_batches(columns, row_count), {}) if columns else {}
        head: dict[int, list[str]] = {column: [] for column in columns}
        for column, values in batch.items():
            try:
                strings, codes = factorize_column(values[:row_count])
                head[column] = [strings[code].strip() for code in codes]
            except pa.ArrowException:  # nested and binary types
                head[column] = [str(values.type)] * len(values[:row_count])
        return head

    def estimate_row_count(self) -> int:
        """Return the approximate row count. The default assumes two bytes per value."""
        return self.path.stat().st_size // (2 * max(1, len(self.columns)))

    def get_max_part_rows(self) -> int:
        return min(PART_ROWS, self.estimate_row_count())

    @property
    def is_remote(self) -> bool:
        """Whether the file is a copy of an object in a store, and that copy is on another machine."""
        return self.origin is not None and not self.path.exists()

    def open_binary(self) -> AbstractContextManager[IO[bytes]]:
        return remote.open_origin(self.origin) if self.origin and self.is_remote else self.path.open("rb")

    def split(self, request: ColumnRequest, backend: Backend | None) -> Iterator[Part]:
        """Yield parts that cover every row once. `backend` is passed if its device may decode them.

        By default the file is read here, in order, and each part contains its columns.
        """
        if self.is_unsplit():
            yield Part(None, None)
            return
        for batch in self._iter_requested_batches(request):
            yield Part(batch, len(next(iter(batch.values()))))

    def needs_file(self, locator: Any) -> bool:
        """Return whether `read_part` must open the file, because `locator` does not contain the rows."""
        return not isinstance(locator, dict)

    def is_unsplit(self) -> bool:
        return self.origin is None and self.path.stat().st_size < self.max_unsplit_bytes

    def read_part(self, locator: Any, context: ReadContext) -> Iterator[Block]:
        """Decode a part from `split`. Markers are on the device if it parsed them."""
        return self.to_blocks(
            self._iter_requested_batches(context.request) if locator is None else [locator], context
        )

    def iter_blocks(self, request: ColumnRequest) -> Iterator[Block]:
        """Yield every row once, in order, reading one block ahead."""
        context = ReadContext(request, first_row=0, backend=None, use_threads=True)
        return self.to_blocks(prefetch_items(self._iter_requested_batches(request)), context)

    def _iter_requested_batches(self, request: ColumnRequest) -> Iterator[Columns]:
        return self.iter_batches(request.columns, BLOCK_ROWS, request.numeric_columns)

    def to_blocks(self, batches: Iterable[Columns], context: ReadContext) -> Iterator[Block]:
        first_row = context.first_row
        for batch in batches:
            yield (block := self.to_block(batch, context.request, first_row))
            first_row += len(block.markers)

    def to_block(self, batch: Columns, request: ColumnRequest, first_row: int) -> Block:
        """Convert `batch`, which begins at row `first_row`, to a `Block`."""
        markers = np.empty((len(next(iter(batch.values()))), len(request.markers)), np.float32)
        stack_columns(
            [self.to_numbers(batch[column], column, first_row) for column in request.markers], markers
        )
        numbers = {
            column: self.to_numbers(batch[column], column, first_row).astype(np.float64)
            for column in request.numbers
        }
        return Block(markers, numbers, {column: batch[column] for column in request.strings})

    def to_numbers(self, values: pa.Array | pa.ChunkedArray, column: int, first_row: int) -> np.ndarray:
        """Convert `values` to numbers; raise `InputError` for text that is not numeric or missing."""
        if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
            return to_numpy(values)
        try:
            if self.decimal_separator == "." or not pa.types.is_string(values.type):
                return to_numpy(values.cast(pa.float64()))
        except pa.ArrowException:
            pass  # the slower path below accepts more number formats and locates the invalid row
        try:
            strings, codes = factorize_column(values)
        except pa.ArrowException:
            raise self.make_value_error(
                column, first_row, f"values of type {values.type} are not numbers."
            ) from None
        numbers = [parse_number(text, self.decimal_separator) for text in strings]
        if None in numbers:
            invalid_code = numbers.index(None)
            text = strings[invalid_code]
            reason = "is not a number. Correct it, clear it if it is missing, or exclude the column."
            if AMBIGUOUS_NUMBER_PATTERN.fullmatch(text.strip()):
                reason = (
                    f"is ambiguous: the file's decimal separator is "
                    f"{self.decimal_separator!r}. Use only that one."
                )
            row_index = first_row + int(np.argmax(codes == invalid_code))
            raise self.make_value_error(column, row_index, f"{text[:60]!r} {reason}")
        return np.array(numbers, np.float64)[codes]

    def make_value_error(self, column: int, row_index: int, message: str) -> InputError:
        """Return an `InputError` that locates the value at `column` and the 0-based `row_index`."""
        location = f"{self.path}, column {self.columns[column]!r}, data row {row_index + 1}"
        return InputError(f"{location}: {message}")


def limit_batches(batches: Iterable[Columns], row_count: int) -> Iterator[Columns]:
    """Yield `batches` until they contain at least `row_count` rows."""
    for batch in batches:
        yield batch
        row_count -= len(next(iter(batch.values())))
        if row_count <= 0:
            return


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, prefetching one item on a background thread."""
    if pa.cpu_count() == 1:
        yield from items
        return
    executor = ThreadPoolExecutor(1)
    try:
        next_item = executor.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = executor.submit(next, items, None)
            yield item
    finally:
        # The garbage collector may close this generator, and joining a thread there can deadlock.
        executor.shutdown(wait=False)
