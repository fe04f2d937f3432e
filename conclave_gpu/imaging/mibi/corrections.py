"""The corrections of `conclave mibi`: compensation and pulse-height normalization."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from conclave_gpu.backends.cpu.pixels import blur_image, get_blur_radius
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.imaging.cell_table import list_image_files
from conclave_gpu.imaging.fields import ImageField, iter_fields_with_progress, resolve_common_channels
from conclave_gpu.imaging.mibi import plots, pulse_heights, toffy
from conclave_gpu.imaging.mibi.rosetta import Rosetta
from conclave_gpu.imaging.tiff_writer import PlaneWriter
from conclave_gpu.imaging.tiles import Tile
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.plotting.files import save_plots
from conclave_gpu.results.directory import ENTIRE_DIRECTORY, ResultDirectory
from conclave_gpu.results.manifest import Manifest
from conclave_gpu.results.outputs import write_json

FLAT_FIELD_MASS = 39
_TUNING_FACTORS = {"tune_half": 0.5, "rescaled": 1, "tune_double": 2}
_PREVIEW_CHANNEL_COUNT = 6
_PREVIEW_SIZE = 512


class MibiParameters(TypedDict, total=False):
    """The keys of mibi.json that depend on the step."""

    blur: float
    divisor: float
    flat_field: Sequence[str]
    tune: str | None
    masses: list[float]
    matrix: list[list[float]]
    excluded: list[str]
    curve: dict[str, Any]
    autogain: bool
    controls: list[str]
    ignored: list[str]


class MibiManifest(Manifest, MibiParameters, total=False):
    step: str
    files: Sequence[str]
    finished: bool


class MibiDirectory(ResultDirectory[MibiManifest]):
    manifest_name = "mibi.json"


@contextmanager
def open_step_directory(
    output_directory: Path,
    name: str,
    fields: Sequence[ImageField],
    files: Sequence[str] = (),
    input_tables: Iterable[Path | None] = (),
    **parameters: Unpack[MibiParameters],
) -> Iterator[None]:
    """Lock `output_directory` for the step `name`, which writes `files`.

    The files of the step's previous run are removed. The manifest is marked finished on success.
    """
    with MibiDirectory(output_directory).lock() as directory:
        directory.protect_inputs(list_image_files(fields), ENTIRE_DIRECTORY)
        previous_manifest = directory.read_manifest(output_directory)
        if previous_manifest and previous_manifest.get("step") != name:
            raise InputError(
                f"{output_directory} contains the results of a step other than {name!r}. "
                "Set --out to a new directory."
            )
        previous_files = previous_manifest["files"] if previous_manifest else ()
        directory.protect_inputs(input_tables, [*files, *previous_files, "pulse_height_fits.csv"])
        for path in (output_directory / file for file in previous_files):
            if path.resolve().is_relative_to(output_directory.resolve()):
                path.unlink(missing_ok=True)
        directory.update_manifest({"step": name, **parameters, "files": files, "finished": False})
        yield
        directory.update_manifest({"finished": True})


def _resolve_panel_channels(fields: Sequence[ImageField], panel: toffy.Panel) -> tuple[list[str], list[str]]:
    """Return the channel name and the output file name of each mass in `panel`."""
    resolve_common_channels(fields, panel.values())
    channels = [fields[0].resolve_channel(target) for target in panel.values()]
    if unlisted_channels := [name for name in fields[0].channels if name not in channels]:
        log.warning("Skipping channels that the panel does not list: %s.", ", ".join(unlisted_channels))
    files = [re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|]', "_", name) + ".tiff" for name in channels]
    if len({name.casefold() for name in files}) < len(files):
        raise InputError(
            f"Two targets in --panel map to the same channel or file name among {files}. Rename one."
        )
    return channels, files


def compensate_images(
    fields: Sequence[ImageField],
    panel_file: Path,
    matrix_file: Path,
    output_directory: Path,
    backend: Backend,
    *,
    sigma: float = 1,
    divisor: float = 1,
    flat_field: Sequence[str] | None = None,
    tune: str | None = None,
) -> None:
    """Write `<fov>/rescaled/<channel>.tiff`. With `tune`, also halve and double that mass's matrix row."""
    if not (0 <= sigma <= 100 and 0 < divisor < 1e30):
        raise InputError(f"--blur must be in [0, 100] and --divisor in (0, 1e30); got {sigma} and {divisor}.")
    panel = toffy.read_panel(panel_file)
    matrix, masses = toffy.read_rosetta_matrix(matrix_file, panel), list(panel)
    channels, files = _resolve_panel_channels(fields, panel)
    flat_field_masses = {toffy.resolve_mass(panel, name, "--flat-field") for name in flat_field or ()}
    flat_field_masses = panel.keys() & {FLAT_FIELD_MASS} if flat_field is None else flat_field_masses
    flat_field_channels = [channels[masses.index(mass)] for mass in sorted(flat_field_masses)]
    rosetta = Rosetta(channels, matrix, sigma, flat_field_channels, divisor)
    variants, spillover = {"rescaled": rosetta}, matrix
    if tune:
        is_tuned_row = (np.array(masses) == toffy.resolve_mass(panel, tune, "--tune"))[:, None]
        spillover = matrix * is_tuned_row
        variants = {
            name: replace(rosetta, matrix=np.where(is_tuned_row, factor, 1) * matrix)
            for name, factor in _TUNING_FACTORS.items()
        }
    output_files = [
        f"{field.name}/{variant}/{file}" for field in fields for variant in variants for file in files
    ]
    parameters = MibiParameters(
        blur=sigma, divisor=divisor, flat_field=rosetta.flat_field_channels, tune=tune
    )
    parameters |= {"masses": masses, "matrix": matrix.tolist()}
    window = _get_preview_window(fields[0])
    raw_preview = np.array(
        [blur_image(fields[0].read_channel(name, window, get_blur_radius(sigma)), sigma) for name in channels]
    )
    mean_intensities = raw_preview.mean(axis=(1, 2), dtype=np.float64)
    denominators = np.where(mean_intensities > 0, mean_intensities, np.inf)
    relative_spillover = (mean_intensities @ spillover) / denominators
    preview_indices = np.argsort(-relative_spillover, kind="stable")[:_PREVIEW_CHANNEL_COUNT]
    previews = {"Before": raw_preview[preview_indices] / divisor}
    with open_step_directory(
        output_directory, "compensate", fields, output_files, [panel_file, matrix_file], **parameters
    ):
        for field, variant in (
            (field, name) for field in iter_fields_with_progress("Compensating", fields) for name in variants
        ):
            with ExitStack() as exit_stack:
                paths = (output_directory / field.name / variant / file for file in files)
                writers = [
                    exit_stack.enter_context(PlaneWriter(path, field.shape, np.float32)) for path in paths
                ]
                for tile, stack in variants[variant].compensate_tiles(backend, field):
                    backend.threads.map(partial(_write_plane_tile, writers, tile, stack), range(len(writers)))
                    if field is fields[0] and tile.get_intersection(window) == window:
                        title = f"{tune} × {_TUNING_FACTORS[variant]}" if tune else "After"
                        previews[title] = stack[(preview_indices, *window.get_relative_slices(tile))]
        plot_compensation = partial(
            plots.plot_compensation, fields[0].name, [channels[index] for index in preview_indices], previews
        )
        save_plots(output_directory, {"compensation": plot_compensation}, "png")


def _get_preview_window(field: ImageField) -> Tile:
    """Return a window at the centre of the middle tile of `field`."""
    tile = field.get_tiles()[len(field.get_tiles()) // 2]
    top, left = (tile.top + tile.bottom - _PREVIEW_SIZE) // 2, (tile.left + tile.right - _PREVIEW_SIZE) // 2
    return tile.get_intersection(Tile(top, top + _PREVIEW_SIZE, left, left + _PREVIEW_SIZE))


def _write_plane_tile(writers: list[PlaneWriter], tile: Tile, stack: np.ndarray, index: int) -> None:
    writers[index].write_tile(tile, stack[index])


def calibrate_detector(sweep_directory: Path, output_directory: Path) -> pulse_heights.TuningCurve:
    """Fit a tuning curve to a detector sweep, and write `norm_func.json`."""
    if not sweep_directory.is_dir():
        raise InputError(f"The sweep directory {sweep_directory} does not exist. Check the path.")
    sweep = pulse_heights.read_detector_sweep(sweep_directory)
    if sweep.excluded_settings:
        log.warning(
            "Excluded because the counts are zero or outside the detector's range: %s.",
            ", ".join(sweep.excluded_settings),
        )
    curve = sweep.fit_curve()
    with open_step_directory(output_directory, "calibrate", (), excluded=sweep.excluded_settings):
        write_json(output_directory / "norm_func.json", curve._asdict())
        plot_curve = partial(plots.plot_tuning_curve, sweep.heights, sweep.sensitivities, curve)
        save_plots(output_directory, {"tuning_curve": plot_curve}, "png")
    return curve


def normalize_images(
    fields: Sequence[ImageField],
    panel_file: Path,
    heights_source: Path,
    output_directory: Path,
    threads: ThreadPool,
    *,
    curve_file: Path | None = None,
    autogain: bool = False,
    instrument: Path | None = None,
) -> None:
    """Divide each image of one run by the detector's sensitivity, into `<fov>/<channel>.tiff`."""
    panel = toffy.read_panel(panel_file)
    curve = pulse_heights.TuningCurve.from_file(curve_file) if curve_file else pulse_heights.TuningCurve()
    channels, files = _resolve_panel_channels(fields, panel)
    heights_by_fov = toffy.read_values_by_mass(heights_source, "pulse_height")
    fovs = list(heights_by_fov)
    for fov in (*(field.name for field in fields), *fovs):
        if missing_masses := [mass for mass in panel if mass not in heights_by_fov.get(fov, ())]:
            raise InputError(
                f"{heights_source} has no pulse height of mass {missing_masses[0]:g} for field {fov}. "
                "Extract it, and keep the instrument's names for the fields."
            )
    if not autogain:
        _require_constant_voltage(instrument, heights_source, fovs)
    heights = np.array([[heights_by_fov[fov][mass] for fov in fovs] for mass in panel])
    fitted, outliers = map(
        np.array,
        zip(*(pulse_heights.fit_pulse_heights(row, autogain) for row in heights), strict=True),
    )
    divisors = pulse_heights.compute_divisors(fitted, curve)
    for message, is_affected in {
        "Not normalizing channels with no pulses: %s.": np.isnan(fitted),
        "Inspect these channels, whose sensitivity is outside [0.4, 1.1] (clipped to [0.1, 1.1]): %s.": (
            (curve(fitted) < pulse_heights.EXPECTED_SENSITIVITY_RANGE[0])
            | (curve(fitted) > pulse_heights.EXPECTED_SENSITIVITY_RANGE[1])
        ),
    }.items():
        if is_affected.any():
            log.warning(message, ", ".join(np.array(channels)[is_affected.any(axis=1)]))
    output_files = [
        f"{field.name}/{file}" for field in fields for file in (*files, "normalization_coefs.csv")
    ]

    def write_normalized_channel(field: ImageField, field_divisors: np.ndarray, index: int) -> None:
        with PlaneWriter(output_directory / field.name / files[index], field.shape, np.float32) as writer:
            for tile in field.get_tiles():
                writer.write_tile(
                    tile, field.read_channel(channels[index], tile) / np.float32(field_divisors[index])
                )

    values = {"pulse_height": heights, "pulse_height_fit": fitted, "outlier": outliers, "norm_val": divisors}
    key_columns = {"mass": np.repeat(list(panel), len(fovs)), "fov": fovs * len(panel)}
    titles = [f"{mass:g} {name}" for mass, name in zip(panel, channels, strict=True)]
    plotters = {
        "pulse_height_fits": partial(plots.plot_pulse_height_fits, titles, heights, fitted, outliers),
        "sensitivity": partial(plots.plot_field_heatmap, "Sensitivity", channels, fovs, divisors.T),
    }
    input_tables = panel_file, heights_source, curve_file
    with open_step_directory(
        output_directory,
        "normalize",
        fields,
        output_files,
        input_tables,
        curve=curve._asdict(),
        autogain=autogain,
    ):
        for field in iter_fields_with_progress("Normalizing", fields):
            field_divisors = divisors[:, fovs.index(field.name)]
            threads.map(partial(write_normalized_channel, field, field_divisors), range(len(channels)))
            write_csv(
                output_directory / field.name / "normalization_coefs.csv",
                {"channels": channels, "norm_vals": field_divisors},
            )
        value_columns = {name: array.ravel() for name, array in values.items()}
        write_csv(output_directory / "pulse_height_fits.csv", key_columns | value_columns)
        save_plots(output_directory, dict(plotters), "png")


def _require_constant_voltage(instrument: Path | None, heights_source: Path, fovs: list[str]) -> None:
    heights_directory = heights_source if heights_source.is_dir() else heights_source.parent
    voltages = toffy.read_detector_voltages(instrument or heights_directory, fovs)
    if instrument and not voltages:
        raise InputError(
            f"{instrument} has no file such as {fovs[0]}.json. Set --instrument to the run's directory."
        )
    if len(set(voltages.values())) > 1:
        first_voltage = next(iter(voltages.values()))
        fov = next(fov for fov, voltage in voltages.items() if voltage != first_voltage)
        raise InputError(
            f"The detector's voltage changes from {first_voltage:g} to {voltages[fov]:g} at {fov}. "
            "Normalize the fields before and after the change separately, or pass --autogain "
            "if the instrument set it."
        )
