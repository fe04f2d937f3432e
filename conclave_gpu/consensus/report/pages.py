"""Writing a run's HTML pages from its directory alone. A page is either up to date or absent."""

from shlex import quote
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.annotation.cohort_estimates import has_unequal_weights
from conclave_gpu.annotation.page import MethodClusters, SampledCells, render_annotation_page
from conclave_gpu.consensus.annotations import get_qualified_name, read_annotation_tables
from conclave_gpu.consensus.report.report_data import list_cell_types, render_report_page
from conclave_gpu.consensus.storage.positions import load_positions
from conclave_gpu.consensus.storage.result_files import read_quality_tables
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import InputError
from conclave_gpu.io.arrays import to_numpy
from conclave_gpu.io.row_groups import ParquetRowGroups
from conclave_gpu.plotting.html import quantize_embedding
from conclave_gpu.plotting.tissue_maps import build_cell_maps, build_tile_maps, encode_names, index_names
from conclave_gpu.results.outputs import write_text

_MAX_EMBEDDING_POINTS = 50_000


def refresh_pages(run: RunDirectory, enabled: bool) -> RunDirectory:
    """Rewrite the pages of `run` if `enabled`, otherwise delete annotate.html. Return `run`."""
    if enabled and run.is_labeled:
        _write_report(run)
    refresh_annotation_page(run, enabled and run.has_clusters)
    return run


def refresh_annotation_page(run: RunDirectory, enabled: bool) -> None:
    """Delete the annotate.html of `run`, and rewrite it if `enabled`."""
    path = run.path / "annotate.html"
    path.unlink(missing_ok=True)
    if enabled:
        clustering, tables = run.clustering, read_annotation_tables(run)
        methods = [
            MethodClusters(
                name=method,
                fingerprint=clustering.compute_fingerprint(method),
                cluster_ids=cluster_ids,
                profiles=clustering.compute_profiles(method),
                annotation_table=tables[method],
                estimates=clustering.estimates.get(method),
            )
            for method, cluster_ids in clustering.clusters.items()
        ]
        cells = SampledCells(
            markers=clustering.markers,
            values=clustering.values,
            embedding=clustering.embedding,
            sample_indices=clustering.sample_ids,
            tissue_columns=load_positions(run),
            weights=clustering.weights,
        )
        html = render_annotation_page(
            _format_title(run),
            run.manifest["samples"],
            methods,
            cells,
            required_votes=run.settings.required_votes,
            count_blank_votes=run.settings.safeguards,
            run_directory=f"RUN/subclusters/{quote(run.path.resolve().name)}" if run.parent else "RUN",
            renames=_list_renames(run, [name for table in tables.values() for name in table.names]),
        )
        write_text(path, html)


def _list_renames(run: RunDirectory, names: list[str]) -> list[tuple[str, str]]:
    """Return the (name, cell type) pairs that differ, for `names` and for all names in the hierarchy.

    The latter are included because the user may still enter them on the page.
    """
    hierarchy = run.hierarchy
    types = {
        name: hierarchy.get_current_name(get_qualified_name(run, name))
        for name in [*hierarchy.renames, *names]
    }
    return [(name, cell_type) for name, cell_type in types.items() if name != cell_type]


def _write_report(run: RunDirectory) -> None:
    tables = read_quality_tables(run)
    try:
        html = render_report_page(
            _format_title(run), run.manifest, tables, _build_maps(run, tables["samples"])
        )
    except (KeyError, pa.ArrowInvalid) as error:
        raise InputError(
            f"cells.parquet or a table in qc/ of {run.path} was modified or is incomplete: {error}. "
            "Label the cells again to restore these files."
        ) from error
    write_text(run.path / "report.html", html)


def _build_maps(run: RunDirectory, sample_table: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the page data `tissue`, `tiles` and `embedding`, omitting any that `run` has no files for."""
    samples, types, maps = run.manifest["samples"], list_cell_types(run.manifest), {}
    if "tiles.parquet" in run.manifest["qc_files"]:
        label_columns = ["cell_type", *(f"{method}_type" for method in run.settings.methods)]
        cells = ParquetRowGroups(
            run.path / "cells.parquet", ["sample", *label_columns], ["x", "y", "confidence"]
        )
        maps["tissue"] = build_cell_maps(
            cells,
            samples,
            sample_sizes=sample_table["n_cells"].astype(np.int64),
            is_flagged=sample_table["flagged"],
            label_columns=label_columns,
            types=types,
        )
        tiles = ParquetRowGroups(
            run.path / "qc" / "tiles.parquet", ["sample"], ["x", "y", "n_cells", "mean_confidence"]
        )
        maps["tiles"] = build_tile_maps(tiles, samples)
    if "embedding.parquet" in run.manifest["qc_files"]:
        axes = ["umap_1", "umap_2"]
        table = pq.ParquetFile(run.path / "qc" / "embedding.parquet", read_dictionary=["cell_type"]).read()
        rows = slice(None, None, ceil_div(len(table), _MAX_EMBEDDING_POINTS))
        labels = np.concatenate(
            [encode_names(chunk, index_names(types)) for chunk in table["cell_type"].chunks]
        )
        points = np.column_stack([to_numpy(table[axis])[rows] for axis in axes])
        maps["embedding"] = quantize_embedding(points) | {"types": labels[rows], "total": len(table)}
        if "weight" in table.column_names and has_unequal_weights(to_numpy(table["weight"])):
            maps["embedding"]["isWeighted"] = True
    return maps


def _format_title(run: RunDirectory) -> str:
    parent = run.parent
    return (
        f"{_format_title(parent)}, {run.manifest['within']} subtypes" if parent else run.path.resolve().name
    )
