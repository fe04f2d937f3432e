"""The second pass: label every cell of a cohort, and accumulate the sums for the quality tables."""

from collections.abc import Callable, Generator

import numpy as np

from conclave_gpu.backends.labeler import CellLabels
from conclave_gpu.consensus.labeling_task import LabeledChunk, LabelingJob
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.qc.region_cells import RegionCandidateBuffer
from conclave_gpu.consensus.qc.scores import MarkerSums, QualityScores
from conclave_gpu.consensus.qc.tile_aggregation import TileAggregator
from conclave_gpu.consensus.qc.tiles import TileStatistics
from conclave_gpu.consensus.stages.normalize import OFFSET, SCALE, Normalizer
from conclave_gpu.core.progress import report_progress
from conclave_gpu.results.checkpoints import Checkpoints
from conclave_gpu.streaming.cohort import Cohort

MAX_PROFILED_CELLS = 20_000
MAX_MARKER_SUMS = 1 << 21
"""Beyond this many combinations of sample, type and marker, no means are computed."""
_CLIPPING_FACTOR = 100_000


class LabelingPass:
    """Exhaust `label_chunks`, then read the sums. `normalizer` must be fitted or transferred to `cohort`."""

    def __init__(
        self, cohort: Cohort, model: Model, normalizer: Normalizer, checkpoints: Checkpoints | None = None
    ) -> None:
        self.cohort, self.model, self.normalizer, self._checkpoints = cohort, model, normalizer, checkpoints
        cohort.reserve_memory(MAX_PROFILED_CELLS)
        sample_count, type_count = len(cohort.sample_names), len(model.vocabulary.types)
        self.scores = QualityScores(sample_count, type_count, len(model.settings.methods))
        self.marker_sums = None
        if sample_count * type_count * len(cohort.max_magnitudes) <= MAX_MARKER_SUMS:
            max_magnitudes = np.minimum(cohort.max_magnitudes, _compute_clipping_magnitudes(model))
            self.marker_sums = MarkerSums(sample_count, type_count, max_magnitudes)
        marker_count = len(cohort.max_magnitudes) if self.marker_sums else 0
        sums_per_sample = type_count * (2 + len(model.settings.methods) + 2 * marker_count)
        cohort.budget.plan_sums(cohort.max_partition_samples * sums_per_sample)
        self.region_candidates = RegionCandidateBuffer()
        self.regions: TileStatistics | None = None
        """Every region, if the cells have positions."""

    def label_chunks(
        self, *, write_tiles: Callable[[TileStatistics], None], encode_parquet: bool
    ) -> Generator[LabeledChunk]:
        """Yield the chunks in input order. `write_tiles` receives all tiles in order, in batches."""
        cohort, checkpoints = self.cohort, self._checkpoints
        job = LabelingJob(
            model=self.model,
            normalizer=self.normalizer,
            value_scales=self.marker_sums.scales if self.marker_sums else None,
            encodes_parquet=encode_parquet,
            copies_region_values=not cohort.is_resident,
        )
        tile_aggregator = TileAggregator(checkpoints.output_directory if checkpoints else None, write_tiles)
        # Entry i is the last chunk with any of the samples 0 to i.
        last_chunk_indices = np.maximum.accumulate(cohort.chunk_spans[:, 1])
        cell_count, chunk_count = int(cohort.counts.cells.sum()), 0
        for partition in cohort.map_partitions(job.create_partition_labeler, self._get_task_arguments):
            for chunk in partition.chunks:
                if checkpoints and chunk.is_new:
                    checkpoints.store_group(_get_checkpoint_name(chunk.rows), _pack_labels(chunk.labels))
                report_progress("classify", chunk.rows.stop, cell_count + 1)
                yield chunk
            self.scores.add(*partition.sums)
            if self.marker_sums:
                self.marker_sums.add(*partition.sums)
            # Samples that end in this partition are closed only by its last tiles.
            previous_chunk_count, chunk_count = chunk_count, chunk_count + len(partition.chunks)
            for tiles in partition.tiles:
                complete_chunk_count = chunk_count if tiles is partition.tiles[-1] else previous_chunk_count
                closed_sample_count = int(np.searchsorted(last_chunk_indices, complete_chunk_count))
                tile_aggregator.add(tiles, closed_sample_count=closed_sample_count)
            for candidates in partition.region_candidates:
                self.region_candidates.add(candidates)
        if cohort.has_positions:
            self.regions = tile_aggregator.finish()

    def _get_task_arguments(self, chunk_rows: list[range]) -> tuple[list[CellLabels | None], float]:
        return list(map(self._load_labels, chunk_rows)), self.region_candidates.max_priority

    def _load_labels(self, rows: range) -> CellLabels | None:
        arrays = self._checkpoints.load_group(_get_checkpoint_name(rows)) if self._checkpoints else {}
        return _unpack_labels(arrays) if arrays else None


def _compute_clipping_magnitudes(model: Model) -> np.ndarray:
    """Return the magnitude at which each marker is clipped for its means.

    Sums have 30 bits below the maximum, so one corrupt value would otherwise round all others to zero.
    """
    parameters = model.normalizer.pooled_parameters.astype(np.float64)
    deviations = np.maximum(1, np.quantile(np.abs(model.template.values), 0.99, axis=0))
    return _CLIPPING_FACTOR * (np.abs(parameters[OFFSET]) + parameters[SCALE] * deviations)


def _pack_labels(labels: CellLabels) -> dict[str, np.ndarray]:
    """Return `labels` under explicit keys, so that renaming a field cannot change a checkpoint."""
    return {
        "types": labels.types,
        "confidence": labels.confidence,
        "neighbour_share": labels.neighbour_share,
        "flags": labels.flags,
    }


def _unpack_labels(arrays: dict[str, np.ndarray]) -> CellLabels:
    return CellLabels(
        types=arrays["types"],
        confidence=arrays["confidence"],
        neighbour_share=arrays["neighbour_share"],
        flags=arrays["flags"],
    )


def _get_checkpoint_name(rows: range) -> str:
    return f"{rows.start}+{len(rows)}"
