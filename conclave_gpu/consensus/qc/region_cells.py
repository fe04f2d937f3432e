"""The least confident cells of a cohort, collected in the second pass to explain the flagged regions.

Regions can be flagged only once every cell is labelled. Retaining these cells avoids a third input pass.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.backends.cpu.grouping import group_coordinates
from conclave_gpu.backends.labeler import CONFIDENCE_UNITS, SKIPPED, CellLabels, Flag
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.qc.tiles import REGION_TILES, TileIndex, TileStatistics
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.core.rng import derive_rng_key, generate_uniform_for_step
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.counts import take_rows

NEIGHBOR_COUNT_DTYPE = np.dtype(
    [("region_index", np.int64), ("label_column", np.int64), ("type_code", np.int64), ("count", np.int64)]
)
"""`label_column` indexes the template's labels: the consensus, then each method."""
MAX_CANDIDATES = 100_000
_MAX_REGIONS = 500
_MAX_CELLS_PER_REGION = 200
_RNG_KEY = derive_rng_key(0, "regions")


class RegionCandidates(NamedTuple):
    """Cells in input order."""

    rows: np.ndarray
    priorities: np.ndarray  # the confidence, with ties broken at random; the lowest are retained
    regions: np.ndarray  # int64 (cells, 3): sample id, x index, y index
    values: np.ndarray | None

    def take(self, indices: np.ndarray) -> "RegionCandidates":
        return RegionCandidates._make(None if array is None else array[indices] for array in self)


def select_region_candidates(
    backend: Backend,
    labels: CellLabels,
    tiles: TileIndex,
    *,
    start: int,
    values: Array | None,
    max_priority: float,
) -> RegionCandidates:
    """Return a chunk's analysed cells that have a position and a priority up to `max_priority`."""
    indices = np.flatnonzero(labels.confidence <= np.float64(max_priority))
    random_values = generate_uniform_for_step(_RNG_KEY, (indices + start).view(np.uint64))
    priorities = labels.confidence[indices] + random_values / CONFIDENCE_UNITS
    is_eligible = (labels.flags[indices] < Flag.NO_VALUES) & (tiles.indices[indices] != SKIPPED)
    is_selected = is_eligible & (priorities <= max_priority)
    indices = indices[is_selected]
    return RegionCandidates(
        rows=indices + start,
        priorities=priorities[is_selected],
        regions=tiles.coordinates[tiles.indices[indices]] // [1, REGION_TILES, REGION_TILES],
        values=None if values is None else backend.to_host(take_rows(backend, values, indices)),
    )


class RegionCandidateBuffer:
    """The `MAX_CANDIDATES` cells of lowest priority, independently of the chunk size."""

    def __init__(self, max_priority: float = np.inf) -> None:
        self.max_priority = max_priority
        self.parts: list[RegionCandidates] = []
        self._row_count = 0

    def add(self, candidates: RegionCandidates) -> None:
        self.parts.append(candidates)
        self._row_count += len(candidates.rows)
        if self._row_count > 1.5 * MAX_CANDIDATES:
            self._prune_candidates()

    def _prune_candidates(self) -> RegionCandidates:
        priorities = np.concatenate([part.priorities for part in self.parts])
        if len(priorities) > MAX_CANDIDATES:
            cutoff = float(np.partition(priorities, MAX_CANDIDATES - 1)[MAX_CANDIDATES - 1])
            self.max_priority = min(self.max_priority, cutoff)
        parts = [part.take(np.flatnonzero(part.priorities <= self.max_priority)) for part in self.parts]
        fields = zip(*parts, strict=True)
        merged = RegionCandidates._make(
            None if field[0] is None else np.concatenate(field) for field in fields
        )
        self.parts, self._row_count = [merged], len(merged.rows)
        return merged

    def count_neighbor_types(
        self, regions: TileStatistics, cohort: Cohort, model: Model, normalizer: Normalizer
    ) -> np.ndarray:
        """Count the types of the template cells nearest to the cells of the least confident `regions`.

        Return sorted records of `NEIGHBOR_COUNT_DTYPE`: the data of the paper's Figure 4j.
        """
        backend = cohort.backend
        cells, region_indices = self._sample_region_cells(regions)
        if not len(cells.rows):
            return np.empty(0, NEIGHBOR_COUNT_DTYPE)
        values = cohort.read_values(cells.rows) if cells.values is None else cells.values
        sample_ids = regions.sample_ids[region_indices]
        standardized = normalizer.standardize(backend, backend.asarray(values), sample_ids)
        complete_rows = np.flatnonzero(~backend.to_host(backend.xp.isnan(standardized).any(axis=1)))
        if not len(complete_rows):
            return np.empty(0, NEIGHBOR_COUNT_DTYPE)
        queries = normalizer.compute_features(backend, take_rows(backend, standardized, complete_rows))
        template = normalizer.compute_features(backend, backend.asarray(model.template.values))
        k = min(model.settings.n_neighbours, len(template))
        neighbors = backend.to_host(backend.find_neighbors(queries, template, k)[0]).ravel()
        parts = []
        for label_column, labels in enumerate(model.template.labels.T):
            table = compute_contingency_table(region_indices[complete_rows].repeat(k), labels[neighbors])
            nonzero = np.nonzero(table)
            records = np.empty(np.count_nonzero(table), NEIGHBOR_COUNT_DTYPE)
            records["region_index"], records["type_code"] = nonzero
            records["label_column"], records["count"] = label_column, table[nonzero]
            parts.append(records)
        records = np.concatenate(parts)
        return records[np.argsort(records["region_index"], kind="stable")]

    def _sample_region_cells(self, regions: TileStatistics) -> tuple[RegionCandidates, np.ndarray]:
        """Return random candidates from each of the least confident `regions`, and their region indices."""
        candidates = self._prune_candidates()
        selected_regions = np.argsort(regions.confidence, kind="stable")[:_MAX_REGIONS]
        groups, _ = group_coordinates(
            list(np.concatenate([regions.coordinates[selected_regions], candidates.regions]).T)
        )
        region_by_group = np.full(groups.max() + 1, -1)
        region_by_group[groups[: len(selected_regions)]] = selected_regions
        groups = groups[len(selected_regions) :]
        random_values = generate_uniform_for_step(_RNG_KEY, candidates.rows.view(np.uint64))
        is_sampled = random_values * np.bincount(groups)[groups] < _MAX_CELLS_PER_REGION
        indices = np.flatnonzero(is_sampled & (region_by_group[groups] >= 0))
        return candidates.take(indices), region_by_group[groups[indices]]
