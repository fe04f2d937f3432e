"""Classify the columns of a table by their headers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.strings import NameIndex, casefold_name, format_list, strip_separators
from conclave_gpu.io.readers.table import Table
from conclave_gpu.io.schema import formats
from conclave_gpu.io.schema.formats import (
    FLUOROPHORE_PATTERN,
    ISOTOPE_PATTERN,
    ExportFormat,
    classify_name,
    match_pattern,
    normalize_header,
)

_MAX_NAME_LENGTH = 200


class ColumnInfo(NamedTuple):
    """What a column's header says about it."""

    name: str | None
    """The marker name, without dye, compartment or statistic; None if the column has none."""
    rejection_reason: str = ""
    """Why the column is not a marker unless --markers lists it; "" for a marker candidate."""
    compartment: str = "cell"
    statistic_rank: int = 0
    """0 for the mean, 1 for the median and 2 for any other. A marker is read from its lowest rank."""

    @property
    def measurement(self) -> tuple[str, int]:
        return self.compartment, self.statistic_rank


class HeaderLayout:
    """The export format and column classification of a header. Files with the same header share one."""

    def __init__(self, table: Table, compartment: str | None) -> None:
        self.headers = table.columns
        self.format = _detect_format(table)
        self._normalized_headers = [normalize_header(header[:_MAX_NAME_LENGTH]) for header in self.headers]
        self.is_cytometry = self.format.instrument is not None
        columns = _describe_channels(table) if self.is_cytometry else _describe_columns(table, self.format)
        self.compartments = {
            column.compartment for column in columns if column.name and not column.rejection_reason
        }
        if compartment not in (None, "cell", *self.compartments):
            raise InputError(
                f"{table.path} has no measurements for --compartment {compartment}. Omit the option, or "
                f"choose among: {', '.join(sorted(self.compartments))}."
            )
        self.columns = _deduplicate_markers(columns, self.headers, compartment or "cell")
        self._header_index = NameIndex(self.headers)
        self._name_index = NameIndex([column.name for column in self.columns], self.headers, table.labels)

    def find_marker_candidates(self) -> list[int]:
        """Return the indices of the columns that are markers by name; their values may still reject them."""
        return [index for index, column in enumerate(self.columns) if not column.rejection_reason]

    def has_column(self, name: str) -> bool:
        """Return whether `name` is a column's header or marker name."""
        return bool(self._name_index.find_indices(name))

    def get_marker_index(self, name: str, table: Table, option: str = "--markers") -> int:
        """Return the index of the one numeric column whose marker name or header is `name`."""
        indices = self._name_index.find_indices(name)
        indices = [
            index for index in indices if table.measurement_columns and index in table.measurement_columns
        ] or indices
        if len(indices) > 1:
            column_list = ", ".join(f"{self.headers[index]!r} (column {index + 1})" for index in indices[:5])
            raise InputError(f"{table.path}: {name!r} could be {column_list}. Remove or rename all but one.")
        if not indices:
            raise self._make_missing_column_error(name, table, f"Correct the file, or the run's {option}.")
        return indices[0]

    def get_column_index(self, name: str, table: Table, option: str) -> int:
        """Return the index of the first column whose header, or else marker name, is `name`."""
        indices = self._header_index.find_indices(name) or self._name_index.find_indices(name)
        if not indices:
            hint = f"Specify another with {option}, or '' for none."
            raise self._make_missing_column_error(name, table, hint)
        return indices[0]

    def get_sample_column_indices(self, name: str | None, table: Table) -> list[int]:
        """Return the indices of the sample columns in `name`: none, one, or several as in "patient+roi"."""
        if not name:
            return []
        column_names = [name] if self.has_column(name) else name.split("+")
        return [self.get_column_index(column_name, table, "--sample-column") for column_name in column_names]

    def get_role_indices(self, settings: InputSettings, table: Table) -> dict[str, int]:
        """Return the column index of each role set in `settings`: id, x, y and sample (its last column)."""
        names_by_role = {role: getattr(settings, f"{role}_column") for role in ("id", "x", "y")}
        indices_by_role = {
            role: self.get_column_index(name, table, f"--{role}-column")
            for role, name in names_by_role.items()
            if name
        }
        sample_indices = self.get_sample_column_indices(settings.sample_column, table)
        return {"sample": sample_indices[-1], **indices_by_role} if sample_indices else indices_by_role

    def find_matching_columns(self, patterns: Sequence[str]) -> list[int]:
        """Return the indices of the columns that match any of `patterns`, in the order of `patterns`."""
        return [
            index
            for pattern in patterns
            for index, header in enumerate(self._normalized_headers)
            if match_pattern(pattern, header)
        ]

    def find_box_max_column(self, column_index: int) -> int | None:
        """Return the index of XMax (or YMax) if `column_index` is a bounding box's XMin (or YMin)."""
        header = self._normalized_headers[column_index]
        if not match_pattern("[xy] ?min", header):
            return None
        return next(iter(self._header_index.find_indices(f"{header[0]}max")), None)

    def _make_missing_column_error(self, name: str, table: Table, hint: str) -> InputError:
        names = [column.name or header for column, header in zip(self.columns, self.headers, strict=True)]
        suggestion = format_suggestions(name, names) or f" It has {format_list(list(map(repr, names)))}."
        return InputError(f"{table.path} has no column {name!r}.{suggestion} {hint}")


def _detect_format(table: Table) -> ExportFormat:
    headers = [" ".join(header.split()) for header in table.columns if len(header) <= _MAX_NAME_LENGTH]
    matching_formats = (
        candidate
        for candidate in formats.EXPORT_FORMATS
        if all(any(match_pattern(pattern, header) for header in headers) for pattern in candidate.signature)
    )
    export_format = next(matching_formats, formats.PLAIN_TABLE)
    if table.file_format != "FCS" or export_format.marker_patterns:  # some imaging programs also write FCS
        return export_format
    is_mass = 4 * sum(bool(re.search(ISOTOPE_PATTERN, header)) for header in headers) > len(headers)
    return formats.MASS_CYTOMETRY if is_mass else formats.FLOW_CYTOMETRY


def _describe_columns(table: Table, export_format: ExportFormat) -> list[ColumnInfo]:
    headers = [" ".join(header.split()) for header in table.columns]
    marker_range = table.measurement_columns or _find_marker_range(headers, export_format.boundary_columns)
    aliases = _read_halo_dye_names(table) if export_format.name == "HALO" else {}
    is_mibi = len({"na", "si", "ta", "au", "fe", "ca"}.intersection(map(casefold_name, headers))) > 1
    marker_patterns = export_format.marker_patterns
    is_catch_all = not marker_patterns or export_format.has_catch_all_pattern
    columns = []
    for index, header in enumerate(headers):
        pattern_matches = (match_pattern(pattern, header[:_MAX_NAME_LENGTH]) for pattern in marker_patterns)
        match = next(filter(None, pattern_matches), None)
        category = _classify_non_marker(header)
        if (marker_patterns and not match) or (marker_range and index not in marker_range):
            columns.append(ColumnInfo(name=None, rejection_reason=category or "not a mean intensity"))
            continue
        groups = match.groupdict() if match else {}
        name = groups.get("name") or table.columns[index]
        name = aliases.get(casefold_name(name), name)
        if not is_catch_all or groups.get("stat"):
            name = strip_dye(name)
        reason = category if is_catch_all else ""
        reason = reason or classify_name(strip_dye(name) or "blank", formats.NON_MARKER_STAIN_PATTERNS)
        if is_mibi and casefold_name(name) in formats.MIBI_ELEMENTS:
            reason = reason or "element of the tissue or slide"
        columns.append(
            ColumnInfo(
                name=name or None,
                rejection_reason=reason,
                compartment=_parse_compartment(casefold_name(groups.get("compartment") or "")),
                statistic_rank={"mean": 0, "median": 1}.get(casefold_name(groups.get("stat") or "mean"), 2),
            )
        )
    return columns


def _parse_compartment(text: str) -> str:
    patterns = formats.COMPARTMENT_PATTERNS
    return next((name for name, pattern in patterns.items() if re.search(pattern, text)), "cell")


def _classify_non_marker(header: str) -> str:
    """Return the category of a column that is not a measured channel, such as "shape", or ""."""
    if match_pattern(formats.PROTEIN_PATTERN, normalize_header(header[:_MAX_NAME_LENGTH])):
        return ""
    if category := classify_name(header, formats.NON_CHANNEL_PATTERNS):
        return category
    for role, category in {"sample": "id", "id": "id", "x": "coordinate", "y": "coordinate"}.items():
        if classify_name(header, {role: "|".join(formats.ROLE_PATTERNS[role])}):
            return category
    return ""


def _find_marker_range(headers: Sequence[str], boundary_columns: tuple[str, str] | None) -> range | None:
    """Return the indices between `boundary_columns`, or None if the columns were reordered."""
    if boundary_columns is None:
        return None
    left_index, right_index = (
        [casefold_name(header) for header in headers].index(name) for name in boundary_columns
    )
    first_marker_index = next(
        (index for index, header in enumerate(headers) if not _classify_non_marker(header)), 0
    )
    return range(left_index + 1, right_index) if left_index < first_marker_index < right_index - 1 else None


def _read_halo_dye_names(table: Table) -> dict[str, str]:
    """Map HALO's channels Dye 1, Dye 2, ... to the names listed in its "Analysis Inputs" column."""
    indices = NameIndex(table.columns).find_indices("Analysis Inputs")[:1]
    settings = "".join(table.read_head(indices, 1)[indices[0]]) if indices else ""
    return {
        casefold_name(dye): name.strip() for dye, name in re.findall(r"(?:^|;)(Dye \d+):([^;]*)", settings)
    }


def strip_dye(name: str) -> str:
    """Return `name` without its fluorophore or metal tag, unless the tag is the entire name."""
    tag_pattern = rf"(?:{FLUOROPHORE_PATTERN}|{ISOTOPE_PATTERN})"
    if match := re.fullmatch(r"(.+?) ?\((.+)\)(?:D[id])?", name):
        prefix, parenthesized = match.groups()
        if re.fullmatch(formats.MODIFICATION_PATTERN, parenthesized):
            return f"{strip_dye(prefix)} ({parenthesized})"
        is_tag_first = re.fullmatch(tag_pattern, prefix) and not re.fullmatch(tag_pattern, parenthesized)
        return parenthesized if is_tag_first else strip_dye(prefix)
    if re.fullmatch(tag_pattern, name):
        return name
    affix_pattern = rf"^(?:{ISOTOPE_PATTERN}[ _-]+)+|^{FLUOROPHORE_PATTERN}[ _]|[ _-]+{tag_pattern}$"
    return re.sub(affix_pattern, "", name) or name


class _ChannelInfo(NamedTuple):
    name: str
    rejection_reason: str
    has_stain_name: bool  # False if only its detector is named
    detector: str
    pulse_type: str  # A for area, H for height, W for width


def _describe_channel(header: str, label: str | None) -> _ChannelInfo:
    """Parse a cytometry channel. `label` is None for non-FCS tables, whose `header` may name the stain."""
    channel, _, stain = (part.strip() for part in header.partition("::"))  # FlowJo: Comp-FITC-A :: CD3
    pulse_match = re.fullmatch(r"(.+)-([AHW])(?: \(\d+\))?", channel)
    detector, pulse_type = pulse_match.groups() if pulse_match else (channel, "")
    stain = (label or stain).strip()
    if not stain and not pulse_match and (label is None or not re.fullmatch(r"(FL|P)\d+\b.*", channel)):
        stain = channel if not re.fullmatch(FLUOROPHORE_PATTERN, channel) else ""
    name = strip_dye(stain.removesuffix(f"-{pulse_type}"))
    has_stain_name = name not in ("", detector if pulse_match else "") and not re.fullmatch(
        ISOTOPE_PATTERN, name
    )
    has_stain_name |= stain != channel and bool(match_pattern(formats.REPORTER_PATTERN, stain))
    reason = (
        _classify_non_marker(channel)
        or classify_name(name, formats.NON_MARKER_STAIN_PATTERNS)
        or classify_name(channel, formats.NON_MARKER_STAIN_PATTERNS)
    )
    return _ChannelInfo(
        name=name if has_stain_name else channel,
        rejection_reason=reason,
        has_stain_name=has_stain_name,
        detector=detector,
        pulse_type=pulse_type,
    )


def _describe_channels(table: Table) -> list[ColumnInfo]:
    channels = [
        _describe_channel(
            header[:_MAX_NAME_LENGTH], label=table.labels[index][:_MAX_NAME_LENGTH] if table.labels else None
        )
        for index, header in enumerate(table.columns)
    ]
    stains = {channel.name for channel in channels if channel.has_stain_name and not channel.rejection_reason}
    has_panel = len(stains) > 1
    area_channels = {channel.detector: channel for channel in channels if channel.pulse_type == "A"}
    columns = []
    for name, reason, has_stain_name, detector, pulse_type in channels:
        is_area_preferred = (
            detector in area_channels and area_channels[detector].has_stain_name >= has_stain_name
        )
        if pulse_type == "W" or (pulse_type == "H" and is_area_preferred):
            columns.append(ColumnInfo(name=None, rejection_reason=reason or "pulse height or width"))
        else:
            default_reason = "no stain named" if has_panel and not has_stain_name else ""
            columns.append(ColumnInfo(name=name, rejection_reason=reason or default_reason))
    return columns


def _deduplicate_markers(
    columns: list[ColumnInfo], headers: Sequence[str], compartment: str
) -> list[ColumnInfo]:
    """Assign each marker name to one column: the one with the preferred `compartment` and statistic."""
    compartment_order = [compartment, *formats.COMPARTMENT_PATTERNS]
    ranks = [(compartment_order.index(column.compartment), column.statistic_rank) for column in columns]
    keys = [strip_separators(column.name or "") for column in columns]
    best_ranks: dict[str, tuple[int, int]] = {}
    for key, rank in zip(keys, ranks, strict=True):
        best_ranks[key] = min(best_ranks.get(key, rank), rank)
    tie_counts = Counter(key for key, rank in zip(keys, ranks, strict=True) if rank == best_ranks[key])
    unique_columns = []
    for column, header, key, rank in zip(columns, headers, keys, ranks, strict=True):
        if key and rank != best_ranks[key]:
            reason = column.rejection_reason or "another compartment or statistic"
            column = ColumnInfo(name=None, rejection_reason=reason)
        elif key and tie_counts[key] > 1 and column.name != header:  # one marker in two channels
            is_name_in_header = strip_separators(column.name or "") in strip_separators(header)
            column = column._replace(name=header if is_name_in_header else f"{column.name} ({header})")
        unique_columns.append(column)
    return unique_columns
