"""FlowSOM's passes over a cohort: its training cells, and counts, percentages and medians per sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from conclave_gpu.algorithms.medians import LevelMedians
from conclave_gpu.algorithms.som.flowsom import FlowSomModel
from conclave_gpu.backends.protocol import Array
from conclave_gpu.backends.tasks import Task, map_local_tasks
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log, report_progress
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.flowsom.mapping_task import (
    MAPPED,
    MAPPING_STATUSES,
    MEDIAN_CELLS,
    MappedCells,
    MappingJob,
    compute_sample_medians,
    find_complete_rows,
)
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.subsampling import ALL_CELLS, SubsamplePlan


def plan_training_cells(max_cell_count: int | None, seed: int) -> SubsamplePlan:
    return SubsamplePlan(derive_rng_key(seed, "som cells"), max_cell_count or ALL_CELLS, is_balanced=False)


def select_complete_cells(cohort: Cohort, plan: SubsamplePlan) -> Array:
    """Return the values of those cells of `plan` that have every marker."""
    backend, values = cohort.backend, cohort.subsample_cells(plan).values
    if not (missing_counts := cohort.counts.missing.sum(axis=0)).any():
        return values
    description = (
        f"{cohort.source.markers[missing_counts.argmax()]!r} is missing in {missing_counts.max():,} cells"
    )
    if not (is_complete := find_complete_rows(backend, values)).any():
        raise InputError(f"No cell has every marker: {description}. Omit such markers from --markers.")
    log.warning(
        "Cells with a missing marker are not mapped: %s. To map them, omit it from --markers.", description
    )
    return values[backend.asarray(np.flatnonzero(is_complete))]


def compute_percentages(counts: np.ndarray, totals: Any) -> np.ndarray:
    """Return `100 * counts / totals` as float32, which prints with few digits; NaN where a total is zero."""
    return (100 * counts / np.where(totals > 0, totals, np.nan)).astype(np.float32)


def make_median_columns(markers: list[str], medians: np.ndarray) -> dict[str, np.ndarray]:
    """Return a table column for each marker of `medians` (rows, markers)."""
    return {f"median_{marker}": column for marker, column in zip(markers, medians.T, strict=True)}


def reserve_median_memory(cohort: Cohort) -> None:
    """Reserve memory for the peak number of cells buffered for medians, which grows if samples interleave."""
    sizes, (first_chunks, last_chunks) = np.minimum(cohort.counts.usable, MEDIAN_CELLS), cohort.chunk_spans.T
    size_deltas = np.zeros(last_chunks.max() + 2, np.int64)
    np.add.at(size_deltas, first_chunks, sizes)
    np.subtract.at(size_deltas, last_chunks + 1, sizes)
    cohort.budget.plan_map(
        buffered_cell_count=int(size_deltas.cumsum().max()), max_sample_size=int(sizes.max())
    )


class MappingPass:
    """The second pass of FlowSOM. Call `run`, then read the totals."""

    def __init__(self, cohort: Cohort, model: FlowSomModel) -> None:
        self._cohort, self._model = cohort, model
        sample_count, node_count = len(cohort.sample_names), len(model.metaclusters)
        self.status_counts = np.zeros((sample_count, len(MAPPING_STATUSES)), np.int64)
        self.counts, self.outliers = np.zeros((2, sample_count, node_count), np.int64)
        self._groups = {"node": np.arange(node_count), "metacluster": model.metaclusters}
        self._medians = {
            level: np.full((sample_count, groups.max() + 1, len(cohort.source.markers)), np.nan, np.float32)
            for level, groups in self._groups.items()
        }

    def run(self, append_cells: Callable[[pa.Buffer], None] | None = None) -> None:
        """Map every cell. `append_cells` gets the encoded rows of cells.parquet, in input order."""
        backend, thread_count = self._cohort.backend, self._cohort.budget.get_median_thread_count()
        # A sample that spans partitions has its medians computed here, by all threads if it is large.
        threads = backend.threads if thread_count < backend.threads.count else None
        compute_medians = partial(compute_sample_medians, backend, self._model.metaclusters, threads=threads)
        tasks = self._iter_median_tasks(append_cells)
        for sample_id, medians in map_local_tasks(
            backend, lambda _: compute_medians, tasks, thread_count=thread_count
        ):
            self._store_medians(sample_id, medians)

    def _iter_median_tasks(self, append_cells: Callable[[pa.Buffer], None] | None) -> Iterator[Task[int]]:
        counts = self._cohort.counts
        job = MappingJob(
            model=self._model,
            sample_sizes=counts.cells,
            usable_counts=counts.usable,
            has_missing_values=bool(counts.missing.any() or (counts.usable < counts.cells).any()),
            encodes_parquet=append_cells is not None,
        )
        buffered_cells: dict[int, list[MappedCells]] = defaultdict(list)
        mapped_count, cell_count = 0, int(counts.cells.sum())
        for partition in self._cohort.map_partitions(job.create_task):
            if append_cells:
                for encoded_chunk in partition.encoded_chunks:
                    append_cells(encoded_chunk)
            for chunk in partition.counts:
                self.status_counts[chunk.sample_ids] += chunk.outcomes
                self.counts[chunk.sample_ids] += chunk.cells
                self.outliers[chunk.sample_ids] += chunk.outliers
                mapped_count += int(chunk.outcomes.sum())
            for sample_id, medians in partition.medians.items():
                self._store_medians(sample_id, medians)
            for sample_id, parts in partition.partial_samples.items():
                buffered_cells[sample_id] += parts
                if self.status_counts[sample_id].sum() == counts.cells[sample_id]:
                    yield sample_id, (buffered_cells.pop(sample_id),)
            report_progress("Mapping", mapped_count, cell_count)

    def _store_medians(self, sample_id: int, medians: LevelMedians) -> None:
        self._medians["node"][sample_id] = medians.node
        self._medians["metacluster"][sample_id] = medians.metacluster

    def build_tables(self) -> dict[str, dict[str, Any]]:
        """Return the columns of each table, by its name. Percentages are of a sample's mapped cells."""
        names, mapped_counts = self._cohort.sample_names, self.status_counts[:, MAPPED]
        samples = {
            "sample": names,
            "n_cells": self.status_counts.sum(axis=1),
            **{
                f"n_{outcome}": self.status_counts[:, index] for index, outcome in enumerate(MAPPING_STATUSES)
            },
            "n_outliers": self.outliers.sum(axis=1),
            "outlier_pct": compute_percentages(self.outliers.sum(axis=1), mapped_counts),
        }
        tables = {"samples": samples}
        for level, groups in self._groups.items():
            n_groups = groups.max() + 1
            counts = np.zeros((n_groups, len(names)), np.int64)
            np.add.at(counts, groups, self.counts.T)
            for statistic, values in (
                ("counts", counts),
                ("percentages", compute_percentages(counts, mapped_counts)),
            ):
                columns = {f"{level}_{group}": column for group, column in enumerate(values)}
                tables[f"{level}_{statistic}"] = {"sample": names, **columns}
            tables[f"{level}_medians"] = {
                "sample": [name for name in names for _ in range(n_groups)],
                level: np.tile(np.arange(n_groups), len(names)),
                "n_cells": counts.T.ravel(),
                **make_median_columns(
                    self._cohort.source.markers, self._medians[level].reshape(counts.size, -1)
                ),
            }
        return tables
