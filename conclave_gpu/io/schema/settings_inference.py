"""Infer the input settings that the user left unspecified."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from conclave_gpu.backends.protocol import MAX_MARKERS
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.strings import format_list
from conclave_gpu.io import transforms
from conclave_gpu.io.raw_values import infer_cofactor
from conclave_gpu.io.readers.table import Table
from conclave_gpu.io.schema.formats import COMPARTMENT_PATTERNS, PLAIN_TABLE
from conclave_gpu.io.schema.layout import HeaderLayout
from conclave_gpu.io.schema.marker_screening import CandidateColumns, find_non_marker_columns
from conclave_gpu.io.schema.roles import InputFile, resolve_role_columns
from conclave_gpu.io.schema.sample_identity import resolve_sample_identity
from conclave_gpu.io.schema.value_subsample import read_value_subsample

_SCALE_DETECTION_ROWS = 512
_NO_TRANSFORM_SCALE = "values that seem to need no transform"
_FLOWJO_BIN_COUNT = 1024


def resolve_input_settings(
    settings: InputSettings, inputs: Sequence[InputFile], *, detect_raw_tables: bool = False
) -> tuple[InputSettings, dict[str, str]]:
    """Return `settings` with every default resolved, and the rejection reason per non-marker column."""
    table, layout = inputs[0]
    is_scope_inferred = settings.sample_scope == "auto" or (
        settings.sample_scope is None and settings.sample_column is None
    )
    settings = resolve_role_columns(settings, inputs)
    if is_scope_inferred:
        settings = resolve_sample_identity(settings, inputs)
    rejection_reasons: dict[str, str] = {}
    if settings.markers is None:
        markers, rejection_reasons = _infer_markers(settings, inputs)
        settings = replace(settings, markers=markers)
    assert settings.markers is not None
    if len(settings.markers) > MAX_MARKERS:
        raise _make_marker_limit_error(table, len(settings.markers))
    compensation = settings.compensation or ("file" if table.file_format == "FCS" else "none")
    if compensation.lower() in ("file", "none"):
        compensation = compensation.lower()
    elif non_fcs_paths := [
        input_file.table.path for input_file in inputs if input_file.table.file_format != "FCS"
    ]:
        raise InputError(f"--compensation requires FCS files; got {non_fcs_paths[0]}. Omit the option.")
    else:
        compensation = str(Path(compensation).absolute())
    default_compartment = next((name for name in COMPARTMENT_PATTERNS if name in layout.compartments), "cell")
    settings = replace(
        settings,
        compensation=compensation,
        compartment=settings.compartment or default_compartment,
        layer=settings.layer or "X",
        sample_sheet=str(Path(settings.sample_sheet).absolute()) if settings.sample_sheet else None,
    )
    if detect_raw_tables and _needs_cofactor_inference(settings, inputs):
        cofactor = infer_cofactor(read_value_subsample(inputs, settings.markers or ()))
        settings = replace(settings, cofactor=cofactor)
    return _resolve_transform(settings, inputs), rejection_reasons


def _infer_markers(
    settings: InputSettings, inputs: Sequence[InputFile]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the union of all files' markers, and the rejection reasons. `FilePlan` reports missing ones."""
    candidates_per_file: list[CandidateColumns] = []
    # Per distinct header: the index of its first file, and the names that no earlier header has.
    new_names_by_layout: dict[HeaderLayout, tuple[int, list[str]]] = {}
    for table, layout in inputs:
        sample_column_indices = layout.get_sample_column_indices(settings.sample_column, table)
        role_indices = {*sample_column_indices, *layout.get_role_indices(settings, table).values()}
        indices_by_name = {
            layout.columns[index].name or "": index
            for index in layout.find_marker_candidates()
            if index not in role_indices
        }
        if len(indices_by_name) > 4 * MAX_MARKERS:
            raise _make_marker_limit_error(table, len(indices_by_name))
        if layout not in new_names_by_layout:
            new_names = [
                name
                for name in indices_by_name
                if not any(previous_layout.has_column(name) for previous_layout in new_names_by_layout)
            ]
            new_names_by_layout[layout] = (len(candidates_per_file), new_names)
        candidates_per_file.append(CandidateColumns(table, sample_column_indices, indices_by_name))
    markers: list[str] = []
    rejection_reasons: dict[str, str] = {}
    for first_file_index, new_names in new_names_by_layout.values():
        if new_names:
            rejection_reasons |= find_non_marker_columns(
                [candidates.select_names(new_names) for candidates in candidates_per_file[first_file_index:]]
            )
            markers += [name for name in new_names if name not in rejection_reasons]
    if not markers:
        raise _make_no_markers_error(inputs[0].table)
    return tuple(markers), rejection_reasons


def _make_no_markers_error(table: Table) -> InputError:
    if not table.read_head([0], 1)[0]:
        return InputError(f"{table.path} has a header but no cells.")
    column_list = format_list(list(map(repr, table.columns)))
    hint = "Check that it has one row per cell, or specify the markers with --markers."
    if len(table.columns) == 1:
        hint = "Separate its columns with commas, semicolons or tabs."
    # The spatial reader matches "looks like a marker".
    return InputError(f"{table.path} has no column that looks like a marker; it has {column_list}. {hint}")


def _make_marker_limit_error(table: Table, marker_count: int) -> InputError:
    return InputError(
        f"{table.path} has {marker_count:,} markers; the limit is {MAX_MARKERS}. "
        "Select a subset with --markers."
    )


def _needs_cofactor_inference(settings: InputSettings, inputs: Sequence[InputFile]) -> bool:
    """Return whether only the values can show raw cytometry. Cells with positions come from images."""
    is_unspecified = settings.transform in (None, "arcsinh") and settings.cofactor is None
    is_plain = all(input_file.layout.format == PLAIN_TABLE for input_file in inputs)
    return is_unspecified and is_plain and not settings.x_column


def _resolve_transform(settings: InputSettings, inputs: Sequence[InputFile]) -> InputSettings:
    table, layout = inputs[0]
    marker_indices = [layout.get_marker_index(name, table) for name in settings.markers or ()]
    transform = settings.transform or ("arcsinh" if settings.cofactor else _infer_transform(settings, inputs))
    full_scale = table.get_full_scale(marker_indices) or transforms.DEFAULT_FULL_SCALE
    if transform == "arcsinh" and settings.cofactor is None:
        is_flow = layout.format.instrument == "fluorescence"
        cofactor = transforms.get_fluorescence_cofactor(full_scale) if is_flow else transforms.MASS_COFACTOR
        return replace(settings, transform=transform, cofactor=cofactor)
    if transform == "logicle" and settings.logicle_top is None:
        return replace(settings, logicle_top=full_scale)
    return replace(settings, transform=transform)


def _infer_transform(settings: InputSettings, inputs: Sequence[InputFile]) -> str:
    """Return the transform for all `inputs`; raise `InputError` if their value scales differ."""
    paths_by_scale = {
        _detect_value_scale(input_file, settings.markers or ()): input_file.table.path
        for input_file in inputs
    }
    paths_by_scale.pop(None, None)
    if len(paths_by_scale) > 1:
        conflict = " and ".join(f"{path} contains {scale}" for scale, path in paths_by_scale.items())
        raise InputError(
            f"{conflict}. Process them separately, or set one --transform and --cofactor for all."
        )
    return "none" if _NO_TRANSFORM_SCALE in paths_by_scale else "arcsinh"


def _detect_value_scale(input_file: InputFile, markers: Sequence[str]) -> str | None:
    """Describe the values of `markers` as raw or as needing no transform; return None if there are none."""
    table, layout = input_file
    if not layout.is_cytometry:
        return _NO_TRANSFORM_SCALE
    marker_indices = sorted({layout.get_marker_index(name, table) for name in markers})
    first_batch = next(table.iter_batches(marker_indices, _SCALE_DETECTION_ROWS, marker_indices), {})
    columns = (
        table.to_numbers(first_batch[index][:_SCALE_DETECTION_ROWS], index, 0) for index in first_batch
    )
    values = np.concatenate([[], *columns])
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    max_magnitude = np.abs(values).max()
    # FlowJo's "channel values" are integer bin indices on its already transformed axes.
    is_flow_export = table.file_format != "FCS" and layout.format.instrument == "fluorescence"
    is_binned = is_flow_export and max_magnitude < _FLOWJO_BIN_COUNT and not (values % 1).any()
    if max_magnitude <= transforms.MAX_TRANSFORMED_VALUE or is_binned:
        return _NO_TRANSFORM_SCALE
    return f"raw {layout.format.name} values"
