"""Spillover matrices: the fraction of each dye's signal (row) that reaches each detector (column)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import NameIndex, parse_number
from conclave_gpu.io.small_tables import read_small_table

_MAX_CONDITION_NUMBER = 1e8


class Spillover(NamedTuple):
    channels: list[str]
    matrix: np.ndarray


def parse_spillover_keyword(text: str, path: Path) -> Spillover | None:
    """Parse `text`, the spillover keyword of the FCS file `path`: channel count, names, then rows."""
    size_field, *fields = [field.strip() for field in text.strip().strip(",").split(",")]
    if size_field == "0":
        return None
    channel_count = int(size_field) if size_field.isdigit() else -1
    if channel_count < 0 or len(fields) != channel_count + channel_count * channel_count:
        raise InputError(
            f"The spillover matrix in {path} is incomplete: got {len(fields)} fields for size "
            f"{size_field!r:.20}. Set --compensation to a matrix file or to none."
        )
    channels, values = fields[:channel_count], fields[channel_count:]
    rows = [values[channel_count * row : channel_count * (row + 1)] for row in range(channel_count)]
    return _build_spillover(channels, rows, path)


def read_spillover_table(path: Path) -> Spillover:
    """Read a matrix of fractions or percentages: a column per detector, an optionally named row per dye."""
    columns = read_small_table(path)
    n_rows = len(next(iter(columns.values())))
    row_names = columns.pop(next(iter(columns))) if len(columns) == n_rows + 1 else []
    if len(columns) != n_rows:
        raise InputError(
            f"The spillover matrix in {path} must be square; got {n_rows} rows and {len(columns)} channels."
        )
    channels = [name.partition("::")[0].strip() for name in columns]
    row_name_index = NameIndex([name.partition("::")[0] for name in row_names])
    row_order = [row for channel in channels for row in row_name_index.find_indices(channel)]
    row_order = row_order if sorted(row_order) == list(range(n_rows)) else list(range(n_rows))
    rows = [[values[row] for values in columns.values()] for row in row_order]
    return _build_spillover(channels, rows, path)


def _build_spillover(channels: list[str], rows: list[list[str]], path: Path) -> Spillover:
    matrix = np.array([[parse_number(field.removesuffix("%")) for field in row] for row in rows], float)
    if not np.isfinite(matrix).all() or np.linalg.cond(matrix) > _MAX_CONDITION_NUMBER:
        raise InputError(
            f"The spillover matrix in {path} has a value that is not a number, or cannot be inverted. "
            "Set --compensation to another matrix file or to none."
        )
    return Spillover(channels, matrix / 100 if np.allclose(matrix.diagonal(), 100) else matrix)
