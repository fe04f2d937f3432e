"""`conclave flowsom` and `conclave tune`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from conclave_gpu.cli.groups import add_option_group, drop_none_values
from conclave_gpu.cli.input_options import parse_input_options
from conclave_gpu.cli.options import Inputs, OutputDirectoryOption, Seed, make_option
from conclave_gpu.cli.remote_paths import parse_location
from conclave_gpu.cli.resources import add_worker_options
from conclave_gpu.core.errors import InputError

Algorithm = Annotated[str | None, make_option("batch|online", "online is R's rule. Default: batch.")]
Init = Annotated[str | None, make_option("pca|random|spread", "Initial codes. Default: pca; online, random.")]
Scale = Annotated[bool, Option("--scale", help="Z-score each marker first.")]
Plots = Annotated[str, make_option("png|pdf|svg|none", "Format of the plots.")]


def _parse_numbers(option: str, text: str, number_type: type, example: str) -> tuple[Any, ...]:
    try:
        return tuple(number_type(part) for part in re.split("[,xX×]", text))
    except ValueError:
        raise InputError(f"--{option} takes a value such as {example}; got {text!r}.") from None


def _parse_grid(text: str) -> tuple[Any, ...]:
    dimensions = _parse_numbers("grid", text, int, "10x10")
    return dimensions * 2 if len(dimensions) == 1 else dimensions


def _parse_weights(text: str) -> dict[str, float]:
    entries = (entry.rpartition("=") for entry in text.split(","))
    return {
        marker.strip(): _parse_numbers("importance", weight, float, "CD3=2,CD4=0.5")[0]
        for marker, _, weight in entries
    }


def parse_som_options(
    grid: Annotated[str | None, make_option("XxY", "Nodes along x and y. Default: 10x10.")] = None,
    rlen: Annotated[int | None, Option(help="Passes over the cells. Default: enough to be stable.")] = None,
    maps: Annotated[
        int | None,
        Option(help="Maps that share the passes and are merged. Default: up to 32; with --rlen, 1."),
    ] = None,
    algorithm: Algorithm = None,
    alpha: Annotated[str | None, make_option("START,END", "Learning rate. Default: 0.05,0.01.")] = None,
    radius: Annotated[str | None, make_option("START,END", "Neighbourhood. Default: by the grid.")] = None,
    mst: Annotated[
        int | None, Option(help="Stages; later ones follow the spanning tree. Default: 1.")
    ] = None,
    init: Init = None,
    distance: Annotated[
        str | None, make_option("NAME", "euclidean (default), manhattan, chebyshev or cosine.")
    ] = None,
) -> dict[str, Any]:
    """Return the fields of `SomSettings` that the user specified."""
    return drop_none_values(
        grid=grid and _parse_grid(grid),
        alpha=alpha and _parse_numbers("alpha", alpha, float, "0.05,0.01"),
        radius=radius and _parse_numbers("radius", radius, float, "6,0"),
        rlen=rlen,
        n_maps=maps,
        algorithm=algorithm,
        mst=mst,
        init=init,
        distance=distance,
    )


def parse_metacluster_options(
    metaclusters: Annotated[
        str | None, make_option("N|auto", "auto uses the elbow rule. Default: 10.")
    ] = None,
    metaclustering: Annotated[
        str | None, make_option("NAME", "consensus (default), correlation or ward.")
    ] = None,
    max_metaclusters: Annotated[int | None, Option(help="The maximum that auto tries. Default: 50.")] = None,
) -> dict[str, Any]:
    """Return the fields of `MetaclusterSettings` that the user specified."""
    values = drop_none_values(method=metaclustering, max_clusters=max_metaclusters)
    if metaclusters is not None and metaclusters.isdecimal():
        values["n_clusters"] = int(metaclusters)
    elif metaclusters is not None and metaclusters.lower() != "auto":
        raise InputError(f"--metaclusters takes a number or auto; got {metaclusters!r}.")
    elif metaclusters is not None or max_metaclusters is not None:
        values["n_clusters"] = None
    return values


@add_worker_options
@add_option_group("input_values", parse_input_options)
@add_option_group("metacluster_values", parse_metacluster_options)
@add_option_group("som_values", parse_som_options)
def flowsom(
    inputs: Inputs,
    output_directory: OutputDirectoryOption,
    backend: Any,
    input_values: dict[str, Any],
    som_values: dict[str, Any],
    metacluster_values: dict[str, Any],
    model: Annotated[
        Path | None,
        Option(parser=parse_location, metavar="DIR", help="Map to this previous result instead of training."),
    ] = None,
    scale: Scale = False,
    importance: Annotated[str | None, make_option("A=2,B=0.5", "Weights of markers. Default: 1.")] = None,
    train_cells: Annotated[
        int | None, Option(min=100, help="Train on about this many. Default: 2 million; with --rlen, all.")
    ] = None,
    plots: Plots = "png",
    seed: Seed = None,
) -> None:
    """Cluster cells with FlowSOM: nodes, metaclusters, tables per sample and plots."""
    from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings
    from conclave_gpu.algorithms.som.settings import SomSettings
    from conclave_gpu.core.input_settings import InputSettings
    from conclave_gpu.flowsom.job import FlowSomTrainingSettings, apply_flowsom_model, run_flowsom

    weights = None if importance is None else _parse_weights(importance)
    job_options = drop_none_values(scale=scale or None, importance=weights, cells=train_cells, seed=seed)
    if model is None:
        training = FlowSomTrainingSettings(
            SomSettings(**som_values), MetaclusterSettings(**metacluster_values), **job_options
        )
        summary = run_flowsom(
            backend, inputs, output_directory, InputSettings(**input_values), training, plots
        )
    elif training_options := [name for name in (*som_values, *job_options) if name != "seed"]:
        option = {"cells": "train-cells", "n_maps": "maps"}.get(training_options[0], training_options[0])
        raise InputError(f"--{option} is for training, and --model is already trained. Remove one option.")
    else:
        summary = apply_flowsom_model(
            backend, inputs, output_directory, input_values, model, metacluster_values, plots
        )
    typer.echo(
        "Mapped {n_mapped:,} of {n_cells:,} cells to {n_nodes} nodes and {n_metaclusters} metaclusters. "
        "Outliers: {n_outliers:,}. Nodes with two peaks: {n_mixed_nodes}.".format(**summary)
    )
    typer.echo(f"Results: {output_directory}")


@add_worker_options
@add_option_group("input_values", parse_input_options)
def tune(
    inputs: Inputs,
    output_directory: OutputDirectoryOption,
    backend: Any,
    input_values: dict[str, Any],
    grid: Annotated[
        list[str] | None, make_option("XxY", "Repeatable. Default: 10x10, 12x12, 14x14, 16x16.")
    ] = None,
    alpha: Annotated[
        list[str] | None, make_option("START,END", "Repeatable. Default: the paper's four.")
    ] = None,
    rlen: Annotated[
        str | None, make_option("1,5,...|paper", "Default: 1, 2, 5, ... by the number of cells.")
    ] = None,
    repeats: Annotated[int, Option(help="Resamples, each with its own seed.")] = 3,
    cells: Annotated[int, Option(min=100, help="Sweep about this many cells, at most.")] = 100_000,
    algorithm: Algorithm = None,
    init: Init = None,
    scale: Scale = False,
    plots: Plots = "png",
    seed: Seed = None,
) -> None:
    """Find the grid, learning rate and rlen at which FlowSOM's nodes are stable."""
    from conclave_gpu.algorithms.som.settings import SomSettings
    from conclave_gpu.algorithms.som.sweep import PAPER_RLENS, SweepSettings
    from conclave_gpu.core.input_settings import InputSettings
    from conclave_gpu.flowsom.tune import run_tune

    sweep_values = drop_none_values(
        grids=grid and [_parse_grid(text) for entry in grid for text in entry.split(",")],
        alphas=alpha and [_parse_numbers("alpha", text, float, "0.05,0.01") for text in alpha],
        rlens=PAPER_RLENS if rlen == "paper" else rlen and _parse_numbers("rlen", rlen, int, "1,5,10"),
    )
    settings = SweepSettings(
        **sweep_values, repeats=repeats, base=SomSettings(**drop_none_values(algorithm=algorithm, init=init))
    )
    summary = run_tune(
        backend,
        inputs,
        output_directory,
        InputSettings(**input_values),
        settings,
        scale=scale,
        max_cells=cells,
        seed=seed or 0,
        plot_format=plots,
    )
    recommendation = summary["recommended"]
    typer.echo("Recommended for conclave flowsom: {options}".format(**recommendation))
    typer.echo("AMJI between resamples: {amji:.2f}. Average distance: {ad:.4g}.".format(**recommendation))
    total_rlen = 16 * recommendation["rlen"]
    typer.echo(f"That trains one map. Merging 16 is slower but more stable: --maps 16 --rlen {total_rlen}")
    typer.echo(f"Results: {output_directory}")


COMMANDS = (flowsom, tune)
