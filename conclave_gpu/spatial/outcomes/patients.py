"""Patient outcomes, and patient-level feature values at and between timepoints."""

import re
from collections.abc import Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import (
    MISSING_VALUE_STRINGS,
    casefold_name,
    format_list,
    make_natural_sort_key,
    parse_number,
)
from conclave_gpu.io.schema.formats import match_pattern, normalize_header
from conclave_gpu.spatial.field import divide_or_nan
from conclave_gpu.spatial.metadata import FieldInfo, unify_spellings
from conclave_gpu.spatial.metadata_tables import MetadataTable
from conclave_gpu.spatial.preprocessing import FilterResult, compute_group_moments

MAX_TIMEPOINTS = 10
_MISSING_OUTCOMES = {*map(casefold_name, MISSING_VALUE_STRINGS), "unknown", "-", "?", "<na>"}
_OUTCOME_PATTERNS = {
    "1": "0",
    "yes|y": "no|n",
    "true": "false",
    "positive": "negative",
    "r": "nr",
    "respon(der|se)": "non?[ _-]?respon(der|se)",
}
"""Unambiguous pairs of a positive and a negative outcome. Pairs such as 1 and 2, or R and S, are not."""
_MAX_OUTCOME_VALUES = 5
_TIMEPOINT_PATTERNS = (
    r"primary|diagnosis",
    r"baseline|screening",
    r"(pre|before).*",
    r"(on|during|mid)\b.*",
    r"(post|after).*",
)
"""In chronological order."""
_DEFAULT_TIMEPOINT_RANK = 3


class PatientOutcomes(NamedTuple):
    """The patients that have both an outcome and a field."""

    names: list[str]
    is_positive: np.ndarray
    outcome: str
    labels: tuple[str, str]
    """The positive outcome, then the negative."""
    fields: list[FieldInfo]
    field_patient_indices: np.ndarray
    """Each field's patient index, or -1."""


class Comparison(NamedTuple):
    """Raw values (features, patients) at a timepoint, or their change between two timepoints."""

    name: str
    raw_values: np.ndarray
    field_mask: np.ndarray
    """The fields that the values come from."""
    is_change: bool
    patient_mask: np.ndarray
    """The patients that have such fields."""

    def compute_z_scores(self, filter_result: FilterResult, feature_indices: np.ndarray) -> np.ndarray:
        if self.is_change:
            return divide_or_nan(self.raw_values[feature_indices], filter_result.std[feature_indices, None])
        return filter_result.compute_z_scores(self.raw_values[feature_indices], feature_indices)


def _make_outcome_key(text: str) -> str:
    """Return a key that is equal for spellings of one outcome, such as 1 and 1.0; "" if missing."""
    if casefold_name(text) in _MISSING_OUTCOMES:
        return ""
    return casefold_name(text) if (number := parse_number(text)) is None else f"{number:g}"


def read_patients(
    metadata: MetadataTable,
    fields: Sequence[FieldInfo],
    outcome_column: str | None,
    positive_label: str | None,
) -> PatientOutcomes:
    """Join the outcomes in `metadata` to `fields`, and log a warning for unmatched ids and fields."""
    outcome_column = outcome_column or _infer_outcome_column(metadata)
    values = metadata.table[outcome_column]
    outcome_keys = list(map(_make_outcome_key, values))
    labels = {key: text for key, text in zip(outcome_keys[::-1], values[::-1], strict=True) if key}
    if len(labels) != 2:
        raise InputError(
            f"{metadata.path}: column {outcome_column!r} needs two outcomes, and has {len(labels)}: "
            f"{format_list(sorted(labels.values())) or 'it is empty'}. "
            "Correct it, or select another column with --outcome."
        )
    positive_key = _make_outcome_key(positive_label) if positive_label else _infer_positive_key(list(labels))
    if positive_key not in labels:
        raise InputError(
            f"--positive must specify the positive value of {outcome_column}: "
            f"{' or '.join(sorted(labels.values()))}"
            + (f"; got {positive_label!r}." if positive_label else ".")
        )
    field_rows, unmatched_ids = metadata.match_rows(fields)
    if unmatched_ids:
        log.warning("%s has ids without cells: %s.", metadata.path.name, format_list(unmatched_ids))
    fields = [metadata.update_field_info(info, rows) for info, rows in zip(fields, field_rows, strict=True)]
    if not any(info.patient for info in fields):
        log.warning(
            "No column names patients, so each sample counts as one. "
            "If samples share a patient, add that column."
        )
        fields = [info._replace(patient=info.sample) for info in fields]
    fields = unify_spellings(fields)
    outcomes: dict[str, str] = {}
    for info, rows in zip(fields, field_rows, strict=True):
        for key in filter(None, (outcome_keys[row] for row in rows)):
            if info.patient and outcomes.setdefault(info.patient, key) != key:
                raise InputError(
                    f"{metadata.path} has both outcomes of {outcome_column} for patient {info.patient!r}. "
                    "Keep one."
                )
    if excluded_fields := [info.fov for info in fields if info.patient not in outcomes]:
        log.warning("Fields left out for lack of a patient or an outcome: %s.", format_list(excluded_fields))
    patient_indices = {name: index for index, name in enumerate(sorted(outcomes, key=make_natural_sort_key))}
    return PatientOutcomes(
        list(patient_indices),
        np.array([outcomes[name] == positive_key for name in patient_indices], bool),
        outcome_column,
        (labels.pop(positive_key), labels.popitem()[1]),
        fields,
        np.array([patient_indices.get(info.patient, -1) for info in fields]),
    )


def _infer_positive_key(outcome_keys: Sequence[str]) -> str:
    """Return the positive one of two `outcome_keys`, or "" if that is ambiguous."""
    for first, second in permutations(outcome_keys):
        if any(
            match_pattern(positive, first) and match_pattern(negative, second)
            for positive, negative in _OUTCOME_PATTERNS.items()
        ):
            return first
    return ""


def _infer_outcome_column(metadata: MetadataTable) -> str:
    """Return the only candidate for the outcome column.

    Columns with up to five values are candidates, so that a typo in the outcome does not cause another
    binary column to be selected.
    """
    data_columns = [name for name in metadata.table if name and name not in metadata.columns.values()]
    categorical_columns = [
        name
        for name in data_columns
        if 2 <= len(set(map(_make_outcome_key, metadata.table[name])) - {""}) <= _MAX_OUTCOME_VALUES
    ]
    if len(candidates := categorical_columns or data_columns) != 1:
        raise InputError(
            f"Specify the outcome column with --outcome. {metadata.path} has: "
            f"{format_list(candidates) or 'only ids'}."
        )
    return candidates[0]


def order_timepoints(fields: Sequence[FieldInfo], requested: Sequence[str]) -> list[str]:
    """Return the timepoints of `fields` in the `requested` order, or [""] if there are none.

    By default, sort by words such as baseline, pre, on and post, and then by name.
    """
    available = {
        casefold_name(name): name
        for name in sorted({info.timepoint for info in fields} - {""}, key=make_natural_sort_key)
    }
    for name in requested:
        if casefold_name(name) not in available:
            raise InputError(
                f"No field has the timepoint {name!r}.{format_suggestions(name, available.values())} Correct "
                "--timepoints."
            )

    def get_rank(name: str) -> float:
        ranks = (
            rank
            for rank, pattern in enumerate(_TIMEPOINT_PATTERNS)
            if re.fullmatch(pattern, normalize_header(name))
        )
        return next(ranks, _DEFAULT_TIMEPOINT_RANK)

    timepoints = list(dict.fromkeys(available[casefold_name(name)] for name in requested))
    timepoints = timepoints or sorted(available.values(), key=get_rank)
    if len(timepoints) > MAX_TIMEPOINTS:
        raise InputError(
            f"There are {len(timepoints)} timepoints; the limit is {MAX_TIMEPOINTS}. "
            "Select some with --timepoints."
        )
    if timepoints and (excluded_fields := [info.fov for info in fields if not info.timepoint]):
        log.warning("Fields left out for lack of a timepoint: %s.", format_list(excluded_fields))
    return timepoints or [""]


def make_comparisons(
    values: np.ndarray, patients: PatientOutcomes, timepoints: Sequence[str], is_valid: np.ndarray
) -> list[Comparison]:
    """Return a comparison for each of `timepoints`, then for each later minus each earlier timepoint.

    The fields where `is_valid` is true are averaged by sample, then by patient.
    """
    comparisons, n_patients = [], len(patients.names)
    for timepoint in timepoints:
        field_mask = (
            is_valid
            & (patients.field_patient_indices >= 0)
            & np.array([info.timepoint == timepoint for info in patients.fields])
        )
        samples: dict[tuple[int, str], int] = {}
        sample_indices = [
            samples.setdefault((patient, info.sample), len(samples)) if is_selected else -1
            for patient, info, is_selected in zip(
                patients.field_patient_indices, patients.fields, field_mask, strict=True
            )
        ]
        patient_indices = np.array([patient for patient, _ in samples], np.int64)
        means = compute_group_moments(values, np.array(sample_indices), len(samples))[0]
        means = compute_group_moments(means, patient_indices, n_patients)[0]
        comparisons.append(
            Comparison(
                timepoint or "all",
                means,
                field_mask,
                is_change=False,
                patient_mask=np.bincount(patient_indices, minlength=n_patients) > 0,
            )
        )
    return comparisons + [
        Comparison(
            f"{later.name}_minus_{earlier.name}",
            later.raw_values - earlier.raw_values,
            earlier.field_mask | later.field_mask,
            is_change=True,
            patient_mask=earlier.patient_mask & later.patient_mask,
        )
        for earlier, later in combinations(comparisons, 2)
    ]
