"""The tasks that a thread or a Dask worker runs on one partition, in the first and in later passes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.protocol import Backend, TaskFactory
from conclave_gpu.core.errors import InputError
from conclave_gpu.io.sample_design import DesignValues
from conclave_gpu.io.source import CellSource, Chunk, Partition
from conclave_gpu.streaming.counts import ChunkCounts, count_chunk
from conclave_gpu.streaming.memory_budget import Residence
from conclave_gpu.streaming.subsampling import ProbabilityBounds, Subsample, select_candidates

type ChunksWithSampleIds = Iterator[tuple[Chunk, np.ndarray]]
"""Each chunk, and the cohort's ids of its samples."""


class ResidentChunks(tuple[Chunk, ...]):
    """The locator of a partition that is resident since the first pass."""


@dataclass(frozen=True)
class ChunkReader:
    """A source, and an additional set of cells to exclude. It can be pickled."""

    source: CellSource
    excluded_bits: np.ndarray | None = None
    """A bit per cell of the cohort, as from `np.packbits`."""

    def read(self, partition: Partition, backend: Backend) -> Iterator[Chunk]:
        if isinstance(partition.locator, ResidentChunks):
            return iter(partition.locator)
        return map(self.apply_exclusion, self.source.read_partition(partition, backend))

    def apply_exclusion(self, chunk: Chunk) -> Chunk:
        if self.excluded_bits is None:
            return chunk
        first_byte, first_bit = divmod(chunk.start, 8)
        bits = np.unpackbits(self.excluded_bits[first_byte:], count=first_bit + chunk.row_count)
        is_excluded = bits[first_bit:].view(np.bool_)
        return replace(
            chunk, is_excluded=is_excluded if chunk.is_excluded is None else is_excluded | chunk.is_excluded
        )


class ScanRequest(NamedTuple):
    """The results that the first pass requests from a partition besides its counts."""

    residence: Residence
    bounds: Sequence[ProbabilityBounds]


class ScannedChunk(NamedTuple):
    row_count: int
    sample_names: Sequence[str]
    has_positions: bool
    counts: ChunkCounts
    candidates: list[Subsample]  # one for each of the request's bounds
    chunk: Chunk | None  # if it is to stay resident
    design_values: DesignValues


class InvalidPartition(NamedTuple):
    """An error that may report an incorrect row, because the partition's start was not known."""

    error: InputError


def scan_chunks(backend: Backend, chunks: Iterator[Chunk], request: ScanRequest) -> list[ScannedChunk]:
    """Count consecutive chunks, and select their candidates or retain all their cells."""
    results = []
    populations = [Counter[str]() for _ in request.bounds]
    for chunk in chunks:
        counts, names = count_chunk(backend, chunk), chunk.sample_names
        candidates = []
        for bounds, population in zip(request.bounds, populations, strict=True):
            sizes = bounds.plan.get_population(counts.sample_counts)
            population.update(dict(zip(names, sizes.tolist(), strict=True)))
            probabilities = bounds.get_bounds(names, np.array([population[name] for name in names]))
            candidates.append(select_candidates(backend, chunk, bounds.plan, probabilities))
        if request.residence is Residence.DEVICE:
            chunk = replace(chunk, values=backend.upload(chunk.values))
        resident_chunk = None if request.residence is Residence.NONE else chunk
        results.append(
            ScannedChunk(
                chunk.row_count,
                names,
                chunk.has_positions,
                counts,
                candidates,
                resident_chunk,
                chunk.design_values,
            )
        )
    return results


def prepare_scan(reader: ChunkReader, backend: Backend) -> Callable[..., Any]:
    """Return the first pass's function of a partition and a `ScanRequest`.

    Random values and exclusions depend on a cell's row. If that is not yet known, the request is None,
    and the chunks are only decoded.
    """

    def scan_partition(partition: Partition, request: ScanRequest | None) -> list[Any] | InvalidPartition:
        if request is not None:
            return scan_chunks(backend, reader.read(partition, backend), request)
        try:
            return list(reader.source.read_partition(partition, backend))
        except InputError as error:
            return InvalidPartition(error)

    return scan_partition


def prepare_partition_task(
    reader: ChunkReader, ids_by_name: Mapping[str, int], prepare: TaskFactory, backend: Backend
) -> Callable[..., Any]:
    """Return a function that decodes a partition and passes its chunks to `prepare(backend)`."""
    process_chunks = prepare(backend)

    def get_sample_ids(chunk: Chunk) -> np.ndarray:
        return np.array([ids_by_name[name] for name in chunk.sample_names], np.int32)

    def process_partition(partition: Partition, *arguments: Any) -> Any:
        chunks = ((chunk, get_sample_ids(chunk)) for chunk in reader.read(partition, backend))
        return process_chunks(chunks, *arguments)

    return process_partition
