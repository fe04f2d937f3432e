"""Tissue coordinates of the clustered cells, stored so that annotate.html is built without the input."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.consensus.calibration import plan_pool_subsample
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.coordinates import has_valid_coordinates
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.io.arrays import from_numpy, to_numpy
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.results.outputs import write_tables
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.subsampling import SubsamplePlan

BACKGROUND_PLAN = SubsamplePlan(
    derive_rng_key(0, "background"), size=600_000, max_per_sample=8_000, has_values=False
)
"""The subsample that shows the outline of the tissue."""
_FILE_NAME = "positions.parquet"
_COLUMNS = ("sample_number", "x", "y", "clustered")


def save_positions(run: RunDirectory, cohort: Cohort) -> None:
    """Write the clustered and the background cells. `clustered` is a row of clusters.parquet, or -1."""
    (run.path / _FILE_NAME).unlink(missing_ok=True)
    if not cohort.has_positions:
        return
    clustering, background = run.clustering, cohort.subsample_cells(BACKGROUND_PLAN)
    candidate_cells = cohort.get_positions(plan_pool_subsample(run.settings))
    assert candidate_cells.positions is not None and background.positions is not None
    clustered_positions = candidate_cells.positions[np.searchsorted(candidate_cells.rows, clustering.rows)]
    # A clustered cell comes first, so `np.unique` keeps it if it is also in the background.
    _, order = np.unique(np.concatenate([clustering.rows, background.rows]), return_index=True)
    x, y = np.concatenate([clustered_positions, background.positions])[order].T
    sample_ids = np.concatenate([clustering.sample_ids, background.samples])[order]
    clustered_rows = np.where(order < len(clustering.rows), order, -1).astype(np.int32)
    has_position = has_valid_coordinates(x, y)
    columns = [from_numpy(column[has_position]) for column in (sample_ids, x, y, clustered_rows)]
    with write_atomically(run.path / _FILE_NAME) as temporary_path:
        write_tables(temporary_path, [pa.Table.from_arrays(columns, list(_COLUMNS))])


def load_positions(run: RunDirectory) -> list[np.ndarray] | None:
    """Return the columns that `save_positions` wrote, or None if the cells have no coordinates."""
    if not (run.path / _FILE_NAME).exists():
        return None
    table = pq.ParquetFile(run.path / _FILE_NAME).read()
    return [to_numpy(table[name]) for name in _COLUMNS] if len(table) else None
