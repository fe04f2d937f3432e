"""Writing and reading phase 2's files. A previous result is kept until every cell has its new label."""

import csv
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from conclave_gpu.consensus.labeling import LabelingPass
from conclave_gpu.consensus.qc.agreement_tables import AgreementTableBuilder
from conclave_gpu.consensus.qc.summary_tables import (
    Columns,
    make_mean_table,
    make_quality_tables,
    make_tile_table,
)
from conclave_gpu.consensus.stages.normalize import OFFSET, SCALE
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.consensus.storage.serialization import save_model
from conclave_gpu.core.cell_types import ClusterNames
from conclave_gpu.core.errors import InputError
from conclave_gpu.io.arrays import from_numpy, make_string_column
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.io.writers.csv import escape_formula
from conclave_gpu.io.writers.parquet_parts import open_part_writer
from conclave_gpu.results.manifest import LABELED
from conclave_gpu.results.outputs import open_parquet_writer, write_parquet, write_tables
from conclave_gpu.results.stage_timer import StageTimer

_PARQUET_TABLES = ("embedding",)  # too many rows for a spreadsheet
_TILES_FILE, _MEANS_FILE = "tiles.parquet", "means.parquet"
_STRING_COLUMNS = (
    "sample",
    "cell_type",
    "reason",
    "marker",
    "labelling",
    "method",
    "annotation",
    "first",
    "second",
)


def write_results(
    run: RunDirectory,
    labeling: LabelingPass,
    timer: StageTimer,
    names: ClusterNames | None = None,
    **manifest_fields: Any,
) -> None:
    """Label the cells and write the results. `names` are the cluster names, if `run` has clusters."""
    with ExitStack() as exit_stack:
        cells_path = exit_stack.enter_context(write_atomically(run.path / "cells.parquet"))
        tiles_path = (
            exit_stack.enter_context(write_atomically(run.path / "qc" / _TILES_FILE))
            if labeling.cohort.has_positions
            else None
        )
        with timer.time_stage("classify"):
            agreement_builder = AgreementTableBuilder(labeling, run.clustering if names else None)
            _write_cells(labeling, agreement_builder, cells_path, tiles_path)
        with timer.time_stage("quality"):
            quality_tables = make_quality_tables(labeling)
            quality_tables |= agreement_builder.make_tables(quality_tables.get("regions"), names or {})
            means = make_mean_table(labeling)
        run.discard_results()
        save_model(run.path / "model", labeling.model)
        qc_files = [_TILES_FILE] if tiles_path else []
        qc_files += [_write_quality_table(run, name, columns) for name, columns in quality_tables.items()]
        if means is not None:
            write_tables(exit_stack.enter_context(write_atomically(run.path / "qc" / _MEANS_FILE)), [means])
            qc_files.append(_MEANS_FILE)
    run.model = labeling.model
    summary = _build_summary(labeling, quality_tables["samples"])
    manifest_fields["applied_steps"] = _find_applied_steps(labeling)
    run.record_state(LABELED, timer, qc_files=qc_files, summary=summary, **manifest_fields)


def _write_cells(
    labeling: LabelingPass,
    agreement_builder: AgreementTableBuilder,
    cells_path: Path,
    tiles_path: Path | None,
) -> None:
    sample_names = labeling.cohort.sample_names
    # The tile writer opens its file only when it receives the first table.
    with (
        open_part_writer(cells_path) as append_cells,
        open_parquet_writer(tiles_path or Path(os.devnull)) as append_tiles,
    ):
        chunks = labeling.label_chunks(
            write_tiles=lambda tiles: append_tiles(make_tile_table(tiles, sample_names)), encode_parquet=True
        )
        with closing(chunks):
            for chunk in chunks:
                append_cells(chunk.cells)
                agreement_builder.add(chunk)


def read_quality_tables(run: RunDirectory) -> dict[str, Columns]:
    """Return the CSV tables in the qc directory of `run`, by name."""
    run.require_labels()
    paths = [run.path / "qc" / Path(name).name for name in run.manifest["qc_files"]]
    return {path.stem: _read_table(path) for path in paths if path.suffix == ".csv"}


def _read_table(path: Path) -> Columns:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return {
                name: _parse_column(name, fields) for name, *fields in zip(*csv.reader(file), strict=True)
            }
    except (ValueError, csv.Error, FileNotFoundError) as error:
        raise InputError(
            f"{path} is missing or was modified. Label the cells again to restore it."
        ) from error


def _parse_column(name: str, fields: list[str]) -> np.ndarray:
    if name in _STRING_COLUMNS:
        return np.array(
            [text[1:] if text and escape_formula(text[1:]) == text else text for text in fields], object
        )
    if name == "flagged" or name.endswith("_agrees"):
        return np.array([text.casefold() == "true" for text in fields], np.bool_)
    return np.array([float(text or "nan") for text in fields])


def _write_quality_table(run: RunDirectory, name: str, columns: Columns) -> str:
    path = run.path / "qc" / f"{name}.{'parquet' if name in _PARQUET_TABLES else 'csv'}"
    if name in _PARQUET_TABLES:
        arrays = [
            (make_string_column if key in _STRING_COLUMNS else from_numpy)(values)
            for key, values in columns.items()
        ]
        write_parquet(path, [pa.Table.from_arrays(arrays, list(columns))])
    else:
        write_csv(path, columns)
    return path.name


def _find_applied_steps(labeling: LabelingPass) -> dict[str, bool]:
    """Return whether each step that depends on the data, and not only on the settings, was applied."""
    normalizer, indices = labeling.normalizer, [OFFSET, SCALE]
    deviations = np.abs(normalizer.parameters[:, indices] - normalizer.pooled_parameters[indices])
    is_aligned = normalizer.method == "aligned" and bool((deviations > 0).any())
    return {
        "alignment": is_aligned,
        "batch_alignment": is_aligned and _has_batch_parameters(labeling),
        "intensity_rescaling": normalizer.findings is not None
        and bool((normalizer.findings.scale_factors != 1).any()),
        "failed_stain_masking": bool(normalizer.is_failed_stain.any()),
        "marker_weights": normalizer.marker_weights is not None,
        "pattern_scaling": bool(normalizer.radius),
        "missing_marker_vote": bool(labeling.cohort.counts.missing.any() or normalizer.is_failed_stain.any()),
    }


def _has_batch_parameters(labeling: LabelingPass) -> bool:
    """Return whether samples of one batch share offsets; the sample sheet may be newer than the fit."""
    keys = np.column_stack([labeling.cohort.design.batch_ids, labeling.normalizer.parameters[:, OFFSET]])
    return len(np.unique(keys, axis=0)) < len(keys)


def _build_summary(labeling: LabelingPass, samples: Columns) -> dict[str, Any]:
    counts = labeling.scores.type_counts[0].sum(axis=0).tolist()
    reasons = zip(samples["sample"], samples["reason"], strict=True)
    return {
        "types": dict(zip(labeling.model.vocabulary.types, counts, strict=True)),
        "flagged": {sample: reason for sample, reason in reasons if reason},
        "notes": labeling.model.notes,
    }
