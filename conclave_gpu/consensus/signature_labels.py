"""Storing the types that signatures gave the clustered cells, and combining them with manual names."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from conclave_gpu.annotation.cell_assignment import CellTypes
from conclave_gpu.annotation.matching import match_majority_types
from conclave_gpu.annotation.tables import AnnotationTable
from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.model import CellVotes
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.cell_types import Vocabulary, make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.results.arrays import load_arrays, save_arrays


def _get_path(run: RunDirectory) -> Path:
    return run.path / "signature_labels.npz"


def has_signature_labels(run: RunDirectory) -> bool:
    return _get_path(run).exists()


def save_signature_labels(run: RunDirectory, cell_types: CellTypes) -> None:
    arrays = {"types": np.array(cell_types.names), "codes": cell_types.codes, "rows": run.clustering.rows}
    save_arrays(_get_path(run), arrays)


def remove_signature_labels(run: RunDirectory) -> None:
    _get_path(run).unlink(missing_ok=True)


def load_signature_labels(run: RunDirectory) -> CellTypes | None:
    """Return the types that signatures gave the clustered cells of `run`, or None if it has none."""
    if not (path := _get_path(run)).exists():
        return None
    arrays = load_arrays(path)
    if not arrays.keys() >= {"types", "codes", "rows"} or not np.array_equal(
        arrays["rows"], run.clustering.rows
    ):
        raise InputError(f"{path} belongs to another clustering. Run 'conclave annotate' again.")
    return CellTypes(arrays["types"].tolist(), arrays["codes"])


def is_table_reset(table: AnnotationTable) -> bool:
    """Return whether most generated names in `table` are erased, as after emptying its name column."""
    name_pairs = zip(table.names, table.get_column("automatic"), strict=True)
    is_erased = [not name for name, automatic_name in name_pairs if automatic_name]
    return 2 * sum(is_erased) > len(is_erased)


def combine_votes(
    cell_types: CellTypes,
    clustering: Clustering,
    tables: dict[str, AnnotationTable],
    rename: Callable[[str], str],
) -> CellVotes:
    """Return each method's vote on each cell: its type in `cell_types`, unless a person named its cluster.

    A name under one method wins over the signatures under all. `rename` maps a name to the type it votes for.
    """
    table_names = [name for table in tables.values() for name in table.names]
    vocabulary = Vocabulary.from_names(map(rename, [*cell_types.names, *table_names]))
    manual_columns = []
    entered_by_generated: dict[str, set[str]] = {}
    for method, table in tables.items():
        cluster_ids = clustering.clusters[method]
        matches = match_majority_types(cluster_ids, cell_types.codes, cell_types.names)
        is_manual, is_reset = [], is_table_reset(table)
        for name, is_edited, match in zip(table.names, table.is_manual, matches, strict=True):
            # A suggestion that was accepted in the page is stored as an automatic name.
            is_renamed = is_edited or make_label_key(name) != make_label_key(match.name)
            is_manual.append(is_renamed if name else is_edited and not is_reset)
            entered_by_generated.setdefault(match.name, set()).add(name if is_manual[-1] else match.name)
        cluster_codes = np.where(is_manual, vocabulary.encode(map(rename, table.names)), -1)
        manual_columns.append(cluster_codes[cluster_ids])
    # Giving all clusters of a type the same new name renames the type, with its cells in other clusters.
    type_names = [
        min(entered) if len(entered := entered_by_generated.get(name, set())) == 1 else name
        for name in cell_types.names
    ]
    manual_codes = np.column_stack(manual_columns)
    default_codes = vocabulary.encode([*map(rename, type_names), ""])[cell_types.codes]
    # An erased name has the highest code, that of Unknown, so another method's name takes precedence.
    lowest_codes = np.where(manual_codes < 0, len(vocabulary.types), manual_codes).min(axis=1)
    has_name = lowest_codes < vocabulary.unknown_index
    manual_codes[has_name[:, None] & (manual_codes == vocabulary.unknown_index)] = -1
    # Where manual names conflict, the other methods vote with the signatures.
    is_unanimous = manual_codes.max(axis=1) == lowest_codes
    default_codes = np.where(is_unanimous, lowest_codes, default_codes)
    codes = np.where(manual_codes < 0, default_codes[:, None], manual_codes)
    used_codes, codes = np.unique(codes, return_inverse=True)
    return CellVotes([vocabulary.types[code] for code in used_codes], codes.reshape(manual_codes.shape))
