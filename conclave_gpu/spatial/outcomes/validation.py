"""Nested cross-validation, holdout evaluation and feature selection frequency of a Lasso model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.core.rng import derive_rng_key, generate_permutation
from conclave_gpu.spatial.field import divide_or_nan
from conclave_gpu.spatial.settings import OutcomeSettings
from conclave_gpu.statistics.lasso import fit_lasso_path

FoldPreprocessor = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Fits on the given training patients only; returns the retained features and all patients' z-scores."""
_Split = tuple[np.ndarray, np.ndarray]
"""Training and test patient indices."""

_MAX_TOP_FEATURES = 20
_MIN_SELECTION_FREQUENCY = 0.3
_MIN_RELATIVE_WEIGHT = 0.3


class SelectedFeatures(NamedTuple):
    """Features with one of the largest weights in any repeat, by descending frequency.

    The field names are column names of `lasso_features.csv`.
    """

    feature: np.ndarray
    n_repeats: np.ndarray
    mean_weight: np.ndarray
    """Signed and relative to the repeat's largest weight; the mean over the repeats that selected it."""
    is_top: np.ndarray


class ValidationResult(NamedTuple):
    nested_auroc: np.ndarray
    """Per repeat, the mean over its folds, each with a penalty selected on its training patients."""
    best_auroc: np.ndarray
    """Per repeat, the best mean along the path, which is optimistic."""
    selected_features: SelectedFeatures
    holdout_indices: np.ndarray
    holdout_scores: np.ndarray
    holdout_auroc: float
    holdout_auprc: float


def compute_auroc(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the AUROC along the last axis of `scores`. A tie counts as 0.5."""
    n_positive, n_negative = is_positive.sum(), (~is_positive).sum()
    rank_sum = rankdata(scores, axis=-1)[..., is_positive].sum(axis=-1)
    return (rank_sum - n_positive * (n_positive + 1) / 2) / (n_positive * n_negative)


def assign_stratified_folds(is_positive: np.ndarray, n_folds: int, rng_key: np.uint64) -> np.ndarray:
    """Return each patient's fold index, stratified by `is_positive`."""
    order = generate_permutation(rng_key, len(is_positive))
    folds = np.empty(len(is_positive), np.int64)
    folds[order[np.argsort(is_positive[order], kind="stable")]] = np.arange(len(is_positive)) % n_folds
    return folds


def get_min_patients(settings: OutcomeSettings) -> int:
    """Return the patient count per outcome that gives every inner fold both outcomes."""
    n_patients = 2 * settings.folds
    while n_patients - _get_holdout_size(n_patients, settings.holdout) < settings.folds:
        n_patients += 1
    return n_patients


def _get_holdout_size(n_patients: int, fraction: float) -> int:
    return max(1, round(fraction * n_patients))


class LassoValidator:
    """Patients are indices in `is_positive`. Every split is by patient, never by field."""

    def __init__(
        self, preprocess_fold: FoldPreprocessor, is_positive: np.ndarray, settings: OutcomeSettings
    ) -> None:
        self.preprocess_fold, self.is_positive, self.settings = preprocess_fold, is_positive, settings

    def run(self, threads: ThreadPool) -> ValidationResult:
        from sklearn.metrics import average_precision_score

        nested_auroc, auroc_curves = map(
            np.array, zip(*threads.map(self._run_repeat, range(self.settings.repeats)), strict=True)
        )
        order = generate_permutation(self._make_rng_key("holdout"), len(self.is_positive))
        strata = [order[self.is_positive[order] == outcome] for outcome in (False, True)]
        holdouts = [stratum[: _get_holdout_size(len(stratum), self.settings.holdout)] for stratum in strata]
        holdout_indices = np.sort(np.concatenate(holdouts))
        train_indices = np.setdiff1d(order, holdout_indices)
        path_scores = self._fit_predict(train_indices, holdout_indices)
        scores = path_scores[self._select_penalty(train_indices, "holdout")]
        true_labels = self.is_positive[holdout_indices]
        return ValidationResult(
            nested_auroc,
            auroc_curves.max(axis=1),
            self._select_features(auroc_curves.argmax(axis=1)),
            holdout_indices,
            scores,
            holdout_auroc=float(compute_auroc(scores, true_labels)),
            holdout_auprc=float(average_precision_score(true_labels, scores)),
        )

    def _make_rng_key(self, *stage: object) -> np.uint64:
        return derive_rng_key(self.settings.seed, "lasso", *stage)

    def _fit_predict(self, train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
        _, values = self.preprocess_fold(train_indices)
        path = fit_lasso_path(values[:, train_indices], self.is_positive[train_indices])
        return path.predict_log_odds(values[:, test_indices])

    def _make_splits(self, patients: np.ndarray, *stage: object) -> list[_Split]:
        n_folds = self.settings.folds
        folds = assign_stratified_folds(self.is_positive[patients], n_folds, self._make_rng_key(*stage))
        return [(patients[folds != fold], patients[folds == fold]) for fold in range(n_folds)]

    def _compute_auroc_curves(self, splits: list[_Split]) -> np.ndarray:
        """Return the AUROC (splits, penalties)."""
        return np.array(
            [compute_auroc(self._fit_predict(train, test), self.is_positive[test]) for train, test in splits]
        )

    def _select_penalty(self, patients: np.ndarray, *stage: object) -> int:
        """Return the index of the strongest penalty with the best cross-validated AUROC in `patients`."""
        splits = self._make_splits(patients, "inner", *stage)
        return int(self._compute_auroc_curves(splits).mean(axis=0).argmax())

    def _run_repeat(self, repeat: int) -> tuple[float, np.ndarray]:
        """Return the nested AUROC, and the mean AUROC at each penalty."""
        splits = self._make_splits(np.arange(len(self.is_positive)), repeat)
        curves = self._compute_auroc_curves(splits)
        penalty_indices = [
            self._select_penalty(train, repeat, fold) for fold, (train, _) in enumerate(splits)
        ]
        return curves[np.arange(len(penalty_indices)), penalty_indices].mean(), curves.mean(axis=0)

    def _select_features(self, penalty_indices: np.ndarray) -> SelectedFeatures:
        """Fit on all patients, and summarize the weights at `penalty_indices`, the best of each repeat."""
        feature_indices, values = self.preprocess_fold(np.arange(len(self.is_positive)))
        path = fit_lasso_path(values, self.is_positive)
        weights = path.weights[penalty_indices]
        weights[rankdata(-np.abs(weights), "ordinal", axis=1) > _MAX_TOP_FEATURES] = 0
        scaled = np.nan_to_num(divide_or_nan(weights, np.abs(weights).max(axis=1, initial=0, keepdims=True)))
        counts = np.count_nonzero(scaled, axis=0)
        means, magnitudes = (divide_or_nan(array.sum(axis=0), counts) for array in (scaled, np.abs(scaled)))
        order = np.lexsort((-magnitudes, -counts))[: np.count_nonzero(counts)]
        is_frequent = counts[order] / len(penalty_indices) >= _MIN_SELECTION_FREQUENCY
        is_top = is_frequent & (magnitudes[order] >= _MIN_RELATIVE_WEIGHT)
        is_top[_MAX_TOP_FEATURES:] = False
        return SelectedFeatures(
            feature_indices[path.feature_indices[order]], counts[order], means[order], is_top
        )
