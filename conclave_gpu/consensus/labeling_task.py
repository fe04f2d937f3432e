"""The second pass's task for a thread or a Dask worker: classify, sum and encode one partition."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.labeler import SKIPPED, CellBatch, CellLabels
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus.cell_classifier import CellClassifier
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.qc.region_cells import (
    RegionCandidateBuffer,
    RegionCandidates,
    select_region_candidates,
)
from conclave_gpu.consensus.qc.scores import SampleSums, merge_sample_sums
from conclave_gpu.consensus.qc.tiles import TileIndex, TileStatistics, index_tiles, merge_tiles
from conclave_gpu.consensus.stages.classify import FLAG_NAMES
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.core.cell_types import EXCLUDED
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column, to_numpy
from conclave_gpu.io.source import Chunk
from conclave_gpu.io.writers.parquet_parts import encode_part
from conclave_gpu.streaming.partition_tasks import ChunksWithSampleIds

_MAX_MERGED_TILES = 1 << 18
"""Merging a partition's tiles reduces the main process's work, but makes several copies of them."""


@dataclass(frozen=True)
class LabelingJob:
    """The picklable parameters that all partitions have in common."""

    model: Model
    normalizer: Normalizer
    value_scales: np.ndarray | None
    """As in `CellBatch`."""
    encodes_parquet: bool
    """Whether to encode each chunk as Parquet and select region candidates, as a run directory requires."""
    copies_region_values: bool
    """False if the input is resident, as the few values that are needed can then be read later."""

    def create_partition_labeler(self, backend: Backend) -> "PartitionLabeler":
        return PartitionLabeler(self, backend)


class LabeledChunk(NamedTuple):
    rows: range
    labels: CellLabels
    is_new: bool
    """False if the labels came from a checkpoint."""
    cells: pa.Table | pa.Buffer
    """The chunk's rows of cells.parquet, encoded if `LabelingJob.encodes_parquet` is set."""


class LabeledPartition(NamedTuple):
    chunks: list[LabeledChunk]
    sums: SampleSums
    tiles: list[TileStatistics]
    region_candidates: list[RegionCandidates]


class PartitionLabeler:
    def __init__(self, job: LabelingJob, backend: Backend) -> None:
        self._job, self._backend = job, backend
        self._classifier = CellClassifier(backend, job.model, job.normalizer)

    def __call__(
        self, chunks: ChunksWithSampleIds, stored_labels: list[CellLabels | None], max_region_priority: float
    ) -> LabeledPartition:
        """Label `chunks`. A chunk with checkpointed labels in `stored_labels` is not classified again."""
        job, labeled_chunks, tile_parts = self._job, [], []
        region_candidates = RegionCandidateBuffer(max_region_priority)
        partition_sums = None
        for (chunk, sample_ids), labels in zip(chunks, stored_labels, strict=True):
            tiles = _index_tiles(chunk, sample_ids)
            batch, is_new = self._make_batch(chunk, sample_ids, tiles), labels is None
            if labels is None:
                labels, sums = self._classifier.label_batch(batch)
            else:
                sums = self._classifier.compute_sums(batch, labels)
            partition_sums = merge_sample_sums(partition_sums, SampleSums(sample_ids, sums))
            if tiles:
                tile_parts.append(
                    TileStatistics.from_sums(tiles.coordinates, sums.tile_counts, sums.tile_confidence_units)
                )
            if tiles and job.encodes_parquet:
                region_candidates.add(
                    select_region_candidates(
                        self._backend,
                        labels,
                        tiles,
                        start=chunk.start,
                        values=chunk.values if job.copies_region_values else None,
                        max_priority=region_candidates.max_priority,
                    )
                )
            table = self._make_table(chunk, labels)
            labeled_chunks.append(
                LabeledChunk(
                    rows=range(chunk.start, chunk.start + chunk.row_count),
                    labels=labels,
                    is_new=is_new,
                    cells=encode_part(table, keep_categories=False) if job.encodes_parquet else table,
                )
            )
        assert partition_sums is not None
        if 0 < sum(len(part.coordinates) for part in tile_parts) <= _MAX_MERGED_TILES:
            tile_parts = [merge_tiles(tile_parts)]
        return LabeledPartition(labeled_chunks, partition_sums, tile_parts, region_candidates.parts)

    def _make_batch(self, chunk: Chunk, sample_ids: np.ndarray, tiles: TileIndex | None) -> CellBatch:
        sample_indices = chunk.sample_indices
        if chunk.is_excluded is not None:
            sample_indices = np.where(chunk.is_excluded, np.int32(SKIPPED), sample_indices)
        return CellBatch(
            values=chunk.values,
            sample_ids=sample_ids,
            sample_indices=sample_indices,
            tile_indices=tiles.indices if tiles else None,
            tile_count=len(tiles.coordinates) if tiles else 0,
            value_scales=self._job.value_scales,
        )

    def _make_table(self, chunk: Chunk, labels: CellLabels) -> pa.Table:
        model = self._job.model
        type_names = [*model.vocabulary.types, EXCLUDED]
        consensus, *method_columns = (make_dictionary_column(codes, type_names) for codes in labels.types)
        columns = {
            "cell_type": consensus,
            "confidence": from_numpy(labels.confidence),
            "neighbour_share": from_numpy(labels.neighbour_share),
            **{
                f"{method}_type": types
                for method, types in zip(model.settings.methods, method_columns, strict=True)
            },
            "flag": make_dictionary_column(labels.flags, FLAG_NAMES),
        }
        return chunk.make_table(columns, collision_format="input_{}")


def _index_tiles(chunk: Chunk, sample_ids: np.ndarray) -> TileIndex | None:
    if not chunk.has_positions:
        return None
    x, y = (to_numpy(chunk.metadata[axis]) for axis in "xy")
    return index_tiles(sample_ids.take(chunk.sample_indices), x, y)
