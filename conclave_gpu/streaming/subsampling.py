"""Random subsamples of a cohort, collected while its size is still unknown.

A cell is in a subsample if its random value, a function of its row alone, is below its sample's probability.
That probability can only decrease as more cells are counted, so the first pass retains the cells below its
current value as candidates. The result depends on neither chunks nor threads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import allocate_even_quotas
from conclave_gpu.backends.cpu.blocks import sample_rows
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.rng import generate_uniform_for_step
from conclave_gpu.io.arrays import to_numpy
from conclave_gpu.io.source import Chunk
from conclave_gpu.streaming.counts import SampleCounts, get_namespace, take_rows

ALL_CELLS = 1 << 62
_MAX_MIN_QUOTA_TOTAL = 2_000_000
"""`min_per_sample` is lowered if its total over all samples would exceed this cell count."""
_ROUNDING_MARGIN = 1 + 1e-9
_MIN_ROWS_TO_PRUNE = 1 << 16
_GROWTH_TO_PRUNE = 0.5


@dataclass(frozen=True)
class SubsamplePlan:
    """The specification of a subsample of about `size` usable cells, or all if there are fewer."""

    rng_key: np.uint64
    size: int
    is_balanced: bool = True
    """Whether samples contribute equal counts where possible, rather than equal fractions."""
    min_per_sample: int = 0
    max_per_sample: int = ALL_CELLS
    has_values: bool = True
    """Without values, every cell counts as usable, and only positions are kept."""

    def get_population(self, counts: SampleCounts) -> np.ndarray:
        return counts.usable if self.has_values else counts.cells

    def get_quotas(self, population: np.ndarray) -> np.ndarray:
        """Return each sample's expected number of cells."""
        if not self.is_balanced:
            return population * min(1.0, self.size / max(1, population.sum()))
        quotas = allocate_even_quotas(np.minimum(population, self.max_per_sample), self.size)
        return np.maximum(quotas, np.minimum(population, self._get_min_quota(len(population))))

    def get_probabilities(self, population: np.ndarray) -> np.ndarray:
        return self.get_quotas(population) / np.maximum(population, 1)

    def get_max_quota(self, population: np.ndarray) -> int:
        """Return a bound on any sample's quota, however many cells are added to `population`."""
        capped_population = np.minimum(population, self.max_per_sample)
        is_limiting = self.is_balanced and capped_population.sum() > self.size
        even_quota = (
            int(allocate_even_quotas(capped_population, self.size).max()) + 1 if is_limiting else self.size
        )
        return min(self.max_per_sample, max(even_quota, self._get_min_quota(len(population))))

    def _get_min_quota(self, sample_count: int) -> int:
        return min(self.min_per_sample, _MAX_MIN_QUOTA_TOTAL // max(1, sample_count))


class ProbabilityBounds(NamedTuple):
    """Upper bounds on a plan's final probabilities, from the cells counted so far."""

    plan: SubsamplePlan
    max_quota: int
    default: float
    by_name: Mapping[str, float]

    def get_bounds(self, sample_names: Sequence[str], min_population: np.ndarray) -> np.ndarray:
        """Return the bounds of `sample_names`, which have at least `min_population` cells each."""
        bounds = np.array([self.by_name.get(name, self.default) for name in sample_names])
        return np.minimum(bounds, self.max_quota / np.maximum(min_population, 1)) * _ROUNDING_MARGIN


class Subsample(NamedTuple):
    """A subset of a cohort's cells, in input order."""

    rows: np.ndarray
    samples: np.ndarray
    values: Array
    positions: np.ndarray | None = None  # float64 (cells, 2), if the input has them

    def take(self, backend: Backend, indices: np.ndarray) -> "Subsample":
        """Return the cells at the distinct, ascending `indices`."""
        return Subsample._make(
            None if array is None else take_rows(backend, array, indices) for array in self
        )


def select_cells(backend: Backend, chunk: Chunk, plan: SubsamplePlan, probabilities: np.ndarray) -> Subsample:
    """Return the cells below their sample's probability. Both arrays of samples follow the chunk's order."""
    indices = sample_rows(plan.rng_key, chunk.start, chunk.sample_indices, probabilities)
    if plan.has_values and chunk.is_excluded is not None:
        indices = indices[~chunk.is_excluded[indices]]
    values = take_rows(backend, chunk.values, indices) if plan.has_values else None
    positions = None
    if chunk.has_positions:
        positions = np.column_stack([to_numpy(chunk.metadata[axis])[indices] for axis in "xy"])
    cells = Subsample(indices + chunk.start, chunk.sample_indices[indices], values, positions)
    if values is None or not len(indices):
        return cells
    xp = get_namespace(backend, values)
    if not xp.isnan(values[:, 0]).any():  # so no cell lacks every marker
        return cells
    return cells.take(backend, np.flatnonzero(~backend.to_host(xp.isnan(values).all(axis=1))))


def select_candidates(backend: Backend, chunk: Chunk, plan: SubsamplePlan, bounds: np.ndarray) -> Subsample:
    """Return `select_cells` with the values on the host, where a `Reservoir` stores them."""
    cells = select_cells(backend, chunk, plan, bounds)
    return cells._replace(values=backend.to_host(cells.values)) if plan.has_values else cells


def concatenate_cells(backend: Backend, parts: Sequence[Subsample]) -> Subsample:
    """Concatenate `parts`, which have cohort-wide sample ids, with the values on the backend's device."""
    rows, samples, values, positions = zip(*parts, strict=True)
    joined_values = None
    if values[0] is not None:
        if all(isinstance(part, np.ndarray) for part in values):  # a single upload
            joined_values = backend.asarray(np.concatenate(values))
        else:
            joined_values = backend.xp.concatenate([backend.asarray(part) for part in values])
    joined_positions = None if positions[0] is None else np.concatenate(positions)
    return Subsample(np.concatenate(rows), np.concatenate(samples), joined_values, joined_positions)


class Reservoir:
    """The candidates of one plan. It stores at most about 1.5 times the plan's cells."""

    def __init__(self, backend: Backend, plan: SubsamplePlan) -> None:
        self._backend, self.plan = backend, plan
        self.bounds = ProbabilityBounds(plan, plan.get_max_quota(np.zeros(0, np.int64)), 1.0, {})
        self.row_count = self._pruned_row_count = 0
        self._parts: list[Subsample] = []

    def add(self, candidates: Subsample, sample_ids: np.ndarray) -> None:
        """Add a result of `select_candidates`, whose chunk's samples have `sample_ids` in the cohort."""
        self._parts.append(candidates._replace(samples=sample_ids[candidates.samples]))
        self.row_count += len(candidates.rows)

    @property
    def needs_pruning(self) -> bool:
        growth = self.row_count - self._pruned_row_count
        return growth > max(_MIN_ROWS_TO_PRUNE, _GROWTH_TO_PRUNE * self._pruned_row_count)

    def prune(self, counts: SampleCounts, sample_names: Sequence[str]) -> None:
        """Tighten the bounds to the cells counted so far, and drop the candidates beyond them."""
        plan, population = self.plan, self.plan.get_population(counts)
        default = 1.0 if plan.is_balanced else min(1.0, plan.size / max(1, population.sum()))
        bounds = ProbabilityBounds(plan, plan.get_max_quota(population), default, {})
        probabilities = bounds.get_bounds(sample_names, population)
        self.bounds = bounds._replace(by_name=dict(zip(sample_names, probabilities.tolist(), strict=True)))
        self._filter_by_probability(probabilities)

    def finish(self, counts: SampleCounts) -> Subsample:
        """Return the subsample of a cohort with the final `counts`, and release the candidates."""
        self._filter_by_probability(self.plan.get_probabilities(self.plan.get_population(counts)))
        parts, self._parts = self._parts, []
        return concatenate_cells(self._backend, parts)

    def _filter_by_probability(self, probabilities: np.ndarray) -> None:
        for index, part in enumerate(self._parts):
            is_retained = (
                generate_uniform_for_step(self.plan.rng_key, part.rows.view(np.uint64))
                < probabilities[part.samples]
            )
            self._parts[index] = part.take(self._backend, np.flatnonzero(is_retained))
        self.row_count = self._pruned_row_count = sum(len(part.rows) for part in self._parts)
