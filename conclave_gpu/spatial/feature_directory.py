"""The features directory: the raw values that `associate` reads, and the files that each command writes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from logging import WARNING, Handler, LogRecord
from pathlib import Path
from shutil import rmtree
from typing import Any, Literal

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.results.arrays import save_arrays
from conclave_gpu.results.directory import ResultDirectory
from conclave_gpu.results.manifest import Manifest
from conclave_gpu.spatial.catalog import Feature
from conclave_gpu.spatial.metadata import FieldInfo

FEATURE_MANIFEST_NAME, OUTCOME_MANIFEST_NAME, RAW_VALUES_NAME = (
    "features.json",
    "outcomes.json",
    "raw_values.npz",
)
# The stored key of each attribute of `Feature` and `FieldInfo`, in their order.
_FEATURE_KEYS = (
    *("feature_name", "feature_type", "cell_pop_level", "cell_pop", "marker", "compartment"),
    *("cohort_fitted", "needs_expression", "rivals"),
)
_FIELD_KEYS = ("fov", "sample", "patient", "timepoint")
FEATURE_FILES = (
    *("combined_feature_data.csv", "combined_feature_data_filtered.csv", "sample_feature_data.csv"),
    *("feature_metadata.csv", "excluded_features.csv", "fields.csv", "few_cells_effect.csv"),
    *("marker_thresholds.csv", "neighbourhoods.csv", "cell_features.parquet", "robustness.csv"),
    *("robustness_summary.csv", "images", RAW_VALUES_NAME),
)
OUTCOME_FILES = (
    *("feature_ranking.csv", "permutations.csv", "enrichment.csv", "patients.csv", "lasso_performance.csv"),
    *("lasso_repeats.csv", "lasso_features.csv", "holdout_predictions.csv", "report.html", "volcano.pdf"),
    *("top_features.pdf", OUTCOME_MANIFEST_NAME),
)


class SpatialManifest(Manifest, total=False):
    """The keys of features.json and outcomes.json."""

    state: Literal["started", "finished"]
    inputs: list[str]
    summary: dict[str, Any]
    settings: dict[str, Any]


class FeatureDirectory(ResultDirectory[SpatialManifest]):
    manifest_name = FEATURE_MANIFEST_NAME
    output_names = (*FEATURE_FILES, *OUTCOME_FILES)


class OutcomeDirectory(ResultDirectory[SpatialManifest]):
    manifest_name = OUTCOME_MANIFEST_NAME
    output_names = OUTCOME_FILES


@dataclass
class FeatureTable:
    """Every feature of every field, before any filter."""

    features: list[Feature]
    fields: list[FieldInfo]
    values: np.ndarray
    """float64 (features, fields), NaN where missing."""
    n_cells: np.ndarray


class _WarningCollector(Handler):
    def __init__(self) -> None:
        super().__init__(WARNING)
        self.messages: list[str] = []

    def emit(self, record: LogRecord) -> None:
        if record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the distinct warnings logged within the block, for the result manifest."""
    log.addHandler(handler := _WarningCollector())
    try:
        yield handler.messages
    finally:
        log.removeHandler(handler)


def remove_results(directory: Path, names: Iterable[str]) -> None:
    """Delete the previous results `names` from `directory`, so that none is mistaken for a new result."""
    for path in (directory / name for name in names):
        if path.name == "images" and (path / ".conclave").exists():
            rmtree(path)
        elif not path.is_dir():
            path.unlink(missing_ok=True)


def save_feature_table(directory: Path, table: FeatureTable) -> None:
    names = {
        "features": _make_columns(table.features, _FEATURE_KEYS),
        "fields": _make_columns(table.fields, _FIELD_KEYS),
    }
    encoded_names = np.frombuffer(json.dumps(names).encode(), np.uint8)
    save_arrays(
        directory / RAW_VALUES_NAME,
        {"values": table.values, "n_cells": table.n_cells, "names": encoded_names},
    )


def load_feature_table(directory: Path) -> tuple[FeatureTable, SpatialManifest]:
    """Return the feature table in `directory` and its manifest."""
    from zipfile import BadZipFile

    if not (manifest := FeatureDirectory.read_manifest(directory)):
        raise InputError(
            f"{directory} has no {FEATURE_MANIFEST_NAME}. Create the directory with 'conclave features'."
        )
    if manifest.get("state") != "finished":
        raise InputError(f"'conclave features' did not finish in {directory}. Run it again.")
    try:
        with np.load(directory / RAW_VALUES_NAME, allow_pickle=False) as archive:
            names = json.loads(archive["names"].tobytes())
            values, n_cells = archive["values"], archive["n_cells"]
    except (BadZipFile, ValueError, EOFError, KeyError) as error:
        raise InputError(
            f"{directory / RAW_VALUES_NAME} is corrupt. Run 'conclave features' again."
        ) from error
    features = [Feature(*row) for row in _make_rows(names["features"], _FEATURE_KEYS)]
    fields = [FieldInfo(*row) for row in _make_rows(names["fields"], _FIELD_KEYS)]
    return FeatureTable(features, fields, values, n_cells), manifest


def _make_columns(rows: list[Any], keys: Iterable[str]) -> dict[str, tuple[Any, ...]]:
    return dict(zip(keys, zip(*rows, strict=True), strict=True))


def _make_rows(columns: Mapping[str, list[Any]], keys: Iterable[str]) -> Iterator[list[Any]]:
    """Yield the rows of `columns`, converting JSON lists back to tuples."""
    for row in zip(*(columns[key] for key in keys), strict=True):
        yield [tuple(value) if isinstance(value, list) else value for value in row]
