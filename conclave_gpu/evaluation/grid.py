"""A grid of pipelines on one set of cells. It uses the stages of a run, and computes each once."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, NamedTuple, Self

import numpy as np

from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.consensus.cell_classifier import CellClassifier
from conclave_gpu.consensus.clustering import (
    Clustering,
    run_clustering_stages,
    validate_cohort_size,
    validate_method_settings,
)
from conclave_gpu.consensus.model import Model, build_model
from conclave_gpu.consensus.settings import Settings, assign_method_names
from conclave_gpu.consensus.stage_cache import ClusteringStage
from conclave_gpu.consensus.stages.network import NETWORK
from conclave_gpu.core.cell_types import UNKNOWN, ClusterNames
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.evaluation.datasets import LabeledCohort
from conclave_gpu.evaluation.metrics import compute_accuracy_metrics
from conclave_gpu.results.stage_timer import StageTimer
from conclave_gpu.streaming.subsampling import SubsamplePlan


class Pipeline(NamedTuple):
    """One choice per step, in the order in which they run."""

    normalize: str
    sampling: str
    reduce: str
    voters: str  # methods joined by +
    classify: str


STEPS = Pipeline._fields
FULL_GRID_CHOICES = {
    "normalize": ("none", "zscore", "minmax", "log"),
    "sampling": ("balanced", "random", "stratified_equal"),
    "reduce": ("none", "pca"),
    "voters": ("phenograph", "kmeans", "flowsom", "depeche", "phenograph+kmeans+flowsom"),
    "classify": ("network", "neighbours", "forest", "svm", "lda"),
}


@dataclass(frozen=True)
class PipelineGrid:
    base_settings: Settings
    """The settings that all pipelines have in common."""
    pipelines: list[Pipeline]

    @classmethod
    def build(
        cls, base_settings: Settings, choices: Mapping[str, Sequence[str]], use_full_grid: bool = False
    ) -> Self:
        """Return the grid of all combinations of `choices`.

        A step without choices takes `FULL_GRID_CHOICES` if `use_full_grid` is set, and otherwise
        its value in `base_settings`.
        """
        base_choices = {
            step: ["+".join(base_settings.methods) if step == "voters" else getattr(base_settings, step)]
            for step in STEPS
        }
        default_choices = FULL_GRID_CHOICES if use_full_grid else base_choices
        choices_by_step = {step: choices.get(step) or default_choices[step] for step in STEPS}
        ensembles = [[method.strip() for method in choice.split("+")] for choice in choices_by_step["voters"]]
        methods = list(dict.fromkeys(chain.from_iterable(ensembles)))
        names, clusterers = assign_method_names(methods, base_settings.clusterers)
        name_by_method = dict(zip(methods, names, strict=True))
        choices_by_step["voters"] = [
            "+".join(name_by_method[method] for method in ensemble) for ensemble in ensembles
        ]
        combinations = product(*(dict.fromkeys(step_choices) for step_choices in choices_by_step.values()))
        pipelines = [Pipeline(*combination) for combination in combinations]
        grid = cls(replace(base_settings, clusterers=clusterers), pipelines)
        for pipeline in grid.pipelines:
            validate_method_settings(grid.make_settings(pipeline, base_settings.seed))
        return grid

    def make_settings(self, pipeline: Pipeline, seed: int) -> Settings:
        """Return the base settings with the choices of `pipeline` and with `seed`."""
        choices: dict[str, Any] = pipeline._asdict()
        methods = tuple(choices.pop("voters").split("+"))
        min_votes = self.base_settings.min_votes and min(self.base_settings.min_votes, len(methods))
        return replace(self.base_settings, **choices, methods=methods, min_votes=min_votes, seed=seed)


class _CacheEntry(NamedTuple):
    choices: Hashable
    result: Any


class _LatestResultCache:
    """A `StageCache` of the latest result of each stage and method, for the pipelines of one grid and seed.

    A result is valid while the choices that it depends on stay the same.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _CacheEntry] = {}

    def get_or_compute[Result](
        self, stage: ClusteringStage, settings: Settings, compute: Callable[[], Result], method: str = ""
    ) -> Result:
        return self._get_or_compute_entry((stage, method), _get_stage_choices(stage, settings), compute)

    def get_or_compute_model(self, settings: Settings, compute: Callable[[], Model]) -> Model:
        choices = _get_stage_choices(ClusteringStage.CLUSTERS, settings), settings.methods
        return self._get_or_compute_entry("model", choices, compute)

    def _get_or_compute_entry[Result](
        self, key: Hashable, choices: Hashable, compute: Callable[[], Result]
    ) -> Result:
        if key not in self._entries or self._entries[key].choices != choices:
            self._entries[key] = _CacheEntry(choices, compute())
        return self._entries[key].result


def _get_stage_choices(stage: ClusteringStage, settings: Settings) -> Hashable:
    """Return those of a pipeline's choices in `settings` that the result of `stage` depends on."""
    match stage:
        case ClusteringStage.CANDIDATES | ClusteringStage.LANDMARKS:
            # These two samplings have more candidates than the others.
            return settings.normalize, settings.sampling == "none", settings.sampling == "balanced"
        case ClusteringStage.SUBSAMPLE:
            return settings.normalize, settings.sampling
        case ClusteringStage.FEATURES | ClusteringStage.CLUSTERS:
            return settings.normalize, settings.sampling, settings.reduce


class PipelineScorer:
    """Scores pipelines, caching each stage's latest result. In the grid's order, no stage is repeated."""

    def __init__(self, dataset: LabeledCohort, grid: PipelineGrid, seed: int, scored_cell_count: int) -> None:
        self._dataset, self._grid, self._seed = dataset, grid, seed
        self._cohort, self._backend = dataset.cohort, dataset.cohort.backend
        self._timer = StageTimer(self._backend)
        self._cache = _LatestResultCache()
        plan = SubsamplePlan(derive_rng_key(seed, "scored"), scored_cell_count, is_balanced=False)
        cells = self._cohort.subsample_cells(plan)
        labeled_indices = np.flatnonzero(dataset.truth[cells.rows] != dataset.vocabulary.unknown_index)
        if not len(labeled_indices):
            raise InputError("None of the cells to score has a true type. Check --truth and --scored-cells.")
        self._true_codes = dataset.truth[cells.rows[labeled_indices]]
        self._sample_ids = cells.samples[labeled_indices]
        self._values = cells.values[self._backend.asarray(labeled_indices)]

    def score_pipelines(self, pipelines: Sequence[Pipeline]) -> Iterator[tuple[Pipeline, dict[str, Any]]]:
        """Yield each of `pipelines` with its metrics, after validating the size limits of all."""
        for pipeline in pipelines:
            validate_cohort_size(self._cohort, self._grid.make_settings(pipeline, self._seed))
        for pipeline in pipelines:
            yield pipeline, self._compute_metrics(self._grid.make_settings(pipeline, self._seed))

    def _compute_metrics(self, settings: Settings) -> dict[str, Any]:
        backend = self._backend
        clustering = run_clustering_stages(self._cohort, settings, self._timer, self._cache)
        model = self._cache.get_or_compute_model(
            settings, lambda: self._build_shared_model(clustering, settings)
        )
        # Only the consensus is scored, so no predictor is trained for the methods' labels.
        labels = model.template.labels[:, :1].repeat(1 + len(settings.methods), axis=1)
        model = replace(
            model,
            settings=settings,
            template=replace(model.template, labels=labels),
            network=model.network if settings.classify == NETWORK else None,
        )
        classifier = CellClassifier(backend, model, clustering.normalizer)
        model_codes = backend.to_host(classifier.predict(self._values, backend.asarray(self._sample_ids)))
        vocabulary = self._dataset.vocabulary
        # The code -1 indexes Unknown, the last type.
        predicted_codes = vocabulary.encode(model.vocabulary.types)[model_codes]
        shape = vocabulary.unknown_index, vocabulary.unknown_index + 1
        return {
            **compute_accuracy_metrics(compute_contingency_table(self._true_codes, predicted_codes, shape)),
            "clusters": sum(len(clustering.get_cluster_sizes(method)) for method in settings.methods),
        }

    def _build_shared_model(self, clustering: Clustering, settings: Settings) -> Model:
        """Return the model for all classifiers, which includes the network if any pipeline needs it."""
        if any(pipeline.classify == NETWORK for pipeline in self._grid.pipelines):
            settings = replace(settings, classify=NETWORK)
        names = _name_clusters_by_majority(clustering, self._dataset)
        return build_model(self._backend, clustering, names, settings)


def _name_clusters_by_majority(clustering: Clustering, dataset: LabeledCohort) -> ClusterNames:
    """Return each cluster's most frequent true type in `dataset`, or Unknown if none of its cells has one."""
    types, true_codes = dataset.vocabulary.types, dataset.truth[clustering.rows]
    names = {}
    for method, clusters in clustering.clusters.items():
        counts = compute_contingency_table(clusters, true_codes, (int(clusters.max()) + 1, len(types)))[
            :, :-1
        ]
        names[method] = [types[row.argmax()] if row.any() else UNKNOWN for row in counts]
    return names
