"""The commands that inspect input tables and export results."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from conclave_gpu.cli.groups import add_option_group
from conclave_gpu.cli.input_options import parse_input_options
from conclave_gpu.cli.options import Inputs, RunDirectoryArgument
from conclave_gpu.cli.remote_paths import parse_location
from conclave_gpu.core.input_settings import InputSettings


@add_option_group("input_overrides", parse_input_options)
def inspect(
    inputs: Inputs,
    input_overrides: dict[str, Any],
    as_json: Annotated[bool, typer.Option("--json", help="Print machine-readable JSON.")] = False,
) -> None:
    """Show the cells, markers and samples found in files, and what was excluded and why."""
    from conclave_gpu.io.file_source import open_files
    from conclave_gpu.io.inspection import format_source_summary, summarize_source

    summary = summarize_source(open_files(inputs, InputSettings(**input_overrides), detect_raw_tables=True))
    typer.echo(json.dumps(summary, indent=2) if as_json else format_source_summary(summary))


def export(
    run_directory: RunDirectoryArgument,
    output_path: Annotated[
        Path,
        typer.Option(
            "--out",
            parser=parse_location,
            metavar="PATH",
            help="A new file; for FCS from several inputs, a new directory.",
        ),
    ],
    file_format: Annotated[
        str | None, typer.Option("--format", metavar="csv|h5ad|fcs|counts", help="Default: by the suffix.")
    ] = None,
    relocated_inputs: Annotated[
        list[str] | None,
        typer.Option("--input", help="New location of the input, if it has moved. Repeatable."),
    ] = None,
    level: Annotated[str, typer.Option(help="The column to count, such as cell_subtype.")] = "cell_type",
) -> None:
    """Write a run's labels with the input's columns, or as counts per sample."""
    from conclave_gpu.export.job import export_run

    for path in export_run(run_directory, output_path, file_format, relocated_inputs or (), level=level):
        typer.echo(f"Wrote {path}")


COMMANDS = (inspect, export)
