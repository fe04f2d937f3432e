"""Detection of the encoding, delimiter and header row of a text file or worksheet."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import normalize_whitespace, parse_number, strip_separators
from conclave_gpu.io.limits import MAX_COLUMNS, MAX_LINE_BYTES

Row = list[str]
DELIMITERS = "\t;,|"
HEADER_SEARCH_ROWS = 200
"""The number of rows that are searched for the header."""

_SCORED_CHARACTERS = 1 << 16
_SUMMARY = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)


def decode_text(data: bytes, path: Path) -> tuple[str, str]:
    """Decode `data`, read from `path`; return the text and the name of its encoding."""
    from charset_normalizer import from_bytes

    encodings = ["utf_8", "cp1252", "utf_16", "utf_32"]
    candidates = from_bytes(data, cp_isolation=encodings, threshold=10, preemptive_behaviour=False)
    # charset_normalizer ranks by similarity to natural language, which does not suit numeric tables.
    match = min(
        candidates,
        key=lambda candidate: (not candidate.bom, encodings.index(candidate.encoding)),
        default=None,
    )
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is corrupt, or not text in UTF-8, UTF-16 or Windows-1252. Save it again.")
    return str(match).removeprefix("\ufeff"), match.encoding


def split_rows(text: str, delimiter: str, path: Path, max_rows: int | None = None) -> list[tuple[Row, int]]:
    """Return up to `max_rows` non-blank rows of `text`, each with the number of its last line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows.append(([normalize_whitespace(field) for field in row], reader.line_num))
            if len(rows) == max_rows:
                break
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check for an unclosed quote.") from None
    return rows


def find_delimiter(text: str, path: Path, required_names: Sequence[str] = ()) -> str:
    """Return the delimiter that matches the most `required_names`; CleverCSV's score breaks ties."""

    def count_required_names(delimiter: str) -> int:
        rows = split_rows(text, delimiter, path, HEADER_SEARCH_ROWS) if required_names else []
        return max((count_names(row, required_names) for row, _ in rows), default=0)

    name_counts = {
        delimiter: count_required_names(delimiter) for delimiter in DELIMITERS if delimiter in text
    } or {",": 0}
    best_delimiters = [
        delimiter for delimiter in name_counts if name_counts[delimiter] == max(name_counts.values())
    ]
    if len(best_delimiters) == 1:
        return best_delimiters[0]
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(delimiter, '"', "") for delimiter in best_delimiters]
    scores = ConsistencyDetector().compute_consistency_scores(text[:_SCORED_CHARACTERS], dialects)
    return max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter or ","


def count_names(row: Row, names: Sequence[str]) -> int:
    """Return how many of `names` occur in `row`."""
    return len(set(map(strip_separators, names)).intersection(map(strip_separators, row))) if names else 0


def get_row_width(row: Row) -> int:
    """Return the length of `row` without trailing empty fields."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1]), 0)


def find_header(rows: Sequence[Row], path: Path, required_names: Sequence[str] = ()) -> int:
    """Return the index of the header in the non-blank `rows`. Earlier rows are titles or notes."""
    rows = rows[:HEADER_SEARCH_ROWS]
    if not rows:
        raise InputError(f"{path} is empty. It must have a header row and data rows.")
    if (max_width := max(map(get_row_width, rows))) > MAX_COLUMNS:
        raise InputError(
            f"{path} has {max_width:,} columns; the limit is {MAX_COLUMNS:,}. Each cell must be a row."
        )
    name_counts = [count_names(row, required_names) for row in rows]
    if max(name_counts):
        return max(range(len(rows)), key=lambda index: (name_counts[index], get_row_width(rows[index]) > 1))
    width = sorted(map(get_row_width, rows))[len(rows) * 3 // 4]
    left_margin = min(next(index for index, field in enumerate(row) if field) for row in rows)
    full_row_indices = (
        index
        for index, row in enumerate(rows)
        if get_row_width(row) >= width and 2 * sum(map(bool, row)) > get_row_width(row) - left_margin
    )
    first_index = next(full_row_indices, 0)
    # CellProfiler can write each column's object, such as Cells, above its name.
    if 2 * len(set(rows[first_index])) <= width and any(
        not _count_numbers(row) for row in rows[first_index + 1 :][:1]
    ):
        return first_index + 1
    # R omits the column of row names from the header, which is then narrower than the data.
    follows_names = (
        first_index and get_row_width(rows[first_index - 1]) > 1 and not _count_numbers(rows[first_index - 1])
    )
    return (
        first_index - 1
        if follows_names and 2 * _count_numbers(rows[first_index]) >= width - left_margin
        else first_index
    )


def is_summary_row(last_row: Row, previous_row: Row) -> bool:
    """Return whether `last_row` is a spreadsheet total, rather than a row of a sample with that name."""
    title, previous_title = (next(filter(None, map(str.strip, row)), "") for row in (last_row, previous_row))
    return title != previous_title and bool(_SUMMARY.fullmatch(title))


def _count_numbers(row: Row) -> int:
    return sum(parse_number(field) is not None for field in row if field)
