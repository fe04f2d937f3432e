"""Rendering annotate.html, the page for manual cluster annotation."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.annotation.cohort_estimates import CohortEstimates, has_unequal_weights
from conclave_gpu.annotation.matching import match_signatures
from conclave_gpu.annotation.method_titles import get_method_title
from conclave_gpu.annotation.naming import name_clusters_by_markers
from conclave_gpu.annotation.positivity import ClusterProfiles
from conclave_gpu.annotation.signatures import STARTER_SIGNATURES_PATH, read_signatures
from conclave_gpu.annotation.tables import SUGGESTION_COLUMNS, AnnotationTable
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key
from conclave_gpu.plotting.colors import get_palette
from conclave_gpu.plotting.heatmaps import order_by_similarity, scale_marker_medians
from conclave_gpu.plotting.html import quantize_embedding, quantize_values, render_html_page
from conclave_gpu.plotting.tissue_maps import group_by_sample

_TEMPLATE_PATH = Path(__file__).parent / "assets" / "annotate.html"

_MAX_CELLS = 100_000
_MAX_VALUES = 6_000_000


class MethodClusters(NamedTuple):
    """The clusters of one method, with their annotations."""

    name: str
    fingerprint: str
    cluster_ids: np.ndarray
    profiles: ClusterProfiles
    annotation_table: AnnotationTable
    estimates: CohortEstimates | None = None

    @property
    def displayed_medians(self) -> np.ndarray:
        return (self.estimates or self.profiles).medians


class SampledCells(NamedTuple):
    """The cells that were clustered."""

    markers: list[str]
    values: np.ndarray
    embedding: np.ndarray
    sample_indices: np.ndarray
    tissue_columns: list[np.ndarray] | None
    """For the tissue map: each cell's sample index, x, y, and index among the sampled cells or -1."""
    weights: np.ndarray | None = None
    """How many of the cohort's cells each cell represents."""


def render_annotation_page(
    title: str,
    samples: list[str],
    methods: list[MethodClusters],
    cells: SampledCells,
    *,
    required_votes: int,
    count_blank_votes: bool,
    unit: str = "cell",
    command: str = "label",
    run_directory: str = "RUN",
    renames: Sequence[tuple[str, str]] = (),
) -> str:
    """Return the HTML of annotate.html.

    `unit` is the type of object that was clustered. `command` and `run_directory` form the command line that
    imports the downloaded names. `renames` pairs a cluster's name with the type that it votes for, where
    the two differ.
    """
    cell_count = len(cells.values)
    max_cells = min(_MAX_CELLS, _MAX_VALUES // len(cells.markers))
    row_indices = choose_random_indices(derive_rng_key(0, "shown"), cell_count, max_cells)
    medians = np.concatenate([method.displayed_medians for method in methods])
    noise_std = np.mean([method.profiles.noise_std for method in methods], axis=0)
    scaled_medians = scale_marker_medians(medians, min_range=3 * noise_std)
    marker_order = order_by_similarity(scaled_medians.T)
    split_indices = np.cumsum([len(method.profiles.sizes) for method in methods])[:-1]
    heatmaps = np.split(scaled_medians[:, marker_order], split_indices)
    values = np.ascontiguousarray(cells.values[row_indices].T[marker_order])
    lower, upper = np.quantile(values, [0.002, 0.998], axis=1)
    lower = np.minimum(lower, medians.min(axis=0)[marker_order])
    upper = np.maximum(upper, medians.max(axis=0)[marker_order])
    # On a square-root axis, a few very high values do not compress the range of the low ones.
    sqrt_values = np.sqrt(np.maximum(values - lower[:, None], 0))
    starter_names = _match_starter_signatures(methods, cells.markers)
    page_data = {
        "title": title,
        "unit": unit,
        "command": f"{command} {run_directory}",
        "renames": renames,
        "markers": [cells.markers[marker_index] for marker_index in marker_order],
        "samples": samples,
        "palette": get_palette(),
        "votes": required_votes,
        "blanksVote": count_blank_votes,
        "total": cell_count,
        "cells": {
            **quantize_embedding(cells.embedding[row_indices]),
            "sample": cells.sample_indices[row_indices],
            "levels": quantize_values(sqrt_values, 0, np.sqrt(upper - lower)[:, None], max_level=255),
        },
        "methods": [
            _build_method_data(method, cells.markers, starter_names.get(method.name))
            | {
                "ids": method.cluster_ids[row_indices],
                "order": order_by_similarity(heatmap),
                "shades": heatmap,
                "medians": method.displayed_medians[:, marker_order],
                **({"estimatedSizes": method.estimates.sizes} if method.estimates else {}),
            }
            for method, heatmap in zip(methods, heatmaps, strict=True)
        ],
    }
    if cells.weights is not None and has_unequal_weights(cells.weights):
        displayed_weights = cells.weights[row_indices]
        page_data["weights"] = displayed_weights * (cells.weights.sum() / displayed_weights.sum())
    if cells.tissue_columns:
        page_data["tissue"] = _build_tissue_data(cells.tissue_columns, row_indices, cell_count, len(samples))
    return render_html_page(_TEMPLATE_PATH, title, page_data)


def _match_starter_signatures(methods: list[MethodClusters], markers: list[str]) -> dict[str, list[str]]:
    """Return, by method, the name that the starter signatures assign to each cluster."""
    with suppress(InputError):  # the panel has none of the starter table's markers
        profiles = {method.name: method.profiles for method in methods}
        matches_by_method, _ = match_signatures(
            read_signatures(STARTER_SIGNATURES_PATH, markers), profiles, markers
        )
        return {method: [match.name for match in matches] for method, matches in matches_by_method.items()}
    return {}


def _build_method_data(
    method: MethodClusters, markers: list[str], starter_names: list[str] | None
) -> dict[str, Any]:
    """Return the page's data on the annotations and suggested names of `method`."""
    table = method.annotation_table
    column_names = ("annotation", "automatic", "named_by", "best_match", "match_score", "runner_up")
    return {
        "name": method.name,
        "title": get_method_title(method.name),
        "fingerprint": method.fingerprint,
        "sizes": method.profiles.sizes.tolist(),
        "sheet": {name: table.get_column(name) for name in (*column_names, *SUGGESTION_COLUMNS)},
        "starter": starter_names or [""] * len(table.names),
        "byMarkers": name_clusters_by_markers(method.profiles, markers),
    }


def _build_tissue_data(
    tissue_columns: list[np.ndarray], row_indices: np.ndarray, cell_count: int, n_samples: int
) -> dict[str, Any]:
    """Return the tissue maps. `cell` is a cell's 1-based index in `row_indices`, or 0 for the background."""
    sample_indices, x, y, sampled_indices = tissue_columns
    page_indices = np.zeros(cell_count + 1, np.int64)
    page_indices[row_indices] = 1 + np.arange(len(row_indices))
    is_displayed = (sampled_indices < 0) | (page_indices[sampled_indices] > 0)
    order, maps = group_by_sample(sample_indices[is_displayed], x[is_displayed], y[is_displayed], n_samples)
    return maps | {"cell": page_indices[sampled_indices[is_displayed]][order]}
