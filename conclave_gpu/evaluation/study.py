"""`conclave benchmark`: a resumable study that compares pipelines."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from conclave_gpu import __version__
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log, report_progress
from conclave_gpu.evaluation.comparisons import CONDITIONS, analyze_scores
from conclave_gpu.evaluation.datasets import StudyDataset, add_cohort_noise
from conclave_gpu.evaluation.dummy import validate_noise_level
from conclave_gpu.evaluation.grid import STEPS, PipelineGrid, PipelineScorer
from conclave_gpu.evaluation.metrics import METRICS
from conclave_gpu.evaluation.plots import make_study_figures
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.results.checkpoints import Journal
from conclave_gpu.results.directory import ResultDirectory
from conclave_gpu.results.manifest import Manifest

MAX_RUNS = 1_000_000
_RUN_KEY_FIELDS = (*CONDITIONS, "seed", *STEPS)
_EXTENSIBLE_SETTINGS = (
    "normalize",
    "sampling",
    "reduce",
    "methods",
    "classify",
    "seed",
    "clusterers",
    "parameters",
)
"""Settings that are stored per run or compared per method, so that a study can be extended."""


class StudyManifest(Manifest, total=False):
    facts: dict[str, Any]


class StudyDirectory(ResultDirectory[StudyManifest]):
    manifest_name = "study.json"
    format_version = 2
    records_release_version = False  # stored under "facts"
    output_names = tuple(f"{name}.csv" for name in ("scores", "ranking", "methods", "tests", "elimination"))

    @property
    def journal(self) -> Journal:
        return Journal(self.path / "finished.jsonl", key_fields=_RUN_KEY_FIELDS)

    def archive_files(self, subdirectory_name: str) -> None:
        """Move all result files into a subdirectory. The manifest stays, and is replaced by a new one."""
        archive_path = self.path / subdirectory_name
        archive_path.mkdir(exist_ok=True)
        shutil.copy(self.path / self.manifest_name, archive_path)
        for path in (
            *self.path.glob("*.png"),
            *map(self.path.joinpath, ("finished.jsonl", *self.output_names)),
        ):
            if path.exists():
                path.replace(archive_path / path.name)
        self.update_manifest({})


@dataclass(frozen=True)
class MethodStudy:
    """Every pipeline of the grid, at each overlap and noise level, with `repeats` consecutive seeds."""

    dataset: StudyDataset
    grid: PipelineGrid
    noise_levels: Sequence[float] = (0.0,)
    repeats: int = 1
    scored_cell_count: int = 100_000

    def __post_init__(self) -> None:
        for noise_level in self.noise_levels:
            validate_noise_level(noise_level)
        run_count = (
            len(self.dataset.overlaps) * len(self.noise_levels) * self.repeats * len(self.grid.pipelines)
        )
        if not 1 <= run_count <= MAX_RUNS:
            raise InputError(f"A study must have 1 to {MAX_RUNS:,} runs; got {run_count:,}.")

    def run(self, output_directory: Path) -> dict[str, pd.DataFrame]:
        """Execute the runs that are missing from `output_directory`, then write and return the tables."""
        with StudyDirectory(output_directory).lock() as directory:
            directory.protect_inputs(self.dataset.input_files)
            return self._complete_runs(directory)

    def _complete_runs(self, directory: StudyDirectory) -> dict[str, pd.DataFrame]:
        completed_runs, first_seed = self._load_completed_runs(directory), self.grid.base_settings.seed
        levels = dict.fromkeys(self.dataset.overlaps), dict.fromkeys(self.noise_levels)
        trials = list(product(*levels, range(first_seed, first_seed + self.repeats)))
        keys = [(*trial, *pipeline) for trial in trials for pipeline in self.grid.pipelines]
        done_count = sum(key in completed_runs for key in keys)
        log.info("The study has %d runs, of which %d are already done.", len(keys), done_count)
        for overlap, noise, seed in trials:
            pending = [
                pipeline
                for pipeline in self.grid.pipelines
                if (overlap, noise, seed, *pipeline) not in completed_runs
            ]
            if not pending:
                continue
            cells = add_cohort_noise(self.dataset.get_cells(overlap, seed), noise, seed)
            with _suppress_stage_logs():
                for pipeline, scores in PipelineScorer(
                    cells, self.grid, seed, self.scored_cell_count
                ).score_pipelines(pending):
                    key = (overlap, noise, seed, *pipeline)
                    completed_runs[key] = dict(zip(_RUN_KEY_FIELDS, key, strict=True)) | scores
                    self._record_run(directory, completed_runs[key])
                    report_progress("study", done_count := done_count + 1, len(keys))
            log.info("%d of %d runs are done.", done_count, len(keys))
        float_dtypes = dict.fromkeys([*CONDITIONS, *METRICS], float)
        scores = pd.DataFrame(completed_runs[key] for key in keys).astype(float_dtypes)
        tables = {"scores": scores, **analyze_scores(scores)}
        _write_results(directory.path, tables)
        return tables

    def _get_manifest_fields(self) -> dict[str, Any]:
        """Return the values that must be unchanged when the study is resumed."""
        settings = self.grid.base_settings.as_dict()
        method_names = {
            name
            for pipeline in self.grid.pipelines
            for name in (pipeline.reduce, pipeline.classify, *pipeline.voters.split("+"))
        }
        method_settings = {
            f"method {name}": [settings["clusterers"].get(name), settings["parameters"].get(name, {})]
            for name in sorted({*method_names, "phenograph", settings["relabel"]})
        }
        shared_settings = {
            name: value for name, value in settings.items() if name not in _EXTENSIBLE_SETTINGS
        }
        shared_settings["input options"] = shared_settings.pop("input")
        return {
            "version": __version__,
            "scored cells": self.scored_cell_count,
            **shared_settings,
            **self.dataset.manifest_fields,
            **method_settings,
        }

    def _load_completed_runs(self, directory: StudyDirectory) -> dict[tuple, dict[str, Any]]:
        """Return the completed runs in `directory`, by key."""
        if not (previous_manifest := directory.read_manifest(directory.path)):
            return {}
        previous_fields = previous_manifest.get("facts", {})
        changed_names = [
            name
            for name, value in self._get_manifest_fields().items()
            if previous_fields.get(name, value) != value
        ]
        if previous_manifest["format_version"] == 1 and changed_names == ["method phenograph"]:
            # The default preset has changed, so its old and new scores must not be ranked together.
            log.warning("The study in %s has earlier defaults. Moving it to format_1.", directory.path)
            directory.archive_files("format_1")
            return {}
        if changed_names:
            raise InputError(
                f"{directory.path} contains a study that differs in {changed_names[0]}. "
                "Set --out to a new directory."
            )
        rows = directory.journal.recover_records()
        directory.update_manifest({"facts": previous_fields | self._get_manifest_fields()})
        return rows

    def _record_run(self, directory: StudyDirectory, row: dict[str, Any]) -> None:
        # Written with the first result, so that a rejected study leaves no conflicting manifest.
        if "facts" not in directory.manifest:
            directory.update_manifest({"facts": self._get_manifest_fields()})
        directory.journal.append_record(row)


@contextmanager
def _suppress_stage_logs() -> Iterator[None]:
    """Drop all log records except the study's progress, which per-run messages would obscure."""

    def is_progress(record: logging.LogRecord) -> bool:
        return getattr(record, "progress", ("",))[0] == "study"

    log.addFilter(is_progress)
    try:
        yield
    finally:
        log.removeFilter(is_progress)


def _write_results(output_directory: Path, tables: dict[str, pd.DataFrame]) -> None:
    """Write the tables and figures. Delete the files of empty ones, which an earlier grid may have left."""
    for name, table in tables.items():
        if len(table):
            write_csv(output_directory / f"{name}.csv", {column: table[column].tolist() for column in table})
        else:
            (output_directory / f"{name}.csv").unlink(missing_ok=True)
    for name, figure in make_study_figures(tables, STEPS).items():
        if figure:
            with write_atomically(output_directory / f"{name}.png") as temporary_path:
                figure.savefig(temporary_path)
        else:
            (output_directory / f"{name}.png").unlink(missing_ok=True)
