"""`conclave pixie`: from images to a run directory."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.annotation.tables import AnnotationTable, write_annotation_table
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key
from conclave_gpu.imaging.cell_table import CELL_TABLE, iter_cell_tables, list_image_files
from conclave_gpu.imaging.fields import ImageField, iter_fields_with_progress
from conclave_gpu.imaging.pixie import names
from conclave_gpu.imaging.pixie.cells import cluster_cells, count_pixels
from conclave_gpu.imaging.pixie.clusters import (
    N_EXAMPLES,
    ClusterExamples,
    convert_to_som_settings,
    make_metacluster_lookup,
)
from conclave_gpu.imaging.pixie.mapping import ClusterMapping
from conclave_gpu.imaging.pixie.pixels import PixelClusters, cluster_pixels
from conclave_gpu.imaging.pixie.preprocess import select_channel_sources
from conclave_gpu.imaging.pixie.result_files import (
    assign_cell_types,
    list_result_files,
    require_distinct_column_names,
    write_results,
)
from conclave_gpu.imaging.pixie.run_directory import PHASE_NAMES, CellTable, PixiePhase, PixieRun
from conclave_gpu.imaging.settings import ImagingSettings
from conclave_gpu.io.remote import format_manifest_path
from conclave_gpu.results.directory import ENTIRE_DIRECTORY
from conclave_gpu.results.manifest import CLUSTERED, PIXIE_KIND, STARTED
from conclave_gpu.results.outputs import write_parquet
from conclave_gpu.results.stage_timer import StageTimer


def run_pixie(
    fields: Sequence[ImageField],
    output_directory: Path,
    settings: ImagingSettings,
    backend: Backend,
    seed: int = 0,
    write_reports: bool = True,
) -> PixieRun:
    """Cluster the pixels and then the cells of `fields`, which must have masks."""
    with PixieRun(output_directory, settings).lock() as run:
        _initialize_run(run, fields, seed)
        timer = StageTimer(backend)
        with timer.time_stage("measure cells"):
            cell_counts = _measure_cells(run, fields, backend)
        with timer.time_stage("cluster pixels"):
            pixels = cluster_pixels(
                backend, fields, run.node_directory, settings.channels, settings.pixels, seed
            )
        run.phases["pixel"] = PixiePhase(pixels.clusters, pixels.examples)
        run.manifest |= {
            "cells_per_field": cell_counts,
            "n_cells": sum(cell_counts),
            "pixels": _describe_pixel_clusters(pixels, fields),
        }
        node_fields = run.open_fields()
        annotation_tables = {"pixel": names.create_phase_annotations(run, "pixel")}
        return complete_run(run, node_fields, annotation_tables, timer, write_reports)


def _measure_cells(run: PixieRun, fields: Sequence[ImageField], backend: Backend) -> list[int]:
    """Write the cell table one field at a time, and return the cell count of each field."""
    cell_counts = []

    def record_cell_count(table: Any) -> Any:
        cell_counts.append(len(table))
        return table

    tables = iter_cell_tables(backend.threads, fields, run.manifest["markers"])
    write_parquet(run.path / CELL_TABLE, map(record_cell_count, tables))
    return cell_counts


def _initialize_run(run: PixieRun, fields: Sequence[ImageField], seed: int) -> None:
    """Run the checks that need no pixel data, then remove a previous run unless it has manual edits."""
    settings, output_directory = run.settings, run.path
    convert_to_som_settings(settings.pixels)  # these three calls validate the settings
    convert_to_som_settings(settings.cells)
    select_channel_sources(fields, settings.channels, settings.pixels.smoothing)
    measured_channels = [
        name for name in fields[0].channels if all(field.has_channel(name) for field in fields)
    ]
    require_distinct_column_names(settings, measured_channels)
    run.protect_inputs(list_image_files(fields), ENTIRE_DIRECTORY)
    run.manifest |= {
        "kind": PIXIE_KIND,
        "seed": seed,
        "samples": [field.name for field in fields],
        "markers": measured_channels,
        "image_files": [format_manifest_path(next(iter(field.planes.values())).path) for field in fields],
        "mask_files": [format_manifest_path(field.mask.path) for field in fields if field.mask],
        "stages": {},
    }
    if previous_manifest := PixieRun.read_manifest(output_directory):
        if previous_manifest.get("kind") != PIXIE_KIND:
            raise InputError(
                f"{output_directory} contains a run of another command. Set --out to a new directory."
            )
        if edited_paths := names.find_manually_edited_files(
            PixieRun(output_directory, settings, previous_manifest)
        ):
            raise InputError(
                f"{edited_paths[0]} contains manual annotations for clusters that a new run would replace. "
                "Apply them with 'conclave remap', or set --out to a new directory."
            )
        for name in list_result_files(output_directory):
            (output_directory / name).unlink()
        shutil.rmtree(run.node_directory, ignore_errors=True)
    run.record_state(STARTED)


def _describe_pixel_clusters(pixels: PixelClusters, fields: Sequence[ImageField]) -> dict[str, Any]:
    preprocessing = pixels.model.preprocessor
    return {
        "channels": pixels.model.channels,
        "empty_channels": preprocessing.empty_channels,
        "channel_scales": preprocessing.scales.tolist(),
        "thresholds": preprocessing.thresholds,
        "share_scales": pixels.model.fraction_scales.tolist(),
        "mean_distance": pixels.mean_distance,
        "per_field": [field.n_pixels for field in fields],
        "kept_per_field": pixels.field_counts.sum(axis=1).tolist(),
    }


def complete_run(
    run: PixieRun,
    fields: Sequence[ImageField],
    annotation_tables: dict[str, AnnotationTable],
    timer: StageTimer,
    write_reports: bool,
    backup_paths: Sequence[Path] = (),
) -> PixieRun:
    """Cluster the cells unless `annotation_tables` has their table, then write the results.

    No file changes unless the names and rules are valid. `backup_paths` are copied before they are replaced.
    """
    cells = run.read_cell_table()

    def build_mapping(phase_name: str) -> ClusterMapping:
        return ClusterMapping(
            run.phases[phase_name].clusters.metaclusters, annotation_tables[phase_name].names
        ).merge_by_name()

    with timer.time_stage("count pixels"):
        counts = _count_pixels_per_cell(fields, cells, build_mapping("pixel"))
    if "cell" not in annotation_tables:
        with timer.time_stage("cluster cells"):
            _cluster_cells(run, cells, counts, build_mapping("pixel"), timer.backend)
        annotation_tables["cell"] = names.create_phase_annotations(run, "cell")
    mappings = {phase_name: build_mapping(phase_name) for phase_name in PHASE_NAMES}
    types = assign_cell_types(run, cells, mappings["cell"], is_named=any(annotation_tables["cell"].names))
    for path in backup_paths:
        names.back_up_edited_file(run, path)
    run.save_clusters()
    for phase_name, annotation_table in annotation_tables.items():
        write_annotation_table(run.get_annotation_path(phase_name), annotation_table)
    run.record_state(
        CLUSTERED,
        names={
            phase_name: annotation_table.names for phase_name, annotation_table in annotation_tables.items()
        },
    )
    write_results(
        run,
        fields,
        cells,
        pixel_counts=counts,
        mappings=mappings,
        types=types,
        annotation_tables=annotation_tables if write_reports else None,
        timer=timer,
    )
    return run


def _count_pixels_per_cell(
    fields: Sequence[ImageField], cells: CellTable, mapping: ClusterMapping
) -> np.ndarray:
    cell_ids, sizes = cells.get_column("label"), cells.get_column("cell_size")
    lookup = make_metacluster_lookup(mapping.metaclusters)
    counts = np.empty((len(cell_ids), len(mapping.names) + 1), np.int32)
    for field_index, field in enumerate(iter_fields_with_progress("Counting pixels", fields)):
        rows = cells.get_field_rows(field_index)
        counts[rows] = count_pixels(field, cell_ids[rows].copy(), field.planes["nodes"], lookup)
        if not np.array_equal(counts[rows].sum(axis=1), sizes[rows]):
            raise InputError(
                f"The mask of field {field.name} differs from the mask that this run used. Restore it."
            )
    return counts


def _cluster_cells(
    run: PixieRun, cells: CellTable, counts: np.ndarray, pixel_mapping: ClusterMapping, backend: Backend
) -> None:
    seed = run.manifest["seed"]
    clusters, run.cell_nodes = cluster_cells(backend, counts, pixel_mapping.names, run.settings.cells, seed)
    assigned_rows = np.flatnonzero(run.cell_nodes)
    sampled_indices = choose_random_indices(
        derive_rng_key(seed, "cell examples"), len(assigned_rows), N_EXAMPLES
    )
    _, first_index_per_node = np.unique(run.cell_nodes[assigned_rows], return_index=True)
    example_rows = assigned_rows[np.union1d(sampled_indices, first_index_per_node)]
    _, pixel_means = (
        run.phases["pixel"].replace_metaclusters(pixel_mapping.metaclusters).clusters.aggregate_metaclusters()
    )
    expression = (counts[example_rows, 1:] @ pixel_means / counts[example_rows].sum(axis=1)[:, None]).astype(
        np.float32
    )
    x, y = (cells.get_column(name)[example_rows] for name in ("centroid-1", "centroid-0"))
    run.phases["cell"] = PixiePhase(
        clusters,
        ClusterExamples(
            run.cell_nodes[example_rows] - 1, expression, cells.field_indices[example_rows], x, y
        ),
    )
