"""The first pass over the input: decode in parallel, count, hash, and keep the cells or subsamples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.backends.tasks import Task, map_tasks
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import report_progress
from conclave_gpu.io.sample_design import merge_design_values
from conclave_gpu.io.source import Chunk, Partition, RowCounter, SampleRegistry
from conclave_gpu.streaming.counts import CountAccumulator
from conclave_gpu.streaming.memory_budget import InputSize, MemoryBudget, Residence
from conclave_gpu.streaming.partition_tasks import (
    ChunkReader,
    InvalidPartition,
    ScannedChunk,
    ScanRequest,
    prepare_scan,
    scan_chunks,
)
from conclave_gpu.streaming.subsampling import Reservoir, SubsamplePlan, select_candidates


class PartitionLayout(NamedTuple):
    """A partition's rows, as counted by the first pass."""

    file_row: int
    chunk_rows: list[range]


class FirstPass:
    """After `run`, either `resident_chunks` has all the input or `reservoirs` has the plans' candidates."""

    def __init__(
        self, reader: ChunkReader, backend: Backend, budget: MemoryBudget, plans: Sequence[SubsamplePlan]
    ) -> None:
        self._reader, self._backend, self._budget, self._plans = reader, backend, budget, list(plans)
        self.has_positions = False
        self.max_partition_samples = 0
        self.samples = SampleRegistry(reader.source.settings.sample_column)
        self.totals = CountAccumulator(len(reader.source.markers))
        self.design_values: dict[tuple[str, str], str | None] = {}
        self.layouts: list[PartitionLayout] = []
        self.resident_chunks: list[Chunk] = []
        self.reservoirs: dict[SubsamplePlan, Reservoir] = {}
        self._resident_size = InputSize(value_bytes=0, other_bytes=0)
        self._estimated_row_count = reader.source.estimate_row_count()
        self._residence = budget.choose_residence(self._estimated_row_count)
        if self._residence is Residence.NONE:
            self._open_reservoirs()

    def run(self) -> None:
        source, counter = self._reader.source, RowCounter()
        self._budget.plan_partitions(source.get_max_partition_rows())
        prepare, thread_count = partial(prepare_scan, self._reader), self._budget.get_thread_count()
        for (partition, request), result in map_tasks(
            self._backend, prepare, self._iter_tasks(), thread_count=thread_count
        ):
            partition = counter.locate_partition(partition)
            if request is None:
                request = self._make_request()
                result = scan_chunks(self._backend, self._locate_chunks(partition, result), request)
            sample_names = {name for scanned_chunk in result for name in scanned_chunk.sample_names}
            self.max_partition_samples = max(self.max_partition_samples, len(sample_names))
            self.layouts.append(PartitionLayout(partition.file_row, []))
            for scanned_chunk in result:
                self.layouts[-1].chunk_rows.append(
                    range(counter.row_count, counter.row_count + scanned_chunk.row_count)
                )
                counter.row_count += scanned_chunk.row_count
                self._add_chunk(scanned_chunk, request)
            report_progress("count", counter.row_count, max(counter.row_count, self._estimated_row_count) + 1)
        report_progress("count", 1, 1)
        source.start_hashing()
        if not counter.row_count:
            raise InputError(f"{source.name} has a header but no cells.")
        if not self.totals.counts.usable.sum():
            raise InputError("The input has no cells with marker values that pass the gates.")

    def _iter_tasks(self) -> Iterator[Task[tuple[Partition, ScanRequest | None]]]:
        source, counter, is_start_known = self._reader.source, RowCounter(), True
        for partition in source.iter_partitions():
            if self._residence is Residence.NONE:
                # Hashing a file while it is decoded lets both share one read through the page cache.
                source.start_hashing(partition.file_index)
            request = self._make_request() if is_start_known else None
            yield (partition, request), (counter.locate_partition(partition), request)
            is_start_known &= partition.row_count is not None
            counter.row_count += partition.row_count or 0

    def _make_request(self) -> ScanRequest:
        return ScanRequest(self._residence, [reservoir.bounds for reservoir in self.reservoirs.values()])

    def _locate_chunks(
        self, partition: Partition, decoded: list[Chunk] | InvalidPartition
    ) -> Iterator[Chunk]:
        """Set the start of chunks that were decoded before their partition's start was known."""
        if isinstance(decoded, InvalidPartition):
            # Decoding it here raises the error with the correct row, unless it occurs only on a worker.
            list(self._reader.read(partition, self._backend))
            raise decoded.error
        start = partition.start
        for chunk in decoded:
            yield self._reader.apply_exclusion(replace(chunk, start=start))
            start += chunk.row_count

    def _add_chunk(self, scanned_chunk: ScannedChunk, request: ScanRequest) -> None:
        sample_ids = self.samples.register_samples(scanned_chunk.sample_names)
        self.totals.add(sample_ids, scanned_chunk.counts)
        merge_design_values(self.design_values, scanned_chunk.design_values)
        self.has_positions = scanned_chunk.has_positions
        if (chunk := scanned_chunk.chunk) is None:
            for bounds, candidates in zip(request.bounds, scanned_chunk.candidates, strict=True):
                if reservoir := self.reservoirs.get(bounds.plan):
                    reservoir.add(candidates, sample_ids)
            self._prune_reservoirs()
        elif self._residence is Residence.NONE:  # requested before the input exceeded the budget
            self._add_candidates(chunk)
        else:
            self.resident_chunks.append(chunk)
            self._resident_size = InputSize(
                value_bytes=self._resident_size.value_bytes + chunk.values.nbytes,
                other_bytes=self._resident_size.other_bytes
                + chunk.metadata.nbytes
                + chunk.sample_indices.nbytes,
            )
            self.evict_if_over_budget()

    def evict_if_over_budget(self) -> None:
        """If the resident input exceeds the budget, evict it and retain only its candidates."""
        if self._residence is Residence.NONE or self._budget.has_capacity(
            self._resident_size, self._residence
        ):
            return
        self._residence = Residence.NONE
        self._open_reservoirs()
        for reservoir in self.reservoirs.values():
            reservoir.prune(self.totals.counts, self.samples.names)
        self.resident_chunks.reverse()
        while self.resident_chunks:
            self._add_candidates(self.resident_chunks.pop())

    def take_reservoir(self, plan: SubsamplePlan) -> Reservoir | None:
        """Remove and return the reservoir of `plan`, if it has one, and unregister the plan."""
        self._plans = [other_plan for other_plan in self._plans if other_plan != plan]
        return self.reservoirs.pop(plan, None)

    def _open_reservoirs(self) -> None:
        self.reservoirs = {plan: Reservoir(self._backend, plan) for plan in self._plans}

    def _add_candidates(self, chunk: Chunk) -> None:
        sample_ids = self.samples.register_samples(chunk.sample_names)
        for plan, reservoir in self.reservoirs.items():
            population = plan.get_population(self.totals.counts)[sample_ids]
            probabilities = reservoir.bounds.get_bounds(chunk.sample_names, population)
            reservoir.add(select_candidates(self._backend, chunk, plan, probabilities), sample_ids)
        self._prune_reservoirs()

    def _prune_reservoirs(self) -> None:
        for plan, reservoir in list(self.reservoirs.items()):
            if reservoir.needs_pruning:
                reservoir.prune(self.totals.counts, self.samples.names)
                # Such a job is rejected once the cells are counted, when its minimum limit is known.
                if plan.has_values and self._budget.exceeds_limit(reservoir.row_count):
                    del self.reservoirs[plan]
