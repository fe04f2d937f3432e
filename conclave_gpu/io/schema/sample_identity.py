"""Decide from all rows whether an id names one sample, or restarts for each patient, slide or file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.strings import normalize_whitespace
from conclave_gpu.io.arrays import factorize_columns
from conclave_gpu.io.limits import MAX_SAMPLES
from conclave_gpu.io.readers.table import BLOCK_ROWS
from conclave_gpu.io.schema import formats
from conclave_gpu.io.schema.formats import match_pattern, normalize_header
from conclave_gpu.io.schema.roles import InputFile

_Key = tuple[str, ...]
"""A row's parent ids, then its sample id."""


def resolve_sample_identity(settings: InputSettings, inputs: Sequence[InputFile]) -> InputSettings:
    """Return `settings` with the parent columns and the `sample_scope` that keep different samples apart."""
    settings = replace(settings, sample_scope=None)
    name, (table, layout) = settings.sample_column, inputs[0]
    if not name:
        return settings
    column_indices = layout.get_sample_column_indices(name, table)
    *fixed_parents, id_name = (table.columns[index] for index in column_indices)
    header = normalize_header(id_name)
    if not match_pattern("|".join(formats.ROLE_PATTERNS["sample"]), header):
        return settings
    parents = [parent for parent in _find_parent_columns(id_name, inputs) if parent not in fixed_parents]
    is_scoped_by_default = is_file_scoped_by_default(name)
    may_restart = len(inputs) > 1 and not fixed_parents and bool(_get_counter_pattern(header))
    keys_per_file = None
    if parents:
        keys_per_file = _read_keys(inputs, [*fixed_parents, *parents, id_name], len(fixed_parents))
        splitting_indices = _find_splitting_parents(set().union(*keys_per_file), len(fixed_parents))
        if splitting_indices:
            names = [*fixed_parents, *parents]
            qualifiers = [*fixed_parents, *(names[index] for index in splitting_indices)]
            return replace(settings, sample_column="+".join([*qualifiers, id_name]))
        has_parent_ids = all(any(key[:-1]) for keys in keys_per_file for key in keys)
        may_restart &= is_scoped_by_default or not has_parent_ids
    if not may_restart:
        return settings
    counters_per_file = [
        _read_counters(input_file, id_name, keys_per_file[index] if keys_per_file else None)
        for index, input_file in enumerate(inputs)
    ]
    if sum(map(len, counters_per_file)) == len(set().union(*counters_per_file)):
        return settings
    if _is_continuous_numbering(counters_per_file):
        return replace(settings, sample_scope="cohort" if is_scoped_by_default else None)
    is_default_sufficient = is_scoped_by_default and all(
        match_pattern(formats.SAMPLE_NUMBER_PATTERN, text) for texts in counters_per_file for text in texts
    )
    return settings if is_default_sufficient else replace(settings, sample_scope="file")


def is_file_scoped_by_default(sample_column: str) -> bool:
    """Return whether the numbers in `sample_column` belong to their file unless `sample_scope` is set."""
    return bool(match_pattern(formats.FILE_SCOPED_SAMPLE_PATTERN, normalize_header(sample_column)))


def _get_counter_pattern(header: str) -> str:
    """Return the pattern of the ids under `header` that may restart in each file, or "" if none does."""
    if match_pattern(formats.CORE_PATTERN, header):
        return f"{formats.COUNTER_PATTERN}|{formats.GRID_POSITION_PATTERN}"
    is_counter = match_pattern(f"{formats.FILE_SCOPED_SAMPLE_PATTERN}|{formats.IMAGE_ID_PATTERN}", header)
    return formats.COUNTER_PATTERN if is_counter else ""


def _find_parent_columns(id_name: str, inputs: Sequence[InputFile]) -> list[str]:
    """Return the slide and patient columns, in every file, for whose values `id_name` may restart."""
    table, layout = min(inputs, key=lambda input_file: input_file.table.path)
    is_sample_id = match_pattern(formats.ROLE_PATTERNS["sample"][0], normalize_header(id_name))
    # One sample may lie on several slides, but it has one patient.
    patterns = formats.PATIENT_PATTERNS if is_sample_id else formats.SLIDE_PATTERNS + formats.PATIENT_PATTERNS
    id_index = layout.get_column_index(id_name, table, "--sample-column")
    layouts = {input_file.layout for input_file in inputs}
    parents = [
        table.columns[index]
        for index in layout.find_matching_columns(patterns)
        if index != id_index and all(other.has_column(table.columns[index]) for other in layouts)
    ]
    if parents and is_sample_id:
        # A sample column with names is taken as given, which saves a scan of the most common kind of input.
        head = table.read_head([id_index])[id_index]
        return parents if any(match_pattern(formats.COUNTER_PATTERN, text) for text in head) else []
    return parents


def _iter_keys(input_file: InputFile, names: Sequence[str]) -> Iterator[set[_Key]]:
    """Yield the distinct combinations of the columns `names`, per batch of rows."""
    table, layout = input_file
    indices = [layout.get_column_index(name, table, "--sample-column") for name in names]
    for batch in table.iter_batches(sorted(set(indices)), BLOCK_ROWS):
        keys = factorize_columns([batch[index] for index in indices])[0]
        yield {tuple("" if text == "nan" else normalize_whitespace(text) for text in key) for key in keys}


def _read_keys(inputs: Sequence[InputFile], names: Sequence[str], fixed_count: int) -> list[set[_Key]]:
    """Return each file's keys. Reading stops early once every parent is known to divide a sample."""
    keys_per_file: list[set[_Key]] = []
    all_keys: set[_Key] = set()
    checked_count, parent_count = 0, len(names) - fixed_count - 1
    for input_file in inputs:
        keys_per_file.append(set())
        for batch_keys in _iter_keys(input_file, names):
            keys_per_file[-1] |= batch_keys
            all_keys |= batch_keys
            if len(all_keys) > MAX_SAMPLES:  # reading the cells reports the limit
                break
            if len(all_keys) > 2 * checked_count:  # doubling keeps the total time linear
                checked_count = len(all_keys)
                if len(_find_splitting_parents(all_keys, fixed_count)) == parent_count:
                    return keys_per_file
    return keys_per_file


def _read_counters(input_file: InputFile, id_name: str, keys: set[_Key] | None) -> set[str]:
    """Return the ids of one file that are counters. A file whose first ids are all names is not read on."""
    pattern = _get_counter_pattern(normalize_header(id_name))
    counters: set[str] = set()
    for batch_keys in _iter_keys(input_file, [id_name]) if keys is None else [keys]:
        counters |= {key[-1] for key in batch_keys if match_pattern(pattern, key[-1])}
        if not 0 < len(counters) <= MAX_SAMPLES:
            break
    return counters


def _find_splitting_parents(keys: set[_Key], fixed_count: int) -> list[int]:
    """Return the index in `keys` of each parent that divides a sample which the earlier parents do not."""
    indices = list(range(fixed_count))
    for index in range(fixed_count, len(next(iter(keys), ())) - 1):
        pairs = {(tuple(key[used] for used in (*indices, -1)), key[index]) for key in keys if key[index]}
        if all(re.fullmatch(r"-?\d+\.\d+", parent) for _, parent in pairs) and any(
            not parent.endswith(".0") for _, parent in pairs
        ):
            continue  # fractional numbers are measurements, not ids
        if len(pairs) > len({sample for sample, _ in pairs}):
            indices.append(index)
    return indices[fixed_count:]


def _is_continuous_numbering(counters_per_file: Sequence[set[str]]) -> bool:
    """Return whether the files are consecutive parts of one numbering, as 1 to 5 and 5 to 9 are."""
    sort_keys_per_file = [list(map(_make_sort_key, counters)) for counters in counters_per_file if counters]
    ranges = sorted((min(sort_keys), max(sort_keys)) for sort_keys in sort_keys_per_file)
    first_counter = ranges[0][0]
    return all(first_counter < start >= stop for (_, stop), (start, _) in pairwise(ranges))


def _make_sort_key(counter: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), counter.casefold())
