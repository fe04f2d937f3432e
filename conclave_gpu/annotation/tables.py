"""Annotation tables: one CSV file per method, in which the user names the clusters."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.annotation.cohort_estimates import PERCENTAGE_COLUMN, CohortEstimates, compute_percentages
from conclave_gpu.annotation.matching import ClusterMatch
from conclave_gpu.annotation.positivity import ClusterProfiles, compute_positivity
from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import NameIndex, parse_number
from conclave_gpu.io.small_tables import read_small_table, write_csv

_MISMATCH_HINT = "Use the annotation files of this run."
_MAX_HIGH_MARKERS = 8
MATCH_COLUMNS = ("best_match", "match_score", "runner_up", "runner_up_score")
SUGGESTION_COLUMNS = ("suggestion", "suggested_by")
BUILTIN_COLUMNS = (
    *("cluster_id", "n_cells", "annotation", PERCENTAGE_COLUMN, "high_markers", "automatic", "clustering"),
    *("named_by", "imported", *SUGGESTION_COLUMNS, *MATCH_COLUMNS),
)
ACCEPTED_PREFIX = "accepted_"


class AnnotationTable(NamedTuple):
    """One method's annotation file, as string columns sorted by cluster id.

    The column `automatic` repeats a generated name, and `imported` repeats a name from a downloaded file.
    `suggestion` repeats a suggested name that the user accepted in the page.
    """

    columns: dict[str, list[str]]

    @property
    def names(self) -> list[str]:
        return self.columns["annotation"]

    def get_column(self, name: str) -> list[str]:
        """Return the column `name`, or empty strings if it is missing."""
        return self.columns.get(name, [""] * len(self.names))

    @property
    def is_manual(self) -> list[bool]:
        """Whether the user entered, changed or deleted each name. Deleting all names resets the table."""
        has_names = any(self.names)
        name_pairs = zip(self.names, self.get_column("automatic"), strict=True)
        return [has_names and name != automatic_name for name, automatic_name in name_pairs]

    @property
    def annotation_sources(self) -> list[str]:
        """The source of each name, such as "person" or "markers"; "" for an unnamed cluster."""
        rows = zip(self.names, self.is_manual, self.get_column("named_by"), strict=True)
        return [name and ("person" if is_manual else source or "markers") for name, is_manual, source in rows]

    @property
    def credited_sources(self) -> list[str]:
        """`annotation_sources`, with a source such as "accepted_starter" for an accepted suggestion."""
        suggestion_columns = map(self.get_column, SUGGESTION_COLUMNS)
        rows = zip(self.names, self.annotation_sources, *suggestion_columns, strict=True)
        return [
            f"{ACCEPTED_PREFIX}{origin}" if source == "person" and origin and name == suggestion else source
            for name, source, suggestion, origin in rows
        ]

    @property
    def has_manual_edits(self) -> bool:
        """Whether the table contains a manual entry or a non-empty custom column."""
        return any(self.is_manual) or any(
            any(self.columns[name]) for name in self.columns.keys() - BUILTIN_COLUMNS
        )

    def merge_automatic(self, names: list[str], source: str) -> "AnnotationTable":
        """Return a copy with `names`, attributed to `source`, in all rows without a manual entry."""
        manual_mask = self.is_manual
        updates = {"annotation": names, "automatic": names, "named_by": [name and source for name in names]}
        merged_columns = {
            key: [
                old_value if is_manual else new_value
                for old_value, new_value, is_manual in zip(
                    self.get_column(key), values, manual_mask, strict=True
                )
            ]
            for key, values in updates.items()
        }
        cleared_columns = {key: [""] * len(names) for key in MATCH_COLUMNS if key in self.columns}
        return AnnotationTable(self.columns | merged_columns | cleared_columns)

    def merge_matches(self, matches: list[ClusterMatch], source: str) -> "AnnotationTable":
        """Return a copy with the names of `matches` as automatic names, and with `MATCH_COLUMNS` filled."""
        rows = [
            (
                match.best_match,
                match.best_match and f"{match.score:.2f}",
                match.runner_up,
                match.runner_up and f"{match.runner_up_score:.2f}",
            )
            for match in matches
        ]
        match_columns = dict(zip(MATCH_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
        table = self.merge_automatic([match.name for match in matches], source)
        return AnnotationTable(table.columns | match_columns)

    def merge_imported(self, download: "AnnotationTable", location: object) -> "AnnotationTable":
        """Return a copy with the names from `download`. `location` identifies this table in errors.

        The column `previous` of `download` contains the names that the page initially displayed.
        A manual entry is retained if the downloaded row is unchanged and not marked as `edited`.
        A name typed directly into this table is overwritten only if the page displayed it.
        An overwritten manual name is appended to the column `replaced`.
        """
        copied_keys = ["annotation", "automatic", "named_by"]
        if any(download.get_column("suggested_by") + self.get_column("suggested_by")):
            copied_keys += SUGGESTION_COLUMNS
        columns = {key: [*self.get_column(key)] for key in (*copied_keys, "imported")}
        replaced_names = [*self.get_column("replaced")]
        displayed_names, edited_flags = download.get_column("previous"), download.get_column("edited")
        rows = zip(self.names, self.is_manual, download.names, download.is_manual, strict=True)
        for cluster_id, (old_name, is_old_manual, new_name, is_new_manual) in enumerate(rows):
            old_key, new_key, displayed_key = map(
                make_label_key, (old_name, new_name, displayed_names[cluster_id])
            )
            if is_old_manual and not edited_flags[cluster_id] and new_key == displayed_key:
                continue
            has_manual_name = is_old_manual and old_name
            is_typed = has_manual_name and old_name != columns["imported"][cluster_id]
            if has_manual_name and new_key != old_key and (not is_typed or displayed_key == old_key):
                replaced_names[cluster_id] = " | ".join(filter(None, [replaced_names[cluster_id], old_name]))
            elif is_typed and is_new_manual and new_name and new_key not in (old_key, displayed_key):
                raise InputError(
                    f"{location} names cluster {cluster_id} {old_name!r}, but the --annotations file names "
                    f"it {new_name!r}. Use the same name in both files, or clear one of them."
                )
            elif is_typed:
                continue
            for key in copied_keys:
                columns[key][cluster_id] = download.get_column(key)[cluster_id]
            columns["imported"][cluster_id] = new_name if is_new_manual else ""
        return AnnotationTable(
            self.columns | columns | ({"replaced": replaced_names} if any(replaced_names) else {})
        )


def make_blank_annotation_table(
    profiles: ClusterProfiles, markers: list[str], fingerprint: str, estimates: CohortEstimates | None = None
) -> AnnotationTable:
    """Return a table without names for the clusters in `profiles`, tagged with their `fingerprint`."""
    n_clusters = len(profiles.sizes)
    high_markers = [
        [markers[j] for j in np.argsort(-row, kind="stable")[:_MAX_HIGH_MARKERS] if row[j]]
        for row in compute_positivity(profiles)
    ]
    percentage_column = _make_percentage_column(estimates)
    return AnnotationTable(
        {
            "cluster_id": [str(cluster_id) for cluster_id in range(n_clusters)],
            "n_cells": [str(size) for size in profiles.sizes],
            "annotation": [""] * n_clusters,
            **{name: [f"{value:g}" for value in values] for name, values in percentage_column.items()},
            "high_markers": [" | ".join(names) for names in high_markers],
            "automatic": [""] * n_clusters,
            "clustering": [fingerprint] * n_clusters,
        }
    )


def make_median_table(
    profiles: ClusterProfiles, markers: list[str], estimates: CohortEstimates | None
) -> dict[str, Any]:
    """Return the medians in `estimates`, or else in `profiles`, as columns for use in a spreadsheet."""
    return {
        "cluster_id": range(len(profiles.sizes)),
        "n_cells": profiles.sizes,
        **_make_percentage_column(estimates),
        **dict(zip(markers, (estimates or profiles).medians.round(3).T, strict=True)),
    }


def _make_percentage_column(estimates: CohortEstimates | None) -> dict[str, np.ndarray]:
    return {PERCENTAGE_COLUMN: compute_percentages(estimates.sizes)} if estimates else {}


def write_annotation_table(path: Path, table: AnnotationTable) -> None:
    """Write `table` to `path` as CSV, creating parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(path, table.columns)


def read_annotation_columns(path: Path, *required_columns: str) -> dict[str, list[str]]:
    """Return the unvalidated columns of the annotation file at `path`, with built-in headers normalized."""
    table = read_small_table(path, ("cluster_id", "annotation", *required_columns))
    header = list(table)
    header_index = NameIndex(header)
    for name in (*BUILTIN_COLUMNS, "previous", "edited"):
        for column_index in header_index.find_indices(name):
            header[column_index] = name
    return dict(zip(header, table.values(), strict=True))


def validate_annotation_table(
    columns: dict[str, list[str]], cluster_sizes: np.ndarray, fingerprint: str, location: object
) -> AnnotationTable:
    """Return `columns` as a table sorted by cluster id.

    Raise `InputError`, naming `location`, unless the rows match `cluster_sizes` and `fingerprint`.
    """
    if other_fingerprints := set(columns.get("clustering", ())) - {"", fingerprint}:
        raise InputError(
            f"{location} belongs to another clustering ({min(other_fingerprints)}, expected {fingerprint}), "
            f"so its names would be assigned to the wrong cells. {_MISMATCH_HINT}"
        )
    n_clusters = len(cluster_sizes)
    row_by_cluster: dict[int, int] = {}
    for row_index, id_string in enumerate(columns["cluster_id"]):
        cluster_id = _parse_integer(id_string)
        if cluster_id is None or not 0 <= cluster_id < n_clusters:
            raise InputError(
                f"{location} has the cluster_id {id_string!r}; expected an integer in "
                f"[0, {n_clusters - 1}]. {_MISMATCH_HINT}"
            )
        if row_by_cluster.setdefault(cluster_id, row_index) != row_index:
            raise InputError(f"{location} lists cluster {cluster_id} twice. Remove the duplicate row.")
        size_string = columns["n_cells"][row_index] if "n_cells" in columns else ""
        if size_string and cluster_sizes[cluster_id] not in (
            _parse_integer(size_string),
            _parse_integer("".join(filter(str.isdigit, size_string))),  # without thousands separators
        ):
            raise InputError(
                f"{location} belongs to another clustering: n_cells of cluster {cluster_id} is "
                f"{size_string}, expected {cluster_sizes[cluster_id]}. {_MISMATCH_HINT}"
            )
    if missing_ids := sorted(set(range(n_clusters)) - set(row_by_cluster)):
        raise InputError(
            f"{location} has no row for cluster {missing_ids[0]}. Add the row; its annotation may be empty."
        )
    row_order = [row_by_cluster[cluster_id] for cluster_id in range(n_clusters)]
    return AnnotationTable(
        {name: [values[row_index] for row_index in row_order] for name, values in columns.items()}
    )


def _parse_integer(string: str) -> int | None:
    number = parse_number(string)
    return int(number) if number is not None and number.is_integer() else None
