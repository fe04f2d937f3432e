"""Infer the columns that contain each cell's sample, position and id."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.strings import parse_number
from conclave_gpu.io.readers.table import Table
from conclave_gpu.io.schema.formats import (
    ROI_SHAPE_PATTERN,
    ROLE_PATTERNS,
    match_pattern,
)
from conclave_gpu.io.schema.layout import HeaderLayout


class InputFile(NamedTuple):
    """An open file and the layout of its header."""

    table: Table
    layout: HeaderLayout


def resolve_role_columns(settings: InputSettings, inputs: Sequence[InputFile]) -> InputSettings:
    """Return `settings` with a column name, or "" for none, in every `<role>_column` field."""
    names_by_role = {role: getattr(settings, f"{role}_column") for role in ROLE_PATTERNS}
    for role in [role for role, name in names_by_role.items() if name is None]:
        names_by_role[role] = _infer_role_column(role, settings, inputs[0])
    if settings.sample_column is None:
        # If only some files have a sample column, the others are rejected later, regardless of file order.
        files_by_layout = {
            input_file.layout: input_file
            for input_file in inputs[1:]
            if input_file.layout is not inputs[0].layout
        }
        fallback_names = (
            _infer_role_column("sample", settings, input_file) for input_file in files_by_layout.values()
        )
        names_by_role["sample"] = names_by_role["sample"] or next(filter(None, fallback_names), "")
    if bool(names_by_role["x"]) != bool(names_by_role["y"]):
        if (settings.x_column or settings.y_column) and "" not in (settings.x_column, settings.y_column):
            raise InputError(
                "--x-column and --y-column must be set together; "
                f"got only {settings.x_column or settings.y_column!r}."
            )
        names_by_role["x"] = names_by_role["y"] = ""
    return replace(settings, **{f"{role}_column": name for role, name in names_by_role.items()})


def _infer_role_column(role: str, settings: InputSettings, input_file: InputFile) -> str:
    """Return the header of the first unused column whose name and values match `role`, or ""."""
    table, layout = input_file
    used_indices = {layout.get_marker_index(name, table) for name in settings.markers or ()}
    used_indices.update(layout.get_sample_column_indices(settings.sample_column, table))
    used_indices.update(layout.get_role_indices(settings, table).values())
    candidate_indices = [
        index for index in layout.find_matching_columns(ROLE_PATTERNS[role]) if index not in used_indices
    ]
    head = table.read_head(sorted(set(candidate_indices)))
    for index in candidate_indices:
        if _is_valid_for_role(role, table.columns[index], [text for text in head[index] if text]):
            return table.columns[index]
    return ""


def _is_valid_for_role(role: str, header: str, values: list[str]) -> bool:
    numbers = [number for text in values if (number := parse_number(text)) is not None]
    if role in ("x", "y"):
        return 2 * len(numbers) > len(values)
    if role == "id" and "label" in header.lower():  # a "label" column may contain cell types instead
        return 2 * len(set(values)) > len(values) and all(text.isdigit() for text in values)
    if role == "sample":
        is_measurement = 2 * len({number for number in numbers if number % 1 > 0}) > max(len(values), 8)
        return not is_measurement and not all(match_pattern(ROI_SHAPE_PATTERN, text) for text in values)
    return bool(values)
