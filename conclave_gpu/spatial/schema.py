"""Resolves the columns of a labelled cohort before any cell is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import NameIndex
from conclave_gpu.io.file_source import FileSource, open_files
from conclave_gpu.io.paths import find_files
from conclave_gpu.io.readers import open_table
from conclave_gpu.io.schema.layout import HeaderLayout
from conclave_gpu.io.schema.roles import InputFile, resolve_role_columns
from conclave_gpu.spatial.columns import ARK_LEVELS, ColumnChoices, detect_column
from conclave_gpu.spatial.settings import SpatialSettings

_DEFAULT_SHAPE_COLUMNS = ("area_nuclear", "nc_ratio")
_DEFAULT_CANCER_SHAPE_COLUMNS = (
    "eccentricity",
    "perim_square_over_area",
    "convex_hull_resid",
    "centroid_dif",
    "num_concavities",
)


@dataclass
class CohortSchema:
    """A cohort's columns. `source` provides markers, coordinates and samples; others are keyed by role."""

    source: FileSource
    markers: list[str]
    label_input: InputFile | None
    """A run's cell table, in the row order of `source`."""
    levels: list[str]
    string_columns: dict[str, str]
    numeric_columns: dict[str, str]
    shapes: list[str]
    """The roles in `numeric_columns` that are averaged for every type."""
    cancer_shapes: list[str]

    def get_marker_index(self, name: str) -> int:
        """Return the index in `markers` of `name`, which is a cleaned marker name or a column header."""
        plan = self.source.plans[0]
        column_index = plan.layout.get_marker_index(name, plan.table, "the settings")
        marker_name = dict(zip(plan.marker_indices, self.source.markers, strict=True)).get(column_index)
        if marker_name not in self.markers:
            raise InputError(f"{name!r} is not among the markers read. Add it to channels.functional.")
        return self.markers.index(marker_name)

    def is_label_column(self, column: str) -> bool:
        return self.label_input is not None and column in self.label_input.table.columns


def _open_input_file(path: Path, input_settings: InputSettings) -> InputFile:
    table = open_table(path, input_settings)
    return InputFile(table, HeaderLayout(table, input_settings.compartment))


def open_cohort(
    inputs: Sequence[str | Path],
    choices: ColumnChoices,
    settings: SpatialSettings,
    input_settings: InputSettings,
    label_path: Path | None = None,
) -> CohortSchema:
    """Open `inputs` without a transform, so that thresholds apply to the values as stored."""
    role_columns = {f"{role}_column": getattr(choices, role) for role in ("sample", "x", "y", "id")}
    input_settings = replace(
        input_settings, transform="none", cofactor=None, logicle_top=None, gates=(), markers=None
    )
    input_settings = replace(
        input_settings, **{role: name for role, name in role_columns.items() if name is not None}
    )
    excluded_paths = [Path(input_settings.sample_sheet)] if input_settings.sample_sheet else []
    first_input = _open_input_file(find_files(inputs, excluded_paths)[0], input_settings)
    label_input = _open_input_file(label_path, InputSettings()) if label_path else None
    metadata_headers = [
        name
        for index, name in enumerate(first_input.table.columns)
        if index not in (first_input.table.measurement_columns or ())
    ]
    headers = [*(label_input.table.columns if label_input else ()), *metadata_headers]

    def resolve_column(role: str, requested_name: str | None, option: str = "") -> str | None:
        if not requested_name:
            return detect_column(role, headers) if requested_name is None else None
        if not (matches := NameIndex(headers).find_indices(requested_name)):
            raise InputError(
                f"{first_input.table.path} has no column {requested_name!r}."
                f"{format_suggestions(requested_name, headers)} Correct {option or f'--{role}-column'}."
            )
        return headers[matches[0]]

    levels = list(
        dict.fromkeys(filter(None, (resolve_column("type", name) for name in choices.types or [None])))
    )
    if not levels:
        raise InputError(
            f"{first_input.table.path} has no recognized cell type column. Specify it with --type-column."
        )
    if not choices.types and levels[0] in ARK_LEVELS and not settings.hierarchy:
        levels = [name for name in ARK_LEVELS if name in headers]
    string_columns = {
        role: resolve_column(role, getattr(choices, role))
        for role in ("field", "patient", "timepoint", "compartment")
    }
    if choices.field is None and string_columns["field"] in (string_columns["compartment"], *levels):
        string_columns["field"] = None
    if input_settings.sample_column is None:
        input_settings = replace(
            input_settings, sample_column=detect_column("sample", metadata_headers) or choices.field
        )
    numeric_columns = {"area": resolve_column("area", choices.area)}
    numeric_columns["compartment_area"] = (
        resolve_column("compartment_area", None) if string_columns["compartment"] else None
    )
    shapes, cancer_shapes = (
        [name for name in defaults if name in headers] if configured is None else list(configured)
        for defaults, configured in (
            (_DEFAULT_SHAPE_COLUMNS, settings.features.morphology),
            (_DEFAULT_CANCER_SHAPE_COLUMNS, settings.features.cancer_morphology),
        )
    )
    shapes = ["area"] * (settings.features.morphology is None and bool(numeric_columns["area"])) + shapes
    for name in (*shapes, *cancer_shapes):
        numeric_columns[name] = numeric_columns.get(name) or resolve_column(
            "shape", name, "features.morphology"
        )
    if not resolve_role_columns(input_settings, [first_input]).x_column:
        if not first_input.table.read_head([0], 1)[0]:
            raise InputError(f"{first_input.table.path} has a header but no cells.")
        raise InputError(
            f"{first_input.table.path} has no coordinate columns. Specify --x-column and --y-column."
        )
    source, markers = _open_markers(inputs, first_input, input_settings, settings)
    if string_columns["field"] in (source.settings.sample_column or "").split("+"):
        string_columns["field"] = None
    string_columns |= {f"level {index}": name for index, name in enumerate(levels)}
    resolved_string_columns, resolved_numeric_columns = (
        {role: name for role, name in columns.items() if name}
        for columns in (string_columns, numeric_columns)
    )
    used_columns = {**resolved_string_columns, **resolved_numeric_columns}.values()
    log.info("Also reading: %s", ", ".join(dict.fromkeys(used_columns)))
    markers = [name for name in markers if name not in used_columns]
    cancer_shapes = [name for name in cancer_shapes if name not in shapes]
    return CohortSchema(
        source,
        markers,
        label_input=label_input,
        levels=levels,
        string_columns=resolved_string_columns,
        numeric_columns=resolved_numeric_columns,
        shapes=shapes,
        cancer_shapes=cancer_shapes,
    )


def _open_markers(
    inputs: Sequence[str | Path],
    first_input: InputFile,
    input_settings: InputSettings,
    settings: SpatialSettings,
) -> tuple[FileSource, list[str]]:
    """Return the source and its markers: the functional ones if set, else all detected ones, if any."""
    features = settings.features
    configured_markers = [*settings.channels.functional, *features.thresholds, *features.marker_floors]
    names_by_index = {
        first_input.layout.get_marker_index(name, first_input.table, "the settings file"): name
        for name in reversed(configured_markers)
    }
    if settings.channels.functional:
        source = open_files(inputs, replace(input_settings, markers=tuple(reversed(names_by_index.values()))))
        return source, source.markers
    try:
        source = open_files(inputs, input_settings)
        detected_indices = {
            first_input.layout.get_marker_index(name, first_input.table) for name in source.markers
        }
        extra_markers = tuple(name for index, name in names_by_index.items() if index not in detected_indices)
        if extra_markers:
            source = open_files(inputs, replace(source.settings, markers=(*source.markers, *extra_markers)))
    except InputError as error:
        if "looks like a marker" not in str(error):
            raise InputError(str(error).replace("--markers", "channels.functional")) from None
        # A source requires one marker column, so x is the placeholder.
        resolved_settings = resolve_role_columns(input_settings, [first_input])
        extra_markers = tuple(names_by_index.values())
        x, y = resolved_settings.x_column or "", resolved_settings.y_column
        source = open_files(
            inputs, replace(input_settings, markers=extra_markers or (x,), x_column=x, y_column=y)
        )
        return source, list(extra_markers)
    return source, source.markers
