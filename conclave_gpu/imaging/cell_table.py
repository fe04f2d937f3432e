"""The cell table of a cohort of images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.imaging.fields import ImageField, iter_fields_with_progress, resolve_common_channels
from conclave_gpu.imaging.quantify import measure_cells
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column
from conclave_gpu.results.outputs import write_new_table

CELL_TABLE = "cell_table.parquet"


def list_image_files(fields: Sequence[ImageField]) -> list[Path]:
    """Return the paths of the images and masks of `fields`."""
    planes = (plane for field in fields for plane in (*field.planes.values(), field.mask, field.nuclear_mask))
    return [plane.path for plane in planes if plane]


def iter_cell_tables(
    threads: ThreadPool, fields: Sequence[ImageField], channels: Sequence[str]
) -> Iterator[pa.Table]:
    """Yield one cell table per field. Nuclei are measured if every field has a nuclear mask."""
    fields_without_nuclei = [field.name for field in fields if field.nuclear_mask is None]
    n_cells = 0
    if 0 < len(fields_without_nuclei) < len(fields):
        log.warning("Nuclei are not measured, as field %s has no nuclear mask.", fields_without_nuclei[0])
    for field in iter_fields_with_progress("Measuring cells", fields):
        columns = measure_cells(threads, field, channels, include_nuclei=not fields_without_nuclei)
        if not (cell_count := len(columns["label"])):
            log.warning("The mask of field %s has no cells.", field.name)
        n_cells += cell_count
        arrays = [
            *map(from_numpy, columns.values()),
            make_dictionary_column(np.zeros(cell_count), [field.name]),
        ]
        yield pa.Table.from_arrays(arrays, [*columns, "fov"])
    if not n_cells:
        raise InputError(
            "The masks contain no cells. Check that they are label images, with 0 for background."
        )


def write_cell_table(
    fields: Sequence[ImageField], output_path: Path, channels: Sequence[str], threads: ThreadPool
) -> Path:
    """Write the cell table to `output_path`: a new CSV or Parquet file, or a directory. Return the file."""
    if output_path.is_dir() or not output_path.suffix:
        output_path /= CELL_TABLE
    write_new_table(output_path, iter_cell_tables(threads, fields, resolve_common_channels(fields, channels)))
    return output_path
