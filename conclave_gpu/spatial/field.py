"""One field's cells, and their totals by region and type."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached
from conclave_gpu.spatial.features.neighbors import count_neighbors, make_grid
from conclave_gpu.spatial.populations import CellTypeHierarchy, TypeLevel
from conclave_gpu.spatial.settings import FeatureSettings


@dataclass
class FieldData:
    """The cells of one image. There must be at least one."""

    x: np.ndarray
    y: np.ndarray
    leaves: np.ndarray
    """int32 leaf indices in the `CellTypeHierarchy`."""
    compartments: np.ndarray
    """int32, 1-based; 0 means no compartment."""
    areas: np.ndarray
    """The tissue area outside any compartment, then in each compartment."""
    measurements: np.ndarray
    """float32 (cells, columns): markers and shape metrics, NaN where missing."""


@dataclass
class RegionTotals:
    """Totals of a field. Their first axis is the region: the full field, then each compartment."""

    cells: FieldData
    types: CellTypeHierarchy
    settings: FeatureSettings
    cell_columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Per-cell values that the feature families computed, by column name."""
    _neighbor_cache: dict[tuple[float, bool], np.ndarray] = field(default_factory=dict)

    @cached_property
    def counts(self) -> np.ndarray:
        """Cell counts (regions, leaves + 1)."""
        return self.count_labels(self.cells.leaves, self.types.unknown_leaf + 1)

    @cached_property
    def areas(self) -> np.ndarray:
        areas = self.cells.areas.astype(np.float64)
        if self.settings.occupied_area_only:
            areas[np.bincount(self.cells.compartments, minlength=len(areas)) == 0] = 0
        return _set_field_total(areas)

    def count_labels(self, labels: np.ndarray, n_labels: int) -> np.ndarray:
        """Return the counts of the per-cell `labels`, as (regions, n_labels)."""
        n_regions = len(self.cells.areas)
        keys = self.cells.compartments * n_labels + labels
        return _set_field_total(
            np.bincount(keys, minlength=n_regions * n_labels).reshape(n_regions, n_labels)
        )

    def sum_values(self, values: np.ndarray, rows: Any = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return sums and counts (regions, leaves + 1, columns) of the non-NaN `values` of cells `rows`."""
        sums, counts = np.zeros((2, *self.counts.shape, values.shape[1]))
        values = np.ascontiguousarray(values, np.float64)
        _accumulate_values(self.cells.compartments[rows], self.cells.leaves[rows], values, sums, counts)
        return _set_field_total(sums), _set_field_total(counts)

    def sum_products(self, values: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `sum_values` of the products of `pairs` of columns, without storing them per cell."""
        sums, counts = np.zeros((2, *self.counts.shape, len(pairs)))
        _accumulate_products(self.cells.compartments, self.cells.leaves, values, pairs, sums, counts)
        return _set_field_total(sums), _set_field_total(counts)

    def compute_means(self, totals: tuple[np.ndarray, np.ndarray], membership: np.ndarray) -> np.ndarray:
        """Return means (regions, populations, columns); NaN where fewer than `min_cells` have a value."""
        sums, counts = (np.einsum("pl,rlc->rpc", membership.astype(np.float64), array) for array in totals)
        return divide_or_nan(sums, counts, counts >= self.settings.min_cells)

    def get_neighbor_counts(self, radius: float | None = None, is_strict: bool = False) -> np.ndarray:
        """Return the cached counts (cells, leaves + 1) within `radius`, by default `settings.radius`."""
        radius = radius or self.settings.radius
        key = radius, is_strict
        if key not in self._neighbor_cache:
            grid = make_grid(self.cells.x, self.cells.y, radius)
            self._neighbor_cache[key] = count_neighbors(
                grid, self.cells.leaves, self.types.unknown_leaf + 1, radius=radius, is_strict=is_strict
            )
        return self._neighbor_cache[key]

    def count_types(self, level: TypeLevel) -> np.ndarray:
        """Return cell counts (regions, types of `level`); NaN in a region where no cell has a type."""
        counts = self.counts @ level.membership.T
        return np.where(counts.any(axis=1, keepdims=True), counts, np.nan)


def divide_or_nan(numerator: Any, denominator: Any, is_valid: Any = True) -> np.ndarray:
    """Return `numerator / denominator`; NaN unless `denominator` is positive and `is_valid` is true."""
    quotient = np.full(np.broadcast_shapes(np.shape(numerator), np.shape(denominator)), np.nan)
    return np.divide(numerator, denominator, out=quotient, where=(denominator > 0) & is_valid)


def sum_by_population(leaf_counts: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Sum `leaf_counts` (cells, leaves + 1) into (cells, populations)."""
    population_counts = np.zeros((len(leaf_counts), len(membership)), np.int32)
    _accumulate_populations(leaf_counts, np.argwhere(membership).copy(), population_counts)
    return population_counts


def compute_entropies(counts: np.ndarray, empty_value: float) -> np.ndarray:
    """Return the Shannon entropy in bits of each row of `counts`, or `empty_value` if the row is all 0."""
    counts = np.ascontiguousarray(counts, np.int32)
    entropies = np.empty(len(counts))
    _fill_entropies(counts, float(empty_value), entropies)
    return entropies


def _set_field_total(by_compartment: np.ndarray) -> np.ndarray:
    """Replace row 0 (no compartment) with the sum of all rows, in place."""
    by_compartment[0] = by_compartment.sum(axis=0)
    return by_compartment


@jit_cached
def _accumulate_values(
    regions: np.ndarray, leaves: np.ndarray, values: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> None:
    for cell in range(len(values)):
        for column in range(values.shape[1]):
            value = values[cell, column]
            if not np.isnan(value):
                sums[regions[cell], leaves[cell], column] += value
                counts[regions[cell], leaves[cell], column] += 1


@jit_cached
def _accumulate_products(
    regions: np.ndarray,
    leaves: np.ndarray,
    values: np.ndarray,
    pairs: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    for cell in range(len(values)):
        for pair in range(len(pairs)):
            value = values[cell, pairs[pair, 0]] * values[cell, pairs[pair, 1]]
            if not np.isnan(value):
                sums[regions[cell], leaves[cell], pair] += value
                counts[regions[cell], leaves[cell], pair] += 1


@jit_cached
def _accumulate_populations(
    leaf_counts: np.ndarray, pairs: np.ndarray, population_counts: np.ndarray
) -> None:
    for cell in range(len(leaf_counts)):
        for pair in range(len(pairs)):
            population, leaf = pairs[pair, 0], pairs[pair, 1]
            population_counts[cell, population] += leaf_counts[cell, leaf]


@jit_cached
def _fill_entropies(counts: np.ndarray, empty_value: float, entropies: np.ndarray) -> None:
    for row in range(len(counts)):
        total, entropy = 0, 0.0
        for count in counts[row]:
            total += count
        for count in counts[row]:
            if count:
                entropy += count / total * np.log2(total / count)
        entropies[row] = entropy if total else empty_value
