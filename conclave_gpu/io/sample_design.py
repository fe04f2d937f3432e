"""The batch and the condition of each sample, from columns of the sample sheet or of the cell table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from conclave_gpu.core.strings import casefold_name
from conclave_gpu.io.arrays import factorize_column
from conclave_gpu.io.schema.formats import match_pattern, normalize_header

_BATCH_PATTERN = r"(staining |acquisition )?batch( ?(id|name|number))?"
_CONDITION_PATTERN = (
    r"(condition|group|treatment|treated|stim|stimulation|stimulus|genotype|diagnosis|disease|time ?point)"
    r"( ?(id|name|group))?"
)

DesignValues = Mapping[tuple[str, str], str | None]
"""The value per sample name and column name; None if it differs between the sample's cells."""


class SampleDesign(NamedTuple):
    """Ids (samples,) from 0. A sample without a batch has a batch id of its own."""

    batch_ids: np.ndarray
    condition_ids: np.ndarray
    has_conditions: bool = False
    """Whether any sample has a declared condition, even if all samples have the same one."""

    @classmethod
    def create_default(cls, sample_count: int) -> Self:
        """Return the design of samples about which nothing is known."""
        return cls(batch_ids=np.arange(sample_count), condition_ids=np.zeros(sample_count, np.int64))


def is_design_column(header: str) -> bool:
    """Return whether `header` names a batch or a condition."""
    return bool(match_pattern(f"{_BATCH_PATTERN}|{_CONDITION_PATTERN}", normalize_header(header)))


def collect_design_values(
    columns: Mapping[str, pa.Array], sample_names: Sequence[str], sample_indices: np.ndarray
) -> DesignValues:
    """Return the value of each of `columns` in each sample of a chunk."""
    values: dict[tuple[str, str], str | None] = {}
    for header, column in columns.items():
        texts, codes = factorize_column(column)
        sample_codes = np.zeros(len(sample_names), codes.dtype)
        sample_codes[sample_indices] = codes
        varying_indices = set(np.unique(sample_indices[sample_codes[sample_indices] != codes]).tolist())
        for index, (name, code) in enumerate(zip(sample_names, sample_codes.tolist(), strict=True)):
            text = None if index in varying_indices else casefold_name(texts[code])
            values[name, normalize_header(header)] = text
    return values


def merge_design_values(totals: dict[tuple[str, str], str | None], chunk_values: DesignValues) -> None:
    """Add `chunk_values` to `totals`. A value that differs between chunks becomes None."""
    for key, value in chunk_values.items():
        if totals.setdefault(key, value) != value:
            totals[key] = None


def make_sample_design(values: DesignValues, sample_names: Sequence[str]) -> SampleDesign:
    """Return the design of `sample_names`. Several batch or condition columns are combined."""
    headers = sorted({header for _, header in values})
    batch_headers = [header for header in headers if match_pattern(_BATCH_PATTERN, header)]
    condition_headers = [header for header in headers if header not in batch_headers]

    def get_key(name: str, selected_headers: list[str]) -> tuple[str, ...]:
        return tuple(values.get((name, header)) or "" for header in selected_headers)

    return SampleDesign(
        batch_ids=_number_keys(
            key if any(key := get_key(name, batch_headers)) else name for name in sample_names
        ),
        condition_ids=_number_keys(get_key(name, condition_headers) for name in sample_names),
        has_conditions=any(any(get_key(name, condition_headers)) for name in sample_names),
    )


def _number_keys(keys: Iterable[object]) -> np.ndarray:
    ids: dict[object, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.int64)
