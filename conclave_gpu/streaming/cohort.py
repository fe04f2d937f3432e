"""The passes over the input. The first counts and subsamples the cells; later ones process every chunk."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from conclave_gpu.backends.protocol import Backend, TaskFactory
from conclave_gpu.backends.tasks import Task, map_tasks
from conclave_gpu.io.arrays import factorize_column
from conclave_gpu.io.column_stream import RowStream
from conclave_gpu.io.sample_design import SampleDesign, make_sample_design
from conclave_gpu.io.source import CHUNK_ROWS, CellSource, Chunk, Partition
from conclave_gpu.streaming.counts import SampleCounts, take_rows
from conclave_gpu.streaming.first_pass import FirstPass
from conclave_gpu.streaming.memory_budget import MemoryBudget
from conclave_gpu.streaming.partition_tasks import (
    ChunkReader,
    ChunksWithSampleIds,
    ResidentChunks,
    prepare_partition_task,
)
from conclave_gpu.streaming.subsampling import Subsample, SubsamplePlan, concatenate_cells, select_cells

_MIN_PARTITIONS_PER_THREAD = 8
"""Resident input with fewer partitions is processed a chunk at a time, which balances the threads."""


class CellTypeFilter(NamedTuple):
    """A filter that excludes all cells except those of `cell_type` in a cells.parquet of the same source."""

    cells_path: Path
    cell_type: str


class Cohort:
    """A source on a backend. Input that fits in memory is decoded once, and larger input in each pass."""

    def __init__(
        self, source: CellSource, backend: Backend, restriction: CellTypeFilter | None = None
    ) -> None:
        self.source, self.backend = source, backend
        self.budget = MemoryBudget(backend, len(source.markers))
        self._reader = ChunkReader(source, restriction and _read_excluded_bits(restriction))
        self._plans: list[SubsamplePlan] = []
        self._positions: dict[SubsamplePlan, Subsample] = {}

    def register_subsamples(self, *plans: SubsamplePlan) -> None:
        """Register `plans` for the first pass. If it has already run, `subsample` needs another pass."""
        self._plans += plans

    def run_first_pass(self) -> None:
        """Run the first pass now, unless it has run. Otherwise it runs when its results are first needed."""
        _ = self._first_pass

    @cached_property
    def _first_pass(self) -> FirstPass:
        first_pass = FirstPass(self._reader, self.backend, self.budget, list(dict.fromkeys(self._plans)))
        first_pass.run()
        return first_pass

    @property
    def counts(self) -> SampleCounts:
        return self._first_pass.totals.counts

    @cached_property
    def sample_names(self) -> list[str]:
        """The names in order of first appearance. A sample's index in this list is its id."""
        return self._first_pass.samples.names

    @property
    def design(self) -> SampleDesign:
        return make_sample_design(self._first_pass.design_values, self.sample_names)

    @property
    def chunk_spans(self) -> np.ndarray:
        """(samples, 2): the indices of the first and the last chunk that contain each sample."""
        return self._first_pass.totals.chunk_spans

    @property
    def max_magnitudes(self) -> np.ndarray:
        return self._first_pass.totals.max_magnitudes

    @property
    def max_partition_samples(self) -> int:
        return self._first_pass.max_partition_samples

    @property
    def has_positions(self) -> bool:
        return self._first_pass.has_positions

    @property
    def is_resident(self) -> bool:
        return bool(self._first_pass.resident_chunks)

    def reserve_memory(self, cell_count: int) -> None:
        """Reserve memory for work on a subsample of `cell_count`, evicting resident input if necessary.

        Raise `InputError` if a memory limit is too low.
        """
        self.budget.reserve_memory(min(cell_count, int(self.counts.usable.sum())))
        self._first_pass.evict_if_over_budget()

    def subsample_cells(self, plan: SubsamplePlan) -> Subsample:
        """Return the cells of `plan`, with any values on the device."""
        population = plan.get_population(self.counts)
        if plan.has_values:
            self.reserve_memory(max(plan.size, int(plan.get_quotas(population).sum())))
        if reservoir := self._first_pass.take_reservoir(plan):
            cells = reservoir.finish(self.counts)
        else:
            prepare = partial(_prepare_selection, plan, plan.get_probabilities(population))
            cells = concatenate_cells(self.backend, list(chain.from_iterable(self.map_partitions(prepare))))
        if plan in self._plans and cells.positions is not None:
            self._positions[plan] = cells._replace(values=None)
        return cells

    def get_positions(self, plan: SubsamplePlan) -> Subsample:
        """Return the subsample of a registered `plan` without its values, computing it if necessary."""
        if plan not in self._positions:
            self.subsample_cells(plan)
        return self._positions[plan]

    def read_values(self, rows: np.ndarray) -> np.ndarray:
        """Return the values of the distinct, ascending `rows` of resident input, on the host."""
        parts = []
        for chunk in self._first_pass.resident_chunks:
            first, stop = np.searchsorted(rows, [chunk.start, chunk.start + chunk.row_count])
            if stop > first:
                values = take_rows(self.backend, chunk.values, rows[first:stop] - chunk.start)
                parts.append(self.backend.to_host(values))
        return np.concatenate(parts)

    def iter_partitions(self) -> Iterator[tuple[Partition, list[range]]]:
        """Yield each partition with its start and row count, and the rows of each of its chunks."""
        if self.is_resident:
            yield from self._iter_resident_partitions()
            return
        for partition, layout in zip(self.source.iter_partitions(), self._first_pass.layouts, strict=True):
            if chunk_rows := layout.chunk_rows:
                start, row_count = chunk_rows[0].start, sum(map(len, chunk_rows))
                yield (
                    partition._replace(row_count=row_count, start=start, file_row=layout.file_row),
                    chunk_rows,
                )

    def _iter_resident_partitions(self) -> Iterator[tuple[Partition, list[range]]]:
        groups = [layout.chunk_rows for layout in self._first_pass.layouts if layout.chunk_rows]
        if len(groups) < _MIN_PARTITIONS_PER_THREAD * self.backend.threads.count:
            groups = [[rows] for chunk_rows in groups for rows in chunk_rows]
        chunks = iter(self._first_pass.resident_chunks)
        for chunk_rows in groups:
            locator = ResidentChunks(islice(chunks, len(chunk_rows)))
            row_count = sum(map(len, chunk_rows))
            yield (
                Partition(file_index=0, locator=locator, row_count=row_count, start=chunk_rows[0].start),
                chunk_rows,
            )

    def read_partition(self, partition: Partition) -> Iterator[Chunk]:
        """Return the chunks of a partition from `iter_partitions`. Their values are read-only."""
        return self._reader.read(partition, self.backend)

    def map_partitions(
        self,
        prepare: TaskFactory,
        get_arguments: Callable[[list[range]], tuple[Any, ...]] = lambda chunk_rows: (),
    ) -> Iterator[Any]:
        """Yield `prepare(backend)(chunks, *get_arguments(chunk_rows))` for each partition, in input order.

        The calls run concurrently on threads or workers, which decode their own partitions. `chunks` yields
        each chunk with the ids of its samples. Its values are on the host or the device, and are read-only.
        """
        tasks: Iterator[Task[None]] = (
            (None, (partition, *get_arguments(chunk_rows)))
            for partition, chunk_rows in self.iter_partitions()
        )
        prepare_task = partial(
            prepare_partition_task, self._reader, self._first_pass.samples.ids_by_name, prepare
        )
        thread_count = self.budget.get_thread_count()
        for _, result in map_tasks(self.backend, prepare_task, tasks, thread_count=thread_count):
            yield result


def _prepare_selection(
    plan: SubsamplePlan, probabilities: np.ndarray, backend: Backend
) -> Callable[[ChunksWithSampleIds], list[Subsample]]:
    def select_from_chunks(chunks: ChunksWithSampleIds) -> list[Subsample]:
        parts = []
        for chunk, sample_ids in chunks:
            cells = select_cells(backend, chunk, plan, probabilities[sample_ids])
            parts.append(cells._replace(samples=sample_ids[cells.samples]))
        return parts

    return select_from_chunks


def _read_excluded_bits(restriction: CellTypeFilter) -> np.ndarray:
    labels = RowStream(restriction.cells_path, ["cell_type"])
    row_count, parts = pq.read_metadata(restriction.cells_path).num_rows, []
    for start in range(0, row_count, CHUNK_ROWS):
        names, codes = factorize_column(labels.read_rows(min(CHUNK_ROWS, row_count - start))["cell_type"])
        parts.append(np.packbits(np.array([name != restriction.cell_type for name in names])[codes]))
    return np.concatenate(parts)
