"""A streaming cell source over any number of files of any supported type."""

import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import normalize_whitespace
from conclave_gpu.io.arrays import combine_chunks, factorize_columns, from_numpy, make_string_column
from conclave_gpu.io.fingerprints import Fingerprinter, get_file_state, require_unchanged
from conclave_gpu.io.gates import parse_gate
from conclave_gpu.io.paths import find_files, make_unique_file_names
from conclave_gpu.io.readers import open_table
from conclave_gpu.io.readers.table import Block, ColumnRequest, ReadContext, prefetch_items
from conclave_gpu.io.sample_design import collect_design_values, is_design_column
from conclave_gpu.io.sample_sheet import SampleSheet
from conclave_gpu.io.schema.formats import (
    SAMPLE_NUMBER_PATTERN,
    match_pattern,
)
from conclave_gpu.io.schema.layout import HeaderLayout
from conclave_gpu.io.schema.roles import InputFile
from conclave_gpu.io.schema.sample_identity import is_file_scoped_by_default
from conclave_gpu.io.schema.settings_inference import resolve_input_settings
from conclave_gpu.io.source import CHUNK_ROWS, Chunk, Partition, RowCounter, SampleRegistry
from conclave_gpu.io.transforms import apply_transform


def open_files(
    inputs: Sequence[str | Path],
    settings: InputSettings,
    backend: Backend | None = None,
    *,
    detect_raw_tables: bool = False,
) -> "FileSource":
    """Open `inputs` (files, directories and globs) as one cohort. Validate headers; read cells lazily.

    With `detect_raw_tables`, a plain table whose values are raw cytometry gets arcsinh by default.
    """
    auxiliary_paths = [Path(path) for path in (settings.sample_sheet, settings.compensation) if path]
    input_files, layouts = [], {}
    for path in find_files(inputs, excluded_paths=auxiliary_paths):
        table = open_table(path, settings)
        header = (table.file_format, *table.columns, *table.labels)
        if header not in layouts:
            layouts[header] = HeaderLayout(table, settings.compartment)
        input_files.append(InputFile(table, layouts[header]))
    source = FileSource(input_files, settings, backend, detect_raw_tables=detect_raw_tables)
    table, layout = input_files[0]
    input_name = table.path.name if len(input_files) == 1 else f"{len(input_files):,} files"
    description = "; ".join(source.describe_settings())
    log.info("Reading %s (%s, %s): %s", input_name, table.file_format, layout.format.name, description)
    marker_count = len(source.markers)
    log.info("%d marker%s: %s", marker_count, "s" * (marker_count != 1), ", ".join(source.markers))
    return source


class FilePlan:
    """The column indices in one file of the markers, roles and gates that the settings specify."""

    def __init__(self, input_file: InputFile, name: str, settings: InputSettings) -> None:
        self.table, self.layout = table, layout = input_file
        self.name = name
        self.sheet_row_index: int | None = None
        self.marker_indices = [layout.get_marker_index(marker, table) for marker in settings.markers or ()]
        if len(set(self.marker_indices)) < len(self.marker_indices):
            duplicate_index = next(
                index for index in self.marker_indices if self.marker_indices.count(index) > 1
            )
            raise InputError(
                f"--markers lists column {table.columns[duplicate_index]!r} of {table.path} twice."
            )
        self.role_indices = layout.get_role_indices(settings, table)
        self.sample_column_indices = layout.get_sample_column_indices(settings.sample_column, table)
        self.axis_indices = {
            axis: [
                index
                for index in (self.role_indices[axis], layout.find_box_max_column(self.role_indices[axis]))
                if index is not None
            ]
            for axis in "xy"
            if axis in self.role_indices
        }
        self.gates = [gate for text in settings.gates for gate in parse_gate(text, table, layout)]
        numeric_indices = {index for indices in self.axis_indices.values() for index in indices}
        numeric_indices |= {index for gate in self.gates for index in gate.column_indices}
        self.design_indices = [
            index
            for index, header in enumerate(table.columns)
            if is_design_column(header) and index not in (*self.marker_indices, *numeric_indices)
        ]
        string_indices = {
            *self.design_indices,
            *self.sample_column_indices,
            *(index for role, index in self.role_indices.items() if role == "id"),
        }
        self.request = ColumnRequest(self.marker_indices, sorted(numeric_indices), sorted(string_indices))
        self._initial_states = {path: get_file_state(path) for path in table.files}

    def require_unchanged(self) -> None:
        """Raise `InputError` if a file was modified since it was opened."""
        for path, state in self._initial_states.items():
            require_unchanged(path, state)

    def require_readable_by_worker(self) -> None:
        """Raise `InputError` unless this machine has the file that the command opened."""
        try:
            with self.table.open_binary() as file:
                size = file.seek(0, os.SEEK_END)
            expected_size = self._initial_states[self.table.files[0]].size
            problem = "" if size == expected_size else f"it has {size:,} bytes there, not {expected_size:,}"
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            raise InputError(
                f"The Dask worker on {platform.node()} cannot read {self.table.path}: {problem}. "
                "Workers read the input directly. Put it on a filesystem that every worker mounts at the "
                "same path, or pass it as a URL such as s3://."
            )


class FileSource:
    """A `CellSource` that streams cells from files."""

    def __init__(
        self,
        inputs: Sequence[InputFile],
        settings: InputSettings,
        backend: Backend | None,
        *,
        detect_raw_tables: bool = False,
    ) -> None:
        self.settings, self.rejection_reasons = resolve_input_settings(
            settings, inputs, detect_raw_tables=detect_raw_tables
        )
        self._is_transform_inferred = settings.transform is None and settings.cofactor is None
        self.markers = list(self.settings.markers or ())
        self.is_transformed = self.settings.transform != "none"
        self.paths = [input_file.table.path for input_file in inputs]
        self.name = str(self.paths[0])
        self.file_names = make_unique_file_names(self.paths)
        self.plans = [
            FilePlan(input_file, name, self.settings)
            for input_file, name in zip(inputs, self.file_names, strict=True)
        ]
        self._backend = backend
        self._is_on_worker = False
        self._require_same_measurements()
        sample_column = self.settings.sample_column or ""
        is_file_scoped = self.settings.sample_scope is None and is_file_scoped_by_default(sample_column)
        self._is_numbered_per_file = len(inputs) > 1 and is_file_scoped
        has_integer_ids = all(
            "id" in plan.role_indices and plan.table.has_integer_type(plan.role_indices["id"])
            for plan in self.plans
        )
        self._id_type = pa.int64() if has_integer_ids else pa.string()
        sheet_path = self.settings.sample_sheet
        self._sample_sheet = SampleSheet(Path(sheet_path), sample_column) if sheet_path else None
        self._sheet_columns = {}
        if self._sample_sheet:
            self._sheet_columns = {
                name: make_string_column(values) for name, values in self._sample_sheet.columns.items()
            }
            if self._sample_sheet.is_keyed_by_file or not sample_column:
                row_indices = self._sample_sheet.get_file_row_indices(self.paths)
                for plan, row_index in zip(self.plans, row_indices, strict=True):
                    plan.sheet_row_index = row_index
                    if sample_names := self._sample_sheet.sample_names:
                        plan.name = sample_names[row_index] or plan.name
        self._fingerprinter, self._hashed_plan_count = Fingerprinter(self.files), 0

    def _require_same_measurements(self) -> None:
        first_plan = self.plans[0]
        for plan in self.plans[1:]:
            for marker, index, first_index in zip(
                self.markers, plan.marker_indices, first_plan.marker_indices, strict=True
            ):
                expected_measurement = first_plan.layout.columns[first_index].measurement
                if plan.layout.columns[index].measurement != expected_measurement:
                    raise InputError(
                        f"{plan.table.path} has no column {first_plan.table.columns[first_index]!r}; its "
                        f"{marker} is {plan.table.columns[index]!r}. "
                        "Export the same measurements from every image."
                    )

    def describe_settings(self) -> list[str]:
        """Return one phrase per resolved setting: samples, transform, compartment and the readers' notes."""
        settings, first_plan = self.settings, self.plans[0]
        sample_phrase = (
            f"samples from {settings.sample_column!r}" if settings.sample_column else "a sample per file"
        )
        transform_phrase = {
            "arcsinh": f"arcsinh with cofactor {settings.cofactor or 0:g}",
            "logicle": f"logicle with top {settings.logicle_top or 0:g}",
        }.get(settings.transform or "", "no transform")
        if settings.sample_column and settings.sample_scope == "file":
            sample_phrase += " within each file"
        if self._is_transform_inferred and self.is_transformed and not first_plan.layout.is_cytometry:
            transform_phrase += " (the values look like raw cytometry; --transform none keeps them)"
        phrases = [sample_phrase, transform_phrase]
        if first_plan.layout.compartments - {"cell"}:
            phrases.append(f"compartment {settings.compartment}")
        notes = [note for plan in self.plans for note in plan.table.notes]
        for note in dict.fromkeys(notes):
            file_count = notes.count(note)
            phrases.append(note if file_count == len(self.plans) else f"{note} in {file_count} of the files")
        return phrases

    def list_compensated_files(self) -> list[str]:
        """Return the entries of `file_names` in which a spillover matrix changes a marker."""
        return [
            name
            for name, plan in zip(self.file_names, self.plans, strict=True)
            if set(plan.table.compensated_columns) & set(plan.marker_indices)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a worker, which only reads partitions and needs no backend or hashing."""
        return vars(self) | {"_backend": None, "_fingerprinter": None, "_is_on_worker": True}

    @property
    def files(self) -> list[Path]:
        """Every file that affects the values."""
        paths = [path for plan in self.plans for path in plan.table.files]
        return list(dict.fromkeys([*paths, *([self._sample_sheet.path] if self._sample_sheet else [])]))

    def estimate_row_count(self) -> int:
        return sum(plan.table.estimate_row_count() for plan in self.plans)

    def get_max_partition_rows(self) -> int:
        return max(plan.table.get_max_part_rows() for plan in self.plans)

    def iter_partitions(self) -> Iterator[Partition]:
        backend = self._backend
        # A worker's device may lack the client's readers, and its results are needed on the host.
        decoding_backend = None if backend is None or backend.workers else backend
        for file_index, plan in enumerate(self.plans):
            plan.require_unchanged()
            for part in plan.table.split(plan.request, decoding_backend):
                yield Partition(file_index, part.locator, part.row_count)
            plan.require_unchanged()

    def read_partition(
        self, partition: Partition, backend: Backend | None, *, use_threads: bool = False
    ) -> Iterator[Chunk]:
        plan, start, file_row = self.plans[partition.file_index], partition.start, partition.file_row
        is_file_required = plan.table.needs_file(partition.locator) and not plan.table.is_remote
        if is_file_required and self._is_on_worker:
            plan.require_readable_by_worker()
        context = ReadContext(plan.request, first_row=file_row, backend=backend, use_threads=use_threads)
        for block in plan.table.read_part(partition.locator, context):
            chunk = self._make_chunk(plan, block, start=start, file_row=file_row)
            if chunk.row_count <= CHUNK_ROWS:
                yield chunk
            else:
                for offset in range(0, chunk.row_count, CHUNK_ROWS):
                    yield chunk.slice_rows(offset, offset + CHUNK_ROWS)
            start, file_row = start + chunk.row_count, file_row + chunk.row_count
        if is_file_required and not self._is_on_worker:
            plan.require_unchanged()

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield every cell once, in input order, decoding one partition at a time."""
        return prefetch_items(self._decode_chunks())

    def _decode_chunks(self) -> Iterator[Chunk]:
        counter, registry = RowCounter(), SampleRegistry(self.settings.sample_column)
        for partition in self.iter_partitions():
            for chunk in self.read_partition(
                counter.locate_partition(partition), self._backend, use_threads=True
            ):
                registry.register_samples(chunk.sample_names)
                counter.row_count += chunk.row_count
                yield chunk
        if not counter.row_count:
            raise InputError(f"{self.name} has a header but no cells.")

    def start_hashing(self, last_file_index: int | None = None) -> None:
        stop = len(self.plans) if last_file_index is None else last_file_index + 1
        for plan in self.plans[self._hashed_plan_count : stop]:
            self._fingerprinter.start_hashing(plan.table.files)
        self._hashed_plan_count = max(self._hashed_plan_count, stop)

    def get_fingerprints(self) -> list[dict[str, Any]]:
        return self._fingerprinter.wait_for_fingerprints(self.files)

    def _make_chunk(self, plan: FilePlan, block: Block, start: int, file_row: int) -> Chunk:
        """Convert `block`, whose first row has index `start` in the cohort and `file_row` in its file."""
        values = block.markers
        xp = np if self._backend is None or isinstance(values, np.ndarray) else self._backend.xp
        if bool(xp.isinf(values).any()):
            host_values = values if xp is np or self._backend is None else self._backend.to_host(values)
            row_index, marker_index = np.argwhere(np.isinf(host_values))[0]
            value = host_values[row_index, marker_index]
            problem = f"the value is {value}, or exceeds 3e38 in magnitude. Correct it or leave it empty."
            raise plan.table.make_value_error(
                plan.marker_indices[marker_index], file_row + row_index, problem
            )
        apply_transform(values, self.settings, xp)
        names, codes = self._factorize_samples(plan, block, file_row)
        metadata = {}
        if "id" in plan.role_indices:
            ids = combine_chunks(block.strings[plan.role_indices["id"]]).cast(self._id_type)
            metadata["cell_id"] = pc.ascii_trim_whitespace(ids) if ids.type == pa.string() else ids
        for axis, column_indices in plan.axis_indices.items():
            position = block.numbers[column_indices[0]]
            if len(column_indices) > 1:  # the centre of a bounding box
                position = (position + block.numbers[column_indices[1]]) / 2
            if (is_infinite := np.isinf(position)).any():
                position = np.where(is_infinite, np.nan, position)
            metadata[axis] = from_numpy(position)
        if self._sample_sheet:
            sheet_row_indices = [
                self._sample_sheet.get_row_index(name)
                if plan.sheet_row_index is None
                else plan.sheet_row_index
                for name in names
            ]
            take_indices = from_numpy(np.array(sheet_row_indices)[codes])
            metadata |= {name: column.take(take_indices) for name, column in self._sheet_columns.items()}
        # The placeholder column preserves the row count if there are no other columns.
        table = pa.Table.from_arrays([pa.nulls(len(values)), *metadata.values()], ["", *metadata])
        gate_masks = [gate.compute_mask(block.numbers) for gate in plan.gates]
        # Distinct raw values can normalize to the same name.
        indices_by_name = {name: index for index, name in enumerate(dict.fromkeys(names))}
        if len(indices_by_name) < len(names):
            codes = np.array([indices_by_name[name] for name in names])[codes]
        design_columns = {plan.table.columns[index]: block.strings[index] for index in plan.design_indices}
        design_columns |= {name: column for name, column in metadata.items() if is_design_column(name)}
        return Chunk(
            start=start,
            values=values,
            sample_names=list(indices_by_name),
            sample_indices=np.require(codes, np.int32, "W"),
            metadata=table.remove_column(0),
            is_excluded=~np.all(gate_masks, axis=0) if gate_masks else None,
            design_values=collect_design_values(design_columns, list(indices_by_name), codes),
        )

    def _factorize_samples(self, plan: FilePlan, block: Block, file_row: int) -> tuple[list[str], np.ndarray]:
        """Return the sample names in `block`, and each row's index into them."""
        if "sample" not in plan.role_indices:
            return [plan.name], np.zeros(len(block.markers), np.int32)
        column_index = plan.role_indices["sample"]
        try:
            sample_keys, codes = factorize_columns(
                [block.strings[index] for index in plan.sample_column_indices]
            )
        except pa.ArrowException:
            problem = "its values cannot be converted to sample names. Set another --sample-column."
            raise plan.table.make_value_error(column_index, file_row, problem) from None
        names = ["/".join(filter(None, map(normalize_whitespace, key))) for key in sample_keys]
        if blank_codes := [
            code for code, key in enumerate(sample_keys) if normalize_whitespace(key[-1]) in ("", "nan")
        ]:
            problem = "it has no sample. Fill it in, or pass --sample-column '' for one sample per file."
            raise plan.table.make_value_error(
                column_index, file_row + int(np.argmax(codes == blank_codes[0])), problem
            )
        if self.settings.sample_scope == "file":
            names = [f"{plan.name}/{name}" for name in names]
        elif self._is_numbered_per_file:
            names = [
                f"{plan.name}/{name}" if match_pattern(SAMPLE_NUMBER_PATTERN, name) else name
                for name in names
            ]
        return names, codes
