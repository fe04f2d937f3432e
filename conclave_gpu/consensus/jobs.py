"""The jobs of the consensus commands (`cluster`, `label`, `run`, ...), from files to run directories."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from conclave_gpu.annotation.signatures import read_signatures, resolve_signature_path
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus import levels, phases, subruns
from conclave_gpu.consensus.annotations import (
    annotate_automatically,
    annotate_from_matches,
    annotate_from_signatures,
    import_annotations,
    read_cluster_names,
)
from conclave_gpu.consensus.clustering import validate_method_settings
from conclave_gpu.consensus.known_labels import match_label_column
from conclave_gpu.consensus.phases import InputPaths
from conclave_gpu.consensus.report.pages import refresh_annotation_page, refresh_pages
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.consensus.storage.serialization import load_model
from conclave_gpu.core.errors import InputError
from conclave_gpu.io.remote import format_manifest_path
from conclave_gpu.streaming.cohort import Cohort


def cluster_cells(
    inputs: InputPaths,
    output_directory: Path,
    settings: Settings,
    backend: Backend,
    write_reports: bool = True,
) -> RunDirectory:
    """Run phase 1: cluster `inputs` and write blank annotation tables."""
    validate_method_settings(settings)
    with RunDirectory(output_directory).lock():
        run = phases.run_clustering_phase(*phases.prepare_run(inputs, output_directory, settings, backend))
        return _finish_run(refresh_pages(run, write_reports), stage="clustering")


def annotate_clusters(
    run_directory: Path,
    create_backend: Callable[[], Backend],
    signatures: str | Path | None = None,
    column: str | None = None,
    relocated_inputs: InputPaths = (),
    write_reports: bool = True,
) -> RunDirectory:
    """Name the clusters without a manual name from `signatures`, an input `column`, or their markers."""
    with _open_locked_run(run_directory) as run:
        if signatures and column:
            raise InputError(
                f"Pass --signatures or --from-column, not both; got {signatures} and {column!r}."
            )
        if signatures:
            annotate_from_signatures(run, resolve_signature_path(signatures), create_backend())
        elif column:
            matches = match_label_column(run, column, create_backend(), relocated_inputs)
            annotate_from_matches(run, matches, "column", f"the column {column!r}")
        else:
            annotate_automatically(run, overwrite=True)
        refresh_annotation_page(run, write_reports)
        return run


def label_cells(
    run_directory: Path,
    backend: Backend,
    relocated_inputs: InputPaths = (),
    annotations_path: Path | None = None,
    write_reports: bool = True,
) -> RunDirectory:
    """Run phase 2: label every cell from the names in the annotation tables and `annotations_path`."""
    with _open_locked_run(run_directory) as run:
        if annotations_path:
            run.protect_inputs([annotations_path])
            import_annotations(run, annotations_path)
        read_cluster_names(run)  # reports invalid names before a large input is read
        return _label_all_levels(run, run.reopen_cohort(backend, relocated_inputs), write_reports)


def run_pipeline(
    inputs: InputPaths,
    output_directory: Path,
    settings: Settings,
    backend: Backend,
    signatures: str | Path | None = None,
    write_reports: bool = True,
    **manifest_fields: Any,
) -> RunDirectory:
    """Run both phases, with automatic names for the clusters that have no manual name."""
    validate_method_settings(settings)
    signatures_path = resolve_signature_path(signatures) if signatures else None
    with RunDirectory(output_directory).lock():
        prepared = phases.prepare_run(inputs, output_directory, settings, backend, **manifest_fields)
        if signatures_path:  # reports an invalid table before clustering
            prepared.run.protect_inputs([signatures_path])
            read_signatures(signatures_path, prepared.cohort.source.markers)
        run = phases.run_clustering_phase(*prepared)
        if signatures_path:
            annotate_from_signatures(run, signatures_path, backend)
        else:
            annotate_automatically(run)
        return _label_all_levels(run, prepared.cohort, write_reports)


def subcluster_type(
    run_directory: Path,
    cell_type: str,
    settings_overrides: Sequence[Mapping[str, Any]],
    backend: Backend,
    signatures: str | Path | None = None,
    relocated_inputs: InputPaths = (),
    write_reports: bool = True,
) -> RunDirectory:
    """Run the consensus within `cell_type`, with the run's settings and `settings_overrides`."""
    with _open_locked_run(run_directory) as run:
        _require_top_level_clustering(run)
        cell_type = subruns.resolve_type_name(run, cell_type)
        settings = subruns.build_subrun_settings(run, settings_overrides)
        run.reopen_inputs(relocated_inputs=relocated_inputs)
        run.record_state(run.manifest["state"])
        subrun_directory = subruns.get_subrun_directory(run, cell_type)
        return run_pipeline(
            run.manifest["inputs"],
            subrun_directory,
            settings,
            backend,
            signatures,
            write_reports,
            within=cell_type,
        )


def merge_types(
    run_directory: Path,
    table_path: Path,
    backend: Backend,
    relocated_inputs: InputPaths = (),
    write_reports: bool = True,
) -> RunDirectory:
    """Rename, merge and group types per `table_path`, and vote again. Annotation tables are unchanged."""
    with _open_locked_run(run_directory) as run:
        _require_top_level_clustering(run)
        run.protect_inputs([table_path])
        hierarchy = run.hierarchy.apply_merge_table(table_path, subruns.list_annotated_names(run))
        cohort = run.reopen_cohort(backend, relocated_inputs)
        subruns.propagate_renames(run, hierarchy)
        run.record_state(run.manifest["state"], hierarchy=asdict(hierarchy))
        return _label_all_levels(run, cohort, write_reports)


def write_run_reports(run_directory: Path) -> RunDirectory:
    """Write the HTML reports that the run's state allows, without reading its input."""
    with _open_locked_run(run_directory) as run:
        if not run.has_clusters:
            run.require_labels()
        return refresh_pages(run, enabled=True)


def apply_model(
    run_directory: Path,
    inputs: InputPaths,
    output_directory: Path,
    backend: Backend,
    write_reports: bool = True,
    input_overrides: Mapping[str, Any] | None = None,
) -> RunDirectory:
    """Label new samples with a finished run's models; `input_overrides` changes its input settings."""
    trained_run = RunDirectory.open(run_directory)
    trained_run.require_labels()
    if format_manifest_path(output_directory.resolve()) == format_manifest_path(run_directory.resolve()):
        raise InputError(f"--out {output_directory} contains the trained run. Set --out to a new directory.")

    def apply_stored_model(
        model_directory: Path, target_directory: Path, **manifest_fields: Any
    ) -> RunDirectory:
        model = load_model(model_directory)
        input_settings = model.settings.input.adapt_to_new_files(input_overrides or {})
        settings = replace(model.settings, input=input_settings)
        prepared = phases.prepare_run(
            inputs, target_directory, settings, backend, is_training=False, **manifest_fields
        )
        return refresh_pages(phases.label_with_model(model, *prepared), write_reports)

    with RunDirectory(output_directory).lock():
        run = apply_stored_model(
            run_directory / "model",
            output_directory,
            model_from=format_manifest_path(run_directory),
            hierarchy=asdict(trained_run.hierarchy),
        )
        labeled_subruns = [
            apply_stored_model(
                run_directory / "model" / "subtypes" / name,
                output_directory / "subclusters" / name,
                within=cell_type,
            )
            for cell_type, subrun_name in trained_run.manifest.get("subtypes", {}).items()
            if run.manifest["summary"]["types"][cell_type] and (name := Path(subrun_name).name)
        ]
        levels.write_levels(
            run, labeled_subruns, subclustered_types=list(trained_run.manifest.get("subtypes", ()))
        )
        for subrun in labeled_subruns:
            _finish_run(subrun)
        return _finish_run(run)


@contextmanager
def _open_locked_run(run_directory: Path) -> Iterator[RunDirectory]:
    """Lock and open an existing run. A subrun locks its parent, whose files it also changes."""
    run = RunDirectory.open(run_directory)
    with (run.parent or run).lock():
        yield RunDirectory.open(run_directory)


def _finish_run(run: RunDirectory, stage: str = "") -> RunDirectory:
    run.discard_checkpoints(stage)
    return run


def _require_top_level_clustering(run: RunDirectory) -> None:
    run.require_labels()
    if run.parent or not run.has_clusters:
        raise InputError(f"{run.path} derives its types from another run. Pass that run's directory instead.")


def _label_all_levels(run: RunDirectory, cohort: Cohort, write_reports: bool) -> RunDirectory:
    """Run phase 2 on `run`, then update the subruns and level columns that depend on it."""
    phases.run_labeling_phase(run, cohort)
    top_level_run = run.parent or run
    labeled_subruns = subruns.list_current_subruns(top_level_run)
    for subrun in labeled_subruns:
        if top_level_run is run or not subrun.is_labeled:
            phases.run_labeling_phase(
                subrun, subrun.reopen_cohort(cohort.backend, top_level_run.manifest["inputs"])
            )
            _finish_run(refresh_pages(subrun, write_reports))
    levels.write_levels(
        top_level_run,
        labeled_subruns,
        subclustered_types=[subrun.manifest["within"] for subrun in labeled_subruns],
    )
    return _finish_run(refresh_pages(run, write_reports))
