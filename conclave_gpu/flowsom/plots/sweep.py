"""The plots of a stability sweep (Tao et al. 2024, Figures 2 and S1)."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from conclave_gpu.algorithms.som.sweep import JACCARD_THRESHOLDS, SomSweepResult
from conclave_gpu.plotting.style import create_figure, get_categorical_colors, set_tick_names


def plot_ad_curves(sweep: SomSweepResult) -> Figure:
    """Plot the average distance against rlen, with a panel per grid and a line per learning rate."""
    return _plot_curves(sweep, {"Average distance (AD)": sweep.ad})


def plot_pmjiot_curves(sweep: SomSweepResult) -> Figure:
    """Plot the percentage of nodes that match one at the next smaller rlen, for each Jaccard threshold."""
    scores_by_label = {
        f"Nodes with Jaccard over {threshold} (PMJIOT, %)": sweep.pmjiot[..., index]
        for index, threshold in enumerate(JACCARD_THRESHOLDS)
    }
    return _plot_curves(sweep, scores_by_label, ylim=(0, 100))


def plot_amji_heatmaps(sweep: SomSweepResult) -> Figure:
    """Plot the AMJI of each pair of rlens, with a column per grid and a row per learning rate."""
    figure = create_figure(3.3 * len(sweep.grids) + 1.2, 3.2 * len(sweep.alphas) + 0.4)
    panels = figure.subplots(len(sweep.alphas), len(sweep.grids), squeeze=False)
    low, high = sweep.amji.min(), sweep.amji.max()
    for (alpha_index, grid_index), axes in np.ndenumerate(panels):
        values = sweep.amji[grid_index, alpha_index]
        image = axes.imshow(values, "viridis", vmin=low, vmax=high, origin="lower")
        for (row, column), value in np.ndenumerate(values if len(values) <= 10 else values[:0]):
            text_color = "black" if value > (low + high) / 2 else "white"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=6, color=text_color)
        set_tick_names(axes.xaxis, sweep.rlens, 10, size=8)
        set_tick_names(axes.yaxis, sweep.rlens, 10, size=8)
        axes.set_title(
            "{}×{}, alpha {:g} to {:g}".format(*sweep.grids[grid_index], *sweep.alphas[alpha_index]), size=10
        )
    figure.colorbar(image, ax=panels, label="AMJI", aspect=15 * len(sweep.alphas))
    figure.supxlabel("rlen, with another seed and resample", size=11)
    figure.supylabel("rlen", size=11)
    return figure


def _plot_curves(sweep: SomSweepResult, scores_by_label: dict[str, np.ndarray], **limits: Any) -> Figure:
    figure = create_figure(3.3 * len(sweep.grids) + 2.2, 3.4 * len(scores_by_label) + 0.3)
    panels = figure.subplots(len(scores_by_label), len(sweep.grids), sharex=True, sharey=True, squeeze=False)
    colors = get_categorical_colors(len(sweep.alphas))
    for panel_row, (label, values) in zip(panels, scores_by_label.items(), strict=True):
        for grid_index, axes in enumerate(panel_row):
            for alpha_index, color in enumerate(colors):
                curve = values[grid_index, alpha_index]
                alpha_label = "{:g} to {:g}".format(*sweep.alphas[alpha_index])
                axes.plot(sweep.rlens, curve, ".-", color=color, label=alpha_label)
                if (plateau_index := sweep.find_plateau(grid_index, alpha_index)) is not None:
                    axes.plot(
                        sweep.rlens[plateau_index],
                        curve[plateau_index],
                        "o",
                        color=color,
                        fillstyle="none",
                        markersize=10,
                    )
            axes.set(xscale="log", title="{}×{}".format(*sweep.grids[grid_index]), **limits)
            tick_rlens = [rlen for rlen in sweep.rlens if len(sweep.rlens) <= 10 or np.log10(rlen) % 1 == 0]
            axes.set_xticks(tick_rlens or sweep.rlens, list(map(str, tick_rlens or sweep.rlens)), size=8)
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        panel_row[0].set_ylabel(label, size=9)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), title="alpha", loc="outside right center")
    figure.supxlabel("rlen (a ring marks where the plateau begins)", size=11)
    return figure
