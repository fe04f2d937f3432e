"""The commands of consensus phenotyping."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from conclave_gpu.cli.groups import add_option_group, drop_none_values
from conclave_gpu.cli.input_options import parse_input_options
from conclave_gpu.cli.options import Device, Inputs, OutputDirectoryOption, RunDirectoryArgument, Threads
from conclave_gpu.cli.resources import add_limit_options, add_worker_options
from conclave_gpu.cli.settings_options import parse_settings_options
from conclave_gpu.cli.summaries import (
    print_annotation_summary,
    print_cluster_summary,
    print_label_summary,
    print_report_paths,
)


def _create_backend(device: Device = "auto", threads: Threads = None) -> Any:
    from conclave_gpu.backends import select_backend

    return select_backend(device, threads)


def _build_settings(settings_layers: list[dict[str, Any]], input_overrides: dict[str, Any]) -> Any:
    from conclave_gpu.consensus.settings import Settings

    return Settings.build(*settings_layers, {"input": input_overrides})


add_backend_options = add_option_group("backend", _create_backend)
_add_settings_options = add_option_group(
    "settings",
    add_option_group("settings_layers", parse_settings_options)(
        add_option_group("input_overrides", parse_input_options)(_build_settings)
    ),
)

NoReportOption = Annotated[
    bool, Option("--no-report", help="Skip the HTML reports; 'conclave report' writes them later.")
]
SignaturesOption = Annotated[
    str | None,
    Option(
        metavar="FILE|starter", help="Name clusters from a table of types by markers, or the starter table."
    ),
]
ColumnOverrideOption = Annotated[
    str | None, Option(metavar="COLUMN", help="Default: as in the run; '' for none.")
]
RelocatedInputsOption = Annotated[
    list[str] | None,
    Option("--input", metavar="INPUT", help="New location of the run's input, if it has moved. Repeatable."),
]


@add_worker_options
@_add_settings_options
def run(
    inputs: Inputs,
    output_directory: OutputDirectoryOption,
    settings: Any,
    backend: Any,
    signatures: SignaturesOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Cluster, name the clusters by their markers or by signatures, and label every cell."""
    from conclave_gpu.consensus import jobs

    labeled_run = jobs.run_pipeline(
        inputs, output_directory, settings, backend, signatures, write_reports=not no_report
    )
    print_label_summary(labeled_run)


@add_limit_options
@_add_settings_options
def cluster(
    inputs: Inputs,
    output_directory: OutputDirectoryOption,
    settings: Any,
    backend: Any,
    no_report: NoReportOption = False,
) -> None:
    """Phase 1: cluster with each method, and write the annotation page and annotation tables."""
    from conclave_gpu.consensus import jobs

    print_cluster_summary(
        jobs.cluster_cells(inputs, output_directory, settings, backend, write_reports=not no_report)
    )


def annotate(
    run_directory: RunDirectoryArgument,
    signatures: SignaturesOption = None,
    from_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Name clusters from a partly labelled column of the input.")
    ] = None,
    relocated_inputs: RelocatedInputsOption = None,
    no_report: NoReportOption = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Name the clusters that have no manual name: by signatures, by a column, or else by their markers."""
    from conclave_gpu.consensus import jobs

    create_backend = partial(_create_backend, device, threads)
    annotated_run = jobs.annotate_clusters(
        run_directory,
        create_backend,
        signatures,
        from_column,
        relocated_inputs or (),
        write_reports=not no_report,
    )
    print_annotation_summary(annotated_run)


@add_worker_options
def label(
    run_directory: RunDirectoryArgument,
    backend: Any,
    annotations: Annotated[
        Path | None, Option(metavar="FILE", help="Names downloaded from the run's annotate.html.")
    ] = None,
    relocated_inputs: RelocatedInputsOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Phase 2: label every cell from the clusters' names."""
    from conclave_gpu.consensus import jobs

    labeled_run = jobs.label_cells(
        run_directory, backend, relocated_inputs or (), annotations, write_reports=not no_report
    )
    print_label_summary(labeled_run)


@add_worker_options
@add_option_group("settings_layers", parse_settings_options)
@add_option_group("input_overrides", parse_input_options)
def subcluster(
    run_directory: RunDirectoryArgument,
    cell_type: Annotated[str, Option("--type", metavar="NAME", help="The type to subcluster.")],
    settings_layers: list[dict[str, Any]],
    input_overrides: dict[str, Any],
    backend: Any,
    signatures: SignaturesOption = None,
    relocated_inputs: RelocatedInputsOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Run the consensus within one type, on the selected markers, and add the result as cell_subtype."""
    from conclave_gpu.consensus import jobs

    settings_overrides = [*settings_layers, {"input": input_overrides}]
    subrun = jobs.subcluster_type(
        run_directory,
        cell_type,
        settings_overrides,
        backend,
        signatures,
        relocated_inputs or (),
        write_reports=not no_report,
    )
    print_label_summary(subrun)


@add_worker_options
def merge(
    run_directory: RunDirectoryArgument,
    table: Annotated[
        Path,
        Option(
            metavar="FILE", help="Columns: cell_type, and any of new_name, broad, intermediate, detailed."
        ),
    ],
    backend: Any,
    relocated_inputs: RelocatedInputsOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Rename, merge and group a run's types according to a table."""
    from conclave_gpu.consensus import jobs

    print_label_summary(
        jobs.merge_types(run_directory, table, backend, relocated_inputs or (), write_reports=not no_report)
    )


def _parse_input_overrides(
    sample_sheet: Annotated[
        str | None, Option(metavar="FILE", help="A sample sheet for the new samples.")
    ] = None,
    sample_column: ColumnOverrideOption = None,
    x_column: ColumnOverrideOption = None,
    y_column: ColumnOverrideOption = None,
    id_column: ColumnOverrideOption = None,
) -> dict[str, Any]:
    return drop_none_values(**locals())


@add_worker_options
@add_option_group("input_overrides", _parse_input_overrides)
def apply(
    run_directory: RunDirectoryArgument,
    inputs: Inputs,
    output_directory: OutputDirectoryOption,
    input_overrides: dict[str, Any],
    backend: Any,
    no_report: NoReportOption = False,
) -> None:
    """Label new samples with a finished run's model."""
    from conclave_gpu.consensus import jobs

    labeled_run = jobs.apply_model(
        run_directory, inputs, output_directory, backend, not no_report, input_overrides
    )
    print_label_summary(labeled_run)


def report(run_directory: RunDirectoryArgument) -> None:
    """Write a run's HTML reports, annotate.html and report.html. The input is not needed."""
    from conclave_gpu.consensus import jobs

    print_report_paths(jobs.write_run_reports(run_directory))


def signatures() -> None:
    """Print the model-written starter signatures as CSV, for editing."""
    from conclave_gpu.annotation.signatures import STARTER_SIGNATURES_PATH

    echo(STARTER_SIGNATURES_PATH.read_text(encoding="utf-8"), nl=False)


@add_limit_options
def demo(output_directory: OutputDirectoryOption, backend: Any, no_report: NoReportOption = False) -> None:
    """Simulate a tissue cohort and run the complete pipeline on it."""
    from conclave_gpu.evaluation.demo import run_demo

    print_label_summary(run_demo(output_directory, backend, write_reports=not no_report))


COMMANDS = (run, cluster, annotate, label, subcluster, merge, apply, report, signatures, demo)
