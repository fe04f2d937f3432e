"""Creating, reading and filling a run's annotation tables, without losing manual entries."""

from collections import Counter
from pathlib import Path

from conclave_gpu.annotation.cell_assignment import CellTypes, assign_cell_types
from conclave_gpu.annotation.hierarchy import qualify_subtype_name
from conclave_gpu.annotation.marker_aliases import make_marker_key
from conclave_gpu.annotation.matching import ClusterMatch, match_majority_types, match_signatures
from conclave_gpu.annotation.signatures import STARTER_SIGNATURES_PATH, read_signatures
from conclave_gpu.annotation.tables import (
    AnnotationTable,
    make_blank_annotation_table,
    make_median_table,
    read_annotation_columns,
    validate_annotation_table,
    write_annotation_table,
)
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.model import CellVotes
from conclave_gpu.consensus.signature_labels import (
    combine_votes,
    has_signature_labels,
    is_table_reset,
    load_signature_labels,
    remove_signature_labels,
    save_signature_labels,
)
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.cell_types import UNKNOWN, ClusterNames
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import casefold_name
from conclave_gpu.io.small_tables import write_csv

_USER_SELECTED_SOURCES = {"signatures", "starter", "column"}


def read_annotation_table(run: RunDirectory, clustering: Clustering, method: str) -> AnnotationTable:
    """Read the table of `method` in `run` and validate it against `clustering`."""
    path = run.get_annotation_path(method)
    return validate_annotation_table(
        read_annotation_columns(path),
        clustering.get_cluster_sizes(method),
        clustering.compute_fingerprint(method),
        path,
    )


def read_annotation_tables(run: RunDirectory) -> dict[str, AnnotationTable]:
    """Return the validated table of each method of `run`."""
    return {method: read_annotation_table(run, run.clustering, method) for method in run.settings.methods}


def count_annotation_sources(run: RunDirectory) -> dict[str, int]:
    """Return the number of named clusters in `run` per annotation source."""
    tables = read_annotation_tables(run).values()
    return dict(Counter(source for table in tables for source in table.credited_sources if source))


def get_qualified_name(run: RunDirectory, name: str) -> str:
    """Return `name` qualified by the parent type if `run` is a subrun; "Ki67+" may occur in several types."""
    return qualify_subtype_name(run.manifest["within"], name) if "within" in run.manifest else name


def read_cluster_names(run: RunDirectory) -> ClusterNames:
    """Return the cluster names by method. Raise `InputError` if a method has none, since all must vote."""
    names_by_method = {
        method: [get_qualified_name(run, name) for name in table.names]
        for method, table in read_annotation_tables(run).items()
    }
    for method, names in names_by_method.items():
        if not any(names) and not has_signature_labels(run):
            raise InputError(
                f"{run.get_annotation_path(method)} has no cluster names. Fill in the column "
                "'annotation', or "
                "run 'conclave annotate'."
            )
    return names_by_method


def read_cell_votes(run: RunDirectory) -> CellVotes | None:
    """Return the votes on the clustered cells if signatures assigned them, or None if only clusters vote."""
    if not (cell_types := load_signature_labels(run)):
        return None
    hierarchy, tables = run.hierarchy, read_annotation_tables(run)
    for method, table in tables.items():
        if any(table.names) and is_table_reset(table):
            log.warning(
                "Most names in %s are erased, so its blank clusters keep the types from signatures. "
                "To remove a cluster's types, set its annotation to %r.",
                run.get_annotation_path(method),
                UNKNOWN,
            )
    return combine_votes(
        cell_types,
        run.clustering,
        tables,
        rename=lambda name: hierarchy.get_current_name(get_qualified_name(run, name)),
    )


def list_type_names(run: RunDirectory) -> list[str]:
    """Return the unqualified name of each cluster of `run`, and of each type that signatures gave a cell."""
    names = [name for table in read_annotation_tables(run).values() for name in table.names]
    if cell_types := load_signature_labels(run):
        assigned_codes = set(cell_types.codes.tolist())
        names += [name for code, name in enumerate(cell_types.names) if code in assigned_codes]
    return names


def list_voted_names(run: RunDirectory) -> list[str]:
    """Return `list_type_names` without the names from signatures that manual names replace in every cell."""
    if not (cell_types := load_signature_labels(run)):
        return list_type_names(run)
    return combine_votes(cell_types, run.clustering, read_annotation_tables(run), rename=str).names


def find_replaceable_tables(run: RunDirectory, clustering: Clustering) -> list[str]:
    """Return the methods whose table in `run` is missing or has no manual edits.

    Raise `InputError` if a table with manual edits does not match the new `clustering`.
    """
    methods = []
    for method in clustering.clusters:
        path = run.get_annotation_path(method)
        if path.exists() and AnnotationTable(read_annotation_columns(path)).has_manual_edits:
            try:
                read_annotation_table(run, clustering, method)
            except InputError as error:
                raise InputError(
                    f"{path} contains manual annotations of clusters that this input and these settings "
                    "would replace. Set --out to a new directory, or move that file."
                ) from error
        else:
            methods.append(method)
    return methods


def write_blank_tables(run: RunDirectory, methods: list[str]) -> None:
    """Write an annotation table without names, and a table of medians, for each of `methods`."""
    clustering = run.clustering
    for method in methods:
        profiles, estimates = clustering.compute_profiles(method), clustering.estimates.get(method)
        table = make_blank_annotation_table(
            profiles, clustering.markers, clustering.compute_fingerprint(method), estimates
        )
        write_annotation_table(run.get_annotation_path(method), table)
        write_csv(_get_medians_path(run, method), make_median_table(profiles, clustering.markers, estimates))


def annotate_automatically(run: RunDirectory, overwrite: bool = False) -> None:
    """Fill the tables that contain no manual name with names from markers or from cluster overlap.

    Tables with names from signatures or from an input column are filled only if `overwrite` is true.
    """
    if has_signature_labels(run) and not overwrite:
        log.info("Using the existing annotations from signatures.")
        return
    tables = read_annotation_tables(run)
    remove_signature_labels(run)
    protected_sources = {"person", *(() if overwrite else _USER_SELECTED_SOURCES)}
    retained_names = {
        method: table.names
        for method, table in tables.items()
        if protected_sources.intersection(table.annotation_sources)
    }
    for method_index, (method, names) in enumerate(run.clustering.complete_names(retained_names).items()):
        if method not in retained_names:
            source = "overlap" if retained_names or method_index else "markers"
            write_annotation_table(
                run.get_annotation_path(method), tables[method].merge_automatic(names, source)
            )
    if retained_names:
        log.info("Using the existing annotations for %s.", " and ".join(retained_names))


def annotate_from_signatures(run: RunDirectory, path: Path, backend: Backend) -> None:
    """Assign the clustered cells of `run` to the types in the signature table at `path`.

    A cluster without a manual entry is named after most of its cells. Without safeguards, as in the paper,
    only whole clusters are named.
    """
    clustering = run.clustering
    signatures, cell_types = read_signatures(path, clustering.markers), None
    if run.settings.safeguards:
        features = clustering.normalizer.compute_features(backend, backend.asarray(clustering.values))
        cell_types = assign_cell_types(backend, signatures, clustering.values, features, clustering.markers)
        skipped_types = [name for name in signatures if name not in cell_types.names]
        matches = {
            method: match_majority_types(cluster_ids, cell_types.codes, cell_types.names)
            for method, cluster_ids in clustering.clusters.items()
        }
    else:
        profiles = {method: clustering.compute_profiles(method) for method in clustering.clusters}
        matches, skipped_types = match_signatures(signatures, profiles, clustering.markers)
    log_message = log.info if path == STARTER_SIGNATURES_PATH else log.warning
    required_keys = {key for rules in signatures.values() for rule in rules for key in rule.marker_keys}
    if path != STARTER_SIGNATURES_PATH and (
        missing_keys := required_keys - set(map(make_marker_key, clustering.markers))
    ):
        log_message(
            "%s uses markers that are not in this run: %s.", path, ", ".join(sorted(missing_keys)).upper()
        )
    if skipped_types:
        log_message(
            "Skipping types whose markers are missing or do not separate any cells: %s.",
            ", ".join(skipped_types),
        )
    source = "starter" if path == STARTER_SIGNATURES_PATH else "signatures"
    annotate_from_matches(run, matches, source, str(path), cell_types)


def annotate_from_matches(
    run: RunDirectory,
    matches_by_method: dict[str, list[ClusterMatch]],
    source: str,
    source_description: str,
    cell_types: CellTypes | None = None,
) -> None:
    """Write `matches_by_method` to the tables of `run`, with `source` in the column `named_by`.

    `cell_types`, if the matches summarize them, are stored with the run.
    Raise `InputError`, naming `source_description`, if neither a match nor a cell has a name.
    """
    has_named_cells = cell_types is not None and (cell_types.codes < len(cell_types.names)).any()
    if not (
        has_named_cells or any(match.name for matches in matches_by_method.values() for match in matches)
    ):
        raise InputError(
            f"No type in {source_description} matches any cluster unambiguously, so no name was changed. "
            f"Compare it with {_get_medians_path(run, next(iter(matches_by_method)))}."
        )
    tables = read_annotation_tables(run)
    if cell_types:
        save_signature_labels(run, cell_types)
    else:
        remove_signature_labels(run)
    for method, table in tables.items():
        write_annotation_table(
            run.get_annotation_path(method), table.merge_matches(matches_by_method[method], source)
        )


def import_annotations(run: RunDirectory, path: Path) -> None:
    """Import the names in `path`, a download from annotate.html. Write no table unless all can be merged."""
    columns, clustering = read_annotation_columns(path, "method", "clustering"), run.clustering
    row_methods = [casefold_name(method) for method in columns["method"]]
    if not row_methods or not set(row_methods) <= set(clustering.clusters) or not any(columns["clustering"]):
        raise InputError(
            f"{path} must list clusters of {', '.join(clustering.clusters)}, with the column 'clustering' "
            "filled in. Download it from this run's annotate.html."
        )
    merged_tables = {}
    for method in dict.fromkeys(row_methods):
        row_indices = [i for i, row_method in enumerate(row_methods) if row_method == method]
        method_columns = {name: [values[i] for i in row_indices] for name, values in columns.items()}
        cluster_sizes, fingerprint = (
            clustering.get_cluster_sizes(method),
            clustering.compute_fingerprint(method),
        )
        download = validate_annotation_table(method_columns, cluster_sizes, fingerprint, f"{path} ({method})")
        table, table_path = read_annotation_table(run, clustering, method), run.get_annotation_path(method)
        merged = merged_tables[method] = table.merge_imported(download, table_path)
        if not any(merged.names) and not has_signature_labels(run):
            raise InputError(
                f"{path} has no cluster names for {method}, and every method must vote. Name at least one."
            )
        if retained_ids := [i for i, name in enumerate(merged.names) if name != download.names[i]]:
            log.warning("Retaining the manual annotations in %s for clusters %s.", table_path, retained_ids)
        replaced_pairs = zip(table.get_column("replaced"), merged.get_column("replaced"), strict=True)
        if replaced_ids := [i for i, (before, after) in enumerate(replaced_pairs) if before != after]:
            log.info(
                "Moving the previous names of %s clusters %s to the column 'replaced'.", method, replaced_ids
            )
    for method, table in merged_tables.items():
        write_annotation_table(run.get_annotation_path(method), table)


def remove_unused_tables(run: RunDirectory, retained_methods: tuple[str, ...]) -> None:
    """Delete the files of methods that are not in `retained_methods`, except tables with manual edits."""
    for method in set(run.settings.methods) - set(retained_methods):
        path = run.get_annotation_path(method)
        _get_medians_path(run, method).unlink(missing_ok=True)
        if path.exists() and not AnnotationTable(read_annotation_columns(path)).has_manual_edits:
            path.unlink()


def _get_medians_path(run: RunDirectory, method: str) -> Path:
    return run.get_annotation_path(method).with_name(f"cluster_medians_{method}.csv")
