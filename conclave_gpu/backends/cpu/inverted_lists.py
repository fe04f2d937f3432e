"""Nearest neighbours within the inverted lists that each query probes.

Batches of a few thousand queries are grouped by list, so that each list is read once for all its queries.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.neighbors import NO_NEIGHBOR_KEY, CandidateLists, push_candidates
from conclave_gpu.backends.cpu.simd import KEY_LANES, LANES, splat
from conclave_gpu.backends.cpu.tiles import SUM_SQUARES, TILE_ROWS, allocate_aligned, compute_tile_scores
from conclave_gpu.core.arithmetic import ceil_div

_PROBE_SPLITS = 1, 6
"""Column indices that split the probes into passes. Scanning the nearest lists first reduces insertions."""


class PackedInvertedLists(NamedTuple):
    """Lists of cells, each padded to complete blocks."""

    blocks: np.ndarray  # (blocks, markers, 16); padding is NaN, which fails every comparison
    cell_indices: np.ndarray  # for each lane of `blocks`
    block_offsets: np.ndarray  # first block of each list, then the number of blocks


def pack_inverted_lists(cells: np.ndarray, offsets: np.ndarray) -> PackedInvertedLists:
    """Copy the lists `cells[offsets[i] : offsets[i + 1]]` into blocks."""
    sizes = np.diff(offsets)
    block_offsets = np.concatenate([[0], np.cumsum(ceil_div(sizes, LANES))])
    n_cells, n_blocks = offsets[-1], block_offsets[-1]
    lanes = np.arange(n_cells) + np.repeat(LANES * block_offsets[:-1] - offsets[:-1], sizes)
    blocks, cell_indices = (
        allocate_aligned((n_blocks, cells.shape[1], LANES)),
        np.zeros(LANES * n_blocks, np.int64),
    )
    blocks[:] = np.nan
    blocks[lanes // LANES, :, lanes % LANES] = cells[:n_cells]
    cell_indices[lanes] = np.arange(n_cells)
    return PackedInvertedLists(blocks, cell_indices, block_offsets)


def search_inverted_lists(
    cells: np.ndarray, lists: PackedInvertedLists, rows: np.ndarray, probes: np.ndarray, k: int
) -> np.ndarray:
    """Return the `k` nearest other cells of `cells[rows]` in the lists `probes`, padded with -1."""
    # An extra query with a negative bound pads the last tile of each list.
    sorted_keys = np.full((len(rows) + 1, k + 1 + -(k + 1) % KEY_LANES), NO_NEIGHBOR_KEY)
    bounds = np.append(np.full(len(rows), np.inf, np.float32), np.float32(-1))
    queries = cells[np.append(rows, 0)]
    candidates = CandidateLists(sorted_keys, bounds, score_bits=np.empty(LANES, np.int32), k=k + 1)
    n_lists = len(lists.block_offsets) - 1
    for pass_probes in np.split(probes, _PROBE_SPLITS, axis=1):
        _scan_lists(queries, lists, *_group_queries(np.ascontiguousarray(pass_probes), n_lists), candidates)
    keys = sorted_keys[:-1, : k + 1]
    indices = np.where(keys == NO_NEIGHBOR_KEY, -1, keys.astype(np.int32))
    is_at_or_after_self = np.logical_or.accumulate(indices[:, :k] == rows[:, None], axis=1)
    return np.where(is_at_or_after_self, indices[:, 1:], indices[:, :k])


@jit_cached
def _group_queries(probes: np.ndarray, n_lists: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the queries that probe each list, padded to complete tiles, and their offsets."""
    counts, offsets = np.zeros(n_lists, np.int64), np.zeros(n_lists + 1, np.int64)
    for list_index in probes.flat:
        counts[list_index] += 1
    for list_index in range(n_lists):
        offsets[list_index + 1] = offsets[list_index] + -(-counts[list_index] // TILE_ROWS) * TILE_ROWS
        counts[list_index] = 0
    query_indices = np.full(offsets[-1], len(probes), np.int32)
    for query in range(len(probes)):
        for list_index in probes[query]:
            query_indices[offsets[list_index] + counts[list_index]] = query
            counts[list_index] += 1
    return query_indices, offsets


@jit_cached
def _scan_lists(
    queries: np.ndarray,
    lists: PackedInvertedLists,
    query_indices: np.ndarray,
    offsets: np.ndarray,
    candidates: CandidateLists,
) -> None:
    tile = np.empty((TILE_ROWS, queries.shape[1]), np.float32)
    for list_index in range(len(offsets) - 1):
        for start in range(offsets[list_index], offsets[list_index + 1], TILE_ROWS):
            _scan_tile(queries, lists, list_index, query_indices[start : start + TILE_ROWS], tile, candidates)


@jit_inline
def _scan_tile(
    queries: np.ndarray,
    lists: PackedInvertedLists,
    list_index: int,
    query_indices: np.ndarray,
    tile: np.ndarray,
    candidates: CandidateLists,
) -> None:
    for row in range(TILE_ROWS):
        for marker in range(np.uint64(tile.shape[1])):
            tile[row, marker] = queries[np.uint32(query_indices[row]), marker]
    for block in range(lists.block_offsets[list_index], lists.block_offsets[list_index + 1]):
        scores = compute_tile_scores(SUM_SQUARES, tile, lists.blocks, block, splat(0))
        push_candidates(scores[0], np.uint32(query_indices[0]), block, lists.cell_indices, candidates)
        push_candidates(scores[1], np.uint32(query_indices[1]), block, lists.cell_indices, candidates)
        push_candidates(scores[2], np.uint32(query_indices[2]), block, lists.cell_indices, candidates)
        push_candidates(scores[3], np.uint32(query_indices[3]), block, lists.cell_indices, candidates)
        push_candidates(scores[4], np.uint32(query_indices[4]), block, lists.cell_indices, candidates)
        push_candidates(scores[5], np.uint32(query_indices[5]), block, lists.cell_indices, candidates)
