"""Integer sums over labelled cells, for the CPU labeller and for labels from other classifiers."""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import (
    LANES,
    add_rounded,
    count_trailing_zeros,
    load_masked,
    mask_less_equal,
    select_if_equal,
    select_if_less,
    splat,
)
from conclave_gpu.backends.cpu.tiles import allocate_aligned
from conclave_gpu.backends.labeler import (
    CONFIDENCE_UNITS,
    MAX_VALUE_UNITS,
    SKIPPED,
    CellBatch,
    CellLabels,
    Flag,
    LabelSums,
)
from conclave_gpu.backends.labeler_inputs import require_range, require_shape, validate_batch

_ALL_LANES = (1 << LANES) - 1
_UNLIKE_TEMPLATE = int(Flag.UNLIKE_TEMPLATE)


class HostBatch(NamedTuple):
    """A `CellBatch` converted for compiled code. An absent array is empty."""

    values: np.ndarray
    sample_ids: np.ndarray
    sample_indices: np.ndarray
    tile_indices: np.ndarray
    value_scales: np.ndarray


def view_read_only(values: Any, dtype: Any) -> np.ndarray:
    """Return a C-ordered, read-only view, so that Numba compiles once for writable and Arrow's arrays."""
    view = np.require(() if values is None else values, dtype, ["C", "A", "E"]).view()
    view.flags.writeable = False
    return view


def convert_batch(batch: CellBatch) -> HostBatch:
    """Return read-only views of the arrays of `batch`."""
    return HostBatch(
        values=view_read_only(batch.values, np.float32),
        sample_ids=view_read_only(batch.sample_ids, np.int32),
        sample_indices=view_read_only(batch.sample_indices, np.int32),
        tile_indices=view_read_only(batch.tile_indices, np.int32),
        value_scales=view_read_only(batch.value_scales, np.float32),
    )


def _count_summed_columns(batch: CellBatch) -> int:
    return 0 if batch.value_scales is None else len(batch.value_scales)


def allocate_sums(batch: CellBatch, *, head_count: int, unknown_code: int) -> LabelSums:
    """Return zeroed sums, in which `value_sums` is padded to a multiple of `LANES` until `trim_sums`."""
    sample_count, type_count = len(batch.sample_ids), unknown_code + 1
    column_count = _count_summed_columns(batch)
    padded_count = column_count + -column_count % LANES
    return LabelSums(
        type_counts=np.zeros((sample_count, head_count, type_count), np.int64),
        confidence_units=np.zeros((sample_count, type_count), np.int64),
        disputed_counts=np.zeros(sample_count, np.int64),
        novel_counts=np.zeros(sample_count, np.int64),
        agreement_counts=np.zeros(2 ** (head_count - 1), np.int64),
        value_sums=allocate_aligned((sample_count, type_count, 2 * padded_count)).view(np.int64),
        missing_counts=np.zeros((sample_count, type_count, column_count), np.int64),
        tile_counts=np.zeros(batch.tile_count, np.int64),
        tile_confidence_units=np.zeros(batch.tile_count, np.int64),
    )


def trim_sums(sums: LabelSums) -> LabelSums:
    """Return `sums` without the padding columns of `value_sums`."""
    return sums._replace(
        value_sums=np.ascontiguousarray(sums.value_sums[..., : sums.missing_counts.shape[2]])
    )


@jit_inline
def add_cell(batch: HostBatch, labels: CellLabels, row: int, sums: LabelSums) -> None:
    """Add one analysed cell to every sum."""
    types, unknown_code = labels.types, sums.type_counts.shape[2] - 1
    # Unsigned indices skip Numba's wraparound check.
    cell, sample = np.uintp(row), np.uintp(batch.sample_indices[row])
    consensus = types[0, cell]
    confidence_units = np.int64(np.rint(labels.confidence[cell] * np.float32(CONFIDENCE_UNITS)))
    sums.type_counts[sample, 0, consensus] += 1
    sums.confidence_units[sample, consensus] += confidence_units
    sums.novel_counts[sample] += labels.flags[cell] == _UNLIKE_TEMPLATE
    agreeing_methods, is_disputed = 0, len(types) > 2
    for head in range(np.uintp(1), np.uintp(len(types))):
        code = types[head, cell]
        sums.type_counts[sample, head, code] += 1
        agreeing_methods |= (code == consensus) << (np.intp(head) - 1)
        is_disputed &= code != unknown_code
        for previous_head in range(np.uintp(1), head):
            is_disputed &= code != types[previous_head, cell]
    sums.disputed_counts[sample] += is_disputed
    sums.agreement_counts[np.uintp(agreeing_methods)] += consensus != unknown_code
    if len(batch.tile_indices) and batch.tile_indices[cell] != SKIPPED:
        tile = np.uintp(batch.tile_indices[cell])
        sums.tile_counts[tile] += 1
        sums.tile_confidence_units[tile] += confidence_units

    column_count, lower, upper = len(batch.value_scales), splat(-MAX_VALUE_UNITS), splat(MAX_VALUE_UNITS)
    sum_offset = (np.intp(sample) * (unknown_code + 1) + consensus) * sums.value_sums.shape[2]
    for column in range(0, column_count, LANES):
        value = load_masked(batch.values, row * column_count + column, column_count - column)
        scaled = value * load_masked(batch.value_scales, column, column_count - column)
        scaled = select_if_equal(scaled, scaled, scaled, splat(0.0))
        scaled = select_if_less(upper, scaled, upper, scaled)
        scaled = select_if_less(scaled, lower, lower, scaled)
        add_rounded(sums.value_sums, sum_offset + column, scaled)
        missing_lanes = mask_less_equal(value, value) ^ _ALL_LANES
        while missing_lanes:
            sums.missing_counts[sample, consensus, column + count_trailing_zeros(missing_lanes)] += 1
            missing_lanes &= missing_lanes - 1


@jit_cached
def _add_cells(batch: HostBatch, labels: CellLabels, sums: LabelSums) -> None:
    for row in range(len(batch.sample_indices)):
        if batch.sample_indices[row] != SKIPPED:
            add_cell(batch, labels, row, sums)


def sum_labels(batch: CellBatch, labels: CellLabels, *, unknown_code: int) -> LabelSums:
    """Sum `labels` over every cell whose sample index is not `SKIPPED`, regardless of its flag.

    `batch.values` is on the host, and the batch may have any number of cells.
    """
    validate_batch(batch)
    head_count, cell_count = len(labels.types), len(batch.values)
    require_shape("labels.types", labels.types, (head_count, cell_count))
    require_shape("labels.confidence", labels.confidence, (cell_count,))
    require_shape("labels.flags", labels.flags, (cell_count,))
    require_range("labels.types", labels.types[:, batch.sample_indices != SKIPPED], 0, unknown_code)
    dtypes = np.uint16, np.float32, np.float32, np.int8
    label_arrays = (
        np.require(array, dtype, ["C", "W", "A", "E"]) for array, dtype in zip(labels, dtypes, strict=True)
    )
    sums = allocate_sums(batch, head_count=head_count, unknown_code=unknown_code)
    _add_cells(convert_batch(batch), CellLabels(*label_arrays), sums)
    return trim_sums(sums)
