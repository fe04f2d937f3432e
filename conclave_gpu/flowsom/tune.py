"""`conclave tune`: a stability sweep over files, and the settings that it recommends."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from conclave_gpu.algorithms.som.scaling import fit_marker_scaling
from conclave_gpu.algorithms.som.sweep import SweepSettings
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import require_choice
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.progress import log
from conclave_gpu.flowsom.distributed_sweep import run_distributed_sweep
from conclave_gpu.flowsom.job import SomManifest, get_provenance_fields, open_input_cohort
from conclave_gpu.flowsom.samples import plan_training_cells, select_complete_cells
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.plotting.files import PLOT_FORMATS, remove_plots, save_plots
from conclave_gpu.results.directory import ResultDirectory

_PLOT_NAMES = ("ad_curves", "amji_heatmaps", "pmjiot_curves")


class TuneManifest(SomManifest, total=False):
    recommended: dict[str, Any]
    n_usable_cells: int
    n_swept_cells: int
    settings: dict[str, Any]


class TuneDirectory(ResultDirectory[TuneManifest]):
    manifest_name = "tune.json"
    format_key = "format"
    output_names = ("sweep.csv",)


def run_tune(
    backend: Backend,
    inputs: Sequence[str],
    output_directory: Path,
    input_settings: InputSettings,
    settings: SweepSettings,
    *,
    scale: bool,
    max_cells: int,
    seed: int,
    plot_format: str,
) -> TuneManifest:
    """Run a sweep on up to `max_cells` cells of the files `inputs`; return the manifest.

    The recommended rlen presents as many cells of the full input as the plateau's rlen did of the subsample.
    """
    require_choice("--plots", plot_format, PLOT_FORMATS)
    with TuneDirectory(output_directory).lock() as directory:
        cohort = open_input_cohort(inputs, input_settings, backend, directory)
        cohort.register_subsamples(plan := plan_training_cells(max_cells, seed))
        cells = select_complete_cells(cohort, plan)
        usable_count = int(cohort.counts.usable.sum())
        cells = fit_marker_scaling(backend, cells, scale).apply(backend, cells)
        identity = backend.to_host(cells), backend.name, asdict(settings), seed
        with directory.open_checkpoints("sweep", lambda: identity).flush_on_exit() as checkpoints:
            sweep_result = run_distributed_sweep(backend, cells, settings, seed, checkpoints)
        recommendation = sweep_result.recommend()
        if not recommendation.on_plateau:
            log.warning(
                "No plateau was reached by rlen %d. Pass larger values to --rlen.", sweep_result.rlens[-1]
            )
        rlen = ceil_div(recommendation.rlen * min(max_cells, usable_count), usable_count)
        options = "--grid {}x{} --alpha {:g},{:g} --rlen {}".format(
            *recommendation.grid, *recommendation.alpha, rlen
        )
        options += f" --algorithm {settings.base.algorithm}"
        if settings.base.init:
            options += f" --init {settings.base.init}"
        if scale:
            options += " --scale"
        manifest: TuneManifest = {
            "recommended": {
                **recommendation._asdict(),
                "rlen": rlen,
                "rlen_in_sweep": recommendation.rlen,
                "options": options,
            },
            "n_usable_cells": usable_count,
            "n_swept_cells": len(cells),
            "settings": {**asdict(settings), "rlens": sweep_result.rlens, "scale": scale, "seed": seed},
            **get_provenance_fields(cohort),
        }
        # A manifest without a recommendation marks the files as incomplete, and lets a rerun replace them.
        directory.update_manifest({})
        write_csv(output_directory / "sweep.csv", sweep_result.table())
        remove_plots(output_directory, _PLOT_NAMES)
        if plot_format != "none":
            from conclave_gpu.flowsom.plots.sweep import (
                plot_ad_curves,
                plot_amji_heatmaps,
                plot_pmjiot_curves,
            )

            plot_functions = plot_ad_curves, plot_amji_heatmaps, plot_pmjiot_curves
            figure_factories = (partial(plot, sweep_result) for plot in plot_functions)
            save_plots(output_directory, dict(zip(_PLOT_NAMES, figure_factories, strict=True)), plot_format)
        directory.update_manifest(manifest)
        directory.discard_checkpoints()
        return directory.manifest
