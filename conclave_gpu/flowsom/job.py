"""`conclave flowsom`: map the cells of files to nodes and metaclusters, and write tables and plots."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from conclave_gpu.algorithms.som.flowsom import FlowSomModel, fit_flowsom
from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings
from conclave_gpu.algorithms.som.scaling import get_marker_weights
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan
from conclave_gpu.backends.distributed.batch_sums import distribute_code_sums
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError, require_choice
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.progress import log
from conclave_gpu.flowsom.mapping_task import MAPPED, MAPPING_STATUSES
from conclave_gpu.flowsom.model_file import MODEL_FILE_NAME, StoredFlowSomModel, load_model, save_model
from conclave_gpu.flowsom.overview import MapOverview, start_plots
from conclave_gpu.flowsom.samples import (
    MappingPass,
    plan_training_cells,
    reserve_median_memory,
    select_complete_cells,
)
from conclave_gpu.io.file_source import open_files
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.io.writers.parquet_parts import open_part_writer
from conclave_gpu.plotting.files import PLOT_FORMATS
from conclave_gpu.results.directory import ResultDirectory
from conclave_gpu.results.inputs import list_input_files
from conclave_gpu.results.manifest import FLOWSOM_MANIFEST_NAME, Manifest
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_cohort_fingerprint

_DEFAULT_SUBSAMPLE_SIZE = 2_000_000
"""More cells than the default rlen presents to a single map of up to 14×14 nodes."""
_OUTLIER_WARNING_FRACTION = 0.1


class SomManifest(Manifest, total=False):
    """The keys that flowsom.json and tune.json have in common."""

    device: str
    ran: dict[str, str]
    inputs: list[dict[str, Any]]
    reading: dict[str, Any]


class FlowSomManifest(SomManifest, total=False):
    complete: bool
    n_cells: int
    n_mapped: int
    n_excluded: int
    n_missing: int
    n_outliers: int
    n_nodes: int
    n_mixed_nodes: int
    n_metaclusters: int
    n_training_cells: int
    rlen: int
    n_maps: int
    n_steps: int


class FlowSomDirectory(ResultDirectory[FlowSomManifest]):
    manifest_name = FLOWSOM_MANIFEST_NAME
    format_key = "format"
    output_names = (
        "cells.parquet",
        "nodes.csv",
        "metaclusters.csv",
        "codes.csv",
        "tree.csv",
        "per_sample/samples.csv",
        *(f"per_sample/node_{name}.csv" for name in ("counts", "percentages", "medians")),
        *(f"per_sample/metacluster_{name}.csv" for name in ("counts", "percentages", "medians")),
    )


@dataclass(frozen=True)
class FlowSomTrainingSettings:
    """The settings of a fit. `cells` limits the training cells; if `som.rlen` is set, it defaults to all."""

    som: SomSettings = field(default_factory=SomSettings)
    metacluster_settings: MetaclusterSettings = field(default_factory=MetaclusterSettings)
    scale: bool = False
    importance: Mapping[str, float] = field(default_factory=dict)
    cells: int | None = None
    seed: int = 0


def run_flowsom(
    backend: Backend,
    inputs: Sequence[str],
    output_directory: Path,
    input_settings: InputSettings,
    training: FlowSomTrainingSettings,
    plot_format: str,
) -> dict[str, Any]:
    """Train a model on the files `inputs` and map their cells; return the manifest."""
    require_choice("--plots", plot_format, PLOT_FORMATS)
    training.metacluster_settings.validate_node_count(training.som.n_nodes)
    with FlowSomDirectory(output_directory).lock() as directory:
        cohort = open_input_cohort(inputs, input_settings, backend, directory)
        weights = get_marker_weights(training.importance, cohort.source.markers)
        max_cell_count = training.cells or (None if training.som.rlen else _DEFAULT_SUBSAMPLE_SIZE)
        cells = _subsample_cells(cohort, max_cell_count, training.seed)
        settings = cohort.source.settings.as_dict(), asdict(training)
        checkpoints = directory.open_checkpoints(
            "training", lambda: (*get_cohort_fingerprint(cohort), *settings)
        )
        model = nodes = None
        if checkpoints.has_any_directory():
            with suppress(InputError):  # the checkpoint is of another input, or is corrupt
                model = load_model(checkpoints.directory / MODEL_FILE_NAME).model
                log.info("Resuming from the map that was trained in %s.", output_directory)
        if model is None:
            rlen = training.som.get_rlen(max(len(cells), 1))
            log.info("Training on %s cells, with rlen %d.", f"{len(cells):,}", rlen)
            plan = MapPlan(training.som, training.seed)
            model, (nodes, _) = fit_flowsom(
                distribute_code_sums(backend),
                cells,
                plan,
                training.metacluster_settings,
                training.scale,
                weights,
            )
        stored_model = StoredFlowSomModel(model, cohort.source.markers, cohort.source.settings)
        save_model(checkpoints.directory / MODEL_FILE_NAME, stored_model)
        overview = MapOverview(backend, model, cohort.source.markers, cells, training_nodes=nodes)
        del cells, nodes  # the pass over the cohort needs their memory
        return _write_results(cohort, stored_model, overview, directory, plot_format)


def apply_flowsom_model(
    backend: Backend,
    inputs: Sequence[str],
    output_directory: Path,
    input_overrides: dict[str, Any],
    model_path: Path,
    metacluster_overrides: dict[str, Any],
    plot_format: str,
) -> dict[str, Any]:
    """Map `inputs` to the model at `model_path`, after applying `metacluster_overrides` to its settings."""
    stored_model = load_model(model_path)
    model_file = model_path / MODEL_FILE_NAME if model_path.is_dir() else model_path
    FlowSomDirectory(output_directory).protect_inputs([model_file], [model_file.name])
    if metacluster_overrides:
        metacluster_settings = replace(stored_model.model.metacluster_settings, **metacluster_overrides)
        stored_model = stored_model._replace(
            model=stored_model.model.recompute_metaclusters(metacluster_settings)
        )
    return map_files(backend, inputs, output_directory, input_overrides, stored_model, plot_format)


def map_files(
    backend: Backend,
    inputs: Sequence[str],
    output_directory: Path,
    input_overrides: dict[str, Any],
    stored_model: StoredFlowSomModel,
    plot_format: str,
) -> dict[str, Any]:
    """Map the files `inputs` to `stored_model`, with its transform and scaling; return the manifest."""
    require_choice("--plots", plot_format, PLOT_FORMATS)
    with FlowSomDirectory(output_directory).lock() as directory:
        cohort = open_input_cohort(
            inputs, stored_model.resolve_input_settings(input_overrides), backend, directory
        )
        cells = _subsample_cells(cohort, _DEFAULT_SUBSAMPLE_SIZE, stored_model.model.som.seed)
        stored_model = StoredFlowSomModel(
            stored_model.model, cohort.source.markers, stored_model.input_settings or cohort.source.settings
        )
        overview = MapOverview(backend, stored_model.model, cohort.source.markers, cells)
        del cells  # the pass over the cohort needs their memory
        return _write_results(cohort, stored_model, overview, directory, plot_format)


def open_input_cohort(
    inputs: Sequence[str], settings: InputSettings, backend: Backend, directory: ResultDirectory[Any]
) -> Cohort:
    """Open `inputs`, none of which may be an output file of `directory`."""
    source = open_files(inputs, settings, backend)
    directory.protect_inputs(list_input_files(source))
    return Cohort(source, backend)


def get_provenance_fields(cohort: Cohort) -> SomManifest:
    """Return the manifest fields that describe the input and the device of `cohort`."""
    return {
        "device": cohort.backend.description,
        "ran": cohort.backend.implementations,
        "inputs": cohort.source.get_fingerprints(),
        "reading": cohort.source.settings.as_dict(),
    }


def _write_results(
    cohort: Cohort,
    stored_model: StoredFlowSomModel,
    overview: MapOverview,
    directory: FlowSomDirectory,
    plot_format: str,
) -> dict[str, Any]:
    model, output_directory = stored_model.model, directory.path
    directory.update_manifest({"complete": False})
    save_model(output_directory / MODEL_FILE_NAME, stored_model)
    with start_plots(
        overview, output_directory / "plots", plot_format, in_background=cohort.backend.threads.count > 1
    ) as finish_plots:
        tally = _write_cells(cohort, model, output_directory / "cells.parquet")
        for table_directory, tables in (
            (output_directory, overview.build_tables(tally)),
            (output_directory / "per_sample", tally.build_tables()),
        ):
            for name, columns in tables.items():
                write_csv(table_directory / f"{name}.csv", columns)
        finish_plots(tally)
    exceeds_outlier_threshold = (
        tally.outliers.sum(axis=1) > _OUTLIER_WARNING_FRACTION * tally.status_counts[:, MAPPED]
    )
    if exceeds_outlier_threshold.any():
        log.warning(
            "Over %d%% of cells are outliers in %d of %d samples, such as %r. See per_sample/samples.csv.",
            100 * _OUTLIER_WARNING_FRACTION,
            exceeds_outlier_threshold.sum(),
            len(exceeds_outlier_threshold),
            cohort.sample_names[exceeds_outlier_threshold.argmax()],
        )
    training_cell_count = int(model.profile.counts.sum())
    outcome_counts = dict(zip(MAPPING_STATUSES, tally.status_counts.sum(axis=0).tolist(), strict=True))
    manifest: FlowSomManifest = {
        "complete": True,
        "n_cells": int(tally.status_counts.sum()),
        "n_mapped": outcome_counts["mapped"],
        "n_excluded": outcome_counts["excluded"],
        "n_missing": outcome_counts["missing"],
        "n_outliers": int(tally.outliers.sum()),
        "n_nodes": len(model.metaclusters),
        "n_mixed_nodes": sum(mixture.is_bimodal for mixture in overview.mixtures),
        "n_metaclusters": model.n_metaclusters,
        "n_training_cells": training_cell_count,
        "rlen": model.som.settings.get_rlen(training_cell_count),
        "n_maps": model.som.settings.get_map_count(training_cell_count),
        "n_steps": model.som.n_steps,
        **get_provenance_fields(cohort),
    }
    directory.update_manifest(manifest)
    directory.discard_checkpoints()
    return dict(directory.manifest)


def _write_cells(cohort: Cohort, model: FlowSomModel, path: Path) -> MappingPass:
    tally = MappingPass(cohort, model)
    with write_atomically(path) as temporary_path, open_part_writer(temporary_path) as append_cells:
        tally.run(append_cells)
    return tally


def _subsample_cells(cohort: Cohort, max_cell_count: int | None, seed: int) -> Array:
    cohort.register_subsamples(plan := plan_training_cells(max_cell_count, seed))
    reserve_median_memory(cohort)
    return select_complete_cells(cohort, plan)
