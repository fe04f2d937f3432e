"""The paper's analyses of a study's scores, computed separately for each level of overlap and noise."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from conclave_gpu.evaluation.grid import STEPS
from conclave_gpu.evaluation.metrics import METRICS

CONDITIONS = ["overlap", "noise"]
TESTED_METRICS = ("mcc", "rare_mcc")
SIGNIFICANCE_THRESHOLDS = (0.0001, 0.001, 0.01, 0.05)
RowIterator = Iterator[dict[str, Any]]


def analyze_scores(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return possibly empty tables by name. `scores` has a row per pipeline, condition and seed."""
    return {
        "ranking": _analyze_per_condition(scores, rank_pipelines),
        "methods": _analyze_per_condition(scores, summarize_methods),
        "tests": _analyze_per_condition(scores, run_pairwise_tests),
        "elimination": _analyze_per_condition(scores, eliminate_methods),
    }


def _analyze_per_condition(
    scores: pd.DataFrame, analyze: Callable[[pd.DataFrame], RowIterator]
) -> pd.DataFrame:
    groups = scores.groupby(CONDITIONS, sort=False, dropna=False)
    return pd.DataFrame(
        {**dict(zip(CONDITIONS, levels, strict=True)), **row}
        for levels, condition_scores in groups
        for row in analyze(condition_scores)
    )


def rank_pipelines(scores: pd.DataFrame) -> RowIterator:
    """Yield pipelines in order of mean MCC over the seeds. Ties get the same rank."""
    groups = scores.groupby(list(STEPS), sort=False)
    means = groups[[*METRICS, "clusters"]].mean().assign(mcc_sd=groups["mcc"].std()).reset_index()
    means.insert(0, "rank", means["mcc"].rank(method="min", ascending=False).astype(int))
    yield from means.sort_values("rank", kind="stable").to_dict("records")


def summarize_methods(scores: pd.DataFrame) -> RowIterator:
    """Yield each method's score statistics and the fractions of its pipelines in the top 10% and 25%."""
    pipelines = pd.DataFrame(rank_pipelines(scores))
    for metric in METRICS:
        if scores[metric].isna().all():
            continue
        ranks = pipelines[metric].rank(method="min", ascending=False)
        top_masks = {
            f"top_{percent}_share": ranks <= np.ceil(len(ranks) * percent / 100) for percent in (10, 25)
        }
        for step in STEPS:
            for method, runs in scores.groupby(step, sort=False):
                values = runs[metric]
                yield {
                    **{"metric": metric, "step": step, "method": method, "runs": len(runs)},
                    **{"median": values.median(), "mean": values.mean(), "sd": values.std()},
                    "clusters": runs["clusters"].mean(),
                    **{name: is_top[pipelines[step] == method].mean() for name, is_top in top_masks.items()},
                }


def run_pairwise_tests(scores: pd.DataFrame) -> RowIterator:
    for metric in TESTED_METRICS:
        for step in STEPS:
            yield from _run_rank_sum_tests(scores.dropna(subset=metric), metric, step)


def _run_rank_sum_tests(scores: pd.DataFrame, metric: str, step: str) -> RowIterator:
    """Yield two-sided Wilcoxon rank-sum tests between the methods of `step`, Bonferroni-corrected."""
    groups = {method: values.to_numpy() for method, values in scores.groupby(step, sort=False)[metric]}
    pairs = list(combinations(groups, 2))
    for pair in pairs:
        first, second = (groups[method] for method in pair)
        statistic, p_value = (
            mannwhitneyu(first, second) if np.ptp(np.append(first, second)) else (np.inf, 1.0)
        )
        higher_ranked_method, lower_ranked_method = (
            pair if 2 * statistic >= len(first) * len(second) else pair[::-1]
        )
        yield {
            **{"metric": metric, "step": step, "better": higher_ranked_method, "worse": lower_ranked_method},
            **{
                "better_median": np.median(groups[higher_ranked_method]),
                "worse_median": np.median(groups[lower_ranked_method]),
            },
            **{"p": p_value, "p_adjusted": min(1.0, p_value * len(pairs))},
        }


def eliminate_methods(scores: pd.DataFrame) -> RowIterator:
    """Yield the eliminated methods, round by round, until no difference is significant.

    A round uses the strictest threshold that any test meets, and drops each method that is significantly
    worse than another, with all its pipelines.
    """
    for metric in TESTED_METRICS:
        remaining, round_number = scores.dropna(subset=metric), 0
        while True:
            tests = [test for step in STEPS for test in _run_rank_sum_tests(remaining, metric, step)]
            min_p_value = min((test["p_adjusted"] for test in tests), default=1)
            threshold = next((alpha for alpha in SIGNIFICANCE_THRESHOLDS if min_p_value <= alpha), None)
            if threshold is None:
                break
            round_number += 1
            for test in sorted(tests, key=lambda test: test["p_adjusted"]):
                methods = remaining[test["step"]]
                if test["p_adjusted"] <= threshold and {test["better"], test["worse"]} <= set(methods):
                    remaining = remaining[methods != test["worse"]]
                    yield {
                        **{
                            "metric": metric,
                            "round": round_number,
                            "threshold": threshold,
                            "step": test["step"],
                        },
                        **{"dropped": test["worse"], "beaten_by": test["better"]},
                        "p_adjusted": test["p_adjusted"],
                    }
