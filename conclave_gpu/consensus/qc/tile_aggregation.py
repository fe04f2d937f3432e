"""A cohort's tile sums in bounded memory: sorted runs are spilled to disk and merged by key range."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from conclave_gpu.consensus.qc.tiles import REGION_TILES, TileStatistics, merge_tiles, sum_by_region

MAX_BUFFERED_TILES = 1 << 19
_BLOCKS_PER_RUN = 128
_MIN_REGION_CELLS = 5
"""Smaller regions are dropped: they cannot be flagged, and each isolated cell would create one."""
_RECORD_DTYPE = np.dtype([("coordinates", np.int64, 3), ("totals", np.int64, 2)])
"""A tile in the spill file."""
_KEY_DTYPE = np.dtype([("sample_id", np.int64), ("region_x_index", np.int64)])
"""The merge key, which all tiles of a region have in common. It does not fit in one int64."""
_END_KEY = np.array([(np.iinfo(np.int64).max, 0)], _KEY_DTYPE)


class _SortedRun(NamedTuple):
    block_offsets: np.ndarray  # the byte offset of each block in the spill file, then that of the run's end
    first_keys: np.ndarray  # the key of each block's first tile


class TileAggregator:
    """Sums the tiles of all chunks: call `add` for each, then `finish`.

    `write_tiles` receives all tiles in order, in one or more batches. No region is split between batches.
    Nothing is written to `spill_directory` while samples arrive consecutively.
    """

    def __init__(self, spill_directory: Path | None, write_tiles: Callable[[TileStatistics], None]) -> None:
        self._spill_directory, self._write_tiles = spill_directory, write_tiles
        self._buffer: list[TileStatistics] = []
        self._runs: list[_SortedRun] = []
        self._spill_file: IO[bytes] | None = None
        self._regions: list[TileStatistics] = []

    def add(self, tiles: TileStatistics, *, closed_sample_count: int) -> None:
        """Add `tiles`. Samples with an id below `closed_sample_count` have no cells in later chunks."""
        self._buffer.append(tiles)
        if sum(len(part.coordinates) for part in self._buffer) < MAX_BUFFERED_TILES:
            return
        merged = merge_tiles(self._buffer)
        if not self._runs and (closed_tile_count := np.searchsorted(merged.sample_ids, closed_sample_count)):
            self._emit_tiles(merged.take(slice(closed_tile_count)))
            merged = merged.take(slice(closed_tile_count, None))
        self._buffer = [merged]
        if 2 * len(merged.coordinates) >= MAX_BUFFERED_TILES:
            self._spill_run(merged)

    def finish(self) -> TileStatistics:
        """Write the remaining tiles, and return the regions with at least `_MIN_REGION_CELLS` cells."""
        merged = merge_tiles(self._buffer)
        for tiles in self._merge_runs(merged) if self._runs else [merged]:
            self._emit_tiles(tiles)
        return TileStatistics(*map(np.concatenate, zip(*self._regions, strict=True)))

    def _emit_tiles(self, tiles: TileStatistics) -> None:
        regions = sum_by_region(tiles)
        self._regions.append(regions.take(regions.cell_counts >= _MIN_REGION_CELLS))
        self._write_tiles(tiles)

    def _spill_run(self, tiles: TileStatistics) -> IO[bytes]:
        """Append `tiles` to the spill file as a sorted run, clear the buffer and return the file."""
        if self._spill_file is None:
            self._spill_file = TemporaryFile(dir=self._spill_directory)  # noqa: SIM115 (see _merge_runs)
        file = self._spill_file
        records = np.empty(len(tiles.coordinates), _RECORD_DTYPE)
        records["coordinates"], records["totals"] = tiles.coordinates, tiles.totals
        self._buffer = [tiles.take(np.zeros(0, np.intp))]
        block_starts = np.arange(0, len(records), max(1, MAX_BUFFERED_TILES // _BLOCKS_PER_RUN))
        block_offsets = file.tell() + np.append(block_starts, len(records)) * _RECORD_DTYPE.itemsize
        self._runs.append(_SortedRun(block_offsets, _make_keys(tiles.take(block_starts))))
        file.write(records.tobytes())
        return file

    def _merge_runs(self, last_tiles: TileStatistics) -> Iterator[TileStatistics]:
        """Yield the sums of all runs and `last_tiles`, one key range at a time, and close the spill file."""
        with self._spill_run(last_tiles) as file:
            first_keys = np.sort(np.concatenate([run.first_keys for run in self._runs]))
            boundary_keys = np.concatenate([np.unique(first_keys[::_BLOCKS_PER_RUN]), _END_KEY])
            for start_key, stop_key in pairwise(boundary_keys):
                key_range = np.array([start_key, stop_key], _KEY_DTYPE)
                yield merge_tiles([_read_key_range(file, run, key_range) for run in self._runs])


def _make_keys(tiles: TileStatistics) -> np.ndarray:
    keys = np.empty(len(tiles.coordinates), _KEY_DTYPE)
    keys["sample_id"], keys["region_x_index"] = tiles.sample_ids, tiles.x_indices // REGION_TILES
    return keys


def _read_key_range(file: IO[bytes], run: _SortedRun, key_range: np.ndarray) -> TileStatistics:
    """Return the tiles of `run` whose keys are in the half-open `key_range`."""
    start_block, stop_block = np.searchsorted(run.first_keys, key_range)
    start_offset, stop_offset = run.block_offsets[[max(start_block - 1, 0), stop_block]]
    file.seek(start_offset)
    records = np.frombuffer(file.read(stop_offset - start_offset), _RECORD_DTYPE)
    tiles = TileStatistics(records["coordinates"], records["totals"])
    tiles = tiles.take(slice(*np.searchsorted(_make_keys(tiles), key_range)))
    return TileStatistics(tiles.coordinates.copy(), tiles.totals.copy())
