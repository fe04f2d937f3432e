"""The two phases of a run, resumed from the checkpoints of an interrupted command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from urllib.parse import quote

import numpy as np

from conclave_gpu.consensus.clustering import Clustering, run_clustering_stages, validate_cohort_size
from conclave_gpu.consensus.labeling import LabelingPass
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stage_cache import ClusteringStage
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.consensus.storage.array_keys import pack_normalizer, pack_template, unpack_normalizer
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.results.checkpoints import Checkpoints
from conclave_gpu.results.stage_timer import StageTimer
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_cohort_fingerprint, get_sample_fingerprints

_SUBSAMPLE_GROUP = "subsample"


def run_resumable_clustering(run: RunDirectory, cohort: Cohort, timer: StageTimer) -> Clustering:
    """Run phase 1 on `cohort`, with a checkpoint after the subsampling and after each method."""
    settings = run.settings
    with timer.time_stage("count"):
        validate_cohort_size(cohort, settings)
    cell_count = int(cohort.counts.usable.sum())
    if settings.sampling != "none":
        cell_count = min(cell_count, settings.sample_size)
    cohort.budget.plan_clustering(cell_count)
    with Checkpoints(
        run.path, "clustering", partial(_get_run_identity, run, cohort)
    ).flush_on_exit() as checkpoints:
        return run_clustering_stages(cohort, settings, timer, _CheckpointStageCache(checkpoints, cohort))


@contextmanager
def open_resumable_labeling(
    run: RunDirectory, cohort: Cohort, model: Model, normalizer: Normalizer
) -> Iterator[LabelingPass]:
    """Yield a labelling pass over `cohort` that checkpoints each classified chunk."""

    def get_identity() -> tuple[Any, ...]:
        return (
            *_get_run_identity(run, cohort),
            *pack_normalizer(normalizer).values(),
            *pack_template(model.template).values(),
            model.vocabulary.types,
            *(model.network or ()),
        )

    with Checkpoints(run.path, "labelling", get_identity).flush_on_exit() as checkpoints:
        yield LabelingPass(cohort, model, normalizer, checkpoints)


def _get_run_identity(run: RunDirectory, cohort: Cohort) -> tuple[Any, ...]:
    return *get_cohort_fingerprint(cohort), run.manifest["settings"]


class _CheckpointStageCache:
    """A `StageCache` of the subsample and of each method's clusters. Its identity covers the settings."""

    def __init__(self, checkpoints: Checkpoints, cohort: Cohort) -> None:
        self._checkpoints, self._cohort = checkpoints, cohort

    def get_or_compute[Result](
        self, stage: ClusteringStage, settings: Settings, compute: Callable[[], Result], method: str = ""
    ) -> Result:
        match stage:
            case ClusteringStage.SUBSAMPLE:
                return cast(Result, self._get_or_compute_subsample(compute))
            case ClusteringStage.CLUSTERS:
                return cast(Result, self._get_or_compute_clusters(method, compute))
        return compute()

    def _get_or_compute_subsample(self, compute: Callable[[], Any]) -> Clustering:
        if arrays := self._checkpoints.load_group(_SUBSAMPLE_GROUP):
            self._cohort.reserve_memory(len(arrays["cells.rows"]))
            return Clustering(
                markers=self._cohort.source.markers,
                normalizer=unpack_normalizer(arrays),
                sample_keys=get_sample_fingerprints(self._cohort),
                rows=arrays["cells.rows"],
                sample_ids=arrays["cells.samples"],
                values=arrays["cells.values"],
                embedding=arrays["cells.embedding"],
                clusters={},
                weights=arrays.get("cells.weights"),
            )
        subsample: Clustering = compute()
        optional_arrays = {
            "cells.rows": subsample.rows,
            "cells.samples": subsample.sample_ids,
            "cells.values": subsample.values,
            "cells.embedding": subsample.embedding,
            "cells.weights": subsample.weights,
            **pack_normalizer(subsample.normalizer),
        }
        self._checkpoints.store_group(
            _SUBSAMPLE_GROUP, {key: array for key, array in optional_arrays.items() if array is not None}
        )
        return subsample

    def _get_or_compute_clusters(self, method: str, compute: Callable[[], Any]) -> np.ndarray:
        group_name = f"method {quote(method)}"  # a group name cannot contain a colon
        if not (arrays := self._checkpoints.load_group(group_name)):
            arrays = {"clusters": compute()}
            self._checkpoints.store_group(group_name, arrays)
        return arrays["clusters"]
