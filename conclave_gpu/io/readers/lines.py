"""Split a plain or gzipped text file into blocks of complete rows."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.io.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_LINE_BYTES

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path, encoding: str = "utf_8") -> Iterator[Callable[[int], bytes]]:
    """Yield a `read(size)` function for `path` that decompresses and converts `encoding` to UTF-8."""
    with path.open("rb") as file:
        is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
        stream: Any = gzip.GzipFile(fileobj=file) if is_gzipped else file
        text_stream = None if encoding == "utf_8" else io.TextIOWrapper(stream, encoding, newline="")

        def read(size: int) -> bytes:
            try:
                data = text_stream.read(size).encode() if text_stream else stream.read(size)
            except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
                raise InputError(f"{path} is truncated or corrupt. Copy it again. ({error})") from None
            if is_gzipped and stream.tell() > FREE_EXPANSION_BYTES + MAX_EXPANSION * file.tell():
                raise InputError(
                    f"{path} decompresses to more than {MAX_EXPANSION} times its size, which is the limit. "
                    "If it is a cell table, decompress it first."
                )
            return data

        yield read


class LineBlock(NamedTuple):
    """Consecutive complete rows of a file."""

    offset: int  # in bytes of the decompressed UTF-8 text
    lines: bytes
    is_last: bool


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def iter_line_blocks(path: Path, encoding: str, skip_lines: int, block_bytes: int) -> Iterator[LineBlock]:
    """Yield blocks of complete rows, each about `block_bytes` long, after the first `skip_lines` lines."""
    with open_bytes(path, encoding) as read:
        data = b""
        while len(leading_lines := data.splitlines(keepends=True)) <= skip_lines and (
            new_data := read(len(data) + 64)
        ):
            data += new_data
        offset = sum(map(len, leading_lines[:skip_lines]))
        data = data[offset:] + read(block_bytes)
        while new_data := read(block_bytes):
            split_offset = _find_split_offset(data, path)
            if split_offset:
                yield LineBlock(offset, data[:split_offset], is_last=False)
            offset += split_offset
            data = data[split_offset:] + new_data
        _find_split_offset(data, path)  # only for its validation
        if _has_odd_quotes(data, len(data)):
            _require_closed_quote(data, len(data), path)
        yield LineBlock(offset, data, is_last=True)


def _find_split_offset(data: bytes, path: Path) -> int:
    """Return the offset in `data` of the last non-blank row, which may be incomplete."""
    newline = b"\n" if b"\n" in data else b"\r"
    window_bytes = MAX_LINE_BYTES // 2
    for start in range(0, len(data) - window_bytes, window_bytes):
        if data.find(newline, start, start + window_bytes) < 0:
            line_start = data.rfind(newline, 0, start) + 1
            if (
                len(data) - line_start > MAX_LINE_BYTES
                and data.find(newline, line_start, line_start + MAX_LINE_BYTES) < 0
            ):
                raise make_line_length_error(path)
    tail = data[-MAX_LINE_BYTES:]
    last_row_start = split_offset = (
        data.rfind(newline, 0, len(data) - len(tail) + len(tail.rstrip(b"\r\n\t ,;|"))) + 1
    )
    is_in_quotes = _has_odd_quotes(data, split_offset)
    while is_in_quotes and split_offset and last_row_start - split_offset < MAX_LINE_BYTES:
        previous_line_start = data.rfind(newline, 0, split_offset - 1) + 1
        is_in_quotes ^= bool(data.count(b'"', previous_line_start, split_offset) % 2)
        split_offset = previous_line_start
    if last_row_start - split_offset < MAX_LINE_BYTES:
        return split_offset
    _require_closed_quote(data, last_row_start, path)
    return last_row_start


def _has_odd_quotes(data: bytes, end: int) -> bool:
    return b'"' in data and bool(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord('"')) % 2)


def _require_closed_quote(data: bytes, end: int, path: Path) -> None:
    """Raise `InputError` if the last quote before `end` opens a value, which would include all later rows.

    An unpaired quote inside a value is a literal character.
    """
    quote_offset = data.rfind(b'"', 0, end)
    if data[quote_offset - 1 : quote_offset] in b",;\t|\r\n":
        excerpt = data[quote_offset : quote_offset + 30].decode(errors="replace")
        raise InputError(f"{path} is truncated, or the quote in {excerpt!r} is never closed. Close it.")


def make_line_length_error(path: Path) -> InputError:
    """Return the error for a line of `path` that exceeds `MAX_LINE_BYTES`."""
    return InputError(
        f"{path} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MB. Check that it is a table."
    )
