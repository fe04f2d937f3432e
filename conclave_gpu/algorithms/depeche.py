"""DEPECHE (Theorell et al. 2019): k-means with an L1 penalty on the centres, tuned for reproducibility."""

from typing import Annotated, NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes, fit_fixed_point_scaling
from conclave_gpu.algorithms.labels import compute_contingency_table, relabel_by_size
from conclave_gpu.backends.protocol import MAX_CODES, Array, Backend, MapBatch, Metric, StepRanges
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key, generate_uniform
from conclave_gpu.core.settings import Bounds

CANDIDATE_PENALTIES = 2 ** np.arange(0, 5.5, 0.5)
_MAX_SUBSAMPLE_SIZE = 10_000
_WARMUP_ITERATIONS = 20
"""The penalty increases linearly from zero over this many iterations."""
_MAX_ITERATIONS = 1000
_TRIALS_PER_ROUND = 4
"""Trials between score evaluations. The original runs one per core, so its result depends on the CPU."""
_SCORE_TOLERANCE = 0.05
_FINAL_FIT_COUNT = 21


class SparseClusters(NamedTuple):
    """The result of DEPECHE."""

    labels: np.ndarray  # int32, numbered from 0 by decreasing cluster size
    centers: np.ndarray  # float32 (clusters, markers), centred and scaled; 0 for an unused marker
    penalty: float


def run_depeche(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_centres: Annotated[int, Bounds(2, MAX_CODES // 3)] = 30,
    penalty: Annotated[float | None, Bounds(0, 10_000)] = None,
    min_trials: Annotated[int, Bounds(2, 1000)] = 20,
    max_trials: Annotated[int, Bounds(2, 1000)] = 100,
) -> SparseClusters:
    """Cluster `cells`. If `penalty` is None, select one at which bootstrap samples give similar clusters."""
    scaled_cells = backend.asarray(center_and_scale(backend.to_host(cells)))
    solver = PenalizedKMeans(backend, scaled_cells, seed)
    solutions: list[np.ndarray] = []
    if penalty is None:
        penalty, solutions = _tune_penalty(
            solver, n_centres, min_trials=min_trials, max_trials=max(min_trials, max_trials)
        )
    final_runs = range(_FINAL_FIT_COUNT)
    if len(cells) >= _MAX_SUBSAMPLE_SIZE:
        solutions = solutions or solver.fit([penalty], final_runs, n_centres, bootstrap=True)[0]
        centers = _select_medoid_solution(solver, solutions)
    else:
        solutions = solver.fit([penalty], final_runs, 3 * n_centres, bootstrap=False)[0]
        centers = min(
            solutions, key=lambda solution: (len(solution) < 2, solver.compute_objective(solution, penalty))
        )
    center_indices = backend.to_host(find_nearest_codes(backend, scaled_cells, backend.asarray(centers))[0])
    labels = relabel_by_size(center_indices)
    _, first_rows = np.unique(labels, return_index=True)
    return SparseClusters(labels, centers[center_indices[first_rows]], float(penalty))


def center_and_scale(cells: np.ndarray) -> np.ndarray:
    """Shift each marker's mode to zero, which the penalty favours, and divide all markers by one scale."""
    values = cells.astype(np.float64)
    # A kurtosis above 100 indicates untransformed intensities.
    if values.var() > 0 and ((values - values.mean()) ** 4).mean() > 100 * values.var() ** 2:
        values = np.log2(1 + values - (values.min(axis=0) if values.min() < 0 else 0))
    if values.shape[1] > 100:
        values -= values.mean(axis=0)
    else:
        values -= [_estimate_mode(column) for column in values.T]
    return (values / (values.std() or 1)).astype(np.float32)


def _estimate_mode(values: np.ndarray) -> float:
    """Return the mode of a smoothed histogram of `values`.

    The original's unsmoothed mode has an error of about 0.3 standard deviations. All centres inherit that
    offset, which prevents the penalty from dropping a marker that is pure noise.
    """
    lower_quartile, median, upper_quartile = np.quantile(values, [0.25, 0.5, 0.75])
    if lower_quartile == upper_quartile:
        return median
    counts, edges = np.histogram(values, 1024)
    bandwidth = 0.5 * min(values.std(), (upper_quartile - lower_quartile) / 1.35) / (edges[1] - edges[0])
    smoothed = np.convolve(counts, np.exp(-0.5 * (np.arange(-1023, 1024) / bandwidth) ** 2), "valid")
    return edges[smoothed.argmax() :][:2].mean()


def compute_adjusted_rand(labels_a: np.ndarray, labels_b: np.ndarray) -> float:
    """Return the adjusted Rand index (Hubert and Arabie), or 0 if either labelling has a single cluster."""
    table = compute_contingency_table(labels_a, labels_b).astype(np.float64)
    joint_pairs, row_pairs, column_pairs, total_pairs = (
        (counts * (counts - 1)).sum() for counts in (table, table.sum(axis=1), table.sum(axis=0), table.sum())
    )
    if max(row_pairs, column_pairs) == total_pairs or not row_pairs + column_pairs:
        return 0.0
    expected_pairs = row_pairs * column_pairs / total_pairs
    return float((joint_pairs - expected_pairs) / ((row_pairs + column_pairs) / 2 - expected_pairs))


class PenalizedKMeans:
    """L1-penalized k-means of scaled cells, batched over penalties and runs."""

    def __init__(self, backend: Backend, cells: Array, seed: int) -> None:
        self.backend, self.cells, self.seed = backend, cells, seed
        self.fixed_point = fit_fixed_point_scaling(backend, cells)
        self.subsample_size = min(len(cells), _MAX_SUBSAMPLE_SIZE)
        evaluation_rows = choose_random_indices(
            derive_rng_key(seed, "depeche"), len(cells), self.subsample_size
        )
        self.evaluation_cells = cells[backend.asarray(evaluation_rows)]

    def scale_penalty(self, penalty: Array) -> Array:
        """Return the L1 weight for `penalty`, scaled by the subsample size and the number of markers."""
        return penalty * self.subsample_size * np.sqrt(self.cells.shape[1]) / 1450

    def fit(self, penalties: Array, runs: range, n_centers: int, bootstrap: bool) -> list[list[np.ndarray]]:
        """Return the non-zero centres (or a single zero centre) for each of `penalties` and `runs`."""
        rng_keys = np.array([derive_rng_key(self.seed, "depeche", bootstrap, run) for run in runs])
        initial_centers = np.stack([self._initialize_centers(rng_key, n_centers) for rng_key in rng_keys])
        centers = np.tile(initial_centers, (len(penalties), 1, 1))
        rng_keys = np.tile(rng_keys, len(penalties))
        l1_weights = self.scale_penalty(np.repeat(penalties, len(runs)))
        center_counts = np.full(len(centers), n_centers, np.int32)
        active_fits = np.arange(len(centers))
        for iteration in range(_MAX_ITERATIONS):
            sums, counts = self._compute_cluster_sums(
                centers[active_fits], center_counts[active_fits], rng_keys[active_fits] if bootstrap else None
            )
            shrinkage = l1_weights[active_fits, None, None] * min(1, iteration / _WARMUP_ITERATIONS) / 2
            shrunken_sums = np.sign(sums) * np.maximum(np.abs(sums) - shrinkage, 0)
            new_centers = (shrunken_sums / np.maximum(counts, 1)).astype(np.float32)
            is_nonzero = new_centers.any(axis=2)
            nonzero_first = np.argsort(~is_nonzero, axis=1, kind="stable")
            new_centers = np.take_along_axis(new_centers, nonzero_first[..., None], axis=1)
            # The sums are exact, so the centres are unchanged if and only if the labels are.
            has_changed = (new_centers != centers[active_fits]).any(axis=(1, 2))
            is_running = has_changed | (iteration <= _WARMUP_ITERATIONS)
            centers[active_fits], center_counts[active_fits] = new_centers, is_nonzero.sum(axis=1)
            active_fits = active_fits[is_running & (center_counts[active_fits] > 1)]
            if not len(active_fits):
                break
        solutions = [padded[: max(count, 1)] for padded, count in zip(centers, center_counts, strict=True)]
        return [solutions[start : start + len(runs)] for start in range(0, len(solutions), len(runs))]

    def assign_labels(self, centers: np.ndarray) -> np.ndarray:
        """Return the index of the nearest of `centers` for each evaluation cell."""
        labels, _ = find_nearest_codes(self.backend, self.evaluation_cells, self.backend.asarray(centers))
        return self.backend.to_host(labels)

    def compute_objective(self, centers: np.ndarray, penalty: float) -> float:
        """Return the evaluation cells' sum of squared distances to `centers`, plus the L1 term."""
        _, distances = find_nearest_codes(self.backend, self.evaluation_cells, self.backend.asarray(centers))
        inertia = (self.backend.to_host(distances).astype(np.float64) ** 2).sum()
        return float(inertia + self.scale_penalty(penalty) * np.abs(centers).sum())

    def _compute_cluster_sums(
        self, centers: np.ndarray, center_counts: np.ndarray, rng_keys: np.ndarray | None
    ) -> tuple[Array, Array]:
        """Return the sum and count of each centre's cells; of bootstrap samples if `rng_keys` is set."""
        to_device, to_host = self.backend.asarray, self.backend.to_host
        starts = np.zeros(len(centers), np.int64)
        sampling = None
        if rng_keys is not None:
            sampling = StepRanges(
                to_device(rng_keys), to_device(starts), to_device(starts + self.subsample_size)
            )
        maps = MapBatch(to_device(centers), to_device(center_counts))
        sums, counts = map(
            to_host,
            self.backend.compute_code_sums(self.cells, maps, *self.fixed_point, Metric.EUCLIDEAN, sampling),
        )
        counts = counts[..., None]
        return sums / to_host(self.fixed_point.scale) + counts * to_host(self.fixed_point.center), counts

    def _initialize_centers(self, rng_key: np.uint64, n_centers: int) -> np.ndarray:
        """Select `n_centers` cells by non-greedy k-means++ from the start of the run's bootstrap sample."""
        n_candidates = min(self.subsample_size, 50 * n_centers)
        rows = (generate_uniform(rng_key, n_candidates) * len(self.cells)).astype(np.int64)
        candidates = self.backend.to_host(self.cells[self.backend.asarray(rows)])
        selected_rows, min_squared_distances = [0], np.full(len(candidates), np.inf)
        for random_value in generate_uniform(derive_rng_key(int(rng_key), "start"), n_centers - 1):
            offsets = candidates - candidates[selected_rows[-1]]
            min_squared_distances = np.minimum(min_squared_distances, np.einsum("cm,cm->c", offsets, offsets))
            cumulative_weights = np.cumsum(min_squared_distances)
            row = np.searchsorted(cumulative_weights, random_value * cumulative_weights[-1])
            selected_rows.append(int(row))
        return candidates[selected_rows]


def _tune_penalty(
    solver: PenalizedKMeans, n_centers: int, *, min_trials: int, max_trials: int
) -> tuple[float, list[np.ndarray]]:
    """Return the selected penalty and all its solutions. Low-scoring penalties are pruned each round."""
    penalties, scores = CANDIDATE_PENALTIES, np.zeros((len(CANDIDATE_PENALTIES), 0))
    solutions: dict[float, list[np.ndarray]] = {penalty: [] for penalty in penalties}
    for n_completed in range(0, max_trials, _TRIALS_PER_ROUND):
        # Each trial compares two runs.
        runs = range(2 * n_completed, 2 * min(n_completed + _TRIALS_PER_ROUND, max_trials))
        round_solutions = solver.fit(penalties, runs, n_centers, bootstrap=True)
        round_scores = []
        for penalty, penalty_solutions in zip(penalties, round_solutions, strict=True):
            solutions[penalty] += penalty_solutions
            labels = [solver.assign_labels(centers) for centers in penalty_solutions]
            label_pairs = zip(labels[::2], labels[1::2], strict=True)
            round_scores.append([compute_adjusted_rand(*pair) for pair in label_pairs])
        scores = np.column_stack([scores, round_scores])
        means, stds = scores.mean(axis=1), scores.std(axis=1, ddof=1)
        best_index = means.argmax()
        previous_std = scores[best_index, :n_completed].std(ddof=1) if n_completed else 0
        improvement = (1 - stds[best_index] / previous_std if previous_std else 0) / np.sqrt(scores.shape[1])
        if scores.shape[1] >= min_trials and improvement < 0.01:
            break
        margin_factor = max(4 - n_completed // _TRIALS_PER_ROUND, 2)
        is_overlapping = means + 2 * stds >= means[best_index] - margin_factor * stds[best_index]
        is_retained = is_overlapping | (means >= means[best_index] - _SCORE_TOLERANCE * margin_factor)
        penalties, scores = penalties[is_retained], scores[is_retained]
    best_penalties = penalties[scores.mean(axis=1) >= scores.mean(axis=1).max() - _SCORE_TOLERANCE]
    median_penalty = best_penalties[round((len(best_penalties) + 1) / 2) - 1]
    return median_penalty, solutions[median_penalty]


def _select_medoid_solution(solver: PenalizedKMeans, solutions: list[np.ndarray]) -> np.ndarray:
    """Return the solution with the highest total adjusted Rand index against the other `solutions`."""
    labels = [solver.assign_labels(centers) for centers in solutions]
    agreement = np.zeros((len(labels), len(labels)))
    for i, j in zip(*np.triu_indices(len(labels), 1), strict=True):
        agreement[i, j] = compute_adjusted_rand(labels[i], labels[j])
    return solutions[(agreement + agreement.T).sum(axis=1).argmax()]
