"""A FlowSOM map drawn as a tree or a grid, and its metaclusters as a heatmap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import EllipseCollection, LineCollection, PathCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from conclave_gpu.algorithms.som.flowsom import SomModel
from conclave_gpu.algorithms.som.initialization import compute_grid_coordinates
from conclave_gpu.algorithms.som.spanning_tree import SpanningTree, build_spanning_tree, compute_tree_layout
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import require_choice
from conclave_gpu.plotting.style import (
    BLUE,
    GRAY,
    LITERAL_TEXT,
    create_figure,
    format_percentage,
    get_categorical_colors,
    set_tick_names,
    truncate_label,
)

_MAX_WEDGES = 16
_MAX_NUMBERED_NODES = 256
_MAX_RADIUS = 0.42
_MIN_RADIUS = 0.2
_HALO_WIDTH = 0.06


@dataclass(frozen=True)
class MapView:
    """The data of each node that the plots display."""

    markers: list[str]
    som: SomModel
    metaclusters: np.ndarray
    counts: np.ndarray
    medians: np.ndarray  # (nodes, markers); NaN for an empty node

    @cached_property
    def tree(self) -> SpanningTree:
        return build_spanning_tree(self.som.codes)

    @cached_property
    def tree_coordinates(self) -> np.ndarray:
        return compute_tree_layout(self.tree)


def plot_map(view: MapView, plot_type: str, markers: Sequence[str] | None = None) -> Figure:
    """Return the figure of type `plot_type`. `markers` selects the wedges of the stars."""
    require_choice("kind", plot_type, ("star_tree", "star_grid", "metaclusters", "heatmap"))
    for marker in markers or ():
        require_choice("markers", marker, view.markers)
    if plot_type == "heatmap":
        return plot_marker_heatmap(
            view.markers, view.medians, view.counts, cluster_label="Node", scale_per_marker=view.som.scale
        )
    if plot_type == "metaclusters":
        return plot_metaclusters(view)
    marker_indices = list(map(view.markers.index, markers)) if markers else None
    return plot_stars(view, use_tree_layout=plot_type == "star_tree", marker_indices=marker_indices)


def plot_stars(
    view: MapView, use_tree_layout: bool = True, marker_indices: list[int] | None = None
) -> Figure:
    """Plot a star of marker medians per node, on a halo in the colour of its metacluster.

    `marker_indices` defaults to the `_MAX_WEDGES` markers with the highest variance between nodes.
    """
    if marker_indices is None:
        marker_indices = sorted(np.argsort(-view.som.codes.var(axis=0), kind="stable")[:_MAX_WEDGES])
    medians = view.medians[:, marker_indices]
    if view.som.scale:
        medians = _rescale_markers(medians)
    low, high = np.nanmin(medians), np.nanmax(medians)
    figure = create_figure(15, 10.5)
    panels = figure.add_gridspec(2, 2, width_ratios=(12, 3), height_ratios=(2, 3))
    axes, key_axes, legend_axes = (
        figure.add_subplot(panel) for panel in (panels[:, 0], panels[0, 1], panels[1, 1])
    )
    coordinates, radii = _lay_out_nodes(axes, view, use_tree_layout)
    halo_colors = get_categorical_colors(view.metaclusters.max() + 1)[view.metaclusters]
    _draw_discs(axes, coordinates, radii + _HALO_WIDTH, facecolors=halo_colors, linewidths=0)
    face_colors = np.where(view.counts > 0, "white", GRAY)
    _draw_discs(axes, coordinates, radii, facecolors=face_colors, edgecolors="#555555", linewidths=0.3)
    _draw_stars(axes, coordinates, radii[:, None] * np.nan_to_num((medians - low) / ((high - low) or 1)))
    if view.metaclusters.max() >= 10:  # too many to distinguish by colour
        _draw_numbers(axes, coordinates + 0.8 * radii[:, None], view.metaclusters)
    subset_text = (
        f"{len(marker_indices)} of {len(view.markers)} markers; "
        if len(marker_indices) < len(view.markers)
        else ""
    )
    range_text = "each marker's range" if view.som.scale else f"{low:.2g} to {high:.2g}"
    axes.set_title(
        f"Node medians ({subset_text}wedges span {range_text}). Larger nodes hold more cells.", y=1
    )
    _draw_star_key(key_axes, [view.markers[marker] for marker in marker_indices])
    _draw_metacluster_legend(legend_axes, view)
    return figure


def plot_metaclusters(view: MapView) -> Figure:
    """Plot the tree and the grid, with each node coloured by its metacluster and numbered."""
    figure = create_figure(16, 6.5)
    tree_axes, grid_axes, legend_axes = figure.subplots(1, 3, width_ratios=(8, 5.5, 2.5))
    colors = get_categorical_colors(view.metaclusters.max() + 1)[view.metaclusters]
    for axes, title in (tree_axes, "Minimum spanning tree"), (grid_axes, "Grid"):
        coordinates, radii = _lay_out_nodes(axes, view, use_tree_layout=axes is tree_axes)
        face_colors = np.where(view.counts[:, None] > 0, colors, 1)
        _draw_discs(axes, coordinates, radii + 0.05, facecolors=face_colors, edgecolors=colors, linewidths=1)
        _draw_numbers(axes, coordinates, np.arange(len(coordinates)))
        axes.set_title(title, y=1)
    figure.suptitle("Nodes by metacluster. Larger nodes hold more cells; hollow ones hold none.")
    _draw_metacluster_legend(legend_axes, view)
    return figure


def plot_marker_heatmap(
    markers: list[str], medians: np.ndarray, counts: np.ndarray, *, cluster_label: str, scale_per_marker: bool
) -> Figure:
    """Plot `medians` (clusters, markers) beside the cell `counts` of the clusters.

    `scale_per_marker` rescales each marker to [0, 1], for markers with different scales.
    """
    values, colorbar_label = (
        (_rescale_markers(medians), "Median (0–1)") if scale_per_marker else (medians, "Median")
    )
    height, width = min(0.28 * len(counts), 30), min(0.3 * len(markers), 40)
    figure = create_figure(width + 5, height + 2.2)
    heatmap_axes, bar_axes = figure.subplots(1, 2, sharey=True, width_ratios=(width + 0.5, 2.6))
    colormap = colormaps["viridis"].with_extremes(bad="#eeeeee")
    # Coloring before resampling maps one value per median, not one per pixel.
    image = heatmap_axes.imshow(values, colormap, aspect="auto", interpolation_stage="rgba")
    set_tick_names(heatmap_axes.xaxis, markers, len(markers), rotation=90)
    heatmap_axes.set_yticks(range(0, len(counts), ceil_div(len(counts), 110)))
    heatmap_axes.set_ylabel(cluster_label)
    figure.colorbar(
        image, ax=heatmap_axes, location="left", label=colorbar_label, fraction=0.3 / (width + 0.5), pad=0.04
    )
    labels = [f"{count:,} ({format_percentage(count / counts.sum())})" for count in counts]
    bar_axes.bar_label(bar_axes.barh(range(len(counts)), counts, color=BLUE), labels, padding=3, size=8)
    bar_axes.set(xlim=(0, 2.2 * counts.max()), xticks=[], xlabel="Cells", frame_on=False)
    bar_axes.tick_params(left=False)
    return figure


def _rescale_markers(medians: np.ndarray) -> np.ndarray:
    """Rescale each column of `medians` to [0, 1]."""
    offsets = medians - np.nanmin(medians, axis=0)
    return offsets / np.maximum(np.nanmax(offsets, axis=0), 1e-30)


def _lay_out_nodes(axes: Any, view: MapView, use_tree_layout: bool) -> tuple[np.ndarray, np.ndarray]:
    """Set the limits of `axes` and draw any tree edges; return each node's coordinates and radius."""
    coordinates = (
        view.tree_coordinates
        if use_tree_layout
        else compute_grid_coordinates(view.som.settings.grid).astype(np.float64)
    )
    radii = np.maximum(_MAX_RADIUS * np.sqrt(view.counts / view.counts.max()), _MIN_RADIUS)
    if use_tree_layout and len(coordinates) > 1:
        coordinates = _separate_discs(coordinates * 2.6 * np.median(radii), radii + 1.5 * _HALO_WIDTH)
        axes.add_collection(
            LineCollection(coordinates[view.tree.edges], colors="#666666", linewidths=0.7, zorder=0)
        )
    (left, bottom), (right, top) = coordinates.min(axis=0) - 0.6, coordinates.max(axis=0) + 0.6
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    axes.set_axis_off()
    return coordinates, radii


def _separate_discs(coordinates: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return `coordinates` after iteratively displacing the discs that overlap."""
    points = coordinates @ [1, 1j]
    for _ in range(40):
        displacements = points[:, None] - points
        distances = np.maximum(np.abs(displacements), 1e-9)
        points = points + 0.4 * (
            displacements / distances * np.maximum(radii[:, None] + radii - distances, 0)
        ).sum(axis=1)
    return np.column_stack([points.real, points.imag])


def _draw_numbers(axes: Any, coordinates: np.ndarray, numbers: np.ndarray) -> None:
    """Draw outlined numbers as two collections, since a text artist for each takes milliseconds."""
    if len(coordinates) <= _MAX_NUMBERED_NODES:
        paths = [_create_number_path(number) for number in numbers.tolist()]
        points_to_pixels = Affine2D().scale(1 / 72) + axes.figure.dpi_scale_trans
        for color, width in ("white", 1.5), ("black", 0):
            glyphs = PathCollection(
                paths,
                offsets=coordinates,
                offset_transform=axes.transData,
                transform=points_to_pixels,
                color=color,
                linewidths=width,
                snap=False,
                zorder=3,
                clip_on=False,
                in_layout=False,
            )
            axes.add_collection(glyphs, autolim=False)


@cache
def _create_number_path(number: int) -> Path:
    """Return the glyphs of `number`, in points, centered on the origin."""
    path = TextPath((0, 0), str(number), size=7, usetex=False)
    vertices = path.vertices[path.codes != Path.CLOSEPOLY]
    return Path(path.vertices - (vertices.min(axis=0) + vertices.max(axis=0)) / 2, path.codes)


def _draw_discs(axes: Any, coordinates: np.ndarray, radii: np.ndarray, **style: Any) -> None:
    discs = EllipseCollection(2 * radii, 2 * radii, 0, units="xy", offsets=coordinates, **style)
    discs.set_offset_transform(axes.transData)
    axes.add_collection(discs, autolim=False)


def _draw_stars(axes: Any, coordinates: np.ndarray, lengths: np.ndarray) -> None:
    """Draw wedges with equal angles and the radii `lengths` (stars, wedges), clockwise from the top."""
    n_wedges = lengths.shape[1]
    angles = 2 * np.pi * (np.arange(n_wedges)[:, None] + np.linspace(0, 1, 4 + 48 // n_wedges)) / n_wedges
    outlines = np.pad(np.stack([np.sin(angles), np.cos(angles)], axis=2), ((0, 0), (1, 0), (0, 0)))
    wedges = coordinates[:, None, None] + lengths[..., None, None] * outlines
    colors = colormaps["turbo"](np.linspace(0.03, 0.97, n_wedges))
    polygons = wedges.reshape(-1, *outlines.shape[1:])
    axes.add_collection(PolyCollection(polygons, facecolors=colors, edgecolors="#222222", linewidths=0.15))


def _draw_star_key(axes: Any, markers: list[str]) -> None:
    _draw_stars(axes, np.zeros((1, 2)), np.ones((1, len(markers))))
    for index, marker in enumerate(markers):
        degrees = 90 - 360 * (index + 0.5) / len(markers)
        is_left_side = degrees < -90
        style = {
            "rotation": degrees + 180 * is_left_side,
            "ha": "right" if is_left_side else "left",
            **LITERAL_TEXT,
        }
        position = 1.08 * np.cos(np.radians(degrees)), 1.08 * np.sin(np.radians(degrees))
        axes.text(*position, truncate_label(marker), va="center", rotation_mode="anchor", size=8, **style)
    axes.set(xlim=(-2, 2), ylim=(-2, 2), aspect="equal")
    axes.set_axis_off()


def _draw_metacluster_legend(axes: Any, view: MapView) -> None:
    fractions = np.bincount(view.metaclusters, view.counts) / view.counts.sum()
    entries = [
        Patch(facecolor=color, label=f"{metacluster} ({format_percentage(fractions[metacluster])})")
        for metacluster, color in enumerate(get_categorical_colors(min(len(fractions), 60)))
    ]
    n_columns = ceil_div(len(entries), 20)
    style = {"frameon": False, "fontsize": 10 - n_columns, "handlelength": 1, "columnspacing": 0.8}
    axes.legend(handles=entries, title="Metacluster (share of cells)", loc="center", ncols=n_columns, **style)
    axes.set_axis_off()
