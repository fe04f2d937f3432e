"""L1 logistic regression along a path of penalties, by coordinate descent (Friedman et al. 2010).

scikit-learn's solvers either penalize the intercept or are too slow for hundreds of paths.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached

PENALTY_FRACTIONS = np.geomspace(1, 0.01, 100)
"""Fractions of the smallest penalty at which every weight is zero."""
_TOLERANCE = 1e-8
_MAX_ITERATIONS = 100
_MAX_SWEEPS = 1_000


class LassoPath(NamedTuple):
    """A model per penalty. `weights` has a row per penalty and a column for each of `feature_indices`."""

    penalties: np.ndarray
    intercepts: np.ndarray
    feature_indices: np.ndarray
    weights: np.ndarray

    def predict_log_odds(self, values: np.ndarray) -> np.ndarray:
        """Return log-odds (penalties, patients) from `values` (features, patients)."""
        return self.intercepts[:, None] + np.einsum("su,up->sp", self.weights, values[self.feature_indices])


def fit_lasso_path(values: np.ndarray, is_positive: np.ndarray) -> LassoPath:
    """Minimize the mean log-loss plus the penalty times the L1 norm of the weights.

    `values` is (features, patients).
    """
    values, outcomes = np.ascontiguousarray(values, np.float64), is_positive.astype(np.float64)
    gradients = np.einsum("fp,p->f", values, outcomes - outcomes.mean()) / len(outcomes)
    penalties = np.abs(gradients).max(initial=0) * PENALTY_FRACTIONS
    intercepts = np.full(len(penalties), np.log(outcomes.mean() / (1 - outcomes.mean())))
    weights = np.zeros((len(penalties), len(values)))
    if penalties[0] > 0:
        _run_coordinate_descent(
            values, np.ascontiguousarray(values.T), outcomes, penalties, intercepts, weights
        )
    feature_indices = np.flatnonzero(weights.any(axis=0))
    return LassoPath(penalties, intercepts, feature_indices, weights[:, feature_indices])


@jit_cached
def _run_coordinate_descent(
    values: np.ndarray,
    transposed_values: np.ndarray,
    outcomes: np.ndarray,
    penalties: np.ndarray,
    intercepts: np.ndarray,
    path_weights: np.ndarray,
) -> None:
    n_features, n_patients = values.shape
    weights, gradients = np.zeros(n_features), np.empty(n_features)
    active_indices, curvatures = np.empty(n_features, np.int64), np.empty(n_features)
    variances, residuals = np.empty(n_patients), np.empty(n_patients)
    intercept, n_active = intercepts[0], 0
    for step in range(1, len(penalties)):
        for _ in range(_MAX_ITERATIONS):
            # Quadratic approximation of the loss at the current weights.
            gradients[:] = 0
            for patient in range(n_patients):
                score = intercept
                for feature in active_indices[:n_active]:
                    score += weights[feature] * values[feature, patient]
                probability = 1 / (1 + np.exp(-score))
                variances[patient] = max(probability * (1 - probability), 1e-5) / n_patients
                residuals[patient] = residual = (outcomes[patient] - probability) / n_patients
                for feature in range(n_features):
                    gradients[feature] += residual * transposed_values[patient, feature]
            n_active = 0
            for feature in range(n_features):
                if weights[feature] != 0 or abs(gradients[feature]) > penalties[step]:
                    active_indices[n_active], curvatures[feature] = feature, 0.0
                    n_active += 1
                    for patient in range(n_patients):
                        curvatures[feature] += variances[patient] * values[feature, patient] ** 2
            total_variance, n_sweeps = variances.sum(), 0
            while n_sweeps < _MAX_SWEEPS:
                delta = residuals.sum() / total_variance
                intercept += delta
                max_change = total_variance * delta**2
                for patient in range(n_patients):
                    residuals[patient] -= delta * variances[patient]
                for feature in active_indices[:n_active]:
                    partial_fit = curvatures[feature] * weights[feature]
                    for patient in range(n_patients):
                        partial_fit += residuals[patient] * values[feature, patient]
                    weight = (
                        np.sign(partial_fit)
                        * max(abs(partial_fit) - penalties[step], 0)
                        / curvatures[feature]
                    )
                    delta, weights[feature] = weight - weights[feature], weight
                    # Rounding would otherwise give a weight to a duplicate of a selected feature.
                    if abs(weight) < 1e-12:
                        weights[feature] = 0
                    if delta != 0:
                        max_change = max(max_change, curvatures[feature] * delta**2)
                        for patient in range(n_patients):
                            residuals[patient] -= delta * variances[patient] * values[feature, patient]
                if max_change < _TOLERANCE:
                    break
                n_sweeps += 1
            if n_sweeps == 0:
                break
        intercepts[step] = intercept
        for feature in active_indices[:n_active]:
            path_weights[step, feature] = weights[feature]
