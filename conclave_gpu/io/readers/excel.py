"""A cell table in an Excel workbook."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import parse_number
from conclave_gpu.io.arrays import make_string_column
from conclave_gpu.io.readers.delimited import detect_decimal_separator, require_column_names
from conclave_gpu.io.readers.table import Columns, Table
from conclave_gpu.io.readers.text_layout import HEADER_SEARCH_ROWS, Row, find_header, is_summary_row
from conclave_gpu.io.readers.workbooks import open_sheets

_MAX_BATCH_ROWS = 1 << 13


class SheetTable(Table):
    file_format = "xlsx"

    def __init__(self, path: Path) -> None:
        with open_sheets(path) as sheets:
            head_rows = {title: list(islice(rows, HEADER_SEARCH_ROWS)) for title, rows in sheets.items()}
        number_counts = {
            title: sum(bool(parse_number(field)) for row in rows for field in row if field)
            for title, rows in head_rows.items()
        }
        self._sheet_title = max(number_counts, key=number_counts.__getitem__, default="")
        candidate_titles = [
            title for title, count in number_counts.items() if 2 * count > number_counts[self._sheet_title]
        ]
        if len(candidate_titles) > 1:
            raise InputError(
                f"{path} has tables on several sheets ({', '.join(candidate_titles)}). Save each separately."
            )
        rows = head_rows.get(self._sheet_title, [])
        self._skip_rows = find_header(rows, path) + 1
        require_column_names(rows[self._skip_rows - 1], path)
        super().__init__(path, rows[self._skip_rows - 1])
        self.decimal_separator = detect_decimal_separator(
            rows[self._skip_rows :], ",", path
        )  # of numbers that are stored as text
        if len(head_rows) > 1:
            self.notes = [f"sheet {self._sheet_title!r}"]

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        with open_sheets(self.path) as sheets:
            body = _drop_summary_row(islice(sheets[self._sheet_title], self._skip_rows, None))
            while batch := list(islice(body, min(batch_rows, _MAX_BATCH_ROWS))):
                yield {
                    column: make_string_column([row[column] if column < len(row) else "" for row in batch])
                    for column in columns
                }


def _drop_summary_row(rows: Iterator[Row]) -> Iterator[Row]:
    previous_row: Row = []
    last_row = next(rows, [])
    for row in rows:
        yield last_row
        previous_row, last_row = last_row, row
    if last_row and not is_summary_row(last_row, previous_row):
        yield last_row
