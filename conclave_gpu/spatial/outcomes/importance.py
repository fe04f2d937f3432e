"""Univariate tests of which features differ between two groups of patients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr
from scipy.stats import false_discovery_control, rankdata

from conclave_gpu.backends.cpu.jit import jit_cached
from conclave_gpu.core.rng import derive_rng_key, generate_permutation
from conclave_gpu.spatial.field import divide_or_nan

# Rows of the array that `_compare_groups` fills.
_N_POSITIVE, _N_NEGATIVE, _T_STATISTIC, _MEDIAN_DIFFERENCE = range(4)


class FeatureRanking(NamedTuple):
    """A row per testable feature and comparison, by descending importance.

    The field names are column names of `feature_ranking.csv`.
    """

    comparison: np.ndarray
    feature: np.ndarray
    n_positive: np.ndarray
    n_negative: np.ndarray
    t_stat: np.ndarray
    pval: np.ndarray
    fdr_pval: np.ndarray
    med_diff: np.ndarray
    importance_score: np.ndarray


class PermutationResult(NamedTuple):
    """Means over the top rows of the observed ranking (index 0) and of each permuted ranking."""

    mean_pval: np.ndarray
    mean_effect: np.ndarray
    top_counts: np.ndarray
    """Per feature, the number of permutations that rank it among the top rows."""

    @property
    def p_values(self) -> tuple[float, float]:
        """The permutation p-values of the observed mean p-value and of the observed mean effect."""
        pval, effect = self.mean_pval, self.mean_effect
        return float(np.mean(pval <= pval[0])), float(np.mean(effect >= effect[0]))


class UnivariateTester:
    """Tests `comparisons`: z-scores (features, patients), NaN where missing, all of the same patients."""

    def __init__(self, comparisons: Sequence[np.ndarray], min_patients: int) -> None:
        self._values = [np.ascontiguousarray(values) for values in comparisons]
        self._sort_orders = [np.argsort(values, axis=1) for values in self._values]
        self._min_patients = min_patients

    def rank_features(self, is_positive: np.ndarray) -> FeatureRanking:
        """Rank by equal-variance t-tests and median differences of `is_positive` patients and the rest."""
        column_blocks = []
        for index, (values, order) in enumerate(zip(self._values, self._sort_orders, strict=True)):
            statistics = np.empty((4, len(values)))
            _compare_groups(values, order, is_positive, statistics)
            min_group_sizes = np.minimum(statistics[_N_POSITIVE], statistics[_N_NEGATIVE])
            is_testable = (min_group_sizes >= self._min_patients) & ~np.isnan(statistics[_T_STATISTIC])
            feature_indices = np.flatnonzero(is_testable)
            n_positive, n_negative, t_stat, med_diff = statistics[:, feature_indices]
            pval = 2 * stdtr(n_positive + n_negative - 2, -np.abs(t_stat))
            column_blocks.append(
                (
                    np.full(len(t_stat), index),
                    feature_indices,
                    n_positive.astype(np.int64),
                    n_negative.astype(np.int64),
                    t_stat,
                    pval,
                    false_discovery_control(pval),
                    med_diff,
                )
            )
        columns = [np.concatenate(blocks) for blocks in zip(*column_blocks, strict=True)]
        *_, pval, fdr_pval, med_diff = columns
        scores = compute_importance_scores(fdr_pval, med_diff)
        order = np.lexsort((pval, -scores))
        return FeatureRanking(*(column[order] for column in (*columns, scores)))

    def run_permutations(
        self, is_positive: np.ndarray, n_permutations: int, n_top: int, seed: int
    ) -> PermutationResult:
        """Rank again with `is_positive` permuted between patients, identically at every timepoint."""
        means = np.full((2, n_permutations + 1), np.nan)
        top_counts = np.zeros(len(self._values[0]), np.int64)
        for trial in range(n_permutations + 1):
            order = generate_permutation(derive_rng_key(seed, "shuffle", trial), len(is_positive))
            ranking = self.rank_features(is_positive[order] if trial else is_positive)
            if len(ranking.pval):
                means[:, trial] = ranking.pval[:n_top].mean(), np.abs(ranking.med_diff[:n_top]).mean()
                top_counts[np.unique(ranking.feature[:n_top])] += trial > 0
        mean_pval, mean_effect = means[:, ~np.isnan(means[0])]
        return PermutationResult(mean_pval, mean_effect, top_counts)


def compute_importance_scores(fdr_pval: np.ndarray, med_diff: np.ndarray) -> np.ndarray:
    """Return 1 minus each row's mean rank by `fdr_pval` and `abs(med_diff)`, divided by the row count."""
    return 1 - (rankdata(fdr_pval) + rankdata(-np.abs(med_diff))) / 2 / max(1, len(fdr_pval))


def compute_enrichment(groups: Sequence[str], n_top: int) -> dict[str, Sequence[object] | np.ndarray]:
    """Return each group's log2 enrichment in the first `n_top` rows of `groups`, relative to all rows."""
    names, codes = np.unique(np.array(groups, object), return_inverse=True)
    tested_counts = np.bincount(codes, minlength=len(names))
    top_counts = np.bincount(codes[:n_top], minlength=len(names))
    ratio = divide_or_nan(top_counts / tested_counts, top_counts.sum() / tested_counts.sum(), top_counts > 0)
    return {"name": names, "n_tested": tested_counts, "n_top": top_counts, "log2_enrichment": np.log2(ratio)}


@jit_cached
def _compare_groups(
    values: np.ndarray, order: np.ndarray, is_positive: np.ndarray, statistics: np.ndarray
) -> None:
    """Fill `statistics` (4, features) with both group sizes, t, and the difference of medians."""
    sorted_values = np.empty((2, len(is_positive)))
    sizes, means, medians = np.zeros(2, np.int64), np.empty(2), np.empty(2)
    for feature in range(len(values)):
        sizes[:] = 0
        for patient in order[feature]:
            value = values[feature, patient]
            if not np.isnan(value):
                group = 0 if is_positive[patient] else 1
                sorted_values[group, sizes[group]] = value
                sizes[group] += 1
        sum_of_squares = 0.0
        for group in range(2):
            size, total = sizes[group], 0.0
            # Subtract the minimum, so that equal values have a variance of exactly 0.
            for i in range(size):
                total += sorted_values[group, i] - sorted_values[group, 0]
            means[group] = sorted_values[group, 0] + total / size
            medians[group] = (
                sorted_values[group, max(0, size - 1) // 2] + sorted_values[group, size // 2]
            ) / 2
            for i in range(size):
                sum_of_squares += (sorted_values[group, i] - means[group]) ** 2
        standard_error = np.sqrt(sum_of_squares / (sizes[0] + sizes[1] - 2) * (1 / sizes[0] + 1 / sizes[1]))
        statistics[_N_POSITIVE, feature], statistics[_N_NEGATIVE, feature] = sizes[0], sizes[1]
        statistics[_T_STATISTIC, feature] = (means[0] - means[1]) / standard_error
        statistics[_MEDIAN_DIFFERENCE, feature] = medians[0] - medians[1]
