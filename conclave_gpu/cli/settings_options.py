"""The options that define the settings of a consensus run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from conclave_gpu.cli.groups import add_option_group, drop_none_values
from conclave_gpu.cli.options import Seed, make_option
from conclave_gpu.core.settings_layers import parse_assignment, read_settings_file


def parse_common_options(
    sample_size: Annotated[int | None, make_option("N", "Cells to cluster. Default: 20000.")] = None,
    preset: Annotated[str | None, make_option("default|paper", "paper is the published pipeline.")] = None,
    config: Annotated[Path | None, make_option("FILE", "A YAML settings file. Options override it.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="NAME=VALUE", help="Any setting, such as phenograph.n_neighbors=30. Repeatable."
        ),
    ] = None,
    seed: Seed = None,
) -> list[dict[str, Any]]:
    """Return layers for `Settings.build`, lowest precedence first, from options shared with `benchmark`."""
    from conclave_gpu.consensus.settings import Settings

    return [
        read_settings_file(config) if config else {},
        *(parse_assignment(text, Settings, "parameters") for text in assignments or ()),
        drop_none_values(sample_size=sample_size, preset=preset, seed=seed),
    ]


@add_option_group("layers", parse_common_options)
def parse_settings_options(
    layers: list[dict[str, Any]],
    methods: Annotated[
        str | None,
        Option(
            metavar="A,B,C",
            help="Methods that vote, by name or import path. Default: phenograph,kmeans,flowsom.",
        ),
    ] = None,
    min_votes: Annotated[
        int | None, make_option("N", "Methods that must agree on a cell. Default: 2.")
    ] = None,
    normalize: Annotated[
        str | None, make_option("NAME", "Such as zscore, minmax, log or none. Default: aligned.")
    ] = None,
    sampling: Annotated[str | None, make_option("NAME", "Such as random or none. Default: balanced.")] = None,
    reduce: Annotated[
        str | None, make_option("NAME", "Before clustering, such as pca or umap. Default: none.")
    ] = None,
    classify: Annotated[
        str | None, make_option("NAME", "Such as neighbours, forest or svm. Default: network.")
    ] = None,
) -> list[dict[str, Any]]:
    """Return layers for `Settings.build`, lowest precedence first."""
    stage_methods = drop_none_values(normalize=normalize, sampling=sampling, reduce=reduce, classify=classify)
    return [*layers, stage_methods | drop_none_values(methods=methods, min_votes=min_votes)]
