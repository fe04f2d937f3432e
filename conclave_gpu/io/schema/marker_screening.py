"""Detect non-marker columns from their values: text, 0/1 calls, row counters and per-sample constants."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from conclave_gpu.core.strings import parse_number
from conclave_gpu.io.arrays import factorize_columns
from conclave_gpu.io.readers.table import BLOCK_ROWS, Table

MIN_ROWS_TO_REJECT = 50_000
"""A column that is binary, or a different constant per sample, for this many rows is not scanned further."""

_PLACEHOLDER_PATTERN = re.compile(r"\W+|#.*|n\W?[ad]\W?|missing", re.IGNORECASE)
"""Placeholders for a number, such as a dash or #DIV/0!. They do not count as text."""


class CandidateColumns(NamedTuple):
    """The columns of one table that may be markers, and the columns that identify its samples."""

    table: Table
    sample_column_indices: list[int]
    indices_by_name: dict[str, int]

    def select_names(self, names: Sequence[str]) -> Self:
        """Return a copy restricted to those of `names` that this table has."""
        indices = self.indices_by_name
        return self._replace(indices_by_name={name: indices[name] for name in names if name in indices})


class _ColumnProfile:
    """A running summary of a column whose first rows are constant or binary."""

    def __init__(self) -> None:
        self.first_value_by_sample: dict[object, object] = {}
        self.distinct_values: set[object] = set()
        self.has_within_sample_variation = self.has_text = False

    def add_value(self, sample_key: object, text: str) -> None:
        value = parse_number(text)
        if value is None or not math.isnan(value):
            self.has_text |= value is None
            self.distinct_values.add(text if value is None else value)
            first_value = self.first_value_by_sample.setdefault(sample_key, value)
            self.has_within_sample_variation |= first_value != value

    @property
    def rejection_reason(self) -> str:
        """Why the values so far are not a marker's, or "" if they are."""
        if self.has_text and not any(isinstance(value, float) for value in self.distinct_values):
            return "text"
        if self.has_within_sample_variation:
            return "0/1 call" if self.distinct_values <= {0, 1} else ""
        reasons_by_value_count = ["empty", "the same in every cell", "constant within each sample"]
        return reasons_by_value_count[min(2, len(self.distinct_values))]

    def is_conclusive(self, scanned_row_count: int) -> bool:
        # A marker that one sample lacks is constant in that sample, so a constant alone is inconclusive.
        has_evidence = self.has_within_sample_variation or self.has_text or len(self.distinct_values) > 2
        return not self.rejection_reason or (has_evidence and scanned_row_count >= MIN_ROWS_TO_REJECT)


def find_non_marker_columns(candidates_per_file: Sequence[CandidateColumns]) -> dict[str, str]:
    """Return the rejection reason by column name. Only inconclusive columns are read past the first rows."""
    table, sample_column_indices, indices_by_name = candidates_per_file[0]
    head = table.read_head(sorted({*indices_by_name.values(), *sample_column_indices}))
    sample_keys = list(zip(*(head[index] for index in sample_column_indices), strict=True))
    if sample_keys and len(set(sample_keys)) == len(sample_keys):
        # With one cell per sample, every column would be constant within each sample.
        sample_keys = []
        candidates_per_file = [
            candidates._replace(sample_column_indices=[]) for candidates in candidates_per_file
        ]
    reasons, profiles = {}, {}
    for name, index in indices_by_name.items():
        parsed_values = [parse_number(text) for text in head[index]]
        numbers = [value for value in parsed_values if value is not None and not math.isnan(value)]
        strings = [text for text, value in zip(head[index], parsed_values, strict=True) if value is None]
        if sum(not _PLACEHOLDER_PATTERN.fullmatch(text) for text in strings) > len(numbers):
            reasons[name] = "text"
        elif len(numbers) > 20 and all(current - previous == 1 for previous, current in pairwise(numbers)):
            reasons[name] = "row counter"
        elif len(parsed_values) != 1:
            profile = _ColumnProfile()
            for row_index, text in enumerate(head[index]):
                profile.add_value((0, *(sample_keys[row_index] if sample_keys else ())), text)
                if not profile.rejection_reason:
                    break
            else:
                profiles[name] = profile
    _scan_until_conclusive(candidates_per_file, pending_profiles=dict(profiles))
    return reasons | {
        name: profile.rejection_reason for name, profile in profiles.items() if profile.rejection_reason
    }


def _scan_until_conclusive(
    candidates_per_file: Sequence[CandidateColumns], pending_profiles: dict[str, _ColumnProfile]
) -> None:
    """Update `pending_profiles` from the files' rows, and remove each profile once it is conclusive."""
    scanned_row_count = 0
    for file_index, (table, sample_column_indices, indices_by_name) in enumerate(candidates_per_file):
        pending_indices = {indices_by_name[name] for name in pending_profiles if name in indices_by_name}
        if not pending_indices:
            continue
        for batch in table.iter_batches(sorted({*pending_indices, *sample_column_indices}), BLOCK_ROWS):
            scanned_row_count += len(next(iter(batch.values())))
            for name in [name for name in pending_profiles if name in indices_by_name]:
                profile = pending_profiles[name]
                column_indices = (*sample_column_indices, indices_by_name[name])
                for *sample_key, text in factorize_columns([batch[index] for index in column_indices])[0]:
                    profile.add_value((file_index, *sample_key), text)
                    if not profile.rejection_reason:
                        break
                if profile.is_conclusive(scanned_row_count):
                    del pending_profiles[name]
            if not pending_profiles:
                return
