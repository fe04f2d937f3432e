"""Confidence by position: sums over the paper's 50×50-pixel tiles, and over larger regions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.grouping import add_by_group, group_coordinates
from conclave_gpu.backends.labeler import SKIPPED
from conclave_gpu.consensus.qc.scores import compute_mean_confidence
from conclave_gpu.core.coordinates import TILE_SIDE, has_valid_coordinates

REGION_TILES = 4
"""A region's side length in tiles. A single tile has too few cells to be flagged."""
_SAMPLE_ID, _X_INDEX, _Y_INDEX = range(3)
_CELL_COUNT, _CONFIDENCE_UNITS = range(2)


class TileStatistics(NamedTuple):
    """Sums over the non-empty tiles or regions, sorted by their coordinates.

    The arrays should be column-major, because NumPy is slow along short rows.
    """

    coordinates: np.ndarray  # int64 (tiles, 3): sample id, x index, y index
    totals: np.ndarray  # int64 (tiles, 2): cell count, confidence units

    @classmethod
    def from_sums(
        cls, coordinates: np.ndarray, counts: np.ndarray, confidence_units: np.ndarray
    ) -> "TileStatistics":
        """Return the tiles at `coordinates` whose `counts` are not zero."""
        tiles = cls(coordinates, np.stack([counts, confidence_units]).T)
        return tiles if counts.all() else tiles.take(counts > 0)

    @property
    def sample_ids(self) -> np.ndarray:
        return self.coordinates[:, _SAMPLE_ID]

    @property
    def x_indices(self) -> np.ndarray:
        return self.coordinates[:, _X_INDEX]

    @property
    def y_indices(self) -> np.ndarray:
        return self.coordinates[:, _Y_INDEX]

    @property
    def cell_counts(self) -> np.ndarray:
        return self.totals[:, _CELL_COUNT]

    @property
    def confidence(self) -> np.ndarray:
        return compute_mean_confidence(self.totals[:, _CONFIDENCE_UNITS], self.cell_counts)

    def take(self, selection: np.ndarray | slice) -> "TileStatistics":
        return TileStatistics(self.coordinates[selection], self.totals[selection])


class TileIndex(NamedTuple):
    """The tile of each cell of a chunk."""

    indices: np.ndarray  # int32 (cells,) into `coordinates`; `SKIPPED` for a cell without a position
    coordinates: np.ndarray  # as `TileStatistics.coordinates`


def index_tiles(sample_ids: np.ndarray, x: np.ndarray, y: np.ndarray) -> TileIndex:
    has_position = has_valid_coordinates(x, y)
    rows = slice(None) if has_position.all() else np.flatnonzero(has_position)
    axes = sample_ids[rows], np.floor(x[rows] / TILE_SIDE), np.floor(y[rows] / TILE_SIDE)
    tile_indices = np.full(len(x), SKIPPED, np.int32)
    tile_indices[rows], coordinates = group_coordinates([axis.astype(np.int64) for axis in axes])
    return TileIndex(tile_indices, coordinates)


def sum_by_region(tiles: TileStatistics) -> TileStatistics:
    axes = [tiles.sample_ids, tiles.x_indices // REGION_TILES, tiles.y_indices // REGION_TILES]
    return _sum_by_coordinates(axes, tiles.totals.T)


def merge_tiles(parts: Sequence[TileStatistics]) -> TileStatistics:
    """Return the union of `parts`, summing the tiles that have the same coordinates."""
    if len(parts) == 1:
        return parts[0]
    axes = np.concatenate([part.coordinates.T for part in parts], axis=1)
    return _sum_by_coordinates(list(axes), np.concatenate([part.totals.T for part in parts], axis=1))


def _sum_by_coordinates(axes: Sequence[np.ndarray], addends: np.ndarray) -> TileStatistics:
    groups, coordinates = group_coordinates(axes)
    totals = np.zeros((len(addends), len(coordinates)), np.int64)
    for total, addend in zip(totals, addends, strict=True):
        add_by_group(groups, np.ascontiguousarray(addend), total)
    return TileStatistics(coordinates, totals.T)
