"""The task of a thread or a Dask worker in FlowSOM's second pass: map, count and encode one partition."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from conclave_gpu.algorithms.labels import compute_contingency_table, group_indices_by_label
from conclave_gpu.algorithms.medians import LevelMedians, compute_level_medians
from conclave_gpu.algorithms.som.flowsom import FlowSomModel
from conclave_gpu.algorithms.som.outliers import find_distance_outliers
from conclave_gpu.backends import is_on_device
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.io.arrays import from_numpy, make_string_column
from conclave_gpu.io.source import Chunk
from conclave_gpu.io.writers.parquet_parts import encode_part
from conclave_gpu.streaming.counts import get_namespace, take_rows
from conclave_gpu.streaming.partition_tasks import ChunksWithSampleIds

MAPPING_STATUSES = ("mapped", "excluded", "missing")
MAPPED, EXCLUDED, MISSING = range(3)
MEDIAN_CELLS = 5_000_000
"""A larger sample's medians come from a random subsample of about this many cells, to bound the memory."""


class NodeAssignment(NamedTuple):
    """The results of a chunk's cells, on the host. An unmapped cell has node -1 and a NaN distance."""

    nodes: np.ndarray
    distances: np.ndarray
    outliers: np.ndarray
    outcomes: np.ndarray  # int8 indices into OUTCOMES


class NodeCounts(NamedTuple):
    """A chunk's cell counts by sample."""

    sample_ids: np.ndarray
    outcomes: np.ndarray  # (samples, outcomes)
    cells: np.ndarray  # (samples, nodes)
    outliers: np.ndarray  # (samples, nodes)


class MappedCells(NamedTuple):
    """A subset of one sample's cells."""

    values: Array
    nodes: np.ndarray


class MappedPartition(NamedTuple):
    encoded_chunks: list[pa.Buffer]
    counts: list[NodeCounts]
    medians: dict[int, LevelMedians]
    """By sample id, for the samples that are entirely in this partition."""
    partial_samples: dict[int, list[MappedCells]]
    """The cells that the medians of the other samples need."""


@dataclass(frozen=True)
class MappingJob:
    """The arguments that all partitions have in common. It can be pickled."""

    model: FlowSomModel
    sample_sizes: np.ndarray
    usable_counts: np.ndarray
    has_missing_values: bool
    encodes_parquet: bool

    def create_task(self, backend: Backend) -> Callable[[ChunksWithSampleIds], MappedPartition]:
        return partial(self._map_partition, backend)

    def _map_partition(self, backend: Backend, chunks: ChunksWithSampleIds) -> MappedPartition:
        result = MappedPartition([], [], {}, defaultdict(list))
        cell_counts: dict[int, int] = defaultdict(int)
        for chunk, sample_ids in chunks:
            assignment = assign_nodes(backend, self.model, chunk, check_missing=self.has_missing_values)
            result.counts.append(counts := self._count_nodes(chunk, sample_ids, assignment))
            if self.encodes_parquet:
                result.encoded_chunks.append(self._encode_chunk(chunk, assignment))
            sizes = counts.outcomes.sum(axis=1).tolist()
            groups = self._group_cells(backend, chunk, sample_ids, assignment)
            for sample_id, size, cells in zip(sample_ids.tolist(), sizes, groups, strict=True):
                result.partial_samples[sample_id].append(cells)
                cell_counts[sample_id] += size
                if cell_counts[sample_id] == self.sample_sizes[sample_id]:
                    parts = result.partial_samples.pop(sample_id)
                    result.medians[sample_id] = compute_sample_medians(
                        backend, self.model.metaclusters, parts
                    )
        return result

    def _count_nodes(self, chunk: Chunk, sample_ids: np.ndarray, assignment: NodeAssignment) -> NodeCounts:
        samples, nodes, outliers = chunk.sample_indices, assignment.nodes, assignment.outliers
        sample_count, node_count = len(sample_ids), len(self.model.metaclusters)
        return NodeCounts(
            sample_ids=sample_ids,
            outcomes=compute_contingency_table(
                samples, assignment.outcomes, (sample_count, len(MAPPING_STATUSES))
            ),
            cells=compute_contingency_table(samples, nodes + 1, (sample_count, node_count + 1))[:, 1:],
            outliers=compute_contingency_table(
                samples[outliers], nodes[outliers], (sample_count, node_count)
            ),
        )

    def _group_cells(
        self, backend: Backend, chunk: Chunk, sample_ids: np.ndarray, assignment: NodeAssignment
    ) -> list[MappedCells]:
        """Return the cells that count toward each sample's medians."""
        is_retained, usable_counts = assignment.outcomes == MAPPED, self.usable_counts[sample_ids]
        if usable_counts.max() > MEDIAN_CELLS:
            random_values = generate_uniform(
                derive_rng_key(self.model.som.seed, "medians"), chunk.row_count, chunk.start
            )
            is_retained &= random_values * usable_counts[chunk.sample_indices] < MEDIAN_CELLS
        retained_rows = np.flatnonzero(is_retained)
        if len(sample_ids) == 1:
            groups = [retained_rows]
        else:
            groups = [
                retained_rows[indices]
                for indices in group_indices_by_label(chunk.sample_indices[retained_rows], len(sample_ids))
            ]
        return [
            MappedCells(take_rows(backend, chunk.values, rows), assignment.nodes[rows]) for rows in groups
        ]

    def _encode_chunk(self, chunk: Chunk, assignment: NodeAssignment) -> pa.Buffer:
        metaclusters = np.append(self.model.metaclusters, np.int32(-1))
        results = {
            "node": from_numpy(assignment.nodes),
            "metacluster": from_numpy(metaclusters[assignment.nodes]),
            "distance": from_numpy(assignment.distances),
            "outlier": from_numpy(assignment.outliers.view(np.uint8)).cast(pa.bool_()),
            "outcome": pa.DictionaryArray.from_arrays(
                from_numpy(assignment.outcomes), make_string_column(MAPPING_STATUSES)
            ),
        }
        return encode_part(chunk.make_table(results, collision_format="{}_input"), keep_categories=True)


def find_complete_rows(backend: Backend, values: Array) -> np.ndarray:
    """Return a mask of the cells that have every marker."""
    return ~backend.to_host(get_namespace(backend, values).isnan(values).any(axis=1))


def assign_nodes(
    backend: Backend, model: FlowSomModel, chunk: Chunk, *, check_missing: bool
) -> NodeAssignment:
    """Map the cells that can be mapped, and test them for outliers. Their values are uploaded once."""
    row_count = chunk.row_count
    outcomes = np.full(row_count, MAPPED, np.int8)
    if check_missing:
        outcomes[~find_complete_rows(backend, chunk.values)] = MISSING
    if chunk.is_excluded is not None:
        outcomes[chunk.is_excluded] = EXCLUDED
    assignment = NodeAssignment(
        nodes=np.full(row_count, -1, np.int32),
        distances=np.full(row_count, np.nan, np.float32),
        outliers=np.zeros(row_count, np.bool_),
        outcomes=outcomes,
    )
    if len(indices := np.flatnonzero(outcomes == MAPPED)):
        nearest_nodes = model.som.assign_nodes(
            backend, backend.upload(take_rows(backend, chunk.values, indices))
        )
        rows = slice(None) if len(indices) == row_count else indices
        assignment.nodes[rows], assignment.distances[rows] = map(backend.to_host, nearest_nodes)
        assignment.outliers[rows] = backend.to_host(
            find_distance_outliers(backend, model.profile, *nearest_nodes)
        )
    return assignment


def compute_sample_medians(
    backend: Backend, metaclusters: np.ndarray, parts: list[MappedCells], *, threads: ThreadPool | None = None
) -> LevelMedians:
    """Return a sample's medians by node and metacluster, computed where its values are. Empties `parts`."""
    nodes = np.concatenate([part.nodes for part in parts])
    if len(parts) == 1:
        values = parts.pop().values
    elif all(is_on_device(part.values) for part in parts):
        values = backend.xp.concatenate([part.values for part in parts])
        backend.synchronize()  # the parts' memory returns to other streams, which may reuse it at once
        parts.clear()
    else:
        # Each part is released once it is copied, so a large sample is never stored twice.
        values, stop = np.empty((len(nodes), parts[0].values.shape[1]), np.float32), len(nodes)
        while parts:
            part = parts.pop()
            values[stop - len(part.nodes) : stop] = backend.to_host(part.values)
            stop -= len(part.nodes)
    return compute_level_medians(backend, values, nodes, metaclusters, threads=threads)
