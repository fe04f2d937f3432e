"""The commands `features` and `associate`: spatial features, and their association with an outcome."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from conclave_gpu.cli.groups import drop_none_values
from conclave_gpu.cli.options import OutputDirectoryOption, Seed, Threads
from conclave_gpu.cli.remote_paths import parse_location

Config = Annotated[
    Path | None,
    Option(
        "--config",
        "--settings",
        parser=parse_location,
        metavar="FILE",
        help="The YAML settings file of roles and values.",
    ),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting. Repeatable.")
]


def _make_column_option(help_text: str, *flags: str) -> Any:
    return Option(*flags, metavar="NAME", help=f"{help_text}; '' for none. Default: detected.")


def features(
    cells: Annotated[list[str], Argument(metavar="CELLS...", help="A run directory, or labelled tables.")],
    output_directory: OutputDirectoryOption,
    type_column: Annotated[
        str | None,
        Option(metavar="A[,B,...]", help="Cell types; several columns are a hierarchy. Default: detected."),
    ] = None,
    hierarchy: Annotated[
        Path | None,
        Option(parser=parse_location, metavar="FILE", help="A table with a column for each level."),
    ] = None,
    field_column: Annotated[
        str | None, _make_column_option("Each cell's image", "--field-column", "--fov-column")
    ] = None,
    sample_column: Annotated[
        str | None, _make_column_option("Each cell's sample, of one or more fields")
    ] = None,
    patient_column: Annotated[str | None, _make_column_option("Each cell's patient")] = None,
    timepoint_column: Annotated[str | None, _make_column_option("Each cell's timepoint")] = None,
    compartment_column: Annotated[str | None, _make_column_option("Each cell's region of tissue")] = None,
    area_column: Annotated[str | None, _make_column_option("Each cell's size")] = None,
    x_column: Annotated[str | None, Option(metavar="NAME", help="Each cell's x. Default: detected.")] = None,
    y_column: Annotated[str | None, Option(metavar="NAME", help="Each cell's y. Default: detected.")] = None,
    id_column: Annotated[str | None, _make_column_option("Each cell's label in the mask")] = None,
    markers: Annotated[
        str | None, Option(metavar="A,B,...", help="Functional markers. Default: all detected.")
    ] = None,
    metadata: Annotated[
        Path | None,
        Option(parser=parse_location, metavar="FILE", help="Each fov's sample, patient and timepoint."),
    ] = None,
    images: Annotated[
        Path | None, Option(parser=parse_location, metavar="DIR", help="For compartments, fibres and matrix.")
    ] = None,
    masks: Annotated[
        Path | None, Option(parser=parse_location, metavar="DIR", help="Cell masks, for compartments.")
    ] = None,
    subfolder: Annotated[
        str | None, Option(metavar="NAME", help="The subdirectory of each field's channels.")
    ] = None,
    relocated_inputs: Annotated[
        list[str] | None, Option("--input", help="The location of a run's input, if it has moved.")
    ] = None,
    config: Config = None,
    preset: Annotated[
        str, Option(metavar="protocol|spacecat", help="The protocol's defaults, or SpaceCat's.")
    ] = "protocol",
    assignments: Assignments = None,
    vary: Annotated[
        str | None, Option(metavar="NAME=A,B,...", help="Repeat the run over one setting's values.")
    ] = None,
    seed: Seed = None,
    threads: Threads = None,
) -> None:
    """Compute spatial features of each field from labelled cells."""
    import json

    from conclave_gpu.spatial.columns import ColumnChoices
    from conclave_gpu.spatial.features.job import AuxiliaryInputs, compute_features
    from conclave_gpu.spatial.features.robustness import SettingSweep
    from conclave_gpu.spatial.settings import build_spatial_settings

    named_settings = drop_none_values(**{"seed": seed, "channels.functional": markers})
    all_assignments = [
        *(assignments or ()),
        *(f"{name}={json.dumps(value)}" for name, value in named_settings.items()),
    ]
    type_columns = tuple(name.strip() for name in (type_column or "").split(",") if name.strip())
    role_columns = (
        field_column,
        sample_column,
        patient_column,
        timepoint_column,
        compartment_column,
        area_column,
    )
    summary = compute_features(
        cells,
        output_directory,
        build_spatial_settings(config, preset, all_assignments),
        ColumnChoices(type_columns, *role_columns, x_column, y_column, id_column),
        AuxiliaryInputs(hierarchy, metadata, images, masks, subfolder, relocated_inputs or ()),
        SettingSweep.parse(vary) if vary else None,
        threads,
    )
    line_templates = (
        "{n_cells:,} cells in {n_fields:,} fields gave {n_features:,} features; {n_kept:,} pass the filters.",
        "Area is {area}. Cells of unknown type: {unknown_share:.1%}. Fields with few cells: {n_few_cells:,}.",
    )
    typer.echo("\n".join(line_templates).format(**summary))
    typer.echo(f"Next: conclave associate {output_directory} --outcomes FILE")


def associate(
    features_directory: Annotated[
        Path, Argument(parser=parse_location, metavar="DIR", help="A directory from 'conclave features'.")
    ],
    outcomes: Annotated[
        Path, Option(parser=parse_location, metavar="FILE", help="A row per patient, sample or field.")
    ],
    outcome: Annotated[
        str | None,
        Option(
            "--outcome",
            "--outcome-column",
            metavar="NAME",
            help="Default: the only column with few distinct values.",
        ),
    ] = None,
    positive: Annotated[
        str | None, Option(metavar="VALUE", help="The outcome to predict. Default: yes, 1 or true.")
    ] = None,
    patient_column: Annotated[str | None, _make_column_option("Each row's patient")] = None,
    sample_column: Annotated[str | None, _make_column_option("Each row's sample")] = None,
    field_column: Annotated[
        str | None, _make_column_option("Each row's image", "--field-column", "--fov-column")
    ] = None,
    timepoint_column: Annotated[str | None, _make_column_option("Each row's timepoint")] = None,
    timepoints: Annotated[
        str | None, Option(metavar="A,B,...", help="Timepoints to compare, earliest first.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        Option(
            "--out",
            parser=parse_location,
            metavar="DIR",
            help="Directory or URL for the results. Default: DIR.",
        ),
    ] = None,
    config: Config = None,
    assignments: Assignments = None,
    seed: Seed = None,
    threads: Threads = None,
) -> None:
    """Find the features associated with an outcome, and test how well they predict it."""
    from conclave_gpu.spatial.outcomes import job
    from conclave_gpu.spatial.outcomes.report import format_conclusions
    from conclave_gpu.spatial.settings import read_outcome_overrides

    seed_assignments = [] if seed is None else [f"seed={seed}"]
    summary = job.associate_outcome(
        features_directory,
        outcomes,
        output_directory,
        outcome=outcome,
        positive=positive,
        columns={
            "fov": field_column,
            "sample": sample_column,
            "patient": patient_column,
            "timepoint": timepoint_column,
        },
        timepoints=[name for name in (timepoints or "").split(",") if name.strip()],
        settings=read_outcome_overrides(config, [*(assignments or ()), *seed_assignments]),
        threads=threads,
    )
    template = (
        "{outcome} is {labels[0]!r} in {n_patients[0]:,} patients and {labels[1]!r} in {n_patients[1]:,}."
    )
    typer.echo(template.format(**summary))
    typer.echo(
        f"{format_conclusions(summary)}\nReport: {(output_directory or features_directory) / 'report.html'}"
    )


COMMANDS = (features, associate)
