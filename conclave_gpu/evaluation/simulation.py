"""`conclave simulate`: writes simulated cells to a file."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from conclave_gpu.core.errors import InputError, require_choice
from conclave_gpu.evaluation import dummy, tissue
from conclave_gpu.io.arrays import from_numpy, make_string_column, to_numpy
from conclave_gpu.results.outputs import write_new_table

DATASET_NAMES = (*dummy.DESIGNS, "tissue")
_BATCH_ROWS = 1 << 17


def simulate_table(
    dataset_name: str,
    n_cells: int = dummy.DEFAULT_CELL_COUNT,
    overlap: float | None = None,
    noise: float = 0,
    seed: int = 0,
) -> pa.Table:
    """Return a table with a row per cell and the true type in the column `cell_type`."""
    require_choice("The data set", dataset_name, DATASET_NAMES)
    dummy.validate_cell_count(n_cells)
    dummy.validate_noise_level(noise)
    if dataset_name != "tissue":
        cells = dummy.simulate_dummy_cells(
            dataset_name, n_cells, dummy.DEFAULT_OVERLAP if overlap is None else overlap, seed
        )
        columns = dict(zip(cells.markers, map(from_numpy, cells.values.T), strict=True))
        columns["cell_type"] = make_string_column(cells.types).take(from_numpy(cells.truth))
        markers = cells.markers
    elif overlap is None:
        table, markers = tissue.simulate_tissue_cohort(n_cells, seed=seed), list(tissue.MARKERS)
        columns = {name: table[name] for name in table.column_names}
    else:
        raise InputError(
            f"--overlap applies only to dummy6 and dummy25; got {overlap:g}. Omit it for tissue."
        )
    if noise:
        values = np.column_stack([to_numpy(columns[marker]) for marker in markers])
        values = dummy.add_noise(values, noise, seed, values.std(axis=0, dtype=np.float64))
        columns |= zip(markers, map(from_numpy, values.T), strict=True)
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def write_simulated_table(
    output_path: Path, dataset_name: str, n_cells: int, overlap: float | None, noise: float, seed: int
) -> pa.Table:
    """Write a new Parquet or CSV file, by the extension of `output_path`. No file is overwritten."""
    table = simulate_table(dataset_name, n_cells, overlap, noise, seed)
    write_new_table(
        output_path, (table.slice(start, _BATCH_ROWS) for start in range(0, len(table), _BATCH_ROWS))
    )
    return table
