"""The join of a run's input columns with its labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from conclave_gpu.core.strings import casefold_name, parse_number
from conclave_gpu.io.arrays import cast_to_string, combine_chunks, factorize_column, from_numpy
from conclave_gpu.io.column_stream import RowStream
from conclave_gpu.io.file_source import FilePlan, FileSource
from conclave_gpu.io.readers.anndata import require_anndata
from conclave_gpu.io.readers.fcs import FcsTable
from conclave_gpu.io.readers.table import BLOCK_ROWS, Columns, Table
from conclave_gpu.io.writers.fcs import FcsWriter

_COPIED_FCS_KEYWORDS = (
    "$SPILLOVER",
    "SPILL",
    "$TIMESTEP",
    "$CYT",
    "$CYTSN",
    "$DATE",
    "$BTIM",
    "$ETIM",
    "$SRC",
)


class LabeledCellExporter:
    """Joins a run's unchanged input, `source`, with its cells.parquet, `cells_path`."""

    def __init__(self, source: FileSource, cells_path: Path) -> None:
        self.source, self._cells_path = source, cells_path
        self._result_columns = pq.read_schema(cells_path).names

    def iter_tables(self, with_markers: bool = True) -> Iterator[pa.Table]:
        """Yield the identifier columns, the columns of all inputs, then the labels. CSV input stays text."""
        plans = self.source.plans
        first_label_index = self._result_columns.index("cell_type")
        result_stream = RowStream(self._cells_path, self._result_columns)
        spellings: dict[str, str] = {}
        indices_by_file = [self._name_input_columns(plan, with_markers, spellings) for plan in plans]
        names = list(dict.fromkeys(name for column_indices in indices_by_file for name in column_indices))
        for plan, column_indices in zip(plans, indices_by_file, strict=True):
            for batch in plan.table.iter_batches(
                sorted(column_indices.values()) or plan.marker_indices[:1], BLOCK_ROWS
            ):
                row_count = len(next(iter(batch.values())))
                results = result_stream.read_rows(row_count)
                input_columns = [
                    _normalize_decimal_separator(batch[column_indices[name]], plan.table)
                    if name in column_indices
                    else pa.nulls(row_count)
                    for name in names
                ]
                yield pa.Table.from_arrays(
                    [
                        *results.columns[:first_label_index],
                        *input_columns,
                        *results.columns[first_label_index:],
                    ],
                    [
                        *self._result_columns[:first_label_index],
                        *names,
                        *self._result_columns[first_label_index:],
                    ],
                )

    def _name_input_columns(
        self, plan: FilePlan, with_markers: bool, spellings: dict[str, str]
    ) -> dict[str, int]:
        """Return a file's column indices by output name, avoiding duplicates and result column names."""
        table = plan.table
        duplicated_indices = {
            index
            for role, index in plan.role_indices.items()
            if table.columns[index] == {"id": "cell_id"}.get(role, role)
        }
        duplicated_indices -= (
            set(plan.sample_column_indices) if len(plan.sample_column_indices) > 1 else set()
        )
        skipped_indices = duplicated_indices | (set() if with_markers else set(plan.marker_indices))
        if table.file_format == "AnnData":  # which may have thousands of variables
            skipped_indices |= set(table.measurement_columns or ()) - set(plan.marker_indices)
        column_indices: dict[str, int] = {}
        spelling_counts = Counter(map(casefold_name, set(table.columns)))
        for index, name in enumerate(table.columns):
            if index not in skipped_indices:
                name = (
                    name
                    if spelling_counts[casefold_name(name)] > 1
                    else spellings.setdefault(casefold_name(name), name)
                )
                if table.labels and table.labels[index] not in ("", name):
                    name = f"{name} :: {table.labels[index]}"
                while not name or name in column_indices or name in self._result_columns:
                    name = f"input_{name or index + 1}"
                column_indices[name] = index
        return column_indices

    def to_anndata(self) -> Any:
        """Return an AnnData with the unnormalized markers, as clustered, in `X` and the rest in `obs`."""
        anndata, source = require_anndata(), self.source
        import pandas as pd

        parts = list(self.iter_tables(with_markers=False))
        identifier_columns = {
            plan.table.columns[index] for plan in source.plans for index in plan.request.strings
        }
        columns = {}
        for name in parts[0].column_names:
            column = _concat_with_common_type([part[name] for part in parts])
            if pa.types.is_string(column.type) and name not in (*self._result_columns, *identifier_columns):
                column = _try_cast_to_numeric(column)
            # HDF5 treats a slash as a path separator.
            key = name.replace("/", "∕") if name != "_index" else "input_index"
            columns[key] = (
                pd.Categorical(column.to_pandas()) if pa.types.is_string(column.type) else column.to_pandas()
            )
        obs = pd.DataFrame(columns)
        has_obs_names = source.settings.id_column == "obs_names" and obs["cell_id"].is_unique
        obs.index = pd.Index(
            obs["cell_id" if has_obs_names else "row"].astype(str).to_numpy(object), dtype=object
        )
        for name in obs.select_dtypes("category"):
            obs[name] = obs[name].cat.set_categories(obs[name].cat.categories.astype(object))
        values = np.empty((len(obs), len(source.markers)), np.float32)
        for chunk in source.iter_chunks():
            values[chunk.start : chunk.start + len(chunk.values)] = chunk.values
        data = anndata.AnnData(values, obs, pd.DataFrame(index=pd.Index(source.markers, dtype=object)))
        if source.settings.x_column:
            data.obsm["spatial"] = obs[["x", "y"]].to_numpy()
        data.uns["conclave"] = {"reading": "; ".join(source.describe_settings())}
        return data

    def write_fcs(self, paths: Sequence[Path]) -> dict[str, list[Any]]:
        """Write each input to its entry of `paths`, with label channels; return the key to their codes."""
        result_columns = self._result_columns[self._result_columns.index("cell_type") :]
        label_columns = [
            name for name in result_columns if name.endswith("type") or name.startswith("cell_type")
        ]
        types = sorted(self._read_distinct_values(label_columns))
        values_by_channel = dict.fromkeys(label_columns, types)
        if self.source.settings.sample_column:
            values_by_channel["sample"] = self._read_distinct_values(["sample"])
        added_channels = [*values_by_channel, "confidence"]
        codes_by_channel = {
            name: {text: number for number, text in enumerate(strings, 1)}
            for name, strings in values_by_channel.items()
        }
        result_stream = RowStream(self._cells_path, self._result_columns)
        for plan, path in zip(self.source.plans, paths, strict=True):
            table, column_indices, names, labels, keywords = self._plan_fcs_channels(plan)
            keywords |= {f"CONCLAVE_TYPE_{number}": name for number, name in enumerate(types, 1)}
            names = [
                *(f"input_{name}" if name in added_channels else name for name in names),
                *added_channels,
            ]
            with FcsWriter(path, names, [*labels, *added_channels], keywords) as writer:
                for batch in table.iter_batches(sorted(set(column_indices)), BLOCK_ROWS):
                    results = result_stream.read_rows(len(batch[column_indices[0]]))
                    channels = [_read_channel(table, batch, index) for index in column_indices]
                    for name in values_by_channel:
                        strings, codes = factorize_column(results[name])
                        channels.append(np.array([codes_by_channel[name][text] for text in strings])[codes])
                    writer.write(np.column_stack([*channels, results["confidence"].to_numpy()]))
        key_rows = [
            (name, *pair)
            for name in ("cell_type", "sample")
            for pair in enumerate(values_by_channel.get(name, ()), 1)
        ]
        key_columns = map(list, zip(*key_rows, strict=True))
        return dict(zip(("channel", "value", "name"), key_columns, strict=True))

    def _read_distinct_values(self, columns: list[str]) -> list[str]:
        batches = pq.ParquetFile(self._cells_path).iter_batches(columns=columns)
        return list(
            dict.fromkeys(
                text for batch in batches for column in batch.columns for text in factorize_column(column)[0]
            )
        )

    def _plan_fcs_channels(
        self, plan: FilePlan
    ) -> tuple[Table, list[int], list[str], list[str], dict[str, str]]:
        """Return the table to read, its column indices, their names and labels, and extra FCS keywords."""
        table = plan.table
        if isinstance(table, FcsTable):
            # Uncompensated and with its matrix, as gating programs expect.
            table, column_indices = FcsTable(table.path, "none"), list(range(len(table.columns)))
            keywords = {
                key: table.data_set.keywords.get(key.lstrip("$").lower(), "") for key in _COPIED_FCS_KEYWORDS
            }
            keywords |= {
                f"$P{index + 1}R": f"{np.ceil(table.get_full_scale([index]) or 1):.0f}"
                for index in column_indices
            }
            return table, column_indices, table.columns, list(table.labels), keywords
        head = table.read_head(range(len(table.columns))) if table.file_format != "AnnData" else {}
        numeric_indices = [
            index
            for index, strings in head.items()
            if any(strings) and None not in map(parse_number, strings)
        ]
        other_indices = sorted(
            {*numeric_indices, *(index for columns in plan.axis_indices.values() for index in columns)}
            - set(plan.marker_indices)
        )
        names = [
            *self.source.markers,
            *(table.columns[index] or f"column {index + 1}" for index in other_indices),
        ]
        names = [
            name if name not in names[:index] else f"{name} ({index + 1})" for index, name in enumerate(names)
        ]
        return table, [*plan.marker_indices, *other_indices], names, names, {}


def _read_channel(table: Table, batch: Columns, column: int) -> np.ndarray:
    """Return `column` of `batch` as numbers, as FCS requires; text in a non-marker column becomes NaN."""
    try:
        return table.to_numbers(batch[column], column, 0)
    except ValueError:
        strings, codes = factorize_column(batch[column])
        return np.array([parse_number(text, table.decimal_separator) for text in strings], float)[codes]


def _normalize_decimal_separator(
    column: pa.Array | pa.ChunkedArray, table: Table
) -> pa.Array | pa.ChunkedArray:
    """Replace decimal commas in the numbers of `column` with points, which the output always uses."""
    if table.decimal_separator == "." or not pa.types.is_string(column.type):
        return column
    return pc.replace_substring_regex(column, r"^\s*([+-]?\d*),(\d+([eE][+-]?\d+)?)\s*$", r"\1.\2")


def _concat_with_common_type(parts: list[pa.ChunkedArray]) -> pa.Array:
    """Concatenate `parts`, whose types may differ between files, as booleans, numbers or strings."""
    data_types = {part.type for part in parts} - {pa.null()}
    if data_types == {pa.bool_()} and not any(part.null_count for part in parts):
        data_type = pa.bool_()
    elif all(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) for data_type in data_types):
        data_type = data_types.pop() if len(data_types) == 1 else pa.float64()
    else:
        return pa.concat_arrays([cast_to_string(part) for part in parts])
    return pa.concat_arrays([combine_chunks(part.cast(data_type, safe=False)) for part in parts])


def _try_cast_to_numeric(column: pa.Array) -> pa.Array:
    if pc.any(pc.match_substring_regex(column, r"^0\d")).as_py():  # a leading zero marks an identifier
        return column
    for data_type in pa.int64(), pa.float64():
        try:
            return column.cast(data_type)
        except pa.ArrowInvalid:
            continue
    strings, codes = factorize_column(column)
    numbers = [parse_number(text) for text in strings]
    return column if None in numbers else from_numpy(np.array(numbers)[codes])
