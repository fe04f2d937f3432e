"""A complete run on simulated tissue."""

from pathlib import Path

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus.jobs import run_pipeline
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.evaluation.tissue import MARKERS, simulate_tissue_cohort
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.results.outputs import require_empty_or_result_directory, write_tables

_COHORT_FILE_NAME = "simulated_cohort.parquet"


def run_demo(output_directory: Path, backend: Backend, write_reports: bool = True) -> RunDirectory:
    """Write a simulated cohort to `output_directory`, and its results to the subdirectory `run`."""
    require_empty_or_result_directory(output_directory, _COHORT_FILE_NAME)
    if not (output_directory / _COHORT_FILE_NAME).exists():
        with write_atomically(output_directory / _COHORT_FILE_NAME) as temporary_path:
            write_tables(temporary_path, [simulate_tissue_cohort()])
    settings = Settings.build({"input": {"markers": MARKERS}})
    return run_pipeline(
        [output_directory / _COHORT_FILE_NAME],
        output_directory / "run",
        settings,
        backend,
        write_reports=write_reports,
    )
