"""The figures of a phenotyping result (Nazari et al. 2025, Figure 4), from labelled tables."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.plotting.style import (
    ACCENT_COLOR,
    BLUE,
    LITERAL_TEXT,
    create_figure,
    format_percentage,
    set_tick_names,
    truncate_label,
)

_set_tick_labels = partial(set_tick_names, max_ticks=150, size=9)
_CONFIDENCE_STYLE: dict[str, Any] = {"cmap": "magma", "clim": (0, 1)}
_MAX_LEGEND_ROWS = 28


def plot_stacked_fractions(fractions: pd.DataFrame, colors: Mapping[str, str]) -> Figure:
    """Plot the (types, samples) `fractions` as one stacked bar per sample."""
    figure = create_figure(_compute_axis_inches(fractions.shape[1]) + 4, 5.5)
    axes, tops = figure.subplots(), 100 * fractions.fillna(0).cumsum()
    for name, heights in (100 * fractions.fillna(0)).iterrows():
        axes.bar(range(len(heights)), heights, 0.85, tops.loc[name] - heights, color=colors[str(name)])
    axes.set(ylabel="Cells (%)", ylim=(0, 100), xlim=(-0.6, fractions.shape[1] - 0.4))
    _set_tick_labels(axes.xaxis, fractions.columns, rotation=90)
    _add_legend(figure, fractions.index, colors)
    return figure


def plot_sample_bars(values: pd.Series, flagged_samples: Collection[str], axis_label: str) -> Figure:
    """Plot `values` as one bar per sample, highlighting `flagged_samples`."""
    figure = create_figure(_compute_axis_inches(len(values)) + 1.5, 3.8)
    axes = figure.subplots()
    colors = [ACCENT_COLOR if sample in flagged_samples else BLUE for sample in values.index]
    axes.bar(range(len(values)), values, color=colors)
    axes.set(ylabel=axis_label, xlim=(-0.6, len(values) - 0.4))
    _set_tick_labels(axes.xaxis, values.index, rotation=90)
    if len(flagged_samples):
        axes.legend(handles=[Patch(color=ACCENT_COLOR, label="Flagged")], frameon=False)
    return figure


def plot_fraction_bars(fractions: pd.Series, axis_label: str) -> Figure:
    """Plot `fractions` as horizontal bars labelled with percentages."""
    figure = create_figure(7, _compute_axis_inches(len(fractions)) + 1)
    axes = figure.subplots()
    bars = axes.barh(range(len(fractions)), 100 * fractions, color=BLUE)
    axes.bar_label(bars, [*map(format_percentage, fractions)], padding=3)
    axes.set(xlabel=axis_label, xlim=(0, 112), ylim=(len(fractions) - 0.4, -0.6))
    _set_tick_labels(axes.yaxis, fractions.index)
    return figure


def plot_table_heatmap(table: pd.DataFrame, colorbar_label: str, colormap: str) -> Figure:
    """Plot `table` as a heatmap whose colour scale starts at 0."""
    figure, axes = _create_table_axes(table)
    figure.colorbar(axes.imshow(table.to_numpy(float), colormap, vmin=0, aspect="auto"), label=colorbar_label)
    return figure


def plot_confidence_dots(confidence: pd.DataFrame, counts: pd.DataFrame) -> Figure:
    """Plot dots coloured by `confidence` and sized by `counts`; both are (types, samples) tables."""
    figure, axes = _create_table_axes(confidence)
    cell_counts = counts.fillna(0).to_numpy(float)
    rows, columns = np.nonzero(cell_counts)
    areas = 8 + 170 * np.sqrt(cell_counts[rows, columns] / cell_counts.max())
    values = confidence.to_numpy()[rows, columns]
    dots = axes.scatter(
        columns, rows, areas, values, edgecolors="#00000044", linewidths=0.5, **_CONFIDENCE_STYLE
    )
    figure.colorbar(dots, label="Mean confidence (larger dots hold more cells)")
    return figure


def plot_cell_maps(
    points: np.ndarray, labels: pd.DataFrame, colors: Mapping[str, str], title: str, is_tissue: bool
) -> Figure:
    """Plot `points` in one panel per column of `labels`. If `is_tissue`, y increases downward."""
    n_panels = labels.shape[1]
    n_columns = min(n_panels, 2 if n_panels == 4 else 3)
    n_rows = ceil_div(n_panels, n_columns)
    figure = create_figure(5 * n_columns + 3, 5 * n_rows + 0.4)
    x, y = points.T
    point_area = np.clip((60_000 if is_tissue else 20_000) / max(len(points), 1), 0.3, 30)
    for panel_number, (name, types) in enumerate(labels.items(), start=1):
        axes = figure.add_subplot(n_rows, n_columns, panel_number)
        axes.scatter(
            x, y, point_area, [colors[cell_type] for cell_type in types], linewidths=0, rasterized=True
        )
        axes.set_title(str(name), **LITERAL_TEXT)
        axes.set(aspect="equal", xticks=[], yticks=[])
        axes.yaxis.set_inverted(is_tissue)
    figure.suptitle(title, **LITERAL_TEXT)
    _add_legend(figure, pd.Series(labels.to_numpy().ravel()).value_counts().index, colors)
    return figure


def add_sampling_caption(figure: Figure) -> None:
    """State below the embedding in `figure` that its cells are not a uniform subsample."""
    figure.supxlabel("Rare populations are over-represented in the embedding.", fontsize=9)


def plot_tile_map(corners: np.ndarray, confidence: np.ndarray, tile_size: int, title: str) -> Figure:
    """Plot square tiles of `tile_size` pixels at their top-left `corners`, coloured by `confidence`."""
    figure = create_figure(6.4, 5.4)
    axes = figure.subplots()
    vertices = corners[:, None] + tile_size * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    tiles = PolyCollection(
        list(vertices), array=confidence, antialiaseds=False, rasterized=True, **_CONFIDENCE_STYLE
    )
    axes.add_collection(tiles)
    axes.autoscale(tight=True)
    axes.set(aspect="equal", xlabel="x", ylabel="y")
    axes.invert_yaxis()
    axes.set_title(title, **LITERAL_TEXT)
    figure.colorbar(tiles, label=f"Mean confidence in {tile_size}×{tile_size}-pixel tiles")
    return figure


def _compute_axis_inches(category_count: int) -> float:
    return min(0.26 * category_count, 30) + 0.6


def _create_table_axes(table: pd.DataFrame) -> tuple[Figure, Any]:
    """Return a figure and axes whose ticks are the rows and columns of `table`."""
    figure = create_figure(_compute_axis_inches(table.shape[1]) + 3.4, _compute_axis_inches(len(table)) + 2)
    axes = figure.subplots()
    axes.set(xlim=(-0.5, table.shape[1] - 0.5), ylim=(len(table) - 0.5, -0.5))
    _set_tick_labels(axes.xaxis, table.columns, rotation=90)
    _set_tick_labels(axes.yaxis, table.index)
    return figure, axes


def _add_legend(figure: Figure, names: pd.Index, colors: Mapping[str, str]) -> None:
    handles = [Patch(color=colors[name]) for name in names]
    style: dict[str, Any] = {
        "loc": "outside right center",
        "frameon": False,
        "fontsize": 8,
        "ncols": ceil_div(len(names), _MAX_LEGEND_ROWS) or 1,
    }
    for text in figure.legend(handles, [f" {truncate_label(name)}" for name in names], **style).get_texts():
        text.set(**LITERAL_TEXT)
