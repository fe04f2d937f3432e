"""Exact nearest neighbours, with a fused vote so that no table of neighbours is stored.

References are sorted into blocks of 16 similar cells, and queries are ordered by their nearest partition.
A tile of queries visits near partitions first, so its distance bounds decrease early, and it skips each
block whose bounding box is beyond them. Rounding cannot make a box farther than a cell inside it, so the
result equals that of a brute-force search.
"""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import (
    KEY_LANES,
    LANES,
    count_trailing_zeros,
    insert_sorted,
    load,
    mask_less_equal,
    select_if_less,
    splat,
    store,
)
from conclave_gpu.backends.cpu.tiles import (
    SUM_SQUARES,
    SUM_SQUARES_SKIP_NAN,
    TILE_ROWS,
    accumulate_marker,
    compute_tile_scores,
    pack_blocks,
)
from conclave_gpu.backends.protocol import NeighborVotes
from conclave_gpu.core.arithmetic import ceil_div

NO_NEIGHBOR_KEY = np.int64(0x7F800000_7FFFFFFF)
"""A candidate's int64 key is the bits of its squared distance, then its index. This distance is infinite."""
_INDEX_MASK = 0xFFFFFFFF
_MAX_PARTITIONS = 256
_MAX_AXIS_SUBSAMPLE = 256
_POWER_ITERATIONS = 3


class PartitionIndex(NamedTuple):
    """References sorted into partitions, each a range of consecutive blocks."""

    blocks: np.ndarray  # (blocks, markers, 16); padding is NaN, which fails every comparison
    box_minima: np.ndarray  # each block's bounding box, in the layout of `blocks`
    box_maxima: np.ndarray
    reference_indices: np.ndarray  # for each lane of `blocks`
    partition_offsets: np.ndarray  # first block of each partition, then the number of blocks
    partition_centers: np.ndarray
    search_orders: np.ndarray  # for each partition, all partitions by increasing distance


class CandidateLists(NamedTuple):
    """The nearest references so far, for several queries."""

    sorted_keys: np.ndarray  # int64 (queries, k rounded up to a multiple of KEY_LANES)
    bounds: np.ndarray  # float32 (queries,): the squared distance of the k-th key
    score_bits: np.ndarray  # int32 (LANES,): a buffer for reinterpreting scores
    k: int


def build_partition_index(references: np.ndarray) -> PartitionIndex:
    """Bisect `references` recursively along their first principal axis, at block boundaries."""
    n_blocks = ceil_div(len(references), LANES)
    max_size = max(2, ceil_div(n_blocks, _MAX_PARTITIONS)) * LANES
    partitions, stack = [], [np.arange(len(references))]
    while stack:
        indices = stack.pop()
        if len(indices) <= max_size:
            partitions.append(indices)
            continue
        indices = indices[np.argsort(_project_on_principal_axis(references, indices))]
        midpoint = ceil_div(len(indices), 2 * LANES) * LANES
        stack += [indices[midpoint:], indices[:midpoint]]
    indices = np.concatenate(partitions)
    sizes = np.array([len(partition) for partition in partitions])
    row_offsets = np.concatenate([[0], np.cumsum(sizes)])
    sorted_references = references[indices]
    centers = np.add.reduceat(sorted_references, row_offsets[:-1], dtype=np.float64) / sizes[:, None]
    # Squared distances between the centers, less a constant per row.
    scores = np.einsum("im,im->i", centers, centers) - 2 * np.einsum("im,jm->ij", centers, centers)
    block_starts = np.arange(0, len(sorted_references), LANES)
    return PartitionIndex(
        blocks=pack_blocks(sorted_references, np.nan),
        box_minima=pack_blocks(np.minimum.reduceat(sorted_references, block_starts), 0),
        box_maxima=pack_blocks(np.maximum.reduceat(sorted_references, block_starts), 0),
        reference_indices=indices,
        partition_offsets=ceil_div(row_offsets, LANES),
        partition_centers=centers.astype(np.float32),
        search_orders=scores.argsort(),
    )


@jit_cached
def _project_on_principal_axis(references: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Project `references[indices]` on their approximate first principal axis, which affects only speed."""
    n_markers, subsample = references.shape[1], indices[:: -(-len(indices) // _MAX_AXIS_SUBSAMPLE)]
    mean, axis, next_axis = np.zeros(n_markers), np.zeros(n_markers), np.zeros(n_markers)
    for row in subsample:
        for marker in range(n_markers):
            mean[marker] += references[row, marker] / len(subsample)
    for marker in range(n_markers):
        axis[marker] = references[indices[0], marker] - mean[marker]
    for _ in range(_POWER_ITERATIONS):
        for row in subsample:
            projection = _project_cell(references[row], mean, axis)
            for marker in range(n_markers):
                next_axis[marker] += (references[row, marker] - mean[marker]) * projection
        norm = 1e-300
        for marker in range(n_markers):
            norm += abs(next_axis[marker])
        for marker in range(n_markers):
            axis[marker], next_axis[marker] = next_axis[marker] / norm, 0.0
    projections = np.empty(len(indices))
    for i, row in enumerate(indices):
        projections[i] = _project_cell(references[row], mean, axis)
    return projections


@jit_inline
def _project_cell(cell: np.ndarray, origin: np.ndarray, axis: np.ndarray) -> float:
    projection = 0.0
    for marker in range(len(cell)):
        projection += (cell[marker] - origin[marker]) * axis[marker]
    return projection


@jit_inline
def push_candidates(
    scores: Any, query: int, block: int, reference_indices: np.ndarray, candidates: CandidateLists
) -> None:
    """Insert the lanes of `block` whose `scores` are within the bound of `query` into its sorted keys."""
    sorted_keys, bounds, score_bits, k = candidates
    lane_mask = mask_less_equal(scores, splat(bounds[query]))
    if not lane_mask:
        return
    store(score_bits, 0, scores)
    width = sorted_keys.shape[1]
    while lane_mask:
        lane = count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - 1
        key = np.int64(score_bits[lane]) << 32 | reference_indices[block * LANES + lane]
        preceding_key = 0
        for offset in range(query * width, (query + 1) * width, KEY_LANES):
            preceding_key = insert_sorted(sorted_keys, offset, preceding_key, key)
    bounds[query] = _unpack_distance(sorted_keys[query, np.uint64(k - 1)])


@jit_inline
def _unpack_distance(key: np.int64) -> np.float32:
    return np.int32(key >> 32).view(np.float32)


@jit_inline
def _add_box_distance(total: Any, value: np.float32, lower: Any, upper: Any) -> Any:
    lanes = splat(value)
    clipped = select_if_less(lanes, lower, lower, lanes)
    return accumulate_marker(SUM_SQUARES, total, lanes, select_if_less(upper, clipped, upper, clipped))


@jit_inline
def _compute_box_distances(tile: np.ndarray, index: PartitionIndex, box_distances: np.ndarray) -> None:
    """Fill the squared `box_distances` (queries, blocks). A missing marker gives NaN, which never prunes."""
    width = box_distances.shape[1]
    for query in range(0, TILE_ROWS, 3):
        offset = 0
        for output_offset in range(query * width, (query + 1) * width, LANES):
            sum0 = sum1 = sum2 = splat(0)
            for marker in range(np.uint64(tile.shape[1])):
                lower, upper = load(index.box_minima, offset), load(index.box_maxima, offset)
                offset += LANES
                sum0 = _add_box_distance(sum0, tile[query, marker], lower, upper)
                sum1 = _add_box_distance(sum1, tile[query + 1, marker], lower, upper)
                sum2 = _add_box_distance(sum2, tile[query + 2, marker], lower, upper)
            store(box_distances, output_offset, sum0)
            store(box_distances, output_offset + width, sum1)
            store(box_distances, output_offset + 2 * width, sum2)


@jit_inline
def _search_tile(
    queries: np.ndarray,
    rows: np.ndarray,
    home_partition: int,
    index: PartitionIndex,
    tile: np.ndarray,
    box_distances: np.ndarray,
    candidates: CandidateLists,
) -> None:
    sorted_keys, bounds = candidates.sorted_keys, candidates.bounds
    is_complete = True
    for query in range(TILE_ROWS):
        row = rows[min(query, len(rows) - 1)]
        for marker in range(tile.shape[1]):
            tile[query, marker] = queries[row, marker]
            is_complete &= not np.isnan(queries[row, marker])
        bounds[query] = np.inf
        for rank in range(sorted_keys.shape[1]):
            sorted_keys[query, rank] = NO_NEIGHBOR_KEY
    _compute_box_distances(tile, index, box_distances)
    for partition in index.search_orders[home_partition]:
        for block in range(index.partition_offsets[partition], index.partition_offsets[partition + 1]):
            is_pruned = True
            for query in range(TILE_ROWS):
                is_pruned &= box_distances[query, np.uint64(block)] > bounds[query]
            if is_pruned:
                continue
            if is_complete:
                scores = compute_tile_scores(SUM_SQUARES, tile, index.blocks, block, splat(0))
            else:
                first_marker = load(index.blocks, block * tile.shape[1] * LANES)
                # NaN for padding; otherwise +0, since -0 would sort before it.
                initial_score = first_marker - first_marker
                scores = compute_tile_scores(SUM_SQUARES_SKIP_NAN, tile, index.blocks, block, initial_score)
            push_candidates(scores[0], 0, block, index.reference_indices, candidates)
            push_candidates(scores[1], 1, block, index.reference_indices, candidates)
            push_candidates(scores[2], 2, block, index.reference_indices, candidates)
            push_candidates(scores[3], 3, block, index.reference_indices, candidates)
            push_candidates(scores[4], 4, block, index.reference_indices, candidates)
            push_candidates(scores[5], 5, block, index.reference_indices, candidates)


@jit_cached
def search_partition_index(
    queries: np.ndarray,
    rows: np.ndarray,
    home_partitions: np.ndarray,
    index: PartitionIndex,
    k: int,
    sorted_keys: np.ndarray,
) -> None:
    """Fill `sorted_keys` with the keys of the `k` nearest references of `queries[rows]`.

    The shape of `sorted_keys` must be a multiple of (TILE_ROWS, KEY_LANES).
    """
    tile = np.empty((TILE_ROWS, queries.shape[1]), np.float32)
    bounds, score_bits = np.empty(TILE_ROWS, np.float32), np.empty(LANES, np.int32)
    box_distances = np.empty((TILE_ROWS, len(index.box_minima) * LANES), np.float32)
    for start in range(0, len(rows), TILE_ROWS):
        candidates = CandidateLists(sorted_keys[start : start + TILE_ROWS], bounds, score_bits, k)
        tile_rows, home_partition = rows[start : start + TILE_ROWS], home_partitions[rows[start]]
        _search_tile(queries, tile_rows, home_partition, index, tile, box_distances, candidates)


@jit_cached
def unpack_keys(
    sorted_keys: np.ndarray, rows: np.ndarray, exclude_self: bool, indices: np.ndarray, distances: np.ndarray
) -> None:
    """Write `sorted_keys` to `indices[rows]` and `distances[rows]`."""
    for query, row in enumerate(rows):
        rank = 0
        for key in sorted_keys[query]:
            if rank < indices.shape[1] and not (exclude_self and key & _INDEX_MASK == row):
                indices[row, rank], distances[row, rank] = key & _INDEX_MASK, _unpack_distance(key)
                rank += 1


@jit_inline
def _count_label(keys: np.ndarray, labels: np.ndarray, column: int, label: int) -> int:
    count = 0
    for key in keys:
        count += labels[key & _INDEX_MASK, column] == label
    return count


@jit_inline
def _find_mode(keys: np.ndarray, labels: np.ndarray, column: int, counts: np.ndarray) -> tuple[int, int]:
    """Return the most frequent label in `column` (the lowest on a tie) and its count.

    `counts` is a buffer with one element per label, which is zero on entry and on return.
    """
    nearest_label = labels[keys[0] & _INDEX_MASK, column]
    nearest_count = _count_label(keys, labels, column, nearest_label)
    if 2 * nearest_count > len(keys):
        return nearest_label, nearest_count
    packed_mode = 0  # the count, then the complement of the label
    for key in keys:
        label = labels[key & _INDEX_MASK, column]
        counts[label] += 1
        packed_mode = max(packed_mode, counts[label] << 32 | _INDEX_MASK - label)
    for key in keys:
        counts[labels[key & _INDEX_MASK, column]] = 0
    return _INDEX_MASK - (packed_mode & _INDEX_MASK), packed_mode >> 32


@jit_cached
def count_neighbor_votes(
    sorted_keys: np.ndarray, rows: np.ndarray, labels: np.ndarray, counts: np.ndarray, vote: NeighborVotes
) -> None:
    """Fill `rows` of `vote` from the `labels` of the neighbours in `sorted_keys`."""
    for query, row in enumerate(rows):
        keys = sorted_keys[query]
        for column in range(labels.shape[1]):
            winner, count = _find_mode(keys, labels, column, counts)
            vote.majority_labels[row, column], vote.vote_counts[row, column] = winner, count
            consensus = vote.majority_labels[row, 0]
            agreement_count = count if winner == consensus else _count_label(keys, labels, column, consensus)
            vote.agreement_counts[row, column] = agreement_count
        vote.min_distances[row] = _unpack_distance(sorted_keys[query, 0])
        vote.max_distances[row] = _unpack_distance(sorted_keys[query, -1])


@jit_cached
def count_common_neighbors(
    neighbors: np.ndarray, start: int, stop: int, shared_counts: np.ndarray, is_mutual: np.ndarray
) -> None:
    """Fill rows [start, stop) of `shared_counts` and `is_mutual`, which have the shape of `neighbors`."""
    is_neighbor = np.zeros(len(neighbors), np.uint8)
    for cell in range(start, stop):
        for neighbor in neighbors[cell]:
            is_neighbor[np.uint32(neighbor)] = 1
        for rank, neighbor in enumerate(neighbors[cell]):
            count, has_reverse_edge = 0, False
            for second_neighbor in neighbors[neighbor]:
                count += is_neighbor[np.uint32(second_neighbor)]
                has_reverse_edge |= second_neighbor == cell
            shared_counts[cell, rank], is_mutual[cell, rank] = count, has_reverse_edge
        for neighbor in neighbors[cell]:
            is_neighbor[np.uint32(neighbor)] = 0
