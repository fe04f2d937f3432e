"""The datasets of a study: cells with known types, from files or simulated, with optional noise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.cell_types import Vocabulary, make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.core.strings import MISSING_VALUE_STRINGS
from conclave_gpu.evaluation import dummy
from conclave_gpu.io.array_source import ArraySource
from conclave_gpu.io.arrays import factorize_column
from conclave_gpu.io.file_source import FileSource, open_files
from conclave_gpu.io.source import CHUNK_ROWS, Chunk, Partition
from conclave_gpu.results.inputs import list_input_files
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.subsampling import SubsamplePlan

MAX_TYPES = 500
_STD_SUBSAMPLE_SIZE = 250_000


class LabeledCohort(NamedTuple):
    cohort: Cohort
    vocabulary: Vocabulary
    truth: np.ndarray
    """Each input cell's index in `vocabulary`. Unknown cells are clustered but not scored."""


class StudyDataset(Protocol):
    overlaps: Sequence[float | None]
    input_files: Sequence[str | Path | None]
    manifest_fields: dict[str, Any]
    """Values that must be unchanged when a study is resumed."""

    def get_cells(self, overlap: float | None, seed: int) -> LabeledCohort: ...


class SimulatedDataset:
    """Simulates new cells for each seed."""

    def __init__(
        self,
        backend: Backend,
        name: str,
        n_cells: int,
        overlaps: Sequence[float],
        input_settings: InputSettings,
    ) -> None:
        dummy.validate_cell_count(n_cells)
        for overlap in overlaps:
            dummy.validate_overlap(overlap)
        if input_settings != InputSettings():
            raise InputError(f"Input file options have no effect on the simulated dataset {name}. Omit them.")
        self.backend, self.name, self.n_cells = backend, name, n_cells
        self.overlaps: Sequence[float | None] = overlaps
        self.input_files: Sequence[str | Path | None] = ()
        self.manifest_fields: dict[str, Any] = {"input": [name, n_cells]}

    def get_cells(self, overlap: float | None, seed: int) -> LabeledCohort:
        cells = dummy.simulate_dummy_cells(self.name, self.n_cells, overlap or 0, seed)
        source = ArraySource(self.backend.asarray(cells.values), cells.markers, InputSettings())
        return LabeledCohort(Cohort(source, self.backend), Vocabulary.from_names(cells.types), cells.truth)


class FileDataset:
    """Returns the same cells for each seed."""

    overlaps: Sequence[float | None] = (None,)

    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[str | Path],
        truth_column: str,
        ignored_types: Sequence[str],
        input_settings: InputSettings,
    ) -> None:
        source = open_files(inputs, input_settings, backend)
        plan = source.plans[0]
        truth_index = plan.layout.get_column_index(truth_column, plan.table, "--truth")
        if truth_index in plan.role_indices.values() or (
            truth_index in plan.marker_indices and (input_settings.markers or len(plan.marker_indices) == 1)
        ):
            raise InputError(
                f"The --truth column {truth_column!r} cannot also be a marker, sample, id or coordinate."
            )
        if (
            truth_index in plan.marker_indices
        ):  # numeric types are detected as a marker, which would leak the labels
            markers = tuple(
                name
                for name, index in zip(source.markers, plan.marker_indices, strict=True)
                if index != truth_index
            )
            source = open_files(inputs, replace(input_settings, markers=markers), backend)
        self._cells = LabeledCohort(
            Cohort(source, backend), *_read_truth(source, truth_column, ignored_types)
        )
        self.input_files: Sequence[str | Path | None] = list_input_files(source)
        self.manifest_fields: dict[str, Any] = {
            "input": [fingerprint["digest"] for fingerprint in source.get_fingerprints()],
            "truth": [truth_column, sorted(map(make_label_key, ignored_types))],
        }

    def get_cells(self, overlap: float | None, seed: int) -> LabeledCohort:
        return self._cells


def open_study_dataset(
    backend: Backend,
    inputs: Sequence[str | Path],
    input_settings: InputSettings,
    truth_column: str | None = None,
    ignored_types: Sequence[str] = (),
    n_cells: int | None = None,
    overlaps: Sequence[float] = (),
) -> StudyDataset:
    """Open `inputs`: files with the true types in `truth_column`, or the name of a simulated dataset."""
    if len(inputs) == 1 and inputs[0] in dummy.DESIGNS and not (truth_column and Path(inputs[0]).exists()):
        if ignored_types or truth_column not in (None, "cell_type"):
            raise InputError(
                f"The simulated dataset {inputs[0]} includes the true types. Omit --truth and --ignore."
            )
        n_cells = dummy.DEFAULT_CELL_COUNT if n_cells is None else n_cells
        return SimulatedDataset(
            backend, str(inputs[0]), n_cells, overlaps or [dummy.DEFAULT_OVERLAP], input_settings
        )
    if overlaps or n_cells is not None:
        raise InputError("--overlap and --cells apply only to dummy6 and dummy25. Omit them for files.")
    if not truth_column:
        raise InputError("Specify the column of true types with --truth, or pass dummy6 or dummy25 as INPUT.")
    return FileDataset(backend, inputs, truth_column, ignored_types, input_settings)


def _read_truth(
    source: FileSource, column: str, ignored_types: Sequence[str]
) -> tuple[Vocabulary, np.ndarray]:
    codes_by_name: dict[str, int] = {}
    code_batches = []
    for plan in source.plans:
        column_index = plan.layout.get_column_index(column, plan.table, "--truth")
        for batch in plan.table.iter_batches([column_index], CHUNK_ROWS):
            try:
                names, codes = factorize_column(batch[column_index])
            except pa.ArrowException:
                raise plan.table.make_value_error(
                    column_index, 0, "its data type is invalid for cell type names. Change --truth."
                ) from None
            global_codes = [codes_by_name.setdefault(name, len(codes_by_name)) for name in names]
            code_batches.append(np.array(global_codes, np.int32)[codes])
            if len(codes_by_name) > MAX_TYPES:
                raise InputError(
                    f"Column {column!r} contains over {MAX_TYPES} types, which is the limit. Change --truth."
                )
    if missing_types := [
        name for name in ignored_types if make_label_key(name) not in map(make_label_key, codes_by_name)
    ]:
        raise InputError(f"--ignore names {missing_types[0]!r}, which no cell has in column {column!r}.")
    unknown_keys = set(map(make_label_key, (*MISSING_VALUE_STRINGS, *ignored_types)))
    names = ["" if make_label_key(name) in unknown_keys else name for name in codes_by_name]
    if (vocabulary := Vocabulary.from_names(names)).unknown_index < 2:
        raise InputError(
            f"Column {column!r} must contain at least 2 types; got {vocabulary.unknown_index}. "
            "Change --truth."
        )
    return vocabulary, vocabulary.encode(names)[np.concatenate(code_batches)]


def add_cohort_noise(cells: LabeledCohort, noise_level: float, seed: int) -> LabeledCohort:
    """Return `cells` with Gaussian noise of `noise_level` standard deviations, added after any transform."""
    if not noise_level:
        return cells
    cohort = cells.cohort
    plan = SubsamplePlan(derive_rng_key(seed, "spread"), _STD_SUBSAMPLE_SIZE, is_balanced=False)
    values = cohort.backend.to_host(cohort.subsample_cells(plan).values)
    marker_stds = np.ma.masked_invalid(values).std(axis=0, dtype=np.float64).filled(0)
    return cells._replace(cohort=Cohort(_NoisySource(cohort, noise_level, seed, marker_stds), cohort.backend))


class _NoisySource:
    """A `CellSource` that adds noise. It reads from a cohort, which has row offsets and may cache cells."""

    def __init__(self, cohort: Cohort, noise_level: float, seed: int, marker_stds: np.ndarray) -> None:
        source = cohort.source
        self.name, self.markers = source.name, source.markers
        self.settings, self.is_transformed = source.settings, source.is_transformed
        self._cohort, self._noise_arguments = cohort, (noise_level, seed, marker_stds)

    def estimate_row_count(self) -> int:
        return int(self._cohort.counts.cells.sum())

    def get_max_partition_rows(self) -> int:
        return self._cohort.source.get_max_partition_rows()

    def iter_partitions(self) -> Iterator[Partition]:
        return (
            Partition(0, partition, partition.row_count) for partition, _ in self._cohort.iter_partitions()
        )

    def read_partition(self, partition: Partition, backend: Backend) -> Iterator[Chunk]:
        for chunk in self._cohort.read_partition(partition.locator):
            yield replace(
                chunk,
                values=dummy.add_noise(backend.to_host(chunk.values), *self._noise_arguments, chunk.start),
            )

    def start_hashing(self, last_file_index: int | None = None) -> None:
        """Do nothing, because this source has no files."""

    def get_fingerprints(self) -> list[dict[str, Any]]:
        return []
