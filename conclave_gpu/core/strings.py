"""Parse numbers, and normalize and match names, across locales and spelling variants."""

import math
import re
import unicodedata
from collections.abc import Sequence

MISSING_VALUE_STRINGS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "null", "NULL", "None")
"""Strings that denote a missing value."""

_PLAIN_NUMBER_PATTERN = re.compile(
    r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE | re.ASCII
)
_GROUPED_NUMBER_PATTERN = re.compile(r"([+-]?[1-9]\d{0,2}([,. '’])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_ACCOUNTING_NUMBER_PATTERN = re.compile(r"\((\d[\d.,]*)\)|(\d[\d.,]*)-")
"""A negative number in a spreadsheet's accounting format: (1.5) or 1.5-."""
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose only separator could be either a decimal or a thousands separator."""


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """Parse `text`, with a decimal point or comma. Return NaN for a missing value and None for a non-number.

    If the `decimal` separator is specified, return None for an ambiguous number, such as 1,234, that
    contains only the other separator.

    """
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    if text in MISSING_VALUE_STRINGS:
        return math.nan
    if negative_match := _ACCOUNTING_NUMBER_PATTERN.fullmatch(text):
        text = f"-{negative_match[1] or negative_match[2]}"
    if AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        return float(text.replace(",", ".")) if decimal in (None, text[-4]) else None
    if _PLAIN_NUMBER_PATTERN.fullmatch(normalized_text := text.replace(",", ".")):
        return float(normalized_text)
    if grouped_match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        integer_part, thousands_separator, fraction = grouped_match.groups()
        return float(f"{integer_part.replace(thousands_separator, '')}.{fraction or 0}")
    return None


def normalize_whitespace(text: str) -> str:
    """Return `text` NFC-normalized and stripped, with non-breaking spaces replaced by spaces."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def casefold_name(name: str) -> str:
    """Return `name` NFKC-normalized and case-folded, with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def strip_separators(name: str) -> str:
    """Return `casefold_name(name)` without word separators, so that PD-1, PD.1 and pd1 are equal."""
    return re.sub(r"(?<=\w)[ _.-]+(?=\w)", "", casefold_name(name))


def make_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a sort key for `name` under which fov2 precedes fov10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def format_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` for a message, and append the count of the others."""
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count:,} more" * (len(names) > max_count)


class NameIndex:
    """Looks up names in parallel `name_lists`, with progressively looser normalization."""

    def __init__(self, *name_lists: Sequence[str | None]) -> None:
        self._lookups = []
        for normalize in normalize_whitespace, casefold_name, strip_separators:
            for names in name_lists:
                indices_by_name: dict[str, list[int]] = {}
                for index, name in enumerate(names):
                    if name is not None:
                        indices_by_name.setdefault(normalize(name), []).append(index)
                self._lookups.append((normalize, indices_by_name))

    def find_indices(self, name: str) -> list[int]:
        """Return the indices that match `name` under the strictest normalization that has a match."""
        for normalize, indices_by_name in self._lookups:
            if indices := indices_by_name.get(normalize(name)):
                return indices
        return []
