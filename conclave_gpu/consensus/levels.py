"""The subtype and hierarchy levels of a run, as additional columns of its cells.parquet."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.annotation.hierarchy import HIERARCHY_LEVELS, Hierarchy
from conclave_gpu.annotation.naming import NO_MARKER_NAME
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.consensus.storage.serialization import save_model
from conclave_gpu.core.cell_types import EXCLUDED, UNKNOWN
from conclave_gpu.io.arrays import factorize_column, from_numpy, make_dictionary_column, to_numpy
from conclave_gpu.io.column_stream import RowStream
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.results.manifest import LABELED
from conclave_gpu.results.outputs import write_tables

_SUBTYPE_COLUMNS = ("cell_subtype", "subtype_confidence")
_LEVEL_COLUMNS = (*_SUBTYPE_COLUMNS, *(f"cell_type_{level}" for level in HIERARCHY_LEVELS))


def _get_subtype_name(cell_type: str, name: str) -> str:
    return cell_type if name in (UNKNOWN, EXCLUDED) or name.endswith(NO_MARKER_NAME) else name


def write_levels(run: RunDirectory, subruns: list[RunDirectory], subclustered_types: list[str]) -> None:
    """Update the level columns and model/subtypes from the labelled `subruns` of `subclustered_types`."""
    cells_path, hierarchy = run.path / "cells.parquet", run.hierarchy
    if not (subclustered_types or hierarchy.groups or run.manifest.get("subtypes")):
        return
    dropped_columns = () if subclustered_types else _SUBTYPE_COLUMNS
    with write_atomically(cells_path) as temporary_path:
        write_tables(
            temporary_path, _iter_tables_with_levels(cells_path, subruns, hierarchy, dropped_columns)
        )
        run.record_state(LABELED, subtypes={})
        shutil.rmtree(run.path / "model" / "subtypes", ignore_errors=True)
        for subrun in subruns:
            save_model(run.path / "model" / "subtypes" / subrun.path.name, subrun.model)
    run.record_state(LABELED, subtypes={subrun.manifest["within"]: subrun.path.name for subrun in subruns})


def _iter_tables_with_levels(
    cells_path: Path, subruns: list[RunDirectory], hierarchy: Hierarchy, dropped_columns: tuple[str, ...]
) -> Iterator[pa.Table]:
    string_columns = [
        field.name for field in pq.ParquetFile(cells_path).schema_arrow if field.type == pa.string()
    ]
    streams = {
        subrun.manifest["within"]: RowStream(subrun.path / "cells.parquet", ["cell_type", "confidence"])
        for subrun in subruns
    }
    with pq.ParquetFile(cells_path, read_dictionary=string_columns) as file:
        for batch in file.iter_batches(
            columns=[name for name in file.schema_arrow.names if name not in _LEVEL_COLUMNS]
        ):
            table = pa.Table.from_batches([batch])
            for name, column in _build_level_columns(table, streams, hierarchy).items():
                table = table.append_column(name, column)
            yield table.drop_columns(list(dropped_columns))


def _build_level_columns(
    cells: pa.Table, streams: dict[str, RowStream], hierarchy: Hierarchy
) -> dict[str, pa.Array]:
    types, type_codes = factorize_column(cells["cell_type"])
    name_pairs = [(name, name) for name in types]  # (subtype, type) for each code
    codes = type_codes.copy()
    confidence = to_numpy(cells["confidence"]).copy()
    for cell_type, stream in streams.items():
        subrun_cells = stream.read_rows(len(cells))
        if cell_type in types:
            names, name_codes = factorize_column(subrun_cells["cell_type"])
            is_member = type_codes == types.index(cell_type)
            codes[is_member] = len(name_pairs) + name_codes[is_member]
            confidence[is_member] *= to_numpy(subrun_cells["confidence"])[is_member]
            name_pairs += [(_get_subtype_name(cell_type, name), cell_type) for name in names]

    def make_column(names: list[str]) -> pa.Array:
        unique_names, name_indices = np.unique(np.array(names, object), return_inverse=True)
        return make_dictionary_column(name_indices[codes], list(unique_names))

    columns = {
        "cell_subtype": make_column([subtype for subtype, _ in name_pairs]),
        "subtype_confidence": from_numpy(confidence),
    }
    group_columns = {
        f"cell_type_{level}": make_column([hierarchy.get_group(level, *pair) for pair in name_pairs])
        for level in hierarchy.groups
    }
    return columns | group_columns
