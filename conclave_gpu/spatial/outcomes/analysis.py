"""Outcome analysis of a feature matrix: tests, permutations, enrichment and Lasso models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log, report_progress
from conclave_gpu.io.small_tables import extend_columns
from conclave_gpu.spatial.catalog import Feature
from conclave_gpu.spatial.outcomes.importance import (
    FeatureRanking,
    PermutationResult,
    UnivariateTester,
    compute_enrichment,
)
from conclave_gpu.spatial.outcomes.patients import Comparison, PatientOutcomes, make_comparisons
from conclave_gpu.spatial.outcomes.validation import LassoValidator, ValidationResult, get_min_patients
from conclave_gpu.spatial.preprocessing import RETAINED, FeaturePreprocessor
from conclave_gpu.spatial.settings import FeatureSettings, OutcomeSettings

FDR_THRESHOLD = 0.05


class AssociationStudy:
    """Univariate tests use filters and z-scores fitted on all fields; models refit them in each fold."""

    def __init__(
        self,
        features: Sequence[Feature],
        values: np.ndarray,
        n_cells: np.ndarray,
        patients: PatientOutcomes,
        timepoints: Sequence[str],
        feature_settings: FeatureSettings,
        settings: OutcomeSettings,
    ) -> None:
        self.features, self.patients = features, patients
        self.settings, self.feature_settings = settings, feature_settings
        self._timepoints, self._has_values = timepoints, ~np.isnan(values).all(axis=0)
        self.has_few_cells = (
            (n_cells < feature_settings.few_cells) & self._has_values & (patients.field_patient_indices >= 0)
        )
        self.preprocessor = FeaturePreprocessor(features, values, feature_settings)
        self.filter_result = self.preprocessor.fit()
        self.retained_indices = np.flatnonzero(self.filter_result.reason_codes == RETAINED)
        self._is_model_input = np.array(
            [settings.cohort_fitted or not feature.cohort_fitted for feature in features]
        )
        candidates = make_comparisons(values, patients, timepoints, self._has_values)
        self.comparisons = [
            comparison
            for comparison in candidates
            if min(self.count_patients(comparison)) >= settings.min_patients
        ]
        skipped_counts = "; ".join(
            self._format_counts(comparison)
            for comparison in candidates
            if min(self.count_patients(comparison)) < settings.min_patients
        )
        if not self.comparisons:
            raise InputError(
                f"Too few patients: min_patients requires {settings.min_patients} with each outcome, "
                f"and {skipped_counts}."
            )
        if skipped_counts:
            log.warning(
                "Not tested, with fewer than %d patients for an outcome: %s.",
                settings.min_patients,
                skipped_counts,
            )

    def count_patients(self, comparison: Comparison) -> tuple[int, int]:
        """Return the numbers of positive and of negative patients in `comparison`."""
        is_positive = self.patients.is_positive[comparison.patient_mask]
        return int(is_positive.sum()), int((~is_positive).sum())

    def _format_counts(self, comparison: Comparison) -> str:
        n_positive, n_negative = self.count_patients(comparison)
        positive_label, negative_label = self.patients.labels
        return (
            f"{comparison.name!r} has {n_positive} with {positive_label!r} "
            f"and {n_negative} with {negative_label!r}"
        )

    def run(self, threads: ThreadPool) -> "AssociationResult":
        settings, is_positive = self.settings, self.patients.is_positive
        tester = self._make_tester(self.comparisons)
        ranking = tester.rank_features(is_positive)
        if not len(ranking.pval):
            raise InputError(
                f"No feature varies and has values for {settings.min_patients} patients (min_patients) "
                "of each outcome."
            )
        permutations = tester.run_permutations(
            is_positive, n_permutations=settings.permutations, n_top=settings.top, seed=settings.seed
        )
        return AssociationResult(
            self,
            ranking,
            permutations,
            self._retest_without_few_cells(ranking),
            self._make_enrichment_table(ranking),
            self._validate_models(threads),
        )

    def _make_tester(self, comparisons: Sequence[Comparison]) -> UnivariateTester:
        z_scores = [
            comparison.compute_z_scores(self.filter_result, self.retained_indices)
            for comparison in comparisons
        ]
        return UnivariateTester(z_scores, self.settings.min_patients)

    def _retest_without_few_cells(self, ranking: FeatureRanking) -> np.ndarray:
        """Return the p-value and importance (2, rows of `ranking`) without the fields that have few cells."""
        statistics = np.full((2, len(self.comparisons), len(self.retained_indices)), np.nan)
        if self.has_few_cells.any():
            is_valid = self._has_values & ~self.has_few_cells
            names = [comparison.name for comparison in self.comparisons]
            comparisons = make_comparisons(
                self.preprocessor.values, self.patients, self._timepoints, is_valid
            )
            tester = self._make_tester([comparison for comparison in comparisons if comparison.name in names])
            retest = tester.rank_features(self.patients.is_positive)
            statistics[:, retest.comparison, retest.feature] = retest.pval, retest.importance_score
        return statistics[:, ranking.comparison, ranking.feature]

    def _make_enrichment_table(self, ranking: FeatureRanking) -> dict[str, list[Any]]:
        table: dict[str, list[Any]] = {}
        for attribute in ("compartment", "feature_type"):
            groups = [
                getattr(self.features[index], attribute) for index in self.retained_indices[ranking.feature]
            ]
            extend_columns(table, {"by": attribute, **compute_enrichment(groups, self.settings.top)})
        return table

    def preprocess_fold(
        self, comparison: Comparison, patient_indices: np.ndarray, train_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit on `patient_indices[train_indices]`, as a `FoldPreprocessor`. Missing z-scores become 0."""
        is_training_field = np.isin(self.patients.field_patient_indices, patient_indices[train_indices])
        filter_result = self.preprocessor.fit(comparison.field_mask & is_training_field)
        feature_indices = np.flatnonzero((filter_result.reason_codes == RETAINED) & self._is_model_input)
        z_scores = comparison.compute_z_scores(filter_result, feature_indices)[:, patient_indices]
        return feature_indices, np.nan_to_num(z_scores)

    def _validate_models(self, threads: ThreadPool) -> dict[str, tuple[np.ndarray, ValidationResult]]:
        models, min_patients = {}, get_min_patients(self.settings)
        for index, comparison in enumerate(self.comparisons if self.settings.repeats else ()):
            report_progress("Fitting models", index, len(self.comparisons))
            if min(self.count_patients(comparison)) < min_patients:
                log.warning(
                    "No model: it needs %d patients with each outcome, and %s.",
                    min_patients,
                    self._format_counts(comparison),
                )
                continue
            patient_indices = np.flatnonzero(comparison.patient_mask)
            validator = LassoValidator(
                partial(self.preprocess_fold, comparison, patient_indices),
                self.patients.is_positive[patient_indices],
                self.settings,
            )
            models[comparison.name] = patient_indices, validator.run(threads)
        report_progress("Fitting models", 1, 1)
        return models


@dataclass(frozen=True)
class AssociationResult:
    """The results of `study`. `ranking.feature` indexes `study.retained_indices`."""

    study: AssociationStudy
    ranking: FeatureRanking
    permutations: PermutationResult
    retest_statistics: np.ndarray
    """The p-value and importance (2, rows of `ranking`) without the fields that have few cells."""
    enrichment: dict[str, list[Any]]
    models: dict[str, tuple[np.ndarray, ValidationResult]]
    """Per comparison name, the patient indices and their validation result."""

    def get_feature_names(self, rows: slice | np.ndarray = slice(None)) -> list[str]:
        """Return the feature names of `rows` of the ranking."""
        feature_indices = self.study.retained_indices[self.ranking.feature[rows]]
        return [self.study.features[index].feature_name_unique for index in feature_indices]

    def get_raw_values(self, row: int) -> np.ndarray:
        """Return every patient's raw value for `row` of the ranking."""
        comparison: Comparison = self.study.comparisons[self.ranking.comparison[row]]
        return comparison.raw_values[self.study.retained_indices[self.ranking.feature[row]]]

    def get_performance(self, comparison_name: str) -> dict[str, float]:
        patient_indices, model = self.models[comparison_name]
        is_positive = self.study.patients.is_positive[patient_indices]
        n_positive, n_negative = int(is_positive.sum()), int((~is_positive).sum())
        return {
            "n_positive": n_positive,
            "n_negative": n_negative,
            "nested_auroc": float(model.nested_auroc.mean()),
            # The 95% interval of the Mann-Whitney statistic under the null hypothesis.
            "chance_margin": 1.96 * ((n_positive + n_negative + 1) / (12 * n_positive * n_negative)) ** 0.5,
            "optimistic_auroc": float(model.best_auroc.mean()),
            "n_held_out": len(model.holdout_indices),
            "holdout_auroc": model.holdout_auroc,
            "holdout_auprc": model.holdout_auprc,
            "chance_auprc": float(is_positive[model.holdout_indices].mean()),
        }

    def make_summary(self) -> dict[str, Any]:
        study, ranking, n_top = self.study, self.ranking, self.study.settings.top
        patients = study.patients
        _, retest_scores = self.retest_statistics
        top_rows = np.argsort(-retest_scores, kind="stable")[: min(n_top, np.isfinite(retest_scores).sum())]
        is_top_in_both = top_rows < n_top
        return {
            "outcome": patients.outcome,
            "labels": patients.labels,
            "n_patients": [int(patients.is_positive.sum()), int((~patients.is_positive).sum())],
            "comparisons": [comparison.name for comparison in study.comparisons],
            "n_tests": len(ranking.pval),
            "n_significant": int((ranking.fdr_pval < FDR_THRESHOLD).sum()),
            "least_fdr": float(ranking.fdr_pval.min()),
            "top_feature": self.get_feature_names(slice(1))[0],
            "n_top": min(n_top, len(ranking.pval)),
            "permutation_p": self.permutations.p_values if len(self.permutations.mean_pval) > 1 else None,
            "n_few_cells": int(study.has_few_cells.sum()),
            "n_top_without_few_cells": int(is_top_in_both.sum()) if len(is_top_in_both) else None,
            "models": {name: self.get_performance(name) for name in self.models},
        }
