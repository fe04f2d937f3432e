"""The HEADER and primary TEXT segments of an FCS data set (FCS 3.1, sections 3.1 and 3.2)."""

import re
from pathlib import Path
from typing import NamedTuple

_HEADER_BYTES = 58
_OFFSET_WIDTH = 8
_OFFSET_FIELD_STARTS = (10, 18, 26, 34)
"""Where HEADER stores the first and last byte offsets of TEXT, then those of DATA."""
_MAX_TEXT_BYTES = 16 << 20


class FcsHeader(NamedTuple):
    """The keywords of a data set, and HEADER's inclusive offsets of DATA, relative to the data set."""

    keywords: dict[str, str]  # names are in lower case, without "$"
    data_start: int  # 0 if only TEXT states it
    data_end: int


def read_fcs_header(path: Path, offset: int) -> FcsHeader:
    """Read HEADER and TEXT of the data set at byte `offset`; raise `ValueError` if either is invalid."""
    with path.open("rb") as file:
        file.seek(offset)
        header = file.read(_HEADER_BYTES)
        if len(header) < _HEADER_BYTES:
            raise ValueError(f"HEADER must have {_HEADER_BYTES} bytes; got {len(header)}")
        text_start, text_end, data_start, data_end = (
            int(header[start : start + _OFFSET_WIDTH]) for start in _OFFSET_FIELD_STARTS
        )
        if not 0 < text_start < text_end < _MAX_TEXT_BYTES:
            raise ValueError(
                f"TEXT offsets must satisfy 0 < start < end < {_MAX_TEXT_BYTES:,}; "
                f"got {text_start:,} and {text_end:,}"
            )
        expected_bytes = text_end + 1 - text_start
        file.seek(offset + text_start)
        segment = file.read(expected_bytes)
    if len(segment) < expected_bytes:
        raise ValueError(f"TEXT must have {expected_bytes:,} bytes; got {len(segment):,}")
    return FcsHeader(_parse_keywords(segment), data_start, data_end)


def _parse_keywords(segment: bytes) -> dict[str, str]:
    """Return the keyword-value pairs of a TEXT `segment`, which begins and ends with its delimiter.

    Names and values equal FlowIO's, which departs from the standard in three ways: "$" is removed from
    values too, a run of three delimiters separates nothing, and some delimiters stay doubled.
    """
    try:
        text = segment.decode("utf-8")
    except UnicodeDecodeError:  # FCS 3.1 requires UTF-8, but older instruments write Latin-1
        text = segment.decode("latin-1")
    delimiter, content = text[0], text[1:-1].replace("$", "")
    pattern = re.escape(delimiter)
    fields = re.split(f"(?<!^)(?<!{pattern}){pattern}(?!{pattern})", content)
    # A doubled delimiter is a literal one. FlowIO matches these three only with a backslash before each.
    literal = f"\\{delimiter}" if delimiter in "|*\\" else delimiter
    fields = [field.replace(2 * literal, literal) for field in fields]
    return {name.strip().lower(): value for name, value in zip(fields[::2], fields[1::2], strict=False)}
