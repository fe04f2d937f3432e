"""The parameter sweep of Tao et al. (2024) over grid, learning rate and rlen, and its recommendation.

All comparisons are between maps with different seeds, trained on different bootstrap resamples, so that a
deterministic initialization cannot inflate the stability.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import combinations, groupby, product
from typing import Annotated, Any, NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.algorithms.som.settings import GridShape, LearningRates, Rlen, SomSettings
from conclave_gpu.algorithms.som.stability import amji, pmjiot
from conclave_gpu.algorithms.som.training import MapPlan, train_maps
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log, report_progress
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.core.settings import Bounds, ValidatedSettings

PAPER_GRIDS = ((10, 10), (12, 12), (14, 14), (16, 16))
PAPER_ALPHAS = ((0.05, 0.01), (0.05, 0.001), (0.01, 0.001), (0.1, 0.05))
PAPER_RLENS = (1, 5, 10, *range(20, 401, 20), 600, 800, 1000)
JACCARD_THRESHOLDS = (0.5, 0.7)
AD_TOLERANCE = 0.005
AMJI_TOLERANCE = 0.02
"""Both tolerances are about the variation between seeds."""

_RLEN_SCHEDULE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_INITIAL_STEPS, _MAX_STEPS = 500_000, 4_000_000
"""Training steps at the largest rlen: in the first schedule, and in the last if no plateau is found."""
_MAX_NODE_PAIRS_PER_BATCH = 1 << 23


@dataclass(frozen=True)
class SweepSettings(ValidatedSettings):
    """The values to sweep. If `rlens` is None, rlen increases as 1, 2, 5, 10, ... until a plateau."""

    grids: tuple[GridShape, ...] = PAPER_GRIDS
    alphas: tuple[LearningRates, ...] = PAPER_ALPHAS
    rlens: tuple[Rlen, ...] | None = None
    repeats: Annotated[int, Bounds(2, 100)] = 3
    base: SomSettings = field(default_factory=SomSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("grid", "alpha") if self.rlens is None else ("grid", "alpha", "rlen"):
            requested_values = getattr(self, f"{name}s")
            values = [
                *dict.fromkeys(
                    getattr(replace(self.base, **{name: value}), name) for value in requested_values
                )
            ]
            if not 1 <= len(values) <= 100:
                raise InputError(f"A sweep takes 1 to 100 values of {name}; got {len(values)}.")
            object.__setattr__(self, f"{name}s", tuple(sorted(values) if name == "rlen" else values))


class Recommendation(NamedTuple):
    """The recommended settings and their scores."""

    grid: tuple[int, int]
    alpha: tuple[float, float]
    rlen: int
    ad: float
    amji: float
    on_plateau: bool


@dataclass(frozen=True)
class SomSweepResult:
    """The scores of a parameter sweep, averaged over repeats.

    Attributes
    ----------
    grids, alphas, rlens : tuple
        The compared values, which correspond to the first three axes of each array.
    ad : array of shape (n_grids, n_alphas, n_rlens)
        The average distance from the cells to their nearest code vectors.
    amji : array of shape (n_grids, n_alphas, n_rlens, n_rlens)
        The average maximum Jaccard index between repeats. The last axis is the rlen of the other map.
    pmjiot : array of shape (n_grids, n_alphas, n_rlens, 2)
        The percentage of nodes whose maximum Jaccard index is over 0.5, and over 0.7. Each rlen is compared
        with the next smaller one, and the smallest with itself.
    """

    grids: tuple[tuple[int, int], ...]
    alphas: tuple[tuple[float, float], ...]
    rlens: tuple[int, ...]
    ad: np.ndarray
    amji: np.ndarray  # last axis: the rlen of the other map
    pmjiot: np.ndarray  # against the next smaller rlen (the first against itself); last axis: the threshold

    def find_plateau(self, grid_index: int, alpha_index: int) -> int | None:
        """Find the first rlen that larger rlens do not improve on.

        Parameters
        ----------
        grid_index, alpha_index : int
            Indices into `grids` and `alphas`.

        Returns
        -------
        int or None
            An index into `rlens`, or None if there is no plateau.
        """
        ad, agreement = self.ad[grid_index, alpha_index], self.amji[grid_index, alpha_index]
        for i in range(len(ad) - 1):
            has_converged = ad[i] <= (1 + AD_TOLERANCE) * ad[i:].min()
            # Maps that are still near their initialization agree with each other, but not with longer runs.
            amji_deficits = agreement.diagonal()[i + 1 :] - agreement[i, i + 1 :]
            if has_converged and amji_deficits.mean() <= AMJI_TOLERANCE:
                return i
        return None

    def recommend(self) -> Recommendation:
        """Select the largest of the most stable grids, with its best alpha and the rlen of its plateau.

        Returns
        -------
        named tuple
            The settings `grid`, `alpha` and `rlen`, their scores `ad` and `amji`, and `on_plateau`. If that
            is False, no plateau was found and `rlen` is the largest tried.
        """
        candidates = [self._select_alpha(grid_index) for grid_index in range(len(self.grids))]
        return max(_filter_most_stable(candidates), key=lambda candidate: math.prod(candidate.grid))

    def table(self) -> dict[str, Any]:
        """Return the scores with one row per combination of grid, alpha and rlen.

        Returns
        -------
        dict
            The columns `grid`, `alpha_start`, `alpha_end`, `rlen`, `ad`, `amji`, `pmjiot_0.5`, `pmjiot_0.7`
            and `on_plateau`, which `pandas.DataFrame` accepts.
        """
        grid_indices, alpha_indices, rlen_indices = zip(*np.ndindex(self.ad.shape), strict=True)
        plateau_starts = list(map(self.find_plateau, grid_indices, alpha_indices))
        alphas = [self.alphas[i] for i in alpha_indices]
        return {
            "grid": ["{}x{}".format(*self.grids[i]) for i in grid_indices],
            "alpha_start": [start for start, _ in alphas],
            "alpha_end": [end for _, end in alphas],
            "rlen": [self.rlens[i] for i in rlen_indices],
            "ad": self.ad.ravel().astype(np.float32),
            "amji": self.amji.diagonal(axis1=2, axis2=3).ravel().round(4),
            **{
                f"pmjiot_{threshold}": self.pmjiot[..., i].ravel().round(2)
                for i, threshold in enumerate(JACCARD_THRESHOLDS)
            },
            "on_plateau": [
                start is not None and i >= start
                for start, i in zip(plateau_starts, rlen_indices, strict=True)
            ],
        }

    def _select_alpha(self, grid_index: int) -> Recommendation:
        candidates = []
        for alpha_index, alpha in enumerate(self.alphas):
            plateau_start = self.find_plateau(grid_index, alpha_index)
            rlen_index = len(self.rlens) - 1 if plateau_start is None else plateau_start
            candidate = Recommendation(
                grid=self.grids[grid_index],
                alpha=alpha,
                rlen=self.rlens[rlen_index],
                ad=float(self.ad[grid_index, alpha_index, rlen_index]),
                amji=float(self.amji[grid_index, alpha_index, rlen_index, rlen_index]),
                on_plateau=plateau_start is not None,
            )
            candidates.append(candidate)
        # An alpha that is too low to move the codes is stable but underfits.
        max_ad = (1 + AD_TOLERANCE) * min(candidate.ad for candidate in candidates)
        return _filter_most_stable([candidate for candidate in candidates if candidate.ad <= max_ad])[0]


def _filter_most_stable(candidates: list[Recommendation]) -> list[Recommendation]:
    """Return the `candidates` within `AMJI_TOLERANCE` of the best, preferring those on a plateau."""
    candidates = [candidate for candidate in candidates if candidate.on_plateau] or candidates
    min_amji = max(candidate.amji for candidate in candidates) - AMJI_TOLERANCE
    return [candidate for candidate in candidates if candidate.amji >= min_amji]


def run_som_sweep(backend: Backend, cells: Array, settings: SweepSettings, seed: int) -> SomSweepResult:
    """Train every combination of `settings` on each resample of `cells`, and score the maps on `cells`."""
    trained_codes: dict[SomSettings, list[np.ndarray]] = {}
    for rlens in [settings.rlens] if settings.rlens else get_rlen_schedules(len(cells)):
        trials = [
            replace(settings.base, grid=grid, alpha=alpha, rlen=rlen)
            for grid, alpha, rlen in product(settings.grids, settings.alphas, rlens)
        ]
        new_trials = [trial for trial in trials if trial not in trained_codes]
        for repeat in range(settings.repeats):
            log.info("Training %d maps on resample %d of %d.", len(new_trials), repeat + 1, settings.repeats)
            codes = _train_on_resample(backend, cells, new_trials, int(derive_rng_key(seed, "sweep", repeat)))
            for trial, trial_codes in zip(new_trials, codes, strict=True):
                trained_codes.setdefault(trial, []).append(trial_codes)
        result = _score_maps(backend, cells, settings, rlens, [trained_codes[trial] for trial in trials])
        if result.recommend().on_plateau:
            break
    return result


def get_rlen_schedules(n_cells: int) -> list[tuple[int, ...]]:
    """Return the default rlen schedule for `n_cells`, followed by its extensions by one rlen at a time."""
    min_length, max_length = (
        min(len(_RLEN_SCHEDULE), max(4, 1 + sum(rlen * n_cells < n_steps for rlen in _RLEN_SCHEDULE)))
        for n_steps in (_INITIAL_STEPS, _MAX_STEPS)
    )
    return [_RLEN_SCHEDULE[:length] for length in range(min_length, max_length + 1)]


def _score_maps(
    backend: Backend,
    cells: Array,
    settings: SweepSettings,
    rlens: tuple[int, ...],
    codes: list[list[np.ndarray]],
) -> SomSweepResult:
    """Score `codes[trial][repeat]` on `cells`. The trials are ordered by grid, alpha and rlen."""
    n_grids, n_alphas = len(settings.grids), len(settings.alphas)
    shape = n_grids, n_alphas, len(rlens)
    result = SomSweepResult(
        grids=settings.grids,
        alphas=settings.alphas,
        rlens=rlens,
        ad=np.zeros(shape),
        amji=np.zeros((*shape, len(rlens))),
        pmjiot=np.zeros((*shape, len(JACCARD_THRESHOLDS))),
    )
    for flat_index, index in enumerate(np.ndindex(n_grids, n_alphas)):
        nodes = np.empty((settings.repeats, len(rlens), len(cells)), np.int16)
        for repeat, rlen_index in np.ndindex(nodes.shape[:2]):
            map_codes = backend.asarray(codes[flat_index * len(rlens) + rlen_index][repeat])
            nodes[repeat, rlen_index], distances = map(
                backend.to_host, find_nearest_codes(backend, cells, map_codes, settings.base.metric)
            )
            result.ad[index][rlen_index] += distances.mean(dtype=np.float64) / settings.repeats
        result.amji[index], result.pmjiot[index] = _compare_repeats(nodes, len(map_codes))
        report_progress("Comparing maps", flat_index + 1, n_grids * n_alphas)
    return result


def _train_on_resample(
    backend: Backend, cells: Array, trials: list[SomSettings], seed: int
) -> list[np.ndarray]:
    """Return the codes of each of `trials`, trained on one bootstrap resample of `cells`."""
    rows = (generate_uniform(derive_rng_key(seed, "resample"), len(cells)) * len(cells)).astype(np.int64)
    resample, codes = cells[backend.asarray(rows)], []
    # Trials are grouped by node count, because the maps of a batch are padded to the largest.
    for n_nodes, group in groupby(trials, lambda trial: trial.n_nodes):
        plans = [MapPlan(trial, seed) for trial in group]
        batch_size = _MAX_NODE_PAIRS_PER_BATCH // max(n_nodes, 128) ** 2
        for start in range(0, len(plans), batch_size):
            trained_maps = train_maps(backend, resample, plans[start : start + batch_size])
            codes += [trained_map.codes for trained_map in trained_maps]
    return codes


def _compare_repeats(nodes: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean AMJI and PMJIOT of `nodes` (repeats, rlens, cells) over ordered pairs of repeats."""
    n_repeats, n_rlens = nodes.shape[:2]
    amji_sums, pmjiot_sums = np.zeros((n_rlens, n_rlens)), np.zeros((n_rlens, len(JACCARD_THRESHOLDS)))
    for (nodes_a, nodes_b), (i, j) in product(combinations(nodes, 2), np.ndindex(amji_sums.shape)):
        table = compute_contingency_table(nodes_a[i], nodes_b[j], (n_nodes, n_nodes))
        for row, column, counts in (i, j, table), (j, i, table.T):
            amji_sums[row, column] += amji(counts)
            if column == max(row - 1, 0):
                pmjiot_sums[row] += [pmjiot(counts, threshold) for threshold in JACCARD_THRESHOLDS]
    n_pairs = n_repeats * (n_repeats - 1)
    return amji_sums / n_pairs, pmjiot_sums / n_pairs
