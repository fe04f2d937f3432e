"""Rendering report.html from the tables in a run's qc directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.annotation.method_titles import get_method_title
from conclave_gpu.consensus.qc.tiles import REGION_TILES
from conclave_gpu.consensus.report.methods_text import describe_methods
from conclave_gpu.core.cell_types import EXCLUDED
from conclave_gpu.core.coordinates import TILE_SIDE
from conclave_gpu.plotting.colors import assign_type_colors
from conclave_gpu.plotting.heatmaps import compute_heatmap_order, scale_marker_medians
from conclave_gpu.plotting.html import render_html_page

_TEMPLATE_PATH = Path(__file__).parent / "assets" / "report.html"

Columns = Mapping[str, np.ndarray]
_MAX_REGIONS = 2_000
_MAX_OVERLAPS = 200_000


def list_cell_types(manifest: Mapping[str, Any]) -> list[str]:
    """Return all possible values of a cell type column in the run that `manifest` describes."""
    return [*manifest["summary"]["types"], EXCLUDED]


def render_report_page(
    title: str, manifest: Mapping[str, Any], tables: Mapping[str, Columns], maps: Mapping[str, Any]
) -> str:
    """Return the HTML of report.html. `maps` has the optional keys `tissue`, `tiles` and `embedding`."""
    types, methods = list_cell_types(manifest), manifest["settings"]["methods"]
    categories = {
        "sample": tables["samples"]["sample"].tolist(),
        "cell_type": types,
        "labelling": ["consensus", *methods],
        **dict.fromkeys(("method", "first", "second"), methods),
    }

    def encode_table(name: str, *columns: str, rows: Any = slice(None)) -> dict[str, Any]:
        return {column: _encode_column(column, tables[name][column][rows], categories) for column in columns}

    page_data = {
        "cells": manifest["n_cells"],
        "types": types,
        "colours": assign_type_colors(types),
        "totals": list(manifest["summary"]["types"].values()),
        "methods": [get_method_title(method) for method in methods],
        "samples": {"name": categories["sample"]}
        | encode_table("samples", "n_cells", "disagreement_pct", "mean_confidence", "jsd", "reason"),
        "byType": encode_table("types", "sample", "cell_type", "n_cells", "mean_confidence", "jsd"),
        "agreement": [tables["agreement"][f"{method}_agrees"] for method in methods],
        "agreeing": tables["agreement"]["n_cells"].tolist(),
        "markers": _build_marker_heatmap(tables["markers"], manifest["markers"], types),
        **maps,
    }
    if "region_neighbours" in tables:
        region_rows = np.argsort(tables["regions"]["mean_confidence"], kind="stable")[:_MAX_REGIONS]
        page_data["regions"] = encode_table(
            "regions", "sample", "x", "y", "n_cells", "mean_confidence", rows=region_rows
        )
        page_data["regions"] |= {"side": TILE_SIDE * REGION_TILES, "total": len(tables["regions"]["x"])}
        page_data["neighbours"] = encode_table("region_neighbours", *tables["region_neighbours"])
    if "overlaps" in tables and len(methods) > 1:
        overlap_rows = np.argsort(-tables["overlaps"]["n_cells"], kind="stable")[:_MAX_OVERLAPS]
        page_data["overlaps"] = encode_table("overlaps", *tables["overlaps"], rows=overlap_rows)
        page_data["clusters"] = encode_table("clusters", "method", "n_cells", "annotation")
        if "estimated_cells" in tables["clusters"]:
            page_data["clusters"] |= encode_table("clusters", "estimated_cells")
    paragraph, references = describe_methods(manifest)
    notes = manifest["summary"]["notes"]
    return render_html_page(
        _TEMPLATE_PATH, title, page_data, notes=notes, paragraph=paragraph, references=references
    )


def _encode_column(column: str, values: np.ndarray, categories: Mapping[str, Sequence[str]]) -> Any:
    """Return `values` as page data: indices if `column` is in `categories`, else a list or an array."""
    if column in categories:
        index_by_name = {name: index for index, name in reversed(list(enumerate(categories[column])))}
        return np.array([index_by_name[name] for name in values], np.int64)
    if values.dtype == object or column in ("x", "y"):
        return values.tolist()
    return values.astype(np.int64) if column.startswith("n_") else values


def _build_marker_heatmap(table: Columns, markers: list[str], types: list[str]) -> dict[str, Any]:
    """Return the page data of the type-by-marker heatmap, from the long-format `table` of medians."""
    medians = table["median"].reshape(-1, len(markers))
    rows, columns = compute_heatmap_order(medians)
    return {
        "types": [types.index(name) for name in table["cell_type"][:: len(markers)][rows]],
        "names": [markers[column] for column in columns],
        "medians": medians[rows][:, columns],
        "shades": scale_marker_medians(medians)[rows][:, columns],
        "cells": int(table["n_cells"].reshape(medians.shape).max(axis=1).sum()),
    }
