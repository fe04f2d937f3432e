from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ranksums
from sklearn.metrics import f1_score, matthews_corrcoef

from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.evaluation.comparisons import analyze_scores
from conclave_gpu.evaluation.grid import FULL_GRID_CHOICES, STEPS
from conclave_gpu.evaluation.metrics import METRICS, compute_accuracy_metrics


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_scores_match_scikit_learn(seed, error_rate):
    rng = np.random.default_rng(seed)
    truth = np.repeat([0, 1, 2, 4, 5], [100, 10, 75, 4, 11])  # 1 and 4 are rare; 6 is Unknown
    predicted = np.where(rng.random(200) < error_rate, rng.integers(7, size=200), truth)
    rare_labels = [np.where(np.isin(labels, [1, 4]), labels, -1) for labels in (truth, predicted)]
    assert compute_accuracy_metrics(compute_contingency_table(truth, predicted, (6, 7))) == pytest.approx(
        {
            "mcc": matthews_corrcoef(truth, predicted),
            "macro_f1": f1_score(truth, predicted, labels=np.unique(truth), average="macro"),
            "rare_mcc": matthews_corrcoef(*rare_labels),
            "rare_f1": f1_score(truth, predicted, labels=[1, 4], average="macro"),
        }
    )


def test_mcc_is_zero_for_constant_prediction_and_rare_mcc_is_none_without_rare_types():
    scores = compute_accuracy_metrics(np.array([[5, 0, 0], [5, 0, 0]]))
    assert (scores["mcc"], scores["rare_mcc"]) == (0, None)


@pytest.fixture(scope="module")
def analyzed_scores():
    """Synthetic scores and their MCC analysis tables.

    `log` lowers the MCC by 0.3 and `lda` by 0.007, which is detectable only after `log` is eliminated.
    """
    scores = pd.DataFrame(product(*FULL_GRID_CHOICES.values()), columns=STEPS)
    rng = np.random.default_rng(0)
    is_log = scores["normalize"] == "log"
    mcc = rng.normal(0.8, 0.01, len(scores)) - 0.3 * is_log - 0.007 * (scores["classify"] == "lda") * ~is_log
    scores = scores.assign(overlap=np.nan, noise=0.0, seed=0, clusters=9, **dict.fromkeys(METRICS, mcc))
    return scores, {
        name: table[table.get("metric", "mcc") == pd.Series("mcc", table.index)]
        for name, table in analyze_scores(scores).items()
    }


def test_ranking_and_top_fractions_match_sorted_scores(analyzed_scores):
    scores, tables = analyzed_scores
    assert tables["ranking"]["mcc"].tolist() == sorted(scores["mcc"], reverse=True)
    method_summary = tables["methods"].set_index(["step", "method"])
    for percent, top_count in (10, 60), (25, 150):
        expected = scores.nlargest(top_count, "mcc")["classify"].value_counts() / 120
        assert method_summary.loc["classify", f"top_{percent}_share"].to_dict() == pytest.approx(
            expected.to_dict()
        )
    assert method_summary.loc[("normalize", "log"), "top_25_share"] == 0


def test_rank_sum_p_values_are_bonferroni_corrected_per_step(analyzed_scores):
    scores, tables = analyzed_scores
    comparisons = tables["tests"].query("step == 'classify'")
    assert len(comparisons) == 10
    for comparison in comparisons.itertuples():
        expected = ranksums(
            *(scores["mcc"][scores["classify"] == name] for name in (comparison.better, comparison.worse))
        )
        assert expected.statistic >= 0
        assert comparison.p == pytest.approx(
            expected.pvalue, rel=0.01
        )  # ranksums lacks the continuity correction
        assert comparison.p_adjusted == min(1, 10 * comparison.p)


def test_elimination_drops_the_worst_method_in_each_round(analyzed_scores):
    _, tables = analyzed_scores
    assert tables["elimination"][["round", "dropped"]].to_numpy().tolist() == [[1, "log"], [2, "lda"]]


def test_equal_scores_eliminate_no_method(analyzed_scores):
    scores, _ = analyzed_scores
    tables = analyze_scores(scores.assign(mcc=1.0, rare_mcc=np.nan))
    assert tables["elimination"].empty
    assert (tables["tests"]["p_adjusted"] == 1).all()
    assert (tables["ranking"]["rank"] == 1).all()
