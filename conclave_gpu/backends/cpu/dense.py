"""The labeller's and the SOM's inner loop: four rows of a layer on a block of cells, summed in registers."""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from conclave_gpu.backends.cpu.jit import jit_inline
from conclave_gpu.backends.cpu.simd import LANES, emit_broadcast, emit_fma, intrinsic, transpose

BLOCK_CELLS = 4 * LANES
GROUP_ROWS = 4


def _get_step_cells(context: Any) -> int:
    """Return the cells per iteration: 16 accumulator registers on AVX-512 and NEON, and 8 on AVX2."""
    _, cpu_name, features = context.codegen().magic_tuple()
    return BLOCK_CELLS if "+avx512f" in features or cpu_name == "x86-64-v4" else LANES


@intrinsic
def apply_group(
    typing_context: Any, layer: Any, group: Any, inputs: Any, outputs: Any, first_row: Any
) -> Any:
    """Write one group of `layer`, as `pack_layer` arranges it, to `GROUP_ROWS` rows of `outputs`.

    `inputs` and `outputs` are float32 (rows, BLOCK_CELLS). No bounds are checked.
    """
    return define_group_loop(emit_fma, layer, inputs, outputs)


def define_group_loop(emit_term: Any, layer: Any, inputs: Any, outputs: Any) -> Any:
    """Define a variant of `apply_group`. `emit_term(builder, cells, weight, total)` adds a term."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        layer, inputs, outputs = (
            context.make_array(signature.args[index])(context, builder, args[index]) for index in (0, 2, 3)
        )
        group, first_row = args[1], args[4]
        step_cells, index_type = _get_step_cells(context), group.type
        vector_type = ir.VectorType(ir.FloatType(), LANES)

        def get_row(data: Any, row: Any, row_length: int) -> Any:
            return builder.gep(data, [builder.mul(row, index_type(row_length))])

        def get_cells(array: Any, row: Any, first_cell: Any, offset: int) -> Any:
            address = builder.gep(get_row(array.data, row, BLOCK_CELLS), [first_cell])
            return builder.bitcast(builder.gep(address, [index_type(offset)]), vector_type.as_pointer())

        def load_weight(weights: Any, row: int) -> Any:
            return emit_broadcast(builder, builder.load(builder.gep(weights, [index_type(row)])))

        term_count = builder.extract_value(layer.shape, 1)
        biases = get_row(layer.data, builder.mul(group, term_count), GROUP_ROWS)
        weights = get_row(biases, index_type(1), GROUP_ROWS)
        offsets = range(0, step_cells, LANES)
        accumulators = {
            key: cgutils.alloca_once(builder, vector_type) for key in product(range(GROUP_ROWS), offsets)
        }
        with cgutils.for_range_slice(builder, *map(index_type, (0, BLOCK_CELLS, step_cells))) as (
            first_cell,
            _,
        ):
            for (row, _), total in accumulators.items():
                builder.store(load_weight(biases, row), total)
            with cgutils.for_range(builder, builder.sub(term_count, index_type(1))) as loop:
                for (row, offset), total in accumulators.items():
                    cells = builder.load(get_cells(inputs, loop.index, first_cell, offset), align=4)
                    weight = load_weight(get_row(weights, loop.index, GROUP_ROWS), row)
                    builder.store(emit_term(builder, cells, weight, builder.load(total)), total)
            for (row, offset), total in accumulators.items():
                address = get_cells(outputs, builder.add(first_row, index_type(row)), first_cell, offset)
                builder.store(builder.load(total), address, align=4)

    return types.void(layer, types.intp, inputs, outputs, types.intp), emit_code


@jit_inline
def transpose_block(rows: np.ndarray, columns: np.ndarray) -> None:
    """Copy (BLOCK_CELLS, a multiple of 16) `rows` to `columns`, which has the layout of a layer's inputs."""
    for cell in range(0, BLOCK_CELLS, LANES):
        for marker in range(0, rows.shape[1], LANES):
            transpose(rows, cell * rows.shape[1] + marker, columns, marker * BLOCK_CELLS + cell)
