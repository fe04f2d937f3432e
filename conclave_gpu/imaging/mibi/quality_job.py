"""`conclave mibi qc`: each channel's measures in each field, and their slide and position effects."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import casefold_name, make_natural_sort_key
from conclave_gpu.imaging.fields import ImageField, iter_fields_with_progress, resolve_common_channels
from conclave_gpu.imaging.mibi import plots
from conclave_gpu.imaging.mibi.corrections import open_step_directory
from conclave_gpu.imaging.mibi.quality import (
    DEFAULT_IGNORED_CHANNELS,
    METRIC_TITLES,
    compute_position_effects,
    compute_slide_effects,
    measure_channel,
    parse_core_position,
)
from conclave_gpu.imaging.mibi.toffy import parse_finite_numbers
from conclave_gpu.io.small_tables import read_small_table, write_csv
from conclave_gpu.plotting.files import save_plots


class ChannelMeasures(NamedTuple):
    fovs: list[str]
    channels: list[str]
    values: np.ndarray  # (measures, fields, channels)


def measure_fields(fields: Sequence[ImageField], threads: ThreadPool) -> ChannelMeasures:
    channels = resolve_common_channels(fields)
    values = [
        threads.map(partial(measure_channel, field), channels)
        for field in iter_fields_with_progress("Measuring", fields)
    ]
    return ChannelMeasures([field.name for field in fields], channels, np.array(values).transpose(2, 0, 1))


def read_measures(directory: Path) -> ChannelMeasures | None:
    """Read toffy's `<fov>_<measure>_stats.csv` files in `directory`; return None if there are none."""
    values_by_key: dict[tuple[str, str, str], float] = {}
    for key, title in METRIC_TITLES.items():
        for path in sorted(directory.glob(f"[!.]*_{key}_stats.csv")):
            table = read_small_table(path, ("fov", "channel", title))
            rows = zip(
                table["fov"], table["channel"], parse_finite_numbers(table[title], path, title), strict=True
            )
            values_by_key |= {(key, fov, channel): value for fov, channel, value in rows}
    fovs = sorted({fov for _, fov, _ in values_by_key}, key=make_natural_sort_key)
    channels = sorted({channel for _, _, channel in values_by_key}, key=make_natural_sort_key)
    try:
        values = [
            [[values_by_key[key, fov, channel] for channel in channels] for fov in fovs]
            for key in METRIC_TITLES
        ]
    except KeyError as error:
        key, fov, channel = error.args[0]
        raise InputError(
            f"{directory} has no {key} of {channel} in {fov}. Add it, or pass the images."
        ) from None
    return ChannelMeasures(fovs, channels, np.array(values)) if values_by_key else None


def run_quality_control(
    source: Path,
    open_fields: Callable[[], Sequence[ImageField]],
    output_directory: Path,
    threads: ThreadPool,
    controls: Sequence[str] = (),
    ignored: Sequence[str] = DEFAULT_IGNORED_CHANNELS,
) -> None:
    """Write the quality tables and plots for the images, or toffy's tables, in `source`.

    A field is a control of the first tissue in `controls` that its name contains.
    """
    stored_measures = read_measures(source) if source.is_dir() else None
    fields = [] if stored_measures else open_fields()
    fovs = stored_measures.fovs if stored_measures else [field.name for field in fields]
    tissues = [
        next((name for name in controls if casefold_name(name) in casefold_name(fov)), "") for fov in fovs
    ]
    if unmatched_controls := [name for name in controls if tissues.count(name) < 2]:
        raise InputError(
            f"--controls needs two or more fields with {unmatched_controls[0]!r} in their names; "
            f"got {tissues.count(unmatched_controls[0])}."
        )
    if invalid_names := [fov for fov in fovs if Path(fov).name != fov]:
        raise InputError(f"The field name {invalid_names[0]!r} cannot be part of a file name. Rename it.")
    output_files = [f"{fov}_{key}_stats.csv" for fov in fovs for key in METRIC_TITLES]
    output_files += [f"{effect}_effects.csv" for effect in ("slide", "position")]
    output_files += [
        f"{key}{effect}.png" for key in METRIC_TITLES for effect in ("", "_by_slide", "_by_position")
    ]
    input_tables = source.glob("*_stats.csv") if stored_measures else ()
    with open_step_directory(
        output_directory,
        "qc",
        fields,
        output_files,
        input_tables,
        controls=list(controls),
        ignored=list(ignored),
    ):
        _, channels, values = stored_measures or measure_fields(fields, threads)
        for (key, title), table in zip(METRIC_TITLES.items(), values, strict=True):
            for fov, row in zip(fovs, table, strict=True):
                write_csv(
                    output_directory / f"{fov}_{key}_stats.csv",
                    {"fov": [fov] * len(row), "channel": channels, title: row},
                )
        compared_indices = [
            index
            for index, name in enumerate(channels)
            if casefold_name(name) not in map(casefold_name, ignored)
        ]
        if compared_indices:
            compared_channels = [channels[index] for index in compared_indices]
            _write_comparisons(
                output_directory,
                ChannelMeasures(fovs, compared_channels, values[..., compared_indices]),
                tissues,
            )


def _write_comparisons(output_directory: Path, measures: ChannelMeasures, tissues: list[str]) -> None:
    fovs, channels, values = measures
    control_indices = [index for index, tissue in enumerate(tissues) if tissue]
    cores = {index: core for index, fov in enumerate(fovs) if (core := parse_core_position(fov))}
    names = [fovs[index] for index in control_indices]
    slide_columns: dict[str, Any] = {"fov": np.repeat(names, len(channels)), "channel": channels * len(names)}
    position_columns: dict[str, Any] = {}
    plotters: dict[str, Callable[[], Any]] = {}
    for (key, title), table in zip(METRIC_TITLES.items(), values, strict=True):
        plotters[key] = partial(plots.plot_metric_distribution, title, channels, table)
        if control_indices:
            ratios = compute_slide_effects(
                table[control_indices], [tissues[index] for index in control_indices]
            )
            slide_columns[f"log2_{key}"] = ratios.ravel()
            label = f"{title}: log2 of control ÷ mean"
            plotters[f"{key}_by_slide"] = partial(
                plots.plot_field_heatmap, label, channels, names, ratios, is_signed=True
            )
        if cores:
            scores = compute_position_effects(table[list(cores)], list(cores.values()))
            position_columns |= dict(zip(("array", "row", "column"), zip(*scores, strict=True), strict=True))
            position_columns[f"z_{key}"] = list(scores.values())
            plotters[f"{key}_by_position"] = partial(plots.plot_position_effects, title, scores)
    if control_indices:
        write_csv(output_directory / "slide_effects.csv", slide_columns)
    if cores:
        write_csv(output_directory / "position_effects.csv", position_columns)
    save_plots(output_directory, plotters, "png")
