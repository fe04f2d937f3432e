"""Read a bounded subsample of marker values from across a cohort's files."""

from collections.abc import Sequence

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.io.raw_values import DETECTION_ROWS, choose_spaced_indices
from conclave_gpu.io.readers.table import ColumnRequest
from conclave_gpu.io.schema.roles import InputFile

_MAX_FILES = 16
_MAX_DECODED_VALUES = 1 << 23


def read_value_subsample(inputs: Sequence[InputFile], markers: Sequence[str]) -> np.ndarray:
    """Return about `DETECTION_ROWS` rows of `markers`. The order of `inputs` has no effect."""
    inputs = sorted(inputs, key=lambda input_file: (input_file.table.path.name, input_file.table.path))
    inputs = [inputs[index] for index in choose_spaced_indices(len(inputs), _MAX_FILES)]
    row_count = DETECTION_ROWS // len(inputs)
    max_decoded_rows = max(row_count, _MAX_DECODED_VALUES // (len(inputs) * len(markers)))
    subsamples = [np.empty((0, len(markers)), np.float32)]
    for table, layout in inputs:
        request = ColumnRequest([layout.get_marker_index(name, table) for name in markers])
        try:
            batches = list(table.iter_subsample_batches(request.columns, row_count, max_decoded_rows))
            sizes = [len(batch[request.columns[0]]) for batch in batches]
            indices = choose_spaced_indices(sum(sizes), row_count)
            for batch, size in zip(batches, sizes, strict=True):
                rows = indices[(indices >= 0) & (indices < size)]
                columns = [table.to_numbers(batch[index], index, 0)[rows] for index in request.markers]
                subsamples.append(np.column_stack(columns))
                indices = indices - size
        except InputError:
            continue  # reading the whole file reports the error with its row number
    return np.concatenate(subsamples)
