"""The rows of Excel workbooks, as text."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import normalize_whitespace
from conclave_gpu.io.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_WORKBOOK_BYTES
from conclave_gpu.io.readers.text_layout import Row

ZIP_MAGIC = b"PK\x03\x04"


@contextmanager
def open_sheets(path: Path, max_bytes: int = MAX_WORKBOOK_BYTES) -> Iterator[dict[str, Iterator[Row]]]:
    """Yield a lazy iterator over the non-blank rows of each visible sheet of `path`, by title."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            decompressed_bytes = sum(member.file_size for member in archive.infolist())
        limit_bytes = min(max_bytes, FREE_EXPANSION_BYTES + MAX_EXPANSION * path.stat().st_size)
        if decompressed_bytes > limit_bytes:
            raise InputError(
                f"{path} decompresses to {decompressed_bytes:,} bytes; the limit is {limit_bytes:,}. "
                "Save it as CSV."
            )
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # warnings about styles, which are not read
                workbook = load_workbook(file, read_only=True, data_only=True)
            with closing(workbook):
                yield {sheet.title: _iter_rows(sheet) for sheet in workbook if sheet.sheet_state == "visible"}
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} is truncated, or not an xlsx workbook ({error}). Save it again.") from None


def _iter_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would truncate the table
    for cells in sheet.iter_rows(values_only=True):
        if any(row := [_format_cell(cell) for cell in cells]):
            yield row


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else normalize_whitespace(str(cell))
