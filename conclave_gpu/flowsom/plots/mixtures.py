"""Ridge and biaxial plots of the nodes most likely to contain two populations (Tao et al. 2024, Figure 3)."""

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from conclave_gpu.algorithms.som.mixtures import (
    MixtureCells,
    MixtureSubsamples,
    subsample_rows,
)
from conclave_gpu.plotting.style import (
    ACCENT_COLOR,
    BLUE,
    GRAY,
    LITERAL_TEXT,
    create_figure,
    format_percentage,
    truncate_label,
)

_BIN_COUNT = 120
_MAX_FOREGROUND_POINTS = 3000


def plot_ridges(subsamples: MixtureSubsamples, markers: list[str]) -> Figure:
    """Plot each node's distribution of every marker over the distribution of all cells."""
    figure = create_figure(1.5 + 3.2 * len(subsamples.clusters), min(0.32 * len(markers), 40) + 1.8)
    background = _sort_markers(subsamples.background)
    panels = figure.subplots(1, len(subsamples.clusters), squeeze=False)[0]
    for axes, cluster in zip(panels, subsamples.clusters, strict=True):
        foreground = _sort_markers(cluster.cells)
        edges = np.linspace(*_compute_limits(background, foreground), _BIN_COUNT + 1, axis=1)
        colors = [to_rgba(GRAY, 0.7)] * len(markers) + [to_rgba(BLUE, 0.65)] * len(markers)
        colors[len(markers) + cluster.mixture.marker] = to_rgba(ACCENT_COLOR, 0.65)
        outlines = [*_compute_ridges(background, edges), *_compute_ridges(foreground, edges)]
        axes.add_collection(PolyCollection(outlines, color=colors, linewidths=0.4), autolim=False)
        axes.set_title(_format_title(cluster, markers), size=10, y=1, **LITERAL_TEXT)
        axes.set(frame_on=False, xlim=(0, 1), ylim=(0.8 - len(markers), 1), yticks=[])
        axes.set_xticks([0.04, 0.96], ["low", "high"])
        axes.tick_params(length=0)
    panels[0].set_yticks(0.3 - np.arange(len(markers)), list(map(truncate_label, markers)), **LITERAL_TEXT)
    figure.supxlabel("Grey: all cells. Blue: the node. Orange: the marker named above.", size=9)
    return figure


def plot_biaxial(subsamples: MixtureSubsamples, markers: list[str]) -> Figure:
    """Plot each node's cells on the two markers that best separate them, over a subsample of all cells."""
    figure = create_figure(4 * len(subsamples.clusters), 4.4)
    panels = figure.subplots(1, len(subsamples.clusters), squeeze=False)[0]
    for axes, cluster in zip(panels, subsamples.clusters, strict=True):
        mixture = cluster.mixture
        marker_pair = [mixture.marker, mixture.contrast_marker]
        background = subsamples.background[:, marker_pair]
        foreground = subsample_rows(cluster.cells, _MAX_FOREGROUND_POINTS)[:, marker_pair].astype(np.float64)
        is_high = foreground[:, 0] > mixture.threshold
        is_minority = mixture.is_bimodal & (is_high == (is_high.mean() < 0.5))
        # One artist per color, since Matplotlib then rasterizes the marker only once.
        for points, color, area in (
            (background, GRAY, 2),
            (foreground[~is_minority], BLUE, 7),
            (foreground[is_minority], ACCENT_COLOR, 7),
        ):
            axes.plot(*points.T, "o", color=color, markersize=area**0.5, markeredgewidth=0, rasterized=True)
        if mixture.is_bimodal:
            axes.axvline(mixture.threshold, color="black", linewidth=0.7, linestyle="--")
        lows, highs = _compute_limits(_sort_markers(background), _sort_markers(foreground))
        axes.set(xlim=(lows[0], highs[0]), ylim=(lows[1], highs[1]))
        axes.set_xlabel(truncate_label(markers[mixture.marker]), **LITERAL_TEXT)
        axes.set_ylabel(truncate_label(markers[mixture.contrast_marker]), **LITERAL_TEXT)
        axes.set_title(_format_title(cluster, markers), size=10, y=1, **LITERAL_TEXT)
    figure.supxlabel("Grey: all cells. Blue: the node. Orange: its smaller peak, if it has two.", size=9)
    return figure


def _format_title(cluster: MixtureCells, markers: list[str]) -> str:
    mixture = cluster.mixture
    marker = truncate_label(markers[mixture.marker])
    bimodal_text = f"{marker} has two peaks; {mixture.minority_fraction:.0%} in the smaller"
    description = bimodal_text if mixture.is_bimodal else f"{marker} is widest; no second peak"
    return f"Node {mixture.cluster} ({format_percentage(cluster.fraction)} of cells)\n{description}"


def _sort_markers(cells: np.ndarray) -> np.ndarray:
    """Return float64 (markers, cells) with sorted rows, for quantiles and histograms."""
    return np.sort(np.ascontiguousarray(cells.T), axis=1).astype(np.float64)


def _compute_limits(background: np.ndarray, foreground: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a range for each sorted marker that contains both sets except for their extreme quantiles."""
    background_trim, foreground_trim = background.shape[1] // 1000, foreground.shape[1] // 100
    lows = np.minimum(background[:, background_trim], foreground[:, foreground_trim])
    highs = np.maximum(background[:, -1 - background_trim], foreground[:, -1 - foreground_trim])
    margins = np.where(highs > lows, 0.06 * (highs - lows), 1 + np.abs(lows))
    return lows - margins, highs + margins


def _compute_ridges(sorted_markers: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """Return a polygon for each marker's smoothed histogram, one unit below the previous marker's."""
    kernel = np.exp(-0.5 * np.square(np.arange(-8, 9) / 2.5))
    x = np.pad(np.linspace(0, 1, _BIN_COUNT), 1, "edge")
    outlines = []
    for marker, values in enumerate(sorted_markers):
        density = np.convolve(np.diff(values.searchsorted(edges[marker])), kernel, "same")
        outlines.append(
            np.column_stack([x, np.concatenate([[0], 0.92 * density / density.max(), [0]]) - marker])
        )
    return outlines
