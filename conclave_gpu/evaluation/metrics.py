"""Accuracy metrics from a confusion matrix whose last column is Unknown."""

import numpy as np

MAX_RARE_FRACTION = 0.05
"""The largest fraction of the cells at which the paper considers a type rare."""
METRICS = ("mcc", "macro_f1", "rare_mcc", "rare_f1")


def compute_mcc(confusion: np.ndarray) -> float:
    """Return Gorodkin's multiclass correlation, or 0 if the true or predicted labels have one class."""
    counts = confusion.astype(np.float64)
    total, true_counts, predicted_counts = counts.sum(), counts.sum(axis=1), counts.sum(axis=0)
    variance_product = (total**2 - true_counts @ true_counts) * (
        total**2 - predicted_counts @ predicted_counts
    )
    if not variance_product:
        return 0.0
    covariance = total * np.trace(counts) - true_counts @ predicted_counts[: len(true_counts)]
    return float(covariance / np.sqrt(variance_product))


def compute_accuracy_metrics(confusion: np.ndarray) -> dict[str, float | None]:
    """Return the metrics of `confusion` (types, types + 1). The rare metrics are None if no type is rare.

    The rare MCC merges all common types and Unknown, so it penalizes false negatives and false positives.
    """
    true_counts, predicted_counts = confusion.sum(axis=1), confusion.sum(axis=0)[:-1]
    f1 = 2 * np.diagonal(confusion) / np.maximum(true_counts + predicted_counts, 1)
    scores = {"mcc": compute_mcc(confusion), "macro_f1": float(f1[true_counts > 0].mean())}
    is_rare = (true_counts > 0) & (true_counts <= MAX_RARE_FRACTION * true_counts.sum())
    if not is_rare.any():
        return {**scores, "rare_mcc": None, "rare_f1": None}
    merged_indices = np.append(np.cumsum(is_rare) * is_rare, 0)
    merged = np.zeros((merged_indices.max() + 1,) * 2, np.int64)
    np.add.at(merged, (merged_indices[:-1, None], merged_indices), confusion)
    return {**scores, "rare_mcc": compute_mcc(merged), "rare_f1": float(f1[is_rare].mean())}
