"""The commands that simulate cells and compare pipelines."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from conclave_gpu.cli.groups import add_option_group, drop_none_values
from conclave_gpu.cli.input_options import parse_input_options
from conclave_gpu.cli.options import Device, OutputDirectoryOption, Seed, Threads, make_option
from conclave_gpu.cli.remote_paths import parse_location
from conclave_gpu.cli.settings_options import parse_common_options
from conclave_gpu.core.errors import InputError

_MAX_PRINTED_RANK = 10


def simulate(
    dataset_name: Annotated[
        str, Argument(metavar="dummy6|dummy25|tissue", help="The paper's data sets, or a tissue cohort.")
    ],
    output_path: Annotated[
        Path, Option("--out", parser=parse_location, metavar="FILE", help="A new .parquet or .csv file.")
    ],
    cells: Annotated[int, make_option("N", "Total number of cells.")] = 50_000,
    overlap: Annotated[
        float | None, make_option("F", "Overlap area of a marker's two Gaussians. Default: 0.1.")
    ] = None,
    noise: Annotated[float, make_option("F", "Added noise, in standard deviations of each marker.")] = 0,
    seed: Seed = None,
) -> None:
    """Write simulated cells, with their true type in the column cell_type."""
    from conclave_gpu.evaluation.simulation import write_simulated_table

    table = write_simulated_table(output_path, dataset_name, cells, overlap, noise, seed or 0)
    echo(f"Wrote {len(table):,} cells to {output_path}.")


def _make_list_option(help_text: str) -> Any:
    return make_option("A,B,...", help_text)


def _parse_choices(
    normalize: Annotated[str | None, _make_list_option("Normalizations to compare.")] = None,
    sampling: Annotated[str | None, _make_list_option("Samplings to compare.")] = None,
    reduce: Annotated[str | None, _make_list_option("Reductions to compare.")] = None,
    voters: Annotated[
        str | None, _make_list_option("Methods, or consensuses such as phenograph+kmeans+flowsom.")
    ] = None,
    classify: Annotated[str | None, _make_list_option("Classifiers to compare.")] = None,
) -> dict[str, list[str]]:
    options = drop_none_values(
        normalize=normalize, sampling=sampling, reduce=reduce, voters=voters, classify=classify
    )
    return {step: [name.strip() for name in text.split(",")] for step, text in options.items()}


def _parse_levels(option: str, text: str | None) -> list[float]:
    try:
        return [] if text is None else [float(level) for level in text.split(",")]
    except ValueError:
        raise InputError(
            f"{option} must be comma-separated numbers such as 0,0.1,0.25; got {text!r}."
        ) from None


@add_option_group("input_overrides", parse_input_options)
@add_option_group("settings_layers", parse_common_options)
@add_option_group("choices", _parse_choices)
def benchmark(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Cell tables; or dummy6 or dummy25.")],
    choices: dict[str, list[str]],
    settings_layers: list[dict[str, Any]],
    input_overrides: dict[str, Any],
    output_directory: OutputDirectoryOption = Path("conclave_study"),
    truth: Annotated[str | None, Option(metavar="COLUMN", help="Each cell's true type.")] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="TYPE", help="A value of --truth that means unlabelled. Repeatable.")
    ] = None,
    full: Annotated[
        bool,
        Option("--full", help="Vary each step that has no list. Default if no step has one: 600 pipelines."),
    ] = False,
    noise: Annotated[str | None, make_option("F,F,...", "Levels of added noise. Default: 0.")] = None,
    overlap: Annotated[
        str | None, make_option("F,F,...", "Overlap levels of a simulated data set. Default: 0.1.")
    ] = None,
    cells: Annotated[
        int | None, make_option("N", "Cell count of a simulated data set. Default: 50000.")
    ] = None,
    repeats: Annotated[
        int, make_option("N", "Seeds per pipeline. Each generates a new simulated data set.", min=1)
    ] = 1,
    scored_cells: Annotated[
        int, make_option("N", "Approximate maximum number of cells to score.", min=100)
    ] = 100_000,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Compare pipelines against known cell types. Run it again to resume or extend it."""
    from conclave_gpu.backends import select_backend
    from conclave_gpu.consensus.settings import Settings
    from conclave_gpu.evaluation.datasets import open_study_dataset
    from conclave_gpu.evaluation.grid import PipelineGrid
    from conclave_gpu.evaluation.study import MethodStudy

    noise_levels = _parse_levels("--noise", noise) or [0.0]
    overlap_levels = _parse_levels("--overlap", overlap)
    base_settings = Settings.build(*settings_layers, {"input": input_overrides})
    grid = PipelineGrid.build(base_settings, choices, full or not choices)
    backend = select_backend(device, threads)
    dataset = open_study_dataset(
        backend, inputs, grid.base_settings.input, truth, ignore or (), cells, overlap_levels
    )
    ranking = MethodStudy(dataset, grid, noise_levels, repeats, scored_cells).run(output_directory)["ranking"]
    varying_columns = [name for name in ranking if ranking[name].dropna().nunique() > 1 or name == "mcc"]
    top_rows = ranking[ranking["rank"] <= _MAX_PRINTED_RANK].head(5 * _MAX_PRINTED_RANK)
    printed_columns = list(dict.fromkeys([*varying_columns, "clusters"]))
    echo(top_rows[printed_columns].round(3).to_string(index=False))
    echo(f"The tables and plots are in {output_directory}.")


COMMANDS = (simulate, benchmark)
