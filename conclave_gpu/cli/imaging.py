"""The commands that start from images: `quantify`, `pixie`, `remap` and the group `mibi`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from conclave_gpu.cli.groups import add_option_group, drop_none_values
from conclave_gpu.cli.options import OutputDirectoryOption, RunDirectoryArgument, Seed, Threads
from conclave_gpu.cli.phenotyping import add_backend_options
from conclave_gpu.cli.remote_paths import parse_location
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.core.settings_layers import merge_layers
from conclave_gpu.io.remote import download_url, is_url

_MAX_LISTED_TYPES = 12


def _resolve_input_path(location: str) -> Path:
    """Return a local path for `location`, downloading a URL. Inputs are read-only, so never uploaded."""
    return download_url(location) if is_url(location) else Path(location)


def _make_path_option(help_text: str, metavar: str = "FILE") -> Any:
    return Option(parser=_resolve_input_path, metavar=metavar, help=help_text)


def _make_names_option(help_text: str) -> Any:
    return Option(metavar="A,B|FILE", help=help_text)


Masks = Annotated[Path, _make_path_option("Label masks: <fov>_whole_cell.tiff, <fov>_mask.tiff, ...", "DIR")]
SettingsFile = Annotated[
    Path | None,
    Option("--settings", parser=_resolve_input_path, metavar="FILE", help="The imaging settings (YAML)."),
]
Channels = Annotated[str | None, _make_names_option("The channels to use. Default: all.")]
PixelMetaclusterCount = Annotated[int | None, Option(min=1, help="Pixel metaclusters. Default: 33.")]
CellMetaclusterCount = Annotated[int | None, Option(min=1, help="Cell metaclusters. Default: 33.")]
NoReport = Annotated[
    bool, Option("--no-report", help="Skip the HTML pages; 'conclave remap' writes them later.")
]
Panel = Annotated[Path, _make_path_option("The panel: Mass,Target.")]


def parse_names(text: str | None, read_file: Callable[[Path], list[str]] | None = None) -> list[str]:
    """Return the comma-separated names in `text`, or those that `read_file` finds in the file `text`."""
    from conclave_gpu.io.small_tables import read_names

    if text and "," not in text and Path(text).is_file():
        return (read_file or read_names)(Path(text))
    return [name.strip() for name in (text or "").split(",") if name.strip()]


@dataclass(frozen=True)
class ImageSource:
    """The location of the images, and the settings that describe them."""

    path: Path
    settings: Any
    find_fields: Callable[..., Any]
    """Returns the fields of view. Takes an optional directory of masks."""


def parse_image_options(
    images: Annotated[
        Path,
        Argument(
            parser=_resolve_input_path,
            metavar="IMAGES",
            help="A directory with a multi-channel TIFF, or a subdirectory, per field.",
        ),
    ],
    settings_file: SettingsFile = None,
    channel_names: Annotated[
        str | None, _make_names_option("Names of the planes of multi-channel files.")
    ] = None,
    subfolder: Annotated[str | None, Option(help="The subdirectory of each field, such as rescaled.")] = None,
) -> ImageSource:
    """Return the image source that the options describe."""
    from conclave_gpu.imaging.discovery import find_fields, read_channel_names
    from conclave_gpu.imaging.settings import read_imaging_settings

    settings = read_imaging_settings(settings_file)
    plane_names = parse_names(channel_names, read_channel_names) or settings.channels.names
    return ImageSource(
        images, settings, partial(find_fields, images, subfolder=subfolder, channel_names=plane_names)
    )


with_images = add_option_group("source", parse_image_options)


def _create_threads(thread_count: int | None) -> Any:
    from conclave_gpu.backends.cpu.threads import ThreadPool

    return ThreadPool(thread_count)


@with_images
def quantify(
    source: ImageSource,
    masks: Masks,
    output_path: Annotated[
        Path,
        Option(
            "--out",
            parser=parse_location,
            metavar="PATH",
            help="A new .parquet or .csv file, or a directory.",
        ),
    ],
    channels: Channels = None,
    threads: Threads = None,
) -> None:
    """Measure each cell's mean intensities, position and shape, for 'conclave run'."""
    from conclave_gpu.imaging import cell_table

    fields = source.find_fields(masks)
    table_path = cell_table.write_cell_table(
        fields, output_path, parse_names(channels), _create_threads(threads)
    )
    echo(f"Wrote {table_path}")


@add_backend_options
@with_images
def pixie(
    source: ImageSource,
    masks: Masks,
    output_directory: OutputDirectoryOption,
    backend: Any,
    channels: Channels = None,
    pixel_metaclusters: PixelMetaclusterCount = None,
    cell_metaclusters: CellMetaclusterCount = None,
    seed: Seed = None,
    no_report: NoReport = False,
) -> None:
    """Cluster every pixel, then the cells by their pixels."""
    from conclave_gpu.imaging.pixie import job
    from conclave_gpu.imaging.settings import ImagingSettings

    overrides = {
        "channels": drop_none_values(lineage=parse_names(channels) or None),
        "pixels": drop_none_values(metaclusters=pixel_metaclusters),
        "cells": drop_none_values(metaclusters=cell_metaclusters),
    }
    settings = parse_setting(
        ImagingSettings, merge_layers(ImagingSettings, asdict(source.settings), overrides)
    )
    _print_summary(
        job.run_pixie(
            source.find_fields(masks),
            output_directory,
            settings,
            backend,
            seed or 0,
            write_reports=not no_report,
        )
    )


@add_backend_options
def remap(
    run_directory: RunDirectoryArgument,
    backend: Any,
    annotations: Annotated[
        list[Path] | None, _make_path_option("Names from an annotation page. Repeatable.")
    ] = None,
    pixel_mapping: Annotated[
        Path | None, _make_path_option("ark-analysis's mapping of the pixel clusters.")
    ] = None,
    cell_mapping: Annotated[
        Path | None, _make_path_option("ark-analysis's mapping of the cell clusters.")
    ] = None,
    pixel_metaclusters: Annotated[int | None, Option(min=1, help="Cut the pixels' tree again.")] = None,
    cell_metaclusters: Annotated[int | None, Option(min=1, help="Cut the cells' tree again.")] = None,
    recluster_cells: Annotated[
        bool, Option("--recluster-cells", help="Cluster the cells again, on the merged pixel clusters.")
    ] = False,
    settings_file: SettingsFile = None,
    masks: Annotated[Path | None, _make_path_option("The mask directory, if they moved.", "DIR")] = None,
    no_report: NoReport = False,
) -> None:
    """Merge and rename a Pixie run's clusters, and apply the clean-up rules, without retraining."""
    from conclave_gpu.imaging.pixie import remap
    from conclave_gpu.imaging.settings import read_imaging_settings

    changes = remap.RemapChanges(
        annotations or (),
        drop_none_values(pixel=pixel_mapping, cell=cell_mapping),
        drop_none_values(pixel=pixel_metaclusters, cell=cell_metaclusters),
        read_imaging_settings(settings_file) if settings_file else None,
        recluster_cells,
        masks,
    )
    _print_summary(remap.remap_clusters(run_directory, changes, backend, write_reports=not no_report))


def _print_summary(run: Any) -> None:
    summary, cell_count = run.manifest["summary"], run.manifest["n_cells"]
    type_table = zip(summary["types"]["cell_type"], summary["types"]["count"], strict=True)
    type_counts = [(cell_type, count) for cell_type, count in type_table if count]
    type_counts.sort(key=itemgetter(1), reverse=True)
    echo(f"Cells: {cell_count:,}. Fields: {len(run.manifest['samples']):,}. Types: {len(type_counts)}.")
    for cell_type, count in type_counts[:_MAX_LISTED_TYPES]:
        echo(f"  {count / cell_count:6.1%}  {cell_type}")
    for rule_number, count in enumerate(summary["moved_by_rules"], 1):
        echo(f"Cells relabelled by rule {rule_number}: {count:,}.")
    for file_name in "cells.parquet", "report.html", "annotate_pixels.html", "annotate.html":
        if (run.path / file_name).exists():
            echo(f"Wrote {run.path / file_name}")


@add_backend_options
@with_images
def compensate(
    source: ImageSource,
    panel: Panel,
    matrix: Annotated[
        Path, _make_path_option("Rosetta's coefficients: a row per source mass, a column per target.")
    ],
    output_directory: OutputDirectoryOption,
    backend: Any,
    blur: Annotated[float, Option(help="The Gaussian's σ; 0 for a second round.")] = 1,
    divisor: Annotated[float, Option(help="Divides the results; toffy used 200 until January 2026.")] = 1,
    flat_field: Annotated[
        str | None, _make_names_option("Masses to flat-field; '' for none. Default: 39.")
    ] = None,
    tune: Annotated[
        str | None, Option(metavar="MASS", help="Also try this source halved and doubled.")
    ] = None,
) -> None:
    """Subtract spillover and background (Rosetta)."""
    from conclave_gpu.imaging.mibi import corrections

    flat_field_masses = None if flat_field is None else parse_names(flat_field)
    corrections.compensate_images(
        source.find_fields(),
        panel,
        matrix,
        output_directory,
        backend,
        sigma=blur,
        divisor=divisor,
        flat_field=flat_field_masses,
        tune=tune,
    )
    echo(f"Wrote {output_directory}")


def calibrate(
    sweep: Annotated[
        Path,
        Argument(parser=_resolve_input_path, metavar="SWEEP", help="A directory for each detector setting."),
    ],
    output_directory: OutputDirectoryOption,
) -> None:
    """Fit the tuning curve that turns pulse height into sensitivity."""
    from conclave_gpu.imaging.mibi import corrections

    corrections.calibrate_detector(sweep, output_directory)
    echo(f"Wrote {output_directory / 'norm_func.json'}")


@with_images
def normalize(
    source: ImageSource,
    panel: Panel,
    pulse_heights: Annotated[Path, _make_path_option("One run's <fov>_pulse_heights.csv.", "DIR|FILE")],
    output_directory: OutputDirectoryOption,
    curve: Annotated[Path | None, _make_path_option("A tuning curve. Default: toffy's.")] = None,
    autogain: Annotated[bool, Option("--autogain", help="The instrument adjusted its gain.")] = False,
    instrument: Annotated[Path | None, _make_path_option("<fov>.json, to check the voltage.", "DIR")] = None,
    threads: Threads = None,
) -> None:
    """Undo the detector's loss of sensitivity over one run."""
    from conclave_gpu.imaging.mibi import corrections

    options: dict[str, Any] = {"curve_file": curve, "autogain": autogain, "instrument": instrument}
    corrections.normalize_images(
        source.find_fields(), panel, pulse_heights, output_directory, _create_threads(threads), **options
    )
    echo(f"Wrote {output_directory}")


@with_images
def qc(
    source: ImageSource,
    output_directory: OutputDirectoryOption,
    controls: Annotated[
        str | None, _make_names_option("Control tissues, as they occur in field names.")
    ] = None,
    ignore: Annotated[
        str | None, _make_names_option("Channels not compared. Default: Au,Fe,Na,Ta,Noodle.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Measure each channel, and compare slides and array positions. IMAGES may contain toffy's tables."""
    from conclave_gpu.imaging.mibi.quality_job import DEFAULT_IGNORED_CHANNELS, run_quality_control

    ignored_channels = DEFAULT_IGNORED_CHANNELS if ignore is None else parse_names(ignore)
    run_quality_control(
        source.path,
        source.find_fields,
        output_directory,
        _create_threads(threads),
        parse_names(controls),
        ignored_channels,
    )
    echo(f"Wrote {output_directory}")


COMMANDS = (quantify, pixie, remap)
MIBI_COMMANDS = (compensate, calibrate, normalize, qc)
