"""The results of a Pixie run: cell types, tables, masks, overlays and HTML reports."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.annotation.tables import AnnotationTable
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.imaging.cell_table import CELL_TABLE
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.pixie.cleanup import (
    UNASSIGNED,
    CategoricalLabels,
    apply_hierarchy,
    apply_rules,
    audit_cancer_neighbors,
)
from conclave_gpu.imaging.pixie.clusters import make_metacluster_lookup
from conclave_gpu.imaging.pixie.mapping import ClusterMapping
from conclave_gpu.imaging.pixie.masks import write_masks
from conclave_gpu.imaging.pixie.pages import write_pixie_pages
from conclave_gpu.imaging.pixie.report import get_cluster_colors
from conclave_gpu.imaging.pixie.run_directory import PHASE_NAMES, CellTable, PixieRun
from conclave_gpu.imaging.settings import ImagingSettings
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.results.manifest import LABELED
from conclave_gpu.results.outputs import write_parquet
from conclave_gpu.results.stage_timer import StageTimer

_FILES_REMOVED_FIRST = (
    "cells.parquet",
    "report.html",
    "annotate.html",
    "annotate_pixels.html",
    "qc/audit.csv",
)
_RESULT_PATTERNS = (
    *_FILES_REMOVED_FIRST,
    *(CELL_TABLE, "cell_pixel_counts.parquet", "qc/fields.csv", "cell_masks/cell_types.csv"),
    *(f"pixel_channel_avg_{level}_cluster.csv" for level in ("som", "meta")),
    *(f"cell_type_{quantity}_avg.csv" for quantity in ("channel", "count")),
    *(f"{phase_name}_masks/*_{phase_name}_mask.tiff" for phase_name in PHASE_NAMES),
    *(f"overlays/*_{phase_name}s.png" for phase_name in PHASE_NAMES),
    *(f"{phase_name}_meta_cluster_mapping.csv" for phase_name in PHASE_NAMES),
)
_RESERVED_COLUMNS = (
    "cell_som_cluster",
    "cell_meta_cluster",
    "cell_type",
    "cancer_neighbour_share",
    "audit_flag",
)


class CellTypeAssignment(NamedTuple):
    """Each cell's metacluster, its type after the relabelling rules, and its group at each level."""

    columns: dict[str, CategoricalLabels]
    relabeled_counts: list[int]  # cells per rule
    audit: tuple[np.ndarray, np.ndarray] | None  # per cell: cancer neighbour fraction, flag


def list_result_files(directory: Path) -> list[Path]:
    """Return the relative paths of the files in `directory` that a Pixie run replaces."""
    return [path.relative_to(directory) for pattern in _RESULT_PATTERNS for path in directory.glob(pattern)]


def require_distinct_column_names(settings: ImagingSettings, channels: Sequence[str]) -> None:
    if conflicts := [name for name in channels if name in _RESERVED_COLUMNS]:
        raise InputError(f"The channel {conflicts[0]!r} has the name of another column. Rename it.")
    if conflicts := [
        name for name in settings.hierarchy if name in (*_RESERVED_COLUMNS, *channels, "fov", "label")
    ]:
        raise InputError(f"hierarchy.{conflicts[0]} has the name of another column. Rename that level.")


def assign_cell_types(
    run: PixieRun, cells: CellTable, mapping: ClusterMapping, is_named: bool
) -> CellTypeAssignment:
    """Apply the rules, hierarchy and audit. Unless `is_named`, an error in them only logs a warning."""
    names, settings = [UNASSIGNED, *mapping.names], run.settings
    clusters = CategoricalLabels(
        names, make_metacluster_lookup(mapping.metaclusters)[run.cell_nodes]
    ).rename_categories(names)
    require_distinct_column_names(
        settings, [name for name in cells.table.column_names if name in settings.hierarchy]
    )
    try:
        measures = {name: cells.get_column(name) for name in cells.table.column_names if name != "fov"}
        types, relabeled_counts = apply_rules(clusters, settings.rules, measures)
        levels = {"cell_type": types, **apply_hierarchy(types, settings.hierarchy)}
        audit_result = None
        if settings.cell_types.cancer:
            points = np.column_stack([cells.get_column("centroid-0"), cells.get_column("centroid-1")])
            audit_result = audit_cancer_neighbors(
                list(levels.values()), cells.field_indices, points, settings.cell_types, settings.audit
            )
    except InputError as error:
        if is_named:
            raise
        log.warning("The clean-up is deferred until the cell clusters are named. %s", error)
        return CellTypeAssignment({"cell_meta_cluster": clusters, "cell_type": clusters}, [], None)
    return CellTypeAssignment({"cell_meta_cluster": clusters, **levels}, relabeled_counts, audit_result)


def write_results(
    run: PixieRun,
    fields: Sequence[ImageField],
    cells: CellTable,
    pixel_counts: np.ndarray,
    mappings: dict[str, ClusterMapping],
    types: CellTypeAssignment,
    annotation_tables: dict[str, AnnotationTable] | None,
    timer: StageTimer,
) -> None:
    """Write the result files, and the HTML reports if `annotation_tables` is given."""
    for name in _FILES_REMOVED_FIRST:
        (run.path / name).unlink(missing_ok=True)
    for phase_name, mapping in mappings.items():
        write_csv(run.get_mapping_path(phase_name), mapping.to_columns(phase_name))
    stored_mappings = {
        phase_name: {"metaclusters": nodes.tolist(), "names": names}
        for phase_name, (nodes, names) in mappings.items()
    }
    run.record_state(run.manifest["state"], mappings=stored_mappings)
    with timer.time_stage("write masks"):
        _write_images(run, fields, cells, mappings["pixel"], types.columns["cell_type"], timer)
    _write_cells(run, cells, pixel_counts, mappings["pixel"], types)
    tables = _build_summary_tables(run, cells, pixel_counts, mappings, types)
    for name, columns in tables.items():
        write_csv(run.path / f"{name}.csv", columns)
    run.manifest["summary"] = {
        "types": tables["cell_masks/cell_types"],
        "moved_by_rules": types.relabeled_counts,
    }
    if annotation_tables:
        with timer.time_stage("write pages"):
            write_pixie_pages(run, annotation_tables, tables, timer.backend)
    stages = run.manifest["stages"] | timer.stages
    run.record_state(LABELED, device=timer.backend.description, stages=stages)


def _write_images(
    run: PixieRun,
    fields: Sequence[ImageField],
    cells: CellTable,
    pixel_mapping: ClusterMapping,
    types: CategoricalLabels,
    timer: StageTimer,
) -> None:
    cell_ids, colors = (
        cells.get_column("label"),
        (get_cluster_colors(pixel_mapping.names), get_cluster_colors(types.names)),
    )
    write_field_masks = partial(
        write_masks, run.path, make_metacluster_lookup(pixel_mapping.metaclusters), colors
    )

    def write_field(index: int) -> None:
        rows = cells.get_field_rows(index)
        write_field_masks(fields[index], cell_ids[rows].copy(), types.codes[rows] + 1)

    timer.backend.threads.map(write_field, range(len(fields)))


def _write_cells(
    run: PixieRun,
    cells: CellTable,
    pixel_counts: np.ndarray,
    pixel_mapping: ClusterMapping,
    types: CellTypeAssignment,
) -> None:
    columns = dict(zip(cells.table.column_names, cells.table.columns, strict=True))
    count_columns = {name: columns[name] for name in ("fov", "label", "cell_size")}
    columns["cell_som_cluster"] = from_numpy(run.cell_nodes)
    columns |= {name: make_dictionary_column(codes, names) for name, (names, codes) in types.columns.items()}
    if types.audit:
        fractions, flags = types.audit
        columns["cancer_neighbour_share"] = from_numpy(fractions)
        columns["audit_flag"] = from_numpy(flags.astype(np.uint8)).cast(pa.bool_())
    counts_by_column = {
        f"pixel_meta_cluster_rename_{name}": pixel_counts[:, index]
        for index, name in enumerate(pixel_mapping.names, 1)
    }
    count_columns |= {name: from_numpy(values) for name, values in counts_by_column.items()}
    for name, table in ("cell_pixel_counts", count_columns), ("cells", columns):
        write_parquet(run.path / f"{name}.parquet", [pa.Table.from_arrays(list(table.values()), list(table))])


def _build_summary_tables(
    run: PixieRun,
    cells: CellTable,
    pixel_counts: np.ndarray,
    mappings: dict[str, ClusterMapping],
    types: CellTypeAssignment,
) -> dict[str, dict[str, Any]]:
    """Return the summary tables, keyed by relative path without the suffix."""
    pixel_mapping = mappings["pixel"]
    names, codes = types.columns["cell_type"]
    nodes = run.phases["pixel"].clusters
    sizes, means = (
        run.phases["pixel"].replace_metaclusters(pixel_mapping.metaclusters).clusters.aggregate_metaclusters()
    )
    n_cells, areas = np.bincount(codes, minlength=len(names)), cells.get_column("cell_size")

    def compute_type_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(codes, values, len(names)) / np.where(n_cells, n_cells, np.nan)

    fractions = np.column_stack([compute_type_means(column / areas) for column in pixel_counts.T[1:]])
    type_columns = {"cell_type": names, "count": n_cells}
    counts_by_field = compute_contingency_table(
        cells.field_indices, codes, (len(run.manifest["samples"]), len(names))
    )
    retained_pixels, total_pixels = (
        np.array(run.manifest["pixels"][key]) for key in ("kept_per_field", "per_field")
    )
    tables: dict[str, dict[str, Any]] = {
        "pixel_channel_avg_som_cluster": pixel_mapping.to_columns("pixel")
        | {"count": nodes.counts[nodes.counts > 0]}
        | dict(zip(run.channels, nodes.means[nodes.counts > 0].T, strict=True)),
        "pixel_channel_avg_meta_cluster": {
            "pixel_meta_cluster": range(1, len(sizes) + 1),
            "pixel_meta_cluster_rename": pixel_mapping.names,
            "count": sizes,
        }
        | dict(zip(run.channels, means.T, strict=True)),
        "cell_type_channel_avg": type_columns | dict(zip(run.channels, (fractions @ means).T, strict=True)),
        "cell_type_count_avg": type_columns
        | {
            f"pixel_meta_cluster_rename_{name}": fraction
            for name, fraction in zip(pixel_mapping.names, fractions.T, strict=True)
        },
        "cell_masks/cell_types": {
            "value": [*range(1, len(names) + 1)],
            "cell_type": names,
            "count": n_cells.tolist(),
        },
        "qc/fields": {
            "fov": run.manifest["samples"],
            "n_cells": counts_by_field.sum(axis=1),
            "n_unassigned": np.bincount(
                cells.field_indices[run.cell_nodes == 0], minlength=len(retained_pixels)
            ),
            "dropped_pixels_pct": 100 * (1 - retained_pixels / total_pixels),
        },
    }
    if types.audit:
        _, is_flagged = types.audit
        flagged_counts = np.bincount(codes[is_flagged], minlength=len(names))
        tables["qc/audit"] = type_columns | {
            "n_flagged": flagged_counts,
            "flagged_pct": 100 * compute_type_means(is_flagged),
        }
    return tables
