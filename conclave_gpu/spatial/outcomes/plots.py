"""Volcano and feature plots of an outcome analysis, for print."""

import numpy as np
from matplotlib.figure import Figure

from conclave_gpu.plotting.style import ACCENT_COLOR, BLUE, GRAY, LITERAL_TEXT, create_panels, truncate_label
from conclave_gpu.spatial.outcomes.analysis import FDR_THRESHOLD, AssociationResult

_LABELED_FEATURE_COUNT, _PLOTTED_FEATURE_COUNT = 5, 12


def plot_volcanoes(result: AssociationResult) -> Figure:
    """Plot effect size against p-value for each comparison, numbering its most important features."""
    ranking, study = result.ranking, result.study
    figure, panels = create_panels(len(study.comparisons), 3, 5, 5.2)
    log_p_values = -np.log10(np.maximum(ranking.pval, 1e-300))
    for comparison_index, (axes, comparison) in enumerate(zip(panels, study.comparisons, strict=True)):
        axes.spines[["top", "right"]].set_visible(False)
        rows = np.flatnonzero(ranking.comparison == comparison_index)
        colors = np.where(
            ranking.fdr_pval[rows] < FDR_THRESHOLD,
            ACCENT_COLOR,
            np.where(rows < study.settings.top, BLUE, GRAY),
        )
        axes.scatter(
            ranking.med_diff[rows][::-1], log_p_values[rows][::-1], 9, colors[::-1].tolist(), linewidths=0
        )
        for row in rows[:_LABELED_FEATURE_COUNT]:
            axes.annotate(
                row + 1,
                (ranking.med_diff[row], log_p_values[row]),
                (2, 2),
                textcoords="offset points",
                size=8,
            )
        legend_text = "\n".join(
            f"{row + 1}  {name[:70]}"
            for row, name in zip(rows, result.get_feature_names(rows[:_LABELED_FEATURE_COUNT]), strict=False)
        )
        axes.annotate(
            legend_text, (0, 0), (0, -42), "axes fraction", "offset points", va="top", size=7, **LITERAL_TEXT
        )
        axes.set_title(
            f"{truncate_label(comparison.name)} (orange: FDR < {FDR_THRESHOLD}; blue: top ranks)",
            size=10,
            **LITERAL_TEXT,
        )
        axes.set_xlabel(
            "Median z-score: {} less {}".format(*map(truncate_label, study.patients.labels)), **LITERAL_TEXT
        )
        axes.set_ylabel("−log10 p")
    return figure


def plot_top_features(result: AssociationResult) -> Figure:
    """Plot each patient's raw value of the most important features, grouped by outcome."""
    ranking, patients, names = (
        result.ranking,
        result.study.patients,
        result.get_feature_names(slice(_PLOTTED_FEATURE_COUNT)),
    )
    figure, panels = create_panels(len(names), 4, 3.2, 2.7)
    for row, (axes, name) in enumerate(zip(panels, names, strict=True)):
        axes.spines[["top", "right"]].set_visible(False)
        values = result.get_raw_values(row)
        for x, (is_in_group, color) in enumerate(
            [(patients.is_positive, ACCENT_COLOR), (~patients.is_positive, BLUE)]
        ):
            group_values = values[is_in_group & ~np.isnan(values)]
            axes.boxplot(
                group_values, positions=[x], widths=0.6, showfliers=False, medianprops={"color": "black"}
            )
            axes.scatter(x + np.linspace(-0.2, 0.2, len(group_values)), group_values, 12, color, linewidths=0)
        comparison = truncate_label(result.study.comparisons[ranking.comparison[row]].name)
        axes.set_title(
            f"{name[:55]}\n{comparison}: p = {ranking.pval[row]:.2g}, FDR = {ranking.fdr_pval[row]:.2g}",
            size=8,
            **LITERAL_TEXT,
        )
        axes.set_xticks([0, 1], list(map(truncate_label, patients.labels)), **LITERAL_TEXT)
        axes.set_xlabel(truncate_label(patients.outcome), **LITERAL_TEXT)
    return figure
