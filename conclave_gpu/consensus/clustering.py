"""Phase 1: normalize, subsample, and cluster with each method."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.balanced_sampling import select_balanced_rows
from conclave_gpu.algorithms.row_blocks import find_incomplete_rows, map_row_blocks
from conclave_gpu.algorithms.stratified_sampling import (
    SAMPLINGS,
    LandmarkEmbedding,
    embed_landmarks,
    select_subsample_rows,
)
from conclave_gpu.annotation.cohort_estimates import CohortEstimates, compute_cohort_estimates
from conclave_gpu.annotation.naming import name_clusters_by_markers, transfer_labels
from conclave_gpu.annotation.positivity import ClusterProfiles, compute_cluster_profiles
from conclave_gpu.backends.protocol import MAX_MARKERS, Array, Backend
from conclave_gpu.consensus.calibration import fit_normalizer, plan_pool_subsample
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stage_cache import ClusteringStage, NullStageCache, StageCache
from conclave_gpu.consensus.stages.classifiers import CLASSIFIERS, VOTING_EMBEDDINGS
from conclave_gpu.consensus.stages.cluster import (
    CLUSTERERS,
    Clusterings,
    get_clusterer,
    uses_phenograph_cluster_count,
)
from conclave_gpu.consensus.stages.normalize import NORMALIZATIONS, Normalizer
from conclave_gpu.consensus.stages.reduce import REDUCTIONS, reduce_cells
from conclave_gpu.core.cell_types import ClusterNames
from conclave_gpu.core.errors import InputError, format_suggestions, require_choice
from conclave_gpu.core.methods import get_method, require_cell_limit
from conclave_gpu.core.progress import log
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key
from conclave_gpu.results.stage_timer import StageTimer
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_sample_fingerprints
from conclave_gpu.streaming.subsampling import Subsample

_CANDIDATES_PER_SELECTED_CELL = 3
_MAX_REPORTED_MARKERS = 5


@dataclass(frozen=True)
class Clustering:
    """The subsampled cells and their clusters, on the host."""

    markers: list[str]
    normalizer: Normalizer
    sample_keys: np.ndarray
    rows: np.ndarray
    sample_ids: np.ndarray
    values: np.ndarray
    """float32 (cells, markers), standardized."""
    embedding: np.ndarray
    clusters: dict[str, np.ndarray]
    """Per method, int32 ids from 0 by decreasing size."""
    weights: np.ndarray | None = None
    """float32 (cells,): how many of the cohort's cells each cell represents, under balanced sampling."""

    def get_cluster_sizes(self, method: str) -> np.ndarray:
        return np.bincount(self.clusters[method])

    def estimate_cohort_sizes(self, method: str) -> np.ndarray:
        """Return how many of the cohort's cells each cluster represents, or its size without `weights`."""
        return np.bincount(self.clusters[method], self.weights)

    @cached_property
    def estimates(self) -> dict[str, CohortEstimates]:
        """The weighted sizes and medians of each method's clusters. It is empty without `weights`."""
        if self.weights is None:
            return {}
        return {
            method: compute_cohort_estimates(self.values, cluster_ids, self.weights)
            for method, cluster_ids in self.clusters.items()
        }

    def compute_profiles(self, method: str) -> ClusterProfiles:
        return compute_cluster_profiles(self.values, self.clusters[method])

    def complete_names(self, partial_names: ClusterNames) -> ClusterNames:
        """Return cluster names for every method.

        A method without names in `partial_names` gets them by overlap with the first method that has some.
        If none has, the first method's clusters are named after their markers.
        """
        names = {
            method: list(cluster_names)
            for method, cluster_names in partial_names.items()
            if any(cluster_names)
        }
        reference_method = next(iter(names or self.clusters))
        if not names:
            names[reference_method] = name_clusters_by_markers(
                self.compute_profiles(reference_method), self.markers
            )
        reference_names, reference_clusters = names[reference_method], self.clusters[reference_method]
        return {
            method: names.get(method) or transfer_labels(reference_names, reference_clusters, clusters)
            for method, clusters in self.clusters.items()
        }

    def compute_fingerprint(self, method: str) -> str:
        """Return a hash of `method`'s clusters. It starts with a letter, so spreadsheets keep it as text."""
        digest = blake2b(digest_size=5)
        for array in (self.rows, self.clusters[method], self.sample_keys):
            digest.update(array.astype("<i8").tobytes())
        return f"k{digest.hexdigest()}"


class _CandidateCells(NamedTuple):
    """The normalized cells from which the subsample is selected, on the device. No value is missing."""

    normalizer: Normalizer
    standardized: Subsample
    features: Array


def validate_method_settings(settings: Settings) -> None:
    """Raise `InputError` if `settings` name an unknown method or parameter. This imports the methods."""
    require_choice("normalize", settings.normalize, NORMALIZATIONS)
    require_choice("sampling", settings.sampling, SAMPLINGS)
    require_choice("relabel", settings.relabel, VOTING_EMBEDDINGS)
    get_method("reduce", settings.reduce, REDUCTIONS).require_installed(settings.reduce)
    get_method("classify", settings.classify, CLASSIFIERS).require_installed(settings.classify)
    other_methods = {**REDUCTIONS, **CLASSIFIERS}
    for name in settings.clusterers:
        if name in other_methods or name in CLUSTERERS:
            raise InputError(f"clusterers: {name!r} is the name of a built-in method. Choose another name.")
    clusterer_names = [*CLUSTERERS, *settings.clusterers]
    for name in dict.fromkeys([*settings.methods, *settings.parameters]):
        if name in settings.methods or name in clusterer_names:
            get_clusterer(name, settings).validate_parameters(name, settings.get_method_parameters(name))
        elif name in other_methods:
            other_methods[name].validate_parameters(name, settings.get_method_parameters(name))
        else:
            hint = format_suggestions(str(name), [*clusterer_names, *other_methods])
            raise InputError(f"The keys of parameters must be method names; got {name!r}.{hint}")


def validate_cohort_size(cohort: Cohort, settings: Settings) -> None:
    """Raise `InputError` if `cohort` has more markers or cells than the methods in `settings` support."""
    if (marker_count := len(cohort.source.markers)) > MAX_MARKERS:
        raise InputError(
            f"There are {marker_count} markers; the limit is {MAX_MARKERS}. Select fewer with --markers."
        )
    cell_count, option = int(cohort.counts.usable.sum()), "--sampling and --sample-size"
    if settings.sampling != "none":
        cell_count, option = min(cell_count, settings.sample_size), "--sample-size"
    methods = list(settings.methods)
    if any(uses_phenograph_cluster_count(method, settings) for method in methods):
        methods.append("phenograph")
    for method in methods:
        require_cell_limit(method, get_clusterer(method, settings).max_cells, cell_count, option)
    require_cell_limit(settings.reduce, REDUCTIONS[settings.reduce].max_cells, cell_count, option)
    # This is the template's size with one type. `build_model` checks the actual size.
    template_size = min(cell_count, settings.template_size)
    max_cells = CLASSIFIERS[settings.classify].max_cells
    require_cell_limit(settings.classify, max_cells, template_size, "--set template_size=N")


def find_clusters(cohort: Cohort, settings: Settings, timer: StageTimer) -> Clustering:
    """Validate `settings` and run phase 1 on `cohort`, without a cache."""
    validate_method_settings(settings)
    cohort.register_subsamples(plan_pool_subsample(settings))
    return run_clustering_stages(cohort, settings, timer)


def run_clustering_stages(
    cohort: Cohort, settings: Settings, timer: StageTimer, cache: StageCache | None = None
) -> Clustering:
    """Normalize, subsample, reduce and cluster `cohort`, skipping each stage whose result is in `cache`."""
    backend, cache = cohort.backend, cache or NullStageCache()

    def compute_subsample() -> Clustering:
        candidates = cache.get_or_compute(
            ClusteringStage.CANDIDATES, settings, lambda: _normalize_candidates(cohort, settings, timer)
        )
        with timer.time_stage("sample"):
            landmarks = cache.get_or_compute(
                ClusteringStage.LANDMARKS,
                settings,
                lambda: embed_landmarks(backend, candidates.features, settings.landmarks, settings.seed),
            )
            return select_subsample(cohort, candidates, landmarks, settings)

    subsample = cache.get_or_compute(ClusteringStage.SUBSAMPLE, settings, compute_subsample)
    features = cache.get_or_compute(
        ClusteringStage.FEATURES, settings, lambda: _compute_features(backend, subsample, settings, timer)
    )
    clusters: dict[str, np.ndarray] = {}
    clusterings = Clusterings(backend, features, settings, clusters)
    for method in settings.methods:
        # A method without `n_clusters` takes PhenoGraph's cluster count, so that result is cached too.
        dependencies = ["phenograph"] if uses_phenograph_cluster_count(method, settings) else []
        with timer.time_stage(method):
            for name in (*dependencies, method):
                if name not in clusters:
                    compute_clusters = partial(clusterings.__getitem__, name)
                    clusters[name] = cache.get_or_compute(
                        ClusteringStage.CLUSTERS, settings, compute_clusters, name
                    )
    return replace(subsample, clusters={method: clusters[method] for method in settings.methods})


def _normalize_candidates(cohort: Cohort, settings: Settings, timer: StageTimer) -> _CandidateCells:
    """Fit the normalizer to the pool of `cohort`, and return the cells that are eligible for clustering."""
    backend = cohort.backend
    with timer.time_stage("read"):
        validate_cohort_size(cohort, settings)
        pool = cohort.subsample_cells(plan_pool_subsample(settings))
        complete_indices = _find_complete_cells(cohort, pool, settings)
    with timer.time_stage("normalize"):
        normalizer = fit_normalizer(backend, pool, len(cohort.counts.cells), settings, cohort.design)
        has_failed_stain = np.isin(pool.samples[complete_indices], np.nonzero(normalizer.is_failed_stain)[0])
        pool = pool.take(backend, _limit_candidates(complete_indices[~has_failed_stain], settings))
        values = map_row_blocks(backend, partial(normalizer.standardize, backend), pool.values, pool.samples)
        features = map_row_blocks(backend, partial(normalizer.compute_features, backend), values)
        return _CandidateCells(normalizer, pool._replace(values=values), features)


def select_subsample(
    cohort: Cohort, candidates: _CandidateCells, landmarks: LandmarkEmbedding, settings: Settings
) -> Clustering:
    """Select and embed the `candidates` to cluster. The result's `clusters` is empty."""
    backend, seed = cohort.backend, settings.seed
    weights = None
    if settings.sampling == "balanced":
        indices, group_weights = select_balanced_rows(
            backend, candidates.features, settings.sample_size, seed
        )
        # The pool itself over-represents small samples.
        sample_ids = candidates.standardized.samples
        candidate_counts = np.bincount(sample_ids)[sample_ids[indices]]
        sample_weights = cohort.counts.usable[sample_ids[indices]] / candidate_counts
        weights = (group_weights * sample_weights).astype(np.float32)
    else:
        indices = select_subsample_rows(
            backend, candidates.features, landmarks, settings.sampling, settings.sample_size, seed
        )
    embedding = landmarks.transform(backend, candidates.features, indices, seed)
    cells = candidates.standardized.take(backend, indices)
    return Clustering(
        markers=cohort.source.markers,
        normalizer=candidates.normalizer,
        sample_keys=get_sample_fingerprints(cohort),
        rows=cells.rows,
        sample_ids=cells.samples,
        values=backend.to_host(cells.values),
        embedding=embedding,
        clusters={},
        weights=weights,
    )


def _compute_features(
    backend: Backend, subsample: Clustering, settings: Settings, timer: StageTimer
) -> Array:
    """Return the input of the clustering methods: the features of `subsample`, reduced if so configured."""
    features = subsample.normalizer.compute_features(backend, backend.asarray(subsample.values))
    if subsample.normalizer.marker_weights is not None:
        # Libraries' default thresholds assume unit variance. A power of two changes no other method's result.
        mean_variance = float(backend.to_host(features).var(axis=0, dtype=np.float64).mean())
        features *= np.float32(2.0 ** -(math.frexp(mean_variance)[1] // 2))
    if settings.reduce == "none":
        return features
    with timer.time_stage("reduce"):
        return reduce_cells(backend, features, settings)


def _limit_candidates(indices: np.ndarray, settings: Settings) -> np.ndarray:
    """Return enough random `indices` to fill the strata, or all if `settings` need every cell of the pool."""
    if settings.landmarks is None or settings.sampling in ("balanced", "none"):
        return indices
    max_count = max(_CANDIDATES_PER_SELECTED_CELL * settings.sample_size, settings.landmarks)
    return indices[
        choose_random_indices(derive_rng_key(settings.seed, "candidates"), len(indices), max_count)
    ]


def _find_complete_cells(cohort: Cohort, pool: Subsample, settings: Settings) -> np.ndarray:
    """Return the indices of the cells in `pool` without missing values. Only these can be clustered."""
    backend, counts, markers = cohort.backend, cohort.counts, cohort.source.markers
    complete_indices = np.flatnonzero(~find_incomplete_rows(backend, pool.values))
    missing_fractions = counts.missing.sum(axis=0) / counts.usable.sum()
    missing_summary = ", ".join(
        f"{markers[index]} ({missing_fractions[index]:.1%} missing)"
        for index in np.argsort(-missing_fractions)[:_MAX_REPORTED_MARKERS]
        if missing_fractions[index]
    )
    cell_count, complete_count = len(pool.rows), len(complete_indices)
    if cell_count <= settings.n_neighbours:
        raise InputError(
            f"Too few cells (n_samples={cell_count}): the cell count must exceed "
            f"n_neighbours={settings.n_neighbours}. Add cells or samples."
        )
    if complete_count <= max(settings.n_neighbours, min(cell_count // 10, settings.sample_size)):
        raise InputError(
            f"Only {complete_count:,} of {cell_count:,} cells have a value for every marker, too few to "
            f"cluster. Use --markers to exclude those that are often missing: {missing_summary}."
        )
    if missing_summary:
        log.warning(
            "Cells with a missing marker are not clustered, and are classified on the other markers: %s.",
            missing_summary,
        )
    return complete_indices
