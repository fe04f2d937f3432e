"""A simulated cohort of any size on disk: 20 types, and a staining gain for each file."""

from collections import Counter
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from conclave_gpu.io.arrays import factorize_column, from_numpy, to_numpy
from conclave_gpu.io.column_stream import RowStream
from conclave_gpu.io.writers.fcs import FcsWriter

TYPE_COUNT = 20
FCS_COFACTOR = 5
BLOCK_ROWS, NOISE_LENGTH = 1 << 16, 1 << 22
PIXELS_PER_CELL = 400


class CohortShape(NamedTuple):
    cell_count: int
    marker_count: int
    file_count: int
    row_group_size: int
    has_positions: bool

    @property
    def name(self):
        return "cohort-{}x{}-{}-{}-{:d}".format(*self)


@cache
def make_type_parameters(marker_count):
    """Return the type means (arcsinh scale), cumulative type frequencies (25% to 0.3% each) and noise."""
    rng, shape = np.random.default_rng(0), (TYPE_COUNT, marker_count)
    means = np.where(rng.random(shape) < 0.3, rng.uniform(1.5, 4, shape), 0.3)
    frequencies = np.geomspace(80, 1, TYPE_COUNT)
    noise = 0.7 * rng.standard_normal(NOISE_LENGTH + BLOCK_ROWS, "f4")
    return means.astype("f4"), np.cumsum(frequencies) / frequencies.sum(), noise


def write_parquet_sample(directory, shape, index):
    """Write sample `index`. For speed, each column's noise is a random slice of one shared array."""
    cell_count = (shape.cell_count + index) // shape.file_count
    means, cumulative_frequencies, noise = make_type_parameters(shape.marker_count)
    rng = np.random.default_rng([1, index])
    means = means * rng.lognormal(0, 0.1, shape.marker_count).astype("f4")
    side_length = (PIXELS_PER_CELL * cell_count) ** 0.5

    def make_block(size):
        truth = np.searchsorted(cumulative_frequencies, rng.random(size)).astype(np.int8)
        columns = {
            f"CD{marker + 1}": means[:, marker].take(truth) + noise[rng.integers(NOISE_LENGTH) :][:size]
            for marker in range(shape.marker_count)
        }
        if shape.has_positions:
            columns |= {axis: side_length * rng.random(size, "f4") for axis in "xy"}
        return pa.Table.from_arrays([*map(from_numpy, (*columns.values(), truth))], [*columns, "truth"])

    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(
        directory / f"sample{index:04d}.parquet", make_block(0).schema, **options
    ) as writer:
        for first_row in range(0, cell_count, shape.row_group_size):
            group_size = min(shape.row_group_size, cell_count - first_row)
            sizes = np.diff([*range(0, group_size, BLOCK_ROWS), group_size])
            writer.write_table(pa.concat_tables(map(make_block, sizes)), row_group_size=shape.row_group_size)


def convert_sample(directory, file_format, parquet_path):
    """Convert `parquet_path` to CSV (four decimals) or FCS (values before arcsinh, no positions)."""
    source, path = pq.ParquetFile(parquet_path), directory / f"{parquet_path.stem}.{file_format}"
    names = [name for name in source.schema_arrow.names if name != "truth"]
    if file_format == "fcs":
        names = [name for name in names if name.startswith("CD")]
    blocks = (np.stack(list(map(to_numpy, batch.columns))) for batch in source.iter_batches(columns=names))
    if file_format == "fcs":
        with FcsWriter(path, names, names, {}) as writer:
            for block in blocks:
                writer.write(FCS_COFACTOR * np.sinh(block.T))
    else:
        with pyarrow.csv.CSVWriter(path, pa.schema(dict.fromkeys(names, pa.float64()))) as writer:
            for block in blocks:
                writer.write(pa.Table.from_arrays([*map(from_numpy, block.astype(float).round(4))], names))


def create_cohort(parent_directory, shape, file_format, pool):
    """Return the directory of the cohort in `file_format`, writing it first if it does not exist."""
    directory = parent_directory / (shape.name if file_format == "parquet" else f"{shape.name}-{file_format}")
    if not directory.exists():
        temporary_directory = directory.with_suffix(".partial")
        temporary_directory.mkdir(parents=True, exist_ok=True)
        if file_format == "parquet":
            list(pool.map(partial(write_parquet_sample, temporary_directory, shape), range(shape.file_count)))
        else:
            parquet_paths = create_cohort(parent_directory, shape, "parquet", pool).iterdir()
            list(pool.map(partial(convert_sample, temporary_directory, file_format), parquet_paths))
        temporary_directory.rename(directory)
    return directory


def compute_accuracy(parquet_directory, cells_path, column):
    """Return the purity and the adjusted Rand index of the labels in `column` of `cells_path`."""
    labels, counts = RowStream(cells_path, [column]), Counter()
    for path in sorted(parquet_directory.iterdir()):
        for batch in pq.ParquetFile(path).iter_batches(BLOCK_ROWS, columns=["truth"]):
            names, codes = factorize_column(labels.read_rows(len(batch))[column])
            pairs = np.bincount(
                codes * TYPE_COUNT + to_numpy(batch["truth"]), minlength=len(names) * TYPE_COUNT
            )
            for name, row in zip(names, pairs.reshape(-1, TYPE_COUNT), strict=True):
                counts[name] += row
    table = np.array(list(counts.values()), float)
    joint_pairs, label_pairs, truth_pairs, all_pairs = (
        (sizes * (sizes - 1)).sum() for sizes in (table, table.sum(axis=1), table.sum(axis=0), table.sum())
    )
    expected_pairs = label_pairs * truth_pairs / all_pairs
    rand_index = (joint_pairs - expected_pairs) / ((label_pairs + truth_pairs) / 2 - expected_pairs)
    return table.max(axis=1).sum() / table.sum(), rand_index
