"""The pipeline's input protocol: partitions that decode independently into chunks of rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column
from conclave_gpu.io.limits import MAX_SAMPLES

CHUNK_ROWS = 1 << 18


@dataclass(frozen=True)
class Chunk:
    """One or more consecutive input cells."""

    start: int
    """Index of the first cell in the inputs, concatenated in order."""
    values: Array
    """float32 (cells, markers), C-ordered, compensated and transformed. NaN is missing; none is infinite."""
    sample_names: Sequence[str]
    """The chunk's distinct samples."""
    sample_indices: np.ndarray
    """int32 (cells,): indices into `sample_names`."""
    metadata: pa.Table
    """Columns copied to the output, the same in every chunk: `cell_id`, and `x` and `y` (float64), if
    present, then the sample sheet's columns."""
    is_excluded: np.ndarray | None = None
    """True for cells that a gate excludes from the analysis. Their rows remain in the output."""
    design_values: Mapping[tuple[str, str], str | None] = field(default_factory=dict)
    """The samples' batches and conditions, as from `collect_design_values`."""

    @property
    def row_count(self) -> int:
        return len(self.sample_indices)

    @property
    def has_positions(self) -> bool:
        return {"x", "y"} <= set(self.metadata.column_names)

    def make_table(self, results: Mapping[str, pa.Array], *, collision_format: str) -> pa.Table:
        """Return a table of `row`, `sample`, the metadata columns and `results`.

        A sample sheet column whose name collides with another column is renamed by `collision_format`.
        """
        columns = {
            "row": from_numpy(np.arange(self.start, self.start + self.row_count, dtype=np.int64)),
            "sample": make_dictionary_column(self.sample_indices, self.sample_names),
        }
        for name in self.metadata.column_names:
            has_collision = name in ("row", "sample") or name in results
            columns[collision_format.format(name) if has_collision else name] = self.metadata[name]
        columns |= results
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def slice_rows(self, start: int, stop: int) -> "Chunk":
        """Return the rows in [`start`, `stop`), omitting unused sample names and preserving their order."""
        rows, names = slice(start, min(stop, self.row_count)), self.sample_names
        indices = self.sample_indices[rows]
        if len(names) > 1:
            is_present = np.bincount(indices, minlength=len(names)) > 0
            names = [names[index] for index in np.flatnonzero(is_present).tolist()]
            indices = (np.cumsum(is_present, dtype=np.int32) - 1)[indices]
        return Chunk(
            start=self.start + start,
            values=self.values[rows],
            sample_names=names,
            sample_indices=indices,
            metadata=self.metadata[rows],
            is_excluded=None if self.is_excluded is None else self.is_excluded[rows],
            design_values=self.design_values,
        )


class Partition(NamedTuple):
    """Consecutive rows of one file: the unit of work of a thread or a Dask worker."""

    file_index: int
    locator: Any
    """The reader-specific location of the rows."""
    row_count: int | None
    """None if it is known only after decoding, as for text."""
    start: int = 0
    """Index of the first row in the cohort, as set by `RowCounter`."""
    file_row: int = 0
    """Index of the first row in its file, for error messages."""


class RowCounter:
    """Computes the start index of each partition from the row counts of the preceding partitions."""

    def __init__(self) -> None:
        self.row_count = self._file_start = self._file_index = 0

    def locate_partition(self, partition: Partition) -> Partition:
        """Return `partition` with `start` and `file_row` set. The caller adds its rows to `row_count`."""
        if partition.file_index != self._file_index:
            self._file_index, self._file_start = partition.file_index, self.row_count
        return partition._replace(start=self.row_count, file_row=self.row_count - self._file_start)


class SampleRegistry:
    """Assigns ids to the samples of a cohort in order of first appearance."""

    def __init__(self, sample_column: str | None) -> None:
        self.ids_by_name: dict[str, int] = {}
        self._sample_column = sample_column

    @property
    def names(self) -> list[str]:
        return list(self.ids_by_name)

    def register_samples(self, names: Sequence[str]) -> np.ndarray:
        """Return the int32 id of each name."""
        ids = [self.ids_by_name.setdefault(name, len(self.ids_by_name)) for name in names]
        if len(self.ids_by_name) > MAX_SAMPLES:
            raise InputError(
                f"Column {self._sample_column or 'samples'!r} has more than {MAX_SAMPLES:,} samples, the "
                "limit. If it contains cell ids, select another column with --sample-column."
            )
        return np.array(ids, np.int32)


class CellSource(Protocol):
    """A cohort that can be read any number of times, with the same result."""

    name: str
    """The name used in messages."""
    markers: list[str]
    settings: InputSettings
    """With every default resolved: reopening the same inputs with these settings yields the same cells."""
    is_transformed: bool
    """Whether a variance-stabilizing transform is applied to the values."""

    def estimate_row_count(self) -> int:
        """Return the approximate cell count, without reading the cells."""

    def get_max_partition_rows(self) -> int:
        """Return the approximate row count of the largest partition."""

    def iter_partitions(self) -> Iterator[Partition]:
        """Yield the same partitions on every call, in input order."""

    def read_partition(self, partition: Partition, backend: Backend) -> Iterator[Chunk]:
        """Decode one partition. Several threads may call this concurrently."""

    def start_hashing(self, last_file_index: int | None = None) -> None:
        """Start hashing the files up to `last_file_index` (default: all) in the background."""

    def get_fingerprints(self) -> list[dict[str, Any]]:
        """Return each input file's absolute `path`, size in `bytes` and content `digest`."""
