"""Plots of MIBI compensation, normalization and quality control."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from conclave_gpu.plotting.style import (
    ACCENT_COLOR,
    BLUE,
    GRAY,
    LITERAL_TEXT,
    create_figure,
    create_panels,
    set_tick_names,
    truncate_label,
)

_DIVERGING_COLORMAP = colormaps["RdBu_r"].with_extremes(bad=GRAY)
_MAX_TICK_LABELS = 80
_MAX_TISSUE_ARRAYS = 48


def plot_compensation(field_name: str, channels: Sequence[str], versions: Mapping[str, np.ndarray]) -> Figure:
    """Plot a column per channel and a row per entry of `versions`, on the colour scale of the first row."""
    figure = create_figure(2.4 * len(channels) + 0.4, 2.4 * len(versions) + 0.6)
    panels = figure.subplots(len(versions), len(channels), squeeze=False)
    upper_limits = [
        np.percentile(image[image > 0], 98) if image.max() > 0 else 1
        for image in next(iter(versions.values()))
    ]
    for row, (title, images) in zip(panels, versions.items(), strict=True):
        for axes, image, upper_limit in zip(row, images, upper_limits, strict=True):
            axes.imshow(image, "magma", vmin=0, vmax=upper_limit)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(truncate_label(title), **LITERAL_TEXT)
    for axes, channel in zip(panels[0], channels, strict=True):
        axes.set_title(truncate_label(channel), size=10, **LITERAL_TEXT)
    figure.suptitle(
        f"The most corrected channels, in the middle of {truncate_label(field_name)}", size=11, **LITERAL_TEXT
    )
    return figure


def plot_tuning_curve(heights: np.ndarray, sensitivities: np.ndarray, curve: Any) -> Figure:
    """Plot `sensitivities` against the median pulse `heights`, with the fitted `curve`."""
    figure = create_figure(5.5, 4)
    axes, x = figure.subplots(), np.linspace(heights.min(), heights.max(), 200)
    axes.plot(heights, sensitivities, ".", color=BLUE)
    axes.plot(x, curve(x), color=ACCENT_COLOR)
    axes.set(xlabel="Median pulse height", ylabel="Counts ÷ the mass's greatest", title="Tuning curve")
    return figure


def plot_pulse_height_fits(
    titles: Sequence[str], heights: np.ndarray, fitted_heights: np.ndarray, outlier_masks: np.ndarray
) -> Figure:
    """Plot the measured and fitted pulse heights of each mass over a run; arrays are (masses, fields)."""
    figure, panels = create_panels(len(titles), 8, 2.0, 1.6, sharex=True)
    x = np.arange(1, heights.shape[1] + 1)
    for axes, title, y, fitted_y, is_outlier in zip(
        panels, titles, heights, fitted_heights, outlier_masks, strict=True
    ):
        is_measured_outlier = is_outlier & (y > 0)
        axes.plot(x[~is_outlier], y[~is_outlier], ".", color=BLUE, markersize=3)
        axes.plot(x[is_measured_outlier], y[is_measured_outlier], "x", color=ACCENT_COLOR, markersize=4)
        axes.plot(x, fitted_y, color="black", linewidth=1)
        axes.set_title(truncate_label(title), size=8, **LITERAL_TEXT)
        axes.tick_params(labelsize=6)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.supxlabel("Field, in order (× outliers)", size=10)
    figure.supylabel("Median pulse height", size=10)
    return figure


def plot_field_heatmap(
    title: str,
    channels: Sequence[str],
    field_names: Sequence[str],
    values: np.ndarray,
    is_signed: bool = False,
) -> Figure:
    """Plot a heatmap of `values` (fields, channels); `is_signed` centres the colour scale on zero."""
    figure = create_figure(
        0.2 * min(len(channels), _MAX_TICK_LABELS) + 4, 0.18 * min(len(field_names), _MAX_TICK_LABELS) + 2.8
    )
    axes, limit = figure.subplots(), max(1, np.abs(np.nan_to_num(values)).max())
    options: dict[str, Any] = (
        {"cmap": _DIVERGING_COLORMAP, "vmin": -limit, "vmax": limit} if is_signed else {}
    )
    figure.colorbar(axes.imshow(values, aspect="auto", interpolation="nearest", **options))
    set_tick_names(axes.xaxis, channels, _MAX_TICK_LABELS, size=7, rotation=90)
    set_tick_names(axes.yaxis, field_names, _MAX_TICK_LABELS, size=7)
    axes.set_title(title, size=10)
    return figure


def plot_metric_distribution(metric_title: str, channels: Sequence[str], values: np.ndarray) -> Figure:
    """Plot a strip chart of `values` (fields, channels), with the median of each channel."""
    figure = create_figure(0.22 * min(len(channels), _MAX_TICK_LABELS) + 3, 4.5)
    axes, x = figure.subplots(), np.arange(len(channels))
    field_offsets = np.linspace(-0.3, 0.3, len(values) + 2)[1:-1, None]
    axes.plot((x + field_offsets).ravel(), values.ravel(), ".", color=BLUE, markersize=3, alpha=0.6)
    axes.hlines(np.median(values, axis=0), x - 0.4, x + 0.4, ACCENT_COLOR)
    if values.max() > 100 * values[values > 0].min(initial=np.inf):
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(values[values > 0].min())))
    set_tick_names(axes.xaxis, channels, _MAX_TICK_LABELS, size=7, rotation=90)
    axes.set(ylabel=metric_title, title="Each field, from left to right, and the median")
    return figure


def plot_position_effects(title: str, scores: Mapping[Any, float]) -> Figure:
    """Plot a heatmap for each tissue array; the keys of `scores` are (array name, row, column)."""
    array_names = list(dict.fromkeys(name for name, _, _ in scores))[:_MAX_TISSUE_ARRAYS]
    figure, panels = create_panels(len(array_names), 4, 3.4, 3.0)
    for axes, array_name in zip(panels, array_names, strict=True):
        array_scores = {
            (row, column): score for (name, row, column), score in scores.items() if name == array_name
        }
        positions = np.array(list(array_scores))
        (top, left), (bottom, right) = positions.min(axis=0), positions.max(axis=0)
        grid = np.full((bottom - top + 1, right - left + 1), np.nan)
        grid[tuple((positions - (top, left)).T)] = list(array_scores.values())
        extent = left - 0.5, right + 0.5, bottom + 0.5, top - 0.5
        image = axes.imshow(grid, _DIVERGING_COLORMAP, vmin=-2, vmax=2, extent=extent)
        axes.set(xlabel="Column", ylabel="Row")
        axes.set_title(truncate_label(array_name), size=10, **LITERAL_TEXT)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=panels, label="Mean z-score of the channels")
    figure.suptitle(title, size=11)
    return figure
