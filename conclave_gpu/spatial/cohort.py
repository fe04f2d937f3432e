"""A cohort's cells, grouped by field in a temporary file so that any row order can be read by field."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from threading import Lock
from typing import IO, NamedTuple

import numpy as np

from conclave_gpu.core.cell_types import EXCLUDED, make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import MISSING_VALUE_STRINGS, parse_number
from conclave_gpu.imaging.pixie.cleanup import map_types_to_groups
from conclave_gpu.imaging.settings import NameTuple
from conclave_gpu.io.arrays import factorize_column, to_numpy
from conclave_gpu.io.schema.roles import InputFile
from conclave_gpu.io.source import Chunk, SampleRegistry
from conclave_gpu.spatial.columns import AuxiliaryColumnReader, CategoryEncoder
from conclave_gpu.spatial.metadata import FieldInfo, make_field_infos
from conclave_gpu.spatial.populations import CellTypeHierarchy, find_canonical_spellings
from conclave_gpu.spatial.schema import CohortSchema
from conclave_gpu.spatial.settings import SpatialSettings

MAX_TYPES = 200
MAX_COMPARTMENTS = 30
TUMOR_COMPARTMENTS = ("cancer_core", "cancer_border", "stroma_border", "stroma_core")
_FIELD_KEY_ROLES: NameTuple = ("patient", "timepoint", "sample", "field")
_MISSING_KEYS = {make_label_key(name) for name in MISSING_VALUE_STRINGS}
_MAX_FLOAT32_MAGNITUDE = 1e38


class FieldCells(NamedTuple):
    """A field's cells, sorted by position so that the input row order does not affect results."""

    records: np.ndarray
    leaves: np.ndarray
    compartments: np.ndarray


class SpatialCohort:
    """Cells by field. Excluded cells and cells without a position are counted, but not stored."""

    def __init__(
        self, schema: CohortSchema, settings: SpatialSettings, spill_file: IO[bytes], has_ids: bool
    ) -> None:
        self.schema, self._spill_file, self._has_ids = schema, spill_file, has_ids
        self._read_lock = Lock()
        self.columns = [*schema.markers, *schema.numeric_columns]
        """The column names of each record's `measurements`."""
        self._record_dtype = np.dtype(
            [
                ("row", "i8"),
                ("id", "f8"),
                ("x", "f8"),
                ("y", "f8"),
                ("type_code", "i4"),
                ("compartment", "i4"),
                ("measurements", "f4", (len(self.columns),)),
            ],
            align=True,
        )
        self._field_encoder = CategoryEncoder("fields")
        self._type_encoder = CategoryEncoder("cell types", max_categories=10 * MAX_TYPES)
        self._segments: dict[int, list[tuple[int, int]]] = defaultdict(list)
        """Per field code, the byte offset and record count of each segment in the file."""
        self._excluded_counts: Counter[int] = Counter()
        self._type_counts: Counter[int] = Counter()
        with ExitStack() as exit_stack:
            self._categories = self._spill_chunks(exit_stack)
        roles = [role for role in _FIELD_KEY_ROLES if role in self._categories]
        field_keys = [
            {role: self._categories[role][code] for role, code in zip(roles, codes, strict=True)}
            for codes in self._field_encoder.codes
        ]
        self.fields: list[FieldInfo] = make_field_infos(field_keys)
        self._field_codes = {info.fov: code for code, info in enumerate(self.fields)}
        self.types, self._leaf_lookup = self._find_types(settings)
        self.compartments, self._compartment_lookup = self._find_compartments()

    def get_cell_count(self, field_name: str) -> int:
        return sum(count for _, count in self._segments.get(self._field_codes.get(field_name, -1), ()))

    def get_excluded_count(self, field_name: str) -> int:
        return self._excluded_counts[self._field_codes.get(field_name, -1)]

    def read_records(self, field_name: str) -> np.ndarray:
        """Return the records of `field_name` in input order. Thread-safe."""
        segments = self._segments.get(self._field_codes.get(field_name, -1), ())
        buffers = []
        with self._read_lock:
            for offset, count in segments:
                self._spill_file.seek(offset)
                buffers.append(self._spill_file.read(count * self._record_dtype.itemsize))
        return np.frombuffer(b"".join(buffers), self._record_dtype)

    def read_cells(self, field_name: str) -> FieldCells:
        records = self.read_records(field_name)
        records = records.take(np.argsort(records["x"] + 1j * records["y"], kind="stable"))
        return FieldCells(
            records,
            leaves=self._leaf_lookup[records["type_code"]],
            compartments=self._compartment_lookup[records["compartment"]],
        )

    def _open_reader(self, inputs: list[InputFile], *, is_labels: bool) -> AuxiliaryColumnReader:
        """Open the columns that are in the run's labels if `is_labels`, and otherwise the other columns."""
        string_columns, numeric_columns = (
            {role: name for role, name in columns.items() if self.schema.is_label_column(name) == is_labels}
            for columns in (self.schema.string_columns, self.schema.numeric_columns)
        )
        return AuxiliaryColumnReader(inputs, string_columns, numeric_columns)

    def _spill_chunks(self, exit_stack: ExitStack) -> dict[str, list[str]]:
        """Write every chunk, sorted by field. Return each role's categories, indexed by code."""
        schema, source = self.schema, self.schema.source
        inputs = [InputFile(plan.table, plan.layout) for plan in source.plans]
        input_reader = self._open_reader(inputs, is_labels=False)
        label_reader = self._open_reader([schema.label_input] if schema.label_input else [], is_labels=True)
        exit_stack.callback(input_reader.close)
        exit_stack.callback(label_reader.close)
        encoders = input_reader.encoders | label_reader.encoders
        n_without_position, samples = 0, SampleRegistry(source.settings.sample_column)
        for chunk in source.iter_chunks():
            columns = (
                input_reader.read_rows(chunk.row_count)
                | label_reader.read_rows(chunk.row_count)
                | {"sample": samples.register_samples(chunk.sample_names)[chunk.sample_indices]}
            )
            field_codes = self._field_encoder.encode_rows(
                [columns[role] for role in _FIELD_KEY_ROLES if role in columns]
            )
            records = self._make_records(chunk, columns)
            is_excluded = np.array(
                [make_label_key(name) == make_label_key(EXCLUDED) for name in encoders["level 0"].codes]
            )
            has_position = ~np.isnan(records["x"] + records["y"])
            n_without_position += len(records) - int(has_position.sum())
            is_valid = has_position & ~is_excluded[columns["level 0"]]
            self._excluded_counts.update(_count_codes(field_codes[~is_valid]))
            self._type_counts.update(_count_codes(records["type_code"][is_valid]))
            offset = self._spill_file.tell()
            for field_code, count in _count_codes(field_codes[is_valid]).items():
                self._segments[field_code].append((offset, count))
                offset += count * self._record_dtype.itemsize
            rows = np.flatnonzero(is_valid)
            rows = rows[np.argsort(field_codes[rows], kind="stable")]
            self._spill_file.write(records.take(rows).view(np.uint8).data)
        self._spill_file.flush()
        if n_without_position:
            log.warning("%s cells have no position, and are left out.", f"{n_without_position:,}")
        return {role: list(encoder.codes) for role, encoder in encoders.items()} | {"sample": samples.names}

    def _make_records(self, chunk: Chunk, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        schema, records = self.schema, np.zeros(chunk.row_count, self._record_dtype)
        records["row"] = chunk.start + np.arange(len(records))
        records["x"], records["y"] = (to_numpy(chunk.metadata[axis]) + 0.0 for axis in "xy")
        records["type_code"] = self._type_encoder.encode_rows(
            [columns[f"level {index}"] for index in range(len(schema.levels))]
        )
        records["compartment"] = columns.get("compartment", 0)
        if self._has_ids:
            id_strings, codes = factorize_column(chunk.metadata["cell_id"])
            records["id"] = np.array([parse_number(text) for text in id_strings], float)[codes]
        marker_indices = [schema.source.markers.index(name) for name in schema.markers]
        records["measurements"][:, : len(marker_indices)] = chunk.values[:, marker_indices]
        for index, role in enumerate(schema.numeric_columns, len(marker_indices)):
            is_in_range = np.abs(columns[role]) < _MAX_FLOAT32_MAGNITUDE
            records["measurements"][:, index] = np.where(is_in_range, columns[role], np.nan)
        return records

    def _find_types(self, settings: SpatialSettings) -> tuple[CellTypeHierarchy, np.ndarray]:
        """Return the type hierarchy, and the leaf index of each type code."""
        levels = list(self.schema.levels)
        unknown_keys = _MISSING_KEYS | set(map(make_label_key, settings.features.unknown_types))
        names_by_code = {
            type_code: [self._categories[f"level {index}"][code] for index, code in enumerate(level_codes)]
            for level_codes, type_code in self._type_encoder.codes.items()
            if self._type_counts[type_code]
        }
        names_by_code = {
            type_code: names
            for type_code, names in names_by_code.items()
            if not unknown_keys & set(map(make_label_key, names))
        }
        if not names_by_code:
            raise InputError(
                f"No cell has a type in column {levels[0]!r}. Annotate the clusters, or pass --type-column."
            )
        for level_index in range(len(levels)):
            counts: Counter[str] = Counter()
            for type_code, names in names_by_code.items():
                counts[names[level_index]] += self._type_counts[type_code]
            spellings = find_canonical_spellings(counts)
            for names in names_by_code.values():
                names[level_index] = spellings[names[level_index]]
        for level, groups in settings.hierarchy.items():
            if level not in levels:
                levels.append(level)
                parents = map_types_to_groups(level, groups, (names[-1] for names in names_by_code.values()))
                for names in names_by_code.values():
                    names.append(parents[make_label_key(names[-1])])
        leaves = sorted({tuple(names) for names in names_by_code.values()})
        if len(leaves) > MAX_TYPES:
            raise InputError(
                f"Column {levels[0]!r} has {len(leaves):,} types; the limit is {MAX_TYPES}. Merge some types."
            )
        leaf_lookup = np.full(len(self._type_encoder.codes), len(leaves), np.int32)
        leaf_lookup[list(names_by_code)] = [leaves.index(tuple(names)) for names in names_by_code.values()]
        return CellTypeHierarchy(levels, leaves), leaf_lookup

    def _find_compartments(self) -> tuple[list[str], np.ndarray]:
        """Return the compartment names, and each category's 1-based index among them (0 if missing)."""
        categories = self._categories.get("compartment", [""])
        spellings = find_canonical_spellings(
            Counter(category for category in categories if make_label_key(category) not in _MISSING_KEYS)
        )
        sort_ranks = {name: index for index, name in enumerate(TUMOR_COMPARTMENTS)}
        names = sorted(
            set(spellings.values()),
            key=lambda name: (sort_ranks.get(make_label_key(name), len(sort_ranks)), make_label_key(name)),
        )
        if len(names) > MAX_COMPARTMENTS:
            raise InputError(
                f"There are {len(names):,} compartments; the limit is {MAX_COMPARTMENTS}. "
                "Check --compartment-column."
            )
        lookup = [names.index(spellings[text]) + 1 if text in spellings else 0 for text in categories]
        return names, np.array(lookup, np.int32)


def _count_codes(codes: np.ndarray) -> dict[int, int]:
    unique_codes, counts = np.unique(codes, return_counts=True)
    return dict(zip(unique_codes.tolist(), counts.tolist(), strict=True))
