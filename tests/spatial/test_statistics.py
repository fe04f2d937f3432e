"""Statistical tests, filters and models, against SciPy, pandas and scikit-learn and on random outcomes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.spatial.catalog import Feature
from conclave_gpu.spatial.metadata import FieldInfo
from conclave_gpu.spatial.outcomes import importance
from conclave_gpu.spatial.outcomes.analysis import AssociationStudy
from conclave_gpu.spatial.outcomes.patients import PatientOutcomes
from conclave_gpu.spatial.outcomes.validation import compute_auroc
from conclave_gpu.spatial.preprocessing import FeaturePreprocessor
from conclave_gpu.spatial.settings import FeatureSettings, OutcomeSettings
from conclave_gpu.statistics.lasso import fit_lasso_path


def make_random_cohort(seed, n_features=60, n_patients=30):
    """Return two correlated fields per patient, so that a split within a patient would leak data."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n_features, n_patients)).repeat(2, axis=1) + 0.1 * rng.normal(
        size=(n_features, 2 * n_patients)
    )
    values[rng.random(values.shape) < 0.05] = np.nan
    return values, rng.permutation(n_patients) < n_patients // 2


def make_study(values, is_positive, **settings) -> AssociationStudy:
    features = [
        Feature(f"f{index // 2}", "density", compartment=["all", "core"][index % 2], cohort_fitted=index < 2)
        for index in range(len(values))
    ]
    fields = [FieldInfo(str(index), str(index), str(index // 2)) for index in range(values.shape[1])]
    patients = PatientOutcomes(
        list(map(str, range(len(is_positive)))),
        is_positive,
        "benefit",
        ("yes", "no"),
        fields,
        np.arange(len(fields)) // 2,
    )
    return AssociationStudy(
        features,
        values,
        np.full(len(fields), 1000),
        patients,
        [""],
        FeatureSettings(),
        OutcomeSettings(**settings),
    )


@pytest.mark.filterwarnings("ignore:An input array is constant")
@given(
    arrays(float, (2, 12), elements=st.sampled_from([0, 1, 2, 3.5, np.nan]), fill=st.nothing()),
    arrays(bool, 12),
)
def test_rank_correlation_equals_pandas(values, is_excluded):
    preprocessor = FeaturePreprocessor([Feature("a", ""), Feature("b", "")], values, FeatureSettings())
    expected = pd.Series(values[0, ~is_excluded]).corr(pd.Series(values[1, ~is_excluded]), "spearman", 3)
    np.testing.assert_allclose(
        preprocessor.compute_correlations(np.array([[0, 1]]), ~is_excluded), expected, atol=1e-12
    )


def test_ranking_equals_scipy():
    rng = np.random.default_rng(0)
    is_positive = np.arange(14) < 6
    z_scores = np.where(rng.random((2, 40, 14)) < 0.3, np.nan, rng.normal(size=(2, 40, 14)))
    rows = []
    for comparison, feature in np.ndindex(2, 40):
        positives, negatives = (
            pd.Series(z_scores[comparison, feature, mask]).dropna() for mask in (is_positive, ~is_positive)
        )
        if min(len(positives), len(negatives)) >= 3:
            rows.append(
                (
                    comparison,
                    feature,
                    stats.ttest_ind(positives, negatives).pvalue,
                    positives.median() - negatives.median(),
                )
            )
    expected = pd.DataFrame(rows, columns=["comparison", "feature", "pval", "med_diff"])
    assert len(expected) < 80
    expected["fdr_pval"] = expected.groupby("comparison").pval.transform(stats.false_discovery_control)
    expected["importance_score"] = 1 - (
        expected.fdr_pval.rank() + (-expected.med_diff.abs()).rank()
    ) / 2 / len(expected)
    actual = pd.DataFrame(
        importance.UnivariateTester(z_scores, min_patients=3).rank_features(is_positive)._asdict()
    )
    assert actual.importance_score.is_monotonic_decreasing
    np.testing.assert_allclose(actual.sort_values(["comparison", "feature"])[list(expected)], expected)


def test_importance_and_enrichment_match_manual_calculation():
    assert (
        importance.compute_importance_scores(np.array([0.01, 0.2, 0.3, 0.4]), np.array([-3, 2, 1, 0]))[0]
        == 0.75
    )
    actual = importance.compute_enrichment([*"aabbbbbc"], n_top=4)
    np.testing.assert_allclose(actual["log2_enrichment"], [1, np.log2(0.4 / 0.5), np.nan])


def test_lasso_equals_scikit_learn():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 40))
    is_positive = values[0] - values[1] + rng.normal(size=40) > 0.5
    path = fit_lasso_path(values, is_positive)
    assert not path.weights[0].any() and path.weights[1].any()
    for penalty_index in 10, 40, 70:
        alpha = 40 * path.penalties[penalty_index]
        model = LogisticRegression(l1_ratio=1, alpha=alpha, solver="saga", tol=1e-9, max_iter=10**5)
        expected = model.fit(values.T, is_positive).decision_function(values.T)
        # Neither solver converges exactly; the log-odds are up to 10.
        np.testing.assert_allclose(path.predict_log_odds(values)[penalty_index], expected, atol=0.01)
        assert set(path.feature_indices[path.weights[penalty_index] != 0]) == set(np.flatnonzero(model.coef_))
    scores = values[:3].round()
    np.testing.assert_allclose(
        compute_auroc(scores, is_positive), [roc_auc_score(is_positive, row) for row in scores]
    )


def test_random_outcomes_give_uniform_p_values_and_chance_auroc():
    runs = [
        make_study(*make_random_cohort(seed), repeats=1, permutations=19, top=10).run(ThreadPool(1))
        for seed in range(24)
    ]
    assert stats.kstest(np.concatenate([run.ranking.pval for run in runs]), "uniform").pvalue > 0.05
    nested, optimistic, holdout = pd.DataFrame(run.get_performance("all") for run in runs)[
        ["nested_auroc", "optimistic_auroc", "holdout_auroc"]
    ].mean()
    # Two to three standard errors of a mean of 24.
    assert abs(nested - 0.5) < 0.06 and abs(holdout - 0.5) < 0.1
    assert optimistic > nested + 0.04
    assert abs(np.mean([run.permutations.p_values[0] for run in runs]) - 0.5) < 0.15


def test_injected_effect_ranks_first_and_predicts_at_any_thread_count():
    values, is_positive = make_random_cohort(0)
    values[8] += 3 * is_positive.repeat(2)
    result = make_study(values, is_positive, repeats=4, top=1).run(ThreadPool(1))
    threaded_result = make_study(values, is_positive, repeats=4, top=1).run(ThreadPool(3))
    assert result.get_feature_names()[0] == "f4" and result.ranking.fdr_pval[0] < 1e-3
    assert result.permutations.p_values[0] == pytest.approx(1 / 101)
    model = result.models["all"][1]
    assert (
        model.selected_features.feature[0] == 8
        and model.selected_features.is_top[0]
        and model.selected_features.mean_weight[0] == 1
    )
    # The feature alone would score 0.98, but folds train on as few as 13 patients and test on 8.
    assert model.nested_auroc.mean() > 0.85 and model.holdout_auroc > 0.8
    assert result.make_summary() == threaded_result.make_summary()


def test_fold_fits_filters_and_z_scores_on_training_patients_only():
    values, is_positive = make_random_cohort(1)
    # A compartment feature that duplicates its field-wide feature, in the training patients only.
    values[3, :20] = values[2, :20]
    modified_values, patient_indices, train_indices = values.copy(), np.arange(30), np.arange(10)
    modified_values[:, 20:] = 100 * np.random.default_rng(0).normal(size=(60, 40))
    study, modified_study = make_study(values, is_positive), make_study(modified_values, is_positive)
    retained, scores = study.preprocess_fold(study.comparisons[0], patient_indices, train_indices)
    modified_retained, modified_scores = modified_study.preprocess_fold(
        modified_study.comparisons[0], patient_indices, train_indices
    )
    assert 3 in study.retained_indices and 3 not in retained
    np.testing.assert_array_equal(retained, modified_retained)
    np.testing.assert_array_equal(scores[:, train_indices], modified_scores[:, train_indices])
    row = pd.Series(values[0])
    np.testing.assert_allclose(
        scores[0], ((row - row[:20].mean()) / row[:20].std()).groupby(row.index // 2).mean().fillna(0)
    )
    strict_study = make_study(values, is_positive, cohort_fitted=False)
    np.testing.assert_array_equal(
        strict_study.preprocess_fold(strict_study.comparisons[0], patient_indices, train_indices)[0],
        retained[2:],
    )
