"""Nearest code and per-node sums, with one cell per SIMD lane, so that no step reduces across lanes."""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.dense import (
    BLOCK_CELLS,
    GROUP_ROWS,
    apply_group,
    define_group_loop,
    transpose_block,
)
from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import (
    LANES,
    add_rounded,
    emit_abs,
    fma,
    intrinsic,
    load,
    load_masked,
    prefetch,
    select_if_less,
    splat,
    store,
    vector_sqrt,
)
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.cpu.tiles import (
    MAX_ABS,
    SUM_ABS,
    SUM_PRODUCTS,
    SUM_SQUARES,
    accumulate_marker,
    allocate_aligned,
)
from conclave_gpu.backends.protocol import MapBatch, Metric, StepRanges
from conclave_gpu.core import rng
from conclave_gpu.core.arithmetic import ceil_div

MANHATTAN, EUCLIDEAN, CHEBYSHEV, COSINE = map(int, Metric)
_generate_uniform = jit_inline(rng.generate_uniform_for_step)
_ZERO = np.float32(0)
_MAX_STEPS_PER_TASK = 1 << 22
_CENTER, _SCALE = range(2)
"""Rows of the fixed-point scaling array."""


class PackedCodebook(NamedTuple):
    """Codes in the layout of a dense layer."""

    # (groups, 1 + markers, GROUP_ROWS): initial scores (infinite for padding), then weights
    layer: np.ndarray
    origin: np.ndarray  # subtracted from each cell
    metric: int


class CodeSearchWorkspace(NamedTuple):
    """One thread's buffers for a block of cells. Markers are padded with zeros to a multiple of `LANES`."""

    row_indices: np.ndarray  # int64 (2 * BLOCK_CELLS,): of this block, then of the next
    rows: np.ndarray  # (BLOCK_CELLS, markers), minus the origin
    columns: np.ndarray  # `rows` transposed
    code_columns: np.ndarray  # each cell's winning code, transposed
    scores: np.ndarray  # (GROUP_ROWS, BLOCK_CELLS)
    minima: np.ndarray  # (BLOCK_CELLS,): minimum scores, then distances
    winners: np.ndarray  # float32 (BLOCK_CELLS,)


def pack_codebook(codes: np.ndarray, center: np.ndarray, metric: Metric) -> PackedCodebook:
    """Return `codes` packed for `metric`. Only the Euclidean metric subtracts `center`."""
    codebook = _allocate_codebook(len(codes), codes.shape[1], metric)
    _fill_codebook(codebook, codes, center)
    return codebook


def allocate_code_workspace(codebook: PackedCodebook) -> CodeSearchWorkspace:
    """Return one thread's buffers for a search of `codebook`."""
    width = len(codebook.origin)
    return CodeSearchWorkspace(
        row_indices=np.empty(2 * BLOCK_CELLS, np.int64),
        rows=allocate_aligned((BLOCK_CELLS, width)),
        columns=allocate_aligned((width, BLOCK_CELLS)),
        code_columns=allocate_aligned((width, BLOCK_CELLS)),
        scores=allocate_aligned((GROUP_ROWS, BLOCK_CELLS)),
        minima=allocate_aligned((BLOCK_CELLS,)),
        winners=allocate_aligned((BLOCK_CELLS,)),
    )


def sum_by_code(
    threads: ThreadPool,
    cells: np.ndarray,
    maps: MapBatch,
    *,
    center: np.ndarray,
    scale: np.ndarray,
    metric: Metric,
    step_ranges: StepRanges | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fixed-point sums and the counts of `cells` per map and nearest code.

    A task is a range of the concatenated steps of all `maps`, so threads make few compiled calls.
    """
    map_count, node_count, marker_count = maps.codes.shape
    scaling = np.zeros((2, _pad_to_lanes(marker_count)), np.float32)
    scaling[:, :marker_count] = center, scale
    zeros = np.zeros(map_count, np.int64)
    rng_keys, start_steps, stop_steps = step_ranges or (zeros.astype(np.uint64), zeros, zeros + len(cells))
    step_counts = np.maximum(stop_steps - start_steps, 0)
    offsets = np.append(0, step_counts.cumsum())

    def accumulate_steps(task_steps: slice) -> tuple[slice, np.ndarray, np.ndarray]:
        map_range = slice(
            offsets.searchsorted(task_steps.start, "right") - 1, offsets.searchsorted(task_steps.stop)
        )
        bounds = [
            np.clip(bound - offsets[:-1], 0, step_counts) for bound in (task_steps.start, task_steps.stop)
        ]
        task_step_ranges = StepRanges(
            rng_keys[map_range], *((start_steps + bound)[map_range] for bound in bounds)
        )
        task_maps = MapBatch(maps.codes[map_range], maps.sizes[map_range])
        codebook = _allocate_codebook(node_count, marker_count, metric)
        sums = allocate_aligned((len(task_maps.sizes), node_count, 2 * scaling.shape[1])).view(np.int64)
        counts = np.zeros(sums.shape[:2], np.int64)
        is_random, workspace = step_ranges is not None, allocate_code_workspace(codebook)
        _accumulate_sums(
            cells, task_maps, scaling, task_step_ranges, is_random, codebook, workspace, sums, counts
        )
        return map_range, sums, counts

    tasks = threads.split(0, int(offsets[-1]), node_count * marker_count, max_length=_MAX_STEPS_PER_TASK)
    sums, counts = np.zeros(maps.codes.shape, np.int64), np.zeros((map_count, node_count), np.int64)
    for map_range, task_sums, task_counts in threads.map(accumulate_steps, tasks):
        sums[map_range] += task_sums[..., :marker_count]
        counts[map_range] += task_counts
    return sums, counts


def _pad_to_lanes(count: int) -> int:
    return count + -count % LANES


def _allocate_codebook(code_count: int, marker_count: int, metric: Metric) -> PackedCodebook:
    layer = np.zeros((ceil_div(code_count, GROUP_ROWS), 1 + marker_count, GROUP_ROWS), np.float32)
    return PackedCodebook(layer, origin=allocate_aligned((_pad_to_lanes(marker_count),)), metric=int(metric))


@jit_inline
def sample_row_index(rng_key: np.uint64, step: int, n_cells: int) -> int:
    """Return the random row index in [0, n_cells) for `step`."""
    return int(_generate_uniform(rng_key, np.uint64(step)) * n_cells)


@jit_inline
def prefetch_row(cells: np.ndarray, row: int) -> None:
    """Prefetch every cache line of `cells[row]`."""
    start, stop = row * cells.shape[1], (row + 1) * cells.shape[1]
    for offset in range(start, stop, LANES):
        prefetch(cells, offset)
    prefetch(cells, stop - 1)


@intrinsic
def _score_manhattan(
    typing_context: Any, layer: Any, group: Any, inputs: Any, outputs: Any, first_row: Any
) -> Any:
    def emit_term(builder: Any, cells: Any, weight: Any, total: Any) -> Any:
        return builder.fadd(total, emit_abs(builder, builder.fsub(cells, weight)))

    return define_group_loop(emit_term, layer, inputs, outputs)


@intrinsic
def _score_chebyshev(
    typing_context: Any, layer: Any, group: Any, inputs: Any, outputs: Any, first_row: Any
) -> Any:
    def emit_term(builder: Any, cells: Any, weight: Any, total: Any) -> Any:
        difference = emit_abs(builder, builder.fsub(cells, weight))
        return builder.select(builder.fcmp_ordered("<", total, difference), difference, total)

    return define_group_loop(emit_term, layer, inputs, outputs)


@jit_cached
def _fill_codebook(codebook: PackedCodebook, codes: np.ndarray, center: np.ndarray) -> None:
    for marker in range(codes.shape[1]):
        codebook.origin[marker] = center[marker] if codebook.metric == EUCLIDEAN else _ZERO
    for node in range(len(codebook.layer) * GROUP_ROWS):
        group, slot = node // GROUP_ROWS, node % GROUP_ROWS
        if node >= len(codes):
            codebook.layer[group, 0, slot] = np.inf
            continue
        squared_norm = _ZERO
        for marker in range(codes.shape[1]):
            weight = codes[node, marker] - codebook.origin[marker]
            squared_norm = fma(weight, weight, squared_norm)
        codebook.layer[group, 0, slot] = (
            np.float32(0.5) * squared_norm if codebook.metric == EUCLIDEAN else _ZERO
        )
        for marker in range(codes.shape[1]):
            weight = codes[node, marker] - codebook.origin[marker]
            if codebook.metric == EUCLIDEAN:
                weight = -weight
            elif codebook.metric == COSINE:
                weight = -(weight / np.sqrt(squared_norm)) if squared_norm > 0 else _ZERO
            codebook.layer[group, 1 + marker, slot] = weight


@jit_inline
def _load_markers(source: np.ndarray, row: int, first_marker: int) -> Any:
    return load_masked(source, row * source.shape[1] + first_marker, source.shape[1] - first_marker)


@jit_inline
def _find_winners(
    cells: np.ndarray, codebook: PackedCodebook, code_count: int, workspace: CodeSearchWorkspace
) -> None:
    """Set `workspace.winners` for the first block of `workspace.row_indices`, and prefetch the second."""
    width = len(codebook.origin)
    for marker in range(0, width, LANES):
        origin = load(codebook.origin, marker)
        for slot in range(BLOCK_CELLS):
            centered = _load_markers(cells, workspace.row_indices[slot], marker) - origin
            store(workspace.rows, slot * width + marker, centered)
    transpose_block(workspace.rows, workspace.columns)
    for slot in range(0, BLOCK_CELLS, LANES):
        store(workspace.minima, slot, splat(np.inf))
        store(workspace.winners, slot, splat(0))
    group_count = (code_count + GROUP_ROWS - 1) // GROUP_ROWS
    rows_per_group = (BLOCK_CELLS + group_count - 1) // group_count
    for group in range(group_count):
        # A burst of prefetches would stall, so they are interleaved with the arithmetic.
        for slot in range(group * rows_per_group, min((group + 1) * rows_per_group, BLOCK_CELLS)):
            prefetch_row(cells, workspace.row_indices[BLOCK_CELLS + slot])
        if codebook.metric == MANHATTAN:
            _score_manhattan(codebook.layer, group, workspace.columns, workspace.scores, 0)
        elif codebook.metric == CHEBYSHEV:
            _score_chebyshev(codebook.layer, group, workspace.columns, workspace.scores, 0)
        else:
            apply_group(codebook.layer, group, workspace.columns, workspace.scores, 0)
        for slot in range(0, BLOCK_CELLS, LANES):
            minima, winners = load(workspace.minima, slot), load(workspace.winners, slot)
            for index in range(GROUP_ROWS):
                scores = load(workspace.scores, index * BLOCK_CELLS + slot)
                winners = select_if_less(scores, minima, splat(group * GROUP_ROWS + index), winners)
                minima = select_if_less(scores, minima, scores, minima)
            store(workspace.minima, slot, minima)
            store(workspace.winners, slot, winners)


@jit_inline
def _compute_distances(
    cells: np.ndarray, codes: np.ndarray, metric: int, workspace: CodeSearchWorkspace
) -> None:
    """Set `workspace.minima` to the distances between the block's cells and their winners."""
    width = workspace.rows.shape[1]
    for is_code in range(2):
        source = codes if is_code else cells
        for slot in range(BLOCK_CELLS):
            row = np.int64(workspace.winners[slot]) if is_code else workspace.row_indices[slot]
            for marker in range(0, width, LANES):
                store(workspace.rows, slot * width + marker, _load_markers(source, row, marker))
        transpose_block(workspace.rows, workspace.code_columns if is_code else workspace.columns)
    operation = (SUM_ABS, SUM_SQUARES, MAX_ABS, SUM_PRODUCTS)[metric - MANHATTAN]
    for slot in range(0, BLOCK_CELLS, LANES):
        total = cell_squared_norms = code_squared_norms = splat(0)
        for offset in range(slot, cells.shape[1] * BLOCK_CELLS, BLOCK_CELLS):
            values, weights = load(workspace.columns, offset), load(workspace.code_columns, offset)
            total = accumulate_marker(operation, total, values, weights)
            cell_squared_norms = fma(values, values, cell_squared_norms)
            code_squared_norms = fma(weights, weights, code_squared_norms)
        if metric == COSINE:
            norm_products = vector_sqrt(cell_squared_norms) * vector_sqrt(code_squared_norms)
            total = splat(1) - select_if_less(splat(0), norm_products, total / norm_products, splat(0))
        store(workspace.minima, slot, vector_sqrt(total) if metric == EUCLIDEAN else total)


@jit_cached
def assign_codes(
    cells: np.ndarray,
    codes: np.ndarray,
    codebook: PackedCodebook,
    workspace: CodeSearchWorkspace,
    labels: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Fill `labels` and `distances` with the nearest of `codes` for each row of `cells`."""
    for first_row in range(0, len(cells), BLOCK_CELLS):
        for slot in range(2 * BLOCK_CELLS):
            workspace.row_indices[slot] = min(first_row + slot, len(cells) - 1)
        _find_winners(cells, codebook, len(codes), workspace)
        _compute_distances(cells, codes, codebook.metric, workspace)
        for slot in range(min(BLOCK_CELLS, len(cells) - first_row)):
            labels[first_row + slot], distances[first_row + slot] = (
                workspace.winners[slot],
                workspace.minima[slot],
            )


@jit_cached
def _accumulate_sums(
    cells: np.ndarray,
    maps: MapBatch,
    scaling: np.ndarray,
    step_ranges: StepRanges,
    is_random: bool,
    codebook: PackedCodebook,
    workspace: CodeSearchWorkspace,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add each step's cell to its winner's sums and count. Unless `is_random`, a step is a row index."""
    row_indices, width = workspace.row_indices, scaling.shape[1]
    for map_index in range(len(maps.sizes)):
        rng_key, start_step, stop_step = (
            step_ranges.rng_keys[map_index],
            step_ranges.starts[map_index],
            step_ranges.stops[map_index],
        )
        code_count = np.int64(maps.sizes[map_index])
        _fill_codebook(codebook, maps.codes[map_index][:code_count], scaling[_CENTER])
        for block_step in range(start_step - BLOCK_CELLS, stop_step, BLOCK_CELLS):
            for slot in range(BLOCK_CELLS):
                step = min(block_step + BLOCK_CELLS + slot, stop_step - 1)
                row_indices[slot] = row_indices[BLOCK_CELLS + slot]
                row_indices[BLOCK_CELLS + slot] = (
                    sample_row_index(rng_key, step, len(cells)) if is_random else step
                )
            if block_step < start_step:
                continue
            _find_winners(cells, codebook, code_count, workspace)
            for slot in range(min(BLOCK_CELLS, stop_step - block_step)):
                row, node = row_indices[slot], np.int64(workspace.winners[slot])
                counts[map_index, node] += 1
                for marker in range(0, width, LANES):
                    centered = _load_markers(cells, row, marker) - load(scaling, _CENTER * width + marker)
                    offset = (map_index * sums.shape[1] + node) * width + marker
                    add_rounded(sums, offset, centered * load(scaling, _SCALE * width + marker))
