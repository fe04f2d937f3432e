"""Downsampled tissue maps for HTML pages, from tables of any size that are read one row group at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from conclave_gpu.algorithms.labels import allocate_even_quotas
from conclave_gpu.backends.cpu.blocks import sample_rows
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.coordinates import TILE_SIDE, has_valid_coordinates
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.io.arrays import combine_chunks, to_numpy
from conclave_gpu.io.row_groups import ParquetRowGroups
from conclave_gpu.plotting.html import MAX_UINT16, quantize_values

MAX_CELL_MAP_BYTES = 10_000_000
MAX_TILES = 4_000_000
_MAX_CELLS_PER_SAMPLE = 300_000
_MAX_GRID_SIDE = 2_000


def index_names(names: Sequence[str]) -> dict[str, int]:
    """Return the first index of each name."""
    return {name: index for index, name in reversed(list(enumerate(names)))}


def encode_names(
    column: pa.Array | pa.ChunkedArray,
    indices_by_name: Mapping[str, int],
    rows: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Return the index of the name in each of the `rows` of a dictionary `column`."""
    column = combine_chunks(column)
    indices = np.array([indices_by_name[name] for name in column.dictionary.to_pylist()], np.int32)
    return indices.take(to_numpy(column.indices)[rows])


def build_cell_maps(
    cells: ParquetRowGroups,
    samples: list[str],
    *,
    sample_sizes: np.ndarray,
    is_flagged: np.ndarray,
    label_columns: list[str],
    types: list[str],
) -> dict[str, Any]:
    """Return a random subsample of `cells` that fits the page's size limit, grouped by sample.

    A third of the capacity is allocated first to the samples in the mask `is_flagged`.
    """
    bytes_per_cell = 5 + len(label_columns) * (1 + (len(types) > 256))
    max_cells = MAX_CELL_MAP_BYTES // bytes_per_cell
    requested_counts = np.minimum(sample_sizes, _MAX_CELLS_PER_SAMPLE)
    quotas = allocate_even_quotas(requested_counts * is_flagged, max_cells // 3)
    quotas += allocate_even_quotas(requested_counts - quotas, max_cells - int(quotas.sum()))
    probabilities, rng_key = quotas / np.maximum(sample_sizes, 1), derive_rng_key(0, "maps")
    sample_ids, type_codes = index_names(samples), index_names(types)

    def select_cells(table: pa.Table, first_row: int) -> list[np.ndarray]:
        sample_indices = encode_names(table["sample"], sample_ids)
        rows = sample_rows(rng_key, first_row, sample_indices, probabilities)
        rows = rows[has_valid_coordinates(to_numpy(table["x"])[rows], to_numpy(table["y"])[rows])]
        numeric_columns = [to_numpy(table[name])[rows] for name in ("x", "y", "confidence")]
        labels = [encode_names(table[name], type_codes, rows) for name in label_columns]
        return [sample_indices[rows], *numeric_columns, *labels]

    sample_indices, x, y, confidence, *label_arrays = map(
        np.concatenate, zip(*cells.map(select_cells), strict=True)
    )
    order, maps = group_by_sample(sample_indices, x, y, len(samples))
    return maps | {
        "confidence": quantize_values(confidence[order], 0, 1, max_level=255),
        "labels": [labels[order] for labels in label_arrays],
    }


def group_by_sample(
    sample_indices: np.ndarray, x: np.ndarray, y: np.ndarray, n_samples: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the order that sorts the cells by `sample_indices`, and the page data of the sorted cells.

    `x` and `y` are quantized to uint16 within each sample's bounding box, which is stored in `boxes`.
    """
    order = np.argsort(sample_indices, kind="stable")
    sample_indices, points = sample_indices[order], np.stack([x[order], y[order]], axis=1)
    starts = np.searchsorted(sample_indices, np.arange(n_samples + 1))
    nonempty_samples, boxes = np.flatnonzero(np.diff(starts)), np.zeros((n_samples, 2, 2))
    for corner_index, ufunc in enumerate((np.minimum, np.maximum)):
        boxes[nonempty_samples, corner_index] = ufunc.reduceat(points, starts[nonempty_samples])
    x, y = quantize_values(
        points, lower=boxes[sample_indices, 0], upper=boxes[sample_indices, 1], max_level=MAX_UINT16
    ).T
    return order, {"starts": starts, "boxes": boxes.reshape(n_samples, 4).tolist(), "x": x, "y": y}


def build_tile_maps(tiles: ParquetRowGroups, samples: list[str]) -> dict[str, Any]:
    """Return each sample's tile confidence as a grid of bytes, with 0 for empty tiles.

    A grid that exceeds the size limits is downsampled by merging square blocks of `tiles`.
    """
    sample_ids = index_names(samples)

    def get_coordinates(table: pa.Table) -> list[np.ndarray]:
        return [
            encode_names(table["sample"], sample_ids),
            *(to_numpy(table[axis]) // TILE_SIDE for axis in "xy"),
        ]

    def find_bounds(table: pa.Table, _: int) -> tuple[np.ndarray, ...]:
        """Return the sample index and the minimum and maximum coordinates of each run of one sample."""
        sample_indices, *axes = get_coordinates(table)
        starts = np.flatnonzero(np.diff(sample_indices, prepend=-1))
        bounds = (
            np.column_stack([ufunc.reduceat(axis, starts) for axis in axes])
            for ufunc in (np.minimum, np.maximum)
        )
        return sample_indices[starts], *bounds

    lower, upper = (np.full((len(samples), 2), sentinel, np.int64) for sentinel in (2**61, -(2**61)))
    for sample_indices, minima, maxima in tiles._replace(numeric_columns=["x", "y"]).map(find_bounds):
        np.minimum.at(lower, sample_indices, minima)
        np.maximum.at(upper, sample_indices, maxima)
    lower[upper < lower] = 0
    extents = np.maximum(upper - lower + 1, 0)
    max_tiles = np.maximum(allocate_even_quotas(np.minimum(extents, MAX_TILES).prod(axis=1), MAX_TILES), 1)
    merge_factors = np.maximum(ceil_div(extents.max(axis=1), _MAX_GRID_SIDE), 1)
    while True:
        shapes = ceil_div(extents, merge_factors[:, None])
        is_too_large = shapes.prod(axis=1) > max_tiles
        if not is_too_large.any():
            break
        merge_factors[is_too_large] += 1 + merge_factors[is_too_large] // 8
    starts = np.concatenate([[0], np.cumsum(shapes.prod(axis=1))])

    def locate_tiles(table: pa.Table, _: int) -> tuple[np.ndarray, ...]:
        """Return each tile's index in the concatenated grids, its cell count and its confidence sum."""
        sample_indices, x, y = get_coordinates(table)
        factors, weights = merge_factors.take(sample_indices), to_numpy(table["n_cells"]).astype(np.float64)
        column = (x - lower[:, 0].take(sample_indices)) // factors
        row = (y - lower[:, 1].take(sample_indices)) // factors
        indices = starts.take(sample_indices) + row * shapes[:, 0].take(sample_indices) + column
        return indices, weights, weights * to_numpy(table["mean_confidence"])

    total_counts, total_confidence = np.zeros((2, starts[-1]))
    for indices, cell_counts, confidence_sums in tiles.map(locate_tiles):
        np.add.at(total_counts, indices, cell_counts)
        np.add.at(total_confidence, indices, confidence_sums)
    confidence_levels = quantize_values(total_confidence / np.maximum(total_counts, 1), 0, 1, max_level=254)
    confidence = np.where(total_counts > 0, 1 + confidence_levels, 0)
    grids = np.column_stack([lower * TILE_SIDE, shapes, merge_factors * TILE_SIDE])
    return {"starts": starts, "grids": grids.tolist(), "confidence": confidence, "side": TILE_SIDE}
