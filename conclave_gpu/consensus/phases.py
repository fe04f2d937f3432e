"""Clustering, labelling and the application of a stored model, each on one run directory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus import annotations
from conclave_gpu.consensus.calibration import (
    plan_pool_subsample,
    plan_transfer_subsamples,
    transfer_normalizer,
)
from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.model import Model, build_model
from conclave_gpu.consensus.qc.agreement_tables import plan_profile_subsample
from conclave_gpu.consensus.report import pages
from conclave_gpu.consensus.resume import open_resumable_labeling, run_resumable_clustering
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.settings_files import write_settings_file
from conclave_gpu.consensus.signature_labels import remove_signature_labels
from conclave_gpu.consensus.storage.positions import BACKGROUND_PLAN, save_positions
from conclave_gpu.consensus.storage.result_files import write_results
from conclave_gpu.consensus.storage.run_directory import ConsensusManifest, RunDirectory
from conclave_gpu.consensus.storage.serialization import save_clustering
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.io.file_source import open_files
from conclave_gpu.results.directory import ENTIRE_DIRECTORY
from conclave_gpu.results.inputs import list_input_files
from conclave_gpu.results.manifest import CLUSTERED, RUN_MANIFEST_NAME, STARTED
from conclave_gpu.results.outputs import require_empty_or_result_directory
from conclave_gpu.results.stage_timer import StageTimer
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_sample_fingerprints

InputPaths = Sequence[str | Path]


class PreparedRun(NamedTuple):
    """A run that is not written yet, its cohort, and the previous run in its directory."""

    run: RunDirectory
    cohort: Cohort
    previous_run: RunDirectory | None


def prepare_run(
    inputs: InputPaths,
    output_directory: Path,
    settings: Settings,
    backend: Backend,
    *,
    is_training: bool = True,
    **manifest_fields: Any,
) -> PreparedRun:
    """Open and validate `inputs` for a run in `output_directory`, without writing anything."""
    # A stored model keeps the scale that it was fitted on.
    detect_raw_tables = is_training and settings.preset != "paper"
    source = open_files(inputs, settings.input, backend, detect_raw_tables=detect_raw_tables)
    require_empty_or_result_directory(
        output_directory, RUN_MANIFEST_NAME
    )  # a subrun is written under its parent's lock
    run = RunDirectory.from_source(output_directory, inputs, source, replace(settings, input=source.settings))
    run.manifest |= cast("ConsensusManifest", manifest_fields)
    run.manifest["compensation"] = {"files": source.list_compensated_files(), "n_files": len(source.paths)}
    run.protect_inputs(source.files, ENTIRE_DIRECTORY)
    run.protect_inputs(list_input_files(source))
    cohort = run.create_cohort(source, backend)
    previous_run = (
        RunDirectory.open(output_directory) if (output_directory / RUN_MANIFEST_NAME).exists() else None
    )
    return PreparedRun(run, cohort, previous_run)


def run_clustering_phase(
    run: RunDirectory, cohort: Cohort, previous_run: RunDirectory | None
) -> RunDirectory:
    """Run phase 1, or return `previous_run` if it has the same input and settings."""
    methods = run.settings.methods
    if not (previous_run and _has_same_input(previous_run, run, cohort) and not run.parent):
        cohort.register_subsamples(BACKGROUND_PLAN)
        if run.settings.sampling == "none":
            cohort.run_first_pass()  # first, so that too many cells are rejected before all are collected
        cohort.register_subsamples(plan_pool_subsample(run.settings))
    if previous_run and _can_reuse_clustering(previous_run, run, cohort):
        log.info("Keeping the clusters in %s: its input and settings are the same.", run.path)
        annotations.write_blank_tables(
            previous_run,
            [method for method in methods if not previous_run.get_annotation_path(method).exists()],
        )
        return previous_run
    timer = StageTimer(cohort.backend)
    run.clustering = run_resumable_clustering(run, cohort, timer)
    stale_methods = annotations.find_replaceable_tables(run, run.clustering)
    if previous_run:
        previous_run.discard_results()
        annotations.remove_unused_tables(previous_run, methods)
    pages.refresh_annotation_page(run, enabled=False)
    run.record_state(STARTED, fingerprints=cohort.source.get_fingerprints())
    remove_signature_labels(run)
    save_clustering(run.path, run.clustering, cohort.sample_names)
    save_positions(run, cohort)
    with run.write_file("settings.yaml") as temporary_path:
        write_settings_file(temporary_path, run.settings)
    annotations.write_blank_tables(run, stale_methods)
    cluster_counts = {method: len(run.clustering.get_cluster_sizes(method)) for method in methods}
    run.record_state(
        CLUSTERED,
        timer,
        **_get_count_fields(cohort),
        n_sampled=len(run.clustering.rows),
        clusters=cluster_counts,
        **_describe_marker_weights(run.clustering),
    )
    return run


def run_labeling_phase(run: RunDirectory, cohort: Cohort) -> None:
    """Run phase 2 with the names in the annotation tables."""
    timer, hierarchy = StageTimer(cohort.backend), run.hierarchy
    with timer.time_stage("vote"):
        names = {
            method: list(map(hierarchy.get_current_name, cluster_names))
            for method, cluster_names in annotations.read_cluster_names(run).items()
        }
        cell_votes = annotations.read_cell_votes(run)
        model = build_model(cohort.backend, run.clustering, names, run.settings, cell_votes)
    manifest_fields: dict[str, Any] = {"named_by": annotations.count_annotation_sources(run)}
    if cell_votes or "cell_signatures" in run.manifest:
        manifest_fields["cell_signatures"] = cell_votes is not None
    with open_resumable_labeling(run, cohort, model, model.normalizer) as labeling:
        write_results(run, labeling, timer, names, **manifest_fields)


def label_with_model(
    model: Model, run: RunDirectory, cohort: Cohort, previous_run: RunDirectory | None
) -> RunDirectory:
    """Label `cohort` with the stored `model`."""
    if previous_run and previous_run.has_clusters:
        raise InputError(f"{run.path} already contains a clustered run. Set --out to a new directory.")
    timer = StageTimer(cohort.backend)
    cohort.register_subsamples(
        plan_profile_subsample(model.settings), *plan_transfer_subsamples(model.settings)
    )
    with timer.time_stage("normalize"):
        normalizer = transfer_normalizer(model.normalizer, model.sample_keys, cohort, model.settings)
    if previous_run:
        previous_run.discard_results()
    run.record_state(STARTED, fingerprints=cohort.source.get_fingerprints(), **_get_count_fields(cohort))
    with open_resumable_labeling(run, cohort, model, normalizer) as labeling:
        write_results(run, labeling, timer)
    return run


def _describe_marker_weights(clustering: Clustering) -> dict[str, Any]:
    """Log the extreme marker weights, and return all as a manifest field, relative to the largest."""
    if (weights := clustering.normalizer.marker_weights) is None:
        return {}
    rounded_weights = (round(weight, 2) for weight in (weights / weights.max()).tolist())
    weight_by_marker = dict(zip(clustering.markers, rounded_weights, strict=True))
    ranked_markers = sorted(weight_by_marker, key=weight_by_marker.__getitem__)
    log.info(
        "Marker weights range from %.2f (%s) to 1 (%s); run.json lists them all.",
        weight_by_marker[ranked_markers[0]],
        ranked_markers[0],
        ranked_markers[-1],
    )
    return {"marker_weights": weight_by_marker}


def _has_same_input(previous_run: RunDirectory, run: RunDirectory, cohort: Cohort) -> bool:
    is_same_job = all(previous_run.manifest.get(key) == run.manifest[key] for key in ("version", "settings"))
    return (
        previous_run.has_clusters
        and is_same_job
        and previous_run.manifest["fingerprints"] == cohort.source.get_fingerprints()
    )


def _can_reuse_clustering(previous_run: RunDirectory, run: RunDirectory, cohort: Cohort) -> bool:
    has_same_input = _has_same_input(previous_run, run, cohort)
    # The cells of a subrun depend on the parent's annotations as well as on the input.
    return has_same_input and (
        not run.parent or np.array_equal(previous_run.clustering.sample_keys, get_sample_fingerprints(cohort))
    )


def _get_count_fields(cohort: Cohort) -> dict[str, Any]:
    return {"n_cells": int(cohort.counts.cells.sum()), "samples": cohort.sample_names}
