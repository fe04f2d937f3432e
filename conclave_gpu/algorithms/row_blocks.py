"""Row-wise array code, in cache-sized blocks on the host's threads or in one call on a GPU."""

from collections.abc import Callable

import numpy as np

from conclave_gpu.backends import is_on_device
from conclave_gpu.backends.protocol import Array, Backend

_BLOCK_VALUES = 1 << 17
"""Small enough for temporaries to stay in the cache, and large enough that threads seldom need the GIL."""


def map_row_blocks(
    backend: Backend, function: Callable[..., Array], values: Array, *row_arrays: Array
) -> Array:
    """Return `function(values, *row_arrays)`, for a `function` that treats each row independently.

    `function` must not use `backend.threads`.
    """
    block_rows = max(1, _BLOCK_VALUES // values.shape[1])
    if is_on_device(values) or len(values) <= block_rows:
        return function(values, *row_arrays)

    def compute_block(rows: slice) -> np.ndarray:
        return function(values[rows], *(array[rows] for array in row_arrays))

    first_row = compute_block(slice(1))
    output = np.empty((len(values), *first_row.shape[1:]), first_row.dtype)

    def fill_part(part: slice) -> None:
        for start in range(part.start, part.stop, block_rows):
            rows = slice(start, min(start + block_rows, part.stop))
            output[rows] = compute_block(rows)

    backend.threads.map(fill_part, backend.threads.split(0, len(values), 32 * values.shape[1]))
    return output


def find_incomplete_rows(backend: Backend, values: Array) -> np.ndarray:
    """Return whether each row contains NaN, on the host. `values` may be on the host under any backend."""
    xp = backend.xp if is_on_device(values) else np

    def check_block(block: Array) -> Array:
        is_missing = xp.isnan(block)
        # A reduction per row is several times slower than one over the block.
        return is_missing.any(axis=1) if is_missing.any() else xp.zeros(len(block), np.bool_)

    return backend.to_host(map_row_blocks(backend, check_block, values))
