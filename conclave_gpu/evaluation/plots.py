"""The plots of a method study (Nazari et al. 2025, Figures 1 to 3)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from conclave_gpu.plotting.style import (
    ACCENT_COLOR,
    BLUE,
    GRAY,
    LITERAL_TEXT,
    create_figure,
    get_categorical_colors,
    truncate_label,
)

Table = Any
"""A pandas DataFrame."""
_METRIC_TITLES = {"mcc": "MCC", "rare_mcc": "MCC of rare types"}
_CONDITION_LABELS = {
    "overlap": "Overlap of the two Gaussians (%)",
    "noise": "Noise (% of each marker's standard deviation)",
}


def make_study_figures(tables: Mapping[str, Table], steps: Sequence[str]) -> dict[str, Figure | None]:
    """Return figures by file name, or None where the study has no data for one.

    A condition that a figure does not vary is fixed at its first level.
    """
    scores, ranking, methods = (
        _select_first_level(tables[name], *_CONDITION_LABELS) for name in ("scores", "ranking", "methods")
    )
    varied_steps = [step for step in steps if scores[step].nunique() > 1]
    metrics = [metric for metric in _METRIC_TITLES if scores[metric].notna().any()]
    return {
        "ranking": plot_ranking(ranking) if varied_steps else None,
        "steps": plot_scores_by_step(scores, varied_steps, metrics) if varied_steps else None,
        "top_shares": plot_top_fractions(methods[methods["step"].isin(varied_steps)], metrics)
        if varied_steps
        else None,
        "overlap": plot_mcc_by_condition(_select_first_level(tables["scores"], "noise"), "overlap"),
        "noise": plot_mcc_by_condition(_select_first_level(tables["scores"], "overlap"), "noise"),
    }


def plot_ranking(ranking: Table) -> Figure:
    figure = create_figure(7, 3.6)
    axes, ranks = figure.subplots(), np.arange(1, len(ranking) + 1)
    is_consensus = ranking["voters"].str.contains("+", regex=False).to_numpy()
    for is_selected, color, label in (
        (~is_consensus, GRAY, "Single method"),
        (is_consensus, BLUE, "Consensus"),
    ):
        if is_selected.any():
            axes.bar(
                ranks[is_selected],
                ranking["mcc"][is_selected],
                1 if len(ranks) > 50 else 0.8,
                color=color,
                label=label,
            )
    axes.set(xlabel="Pipelines, best first", ylabel="MCC", xlim=(0.4, len(ranks) + 0.6))
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_scores_by_step(scores: Table, steps: Sequence[str], metrics: Sequence[str]) -> Figure:
    """Plot the score of every run by method, with the median and quartiles."""
    method_counts = [scores[step].nunique() for step in steps]
    figure = create_figure(3.6 * len(metrics) + 2.6, 0.34 * sum(method_counts) + 0.2 * len(steps) + 0.9)
    panels = figure.subplots(
        len(steps), len(metrics), sharex="col", sharey="row", squeeze=False, height_ratios=method_counts
    )
    for step, row in zip(steps, panels, strict=True):
        groups = dict(list(scores.groupby(step, sort=False)))
        for metric, axes in zip(metrics, row, strict=True):
            for y, runs in enumerate(groups.values()):
                values = runs[metric].dropna().to_numpy()
                jitter = (np.arange(len(values)) * 0.618 + 0.5) % 1 - 0.5
                axes.plot(values, y + 0.6 * jitter, ".", color=GRAY, markersize=4)
                lower_quartile, median, upper_quartile = runs[metric].quantile([0.25, 0.5, 0.75])
                axes.plot([lower_quartile, upper_quartile], [y] * 2, color=BLUE, linewidth=2)
                axes.plot(median, y, "o", color=ACCENT_COLOR, markersize=5)
            axes.grid(axis="x", alpha=0.3)
        row[0].set_yticks(range(len(groups)), list(map(truncate_label, groups)), size=8, **LITERAL_TEXT)
        row[0].set_ylim(len(groups) - 0.4, -0.6)
        row[-1].set_ylabel(step, size=9)
        row[-1].yaxis.set_label_position("right")
    for metric, axes in zip(metrics, panels[-1], strict=True):
        axes.set_xlabel(f"{_METRIC_TITLES[metric]}: runs, quartiles and median", size=9)
    return figure


def plot_top_fractions(methods: Table, metrics: Sequence[str]) -> Figure:
    """Plot the percentage of each method's pipelines that rank in the top 10% and 25%."""
    figure = create_figure(3.4 * len(metrics) + 2.8, 0.26 * (methods["metric"] == "mcc").sum() + 1.3)
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for metric, axes in zip(metrics, panels, strict=True):
        rows = methods[methods["metric"] == metric]
        for percent, color in (25, GRAY), (10, ACCENT_COLOR):
            axes.barh(
                range(len(rows)), 100 * rows[f"top_{percent}_share"], color=color, label=f"Top {percent}%"
            )
        axes.set(xlabel=f"% of its pipelines, by {_METRIC_TITLES[metric]}", ylim=(len(rows) - 0.4, -0.6))
    labels = [
        f"{step}: {truncate_label(method)}" for step, method in zip(rows["step"], rows["method"], strict=True)
    ]
    panels[0].set_yticks(range(len(rows)), labels, size=8, **LITERAL_TEXT)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_mcc_by_condition(scores: Table, condition: str) -> Figure | None:
    """Plot the mean and standard deviation of MCC against `condition`, with a line per set of voters."""
    if scores[condition].nunique() < 2:
        return None
    figure = create_figure(7.5, 3.8)
    axes, groups = figure.subplots(), scores.groupby("voters", sort=False)
    for (voters, runs), color in zip(groups, get_categorical_colors(groups.ngroups), strict=True):
        mcc = runs.groupby(condition)["mcc"].agg(["mean", "std"]).fillna(0)
        axes.errorbar(
            100 * mcc.index,
            mcc["mean"],
            mcc["std"],
            fmt="o-",
            color=color,
            capsize=3,
            label=truncate_label(voters),
        )
    axes.set(xlabel=_CONDITION_LABELS[condition], ylabel="MCC, mean and standard deviation")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=8)
    return figure


def _select_first_level(table: Table, *conditions: str) -> Table:
    """Return the rows of `table` whose `conditions` equal those of its first row."""
    levels = table[list(conditions)].fillna(0)
    return table[(levels == levels.iloc[0]).all(axis=1)]
