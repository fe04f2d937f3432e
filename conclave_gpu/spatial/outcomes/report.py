"""The report of an outcome analysis."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.plotting.colors import get_palette
from conclave_gpu.plotting.html import render_html_page
from conclave_gpu.spatial.outcomes.analysis import FDR_THRESHOLD, AssociationResult

_TEMPLATE = Path(__file__).parent / "assets" / "outcomes.html"

_MAX_RAW_VALUES = 1_000_000
_MAX_POINTS = 40_000


def format_conclusions(summary: Mapping[str, Any]) -> str:
    """Return the conclusions that `summary` supports, in a few sentences."""
    n_significant, n_tests = summary["n_significant"], summary["n_tests"]
    count_phrase = (
        f"{n_significant:,} of {n_tests:,} tests pass"
        if n_significant
        else f"None of {n_tests:,} tests passes"
    )
    sentences = [
        f"{count_phrase} a false discovery rate of {FDR_THRESHOLD:.0%}; "
        f"the lowest adjusted p-value is {summary['least_fdr']:.2g}."
    ]
    if summary["permutation_p"]:
        permutation_p = summary["permutation_p"][0]
        strength = "are stronger than" if permutation_p < FDR_THRESHOLD else "cannot be told from"
        sentences.append(
            f"Together, the top {summary['n_top']} {strength} those of shuffled outcomes "
            f"(p = {permutation_p:.2g})."
        )
    if models := summary["models"]:
        predictive_models = [
            name for name, model in models.items() if model["nested_auroc"] > 0.5 + model["chance_margin"]
        ]
        if len(models) == 1:
            comparative = "better" if predictive_models else "no better"
            sentences.append(f"The model predicts new patients {comparative} than chance could.")
        else:
            model_list = ", ".join(predictive_models) or "none"
            sentences.append(f"Models that predict new patients better than chance could: {model_list}.")
    return " ".join(sentences)


def render_outcome_report(
    title: str, result: AssociationResult, summary: Mapping[str, Any], feature_summary: Mapping[str, Any]
) -> str:
    """Return the HTML report of `result`. `feature_summary` is the summary in features.json."""
    study, ranking, rows = result.study, result.ranking, slice(_MAX_POINTS)
    n_plotted = min(len(ranking.pval), _MAX_POINTS, _MAX_RAW_VALUES // len(study.patients.names))
    data = {
        "summary": summary,
        "fdr": FDR_THRESHOLD,
        "colours": get_palette()[1::-1],
        "patients": study.patients.names,
        "positive": study.patients.is_positive,
        "names": result.get_feature_names(rows),
        "comparison": ranking.comparison[rows],
        "logP": -np.log10(np.maximum(ranking.pval[rows], 1e-300)),
        "adjusted": ranking.fdr_pval[rows],
        "tested": (ranking.n_positive + ranking.n_negative)[rows],
        "effect": ranking.med_diff[rows],
        "importance": ranking.importance_score[rows],
        "logPWithoutFew": -np.log10(np.maximum(result.retest_statistics[0, rows], 1e-300)),
        "values": np.concatenate([result.get_raw_values(row) for row in range(n_plotted)]),
        "shuffledP": result.permutations.mean_pval,
        "shuffledEffect": result.permutations.mean_effect,
    }
    top_features = {
        name: [
            (study.features[feature_index].feature_name_unique, count, weight)
            for feature_index, count, weight, is_top in zip(*model.selected_features, strict=True)
            if is_top
        ]
        for name, (_, model) in result.models.items()
    }
    context = {
        "verdict": format_conclusions(summary),
        "cohort": feature_summary,
        "settings": study.settings,
        "filters": study.feature_settings,
    }
    enrichment = list(zip(*result.enrichment.values(), strict=True))
    return render_html_page(_TEMPLATE, title, data, chosen=top_features, enrichment=enrichment, **context)
