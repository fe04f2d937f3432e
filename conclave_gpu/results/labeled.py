"""One read-only interface to the labelled cells of a consensus, FlowSOM or Pixie result."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import pyarrow.parquet as pq

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.results.inputs import RecordedInputs
from conclave_gpu.results.manifest import (
    FLOWSOM_MANIFEST_NAME,
    LABELED,
    PIXIE_KIND,
    RUN_MANIFEST_NAME,
    read_versioned_json,
)

type Workflow = Literal["consensus", "FlowSOM", "Pixie"]


class LabeledResult(ABC):
    """A result whose cells.parquet has one labelled row per cell. `open_labeled_result` returns one."""

    workflow: ClassVar[Workflow]
    label_column: ClassVar[str] = "cell_type"
    sample_column: ClassVar[str] = "sample"
    _completing_command: ClassVar[str]

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path = path
        self.cells_path = path / "cells.parquet"
        self._manifest = manifest
        if not self._is_complete():
            raise InputError(
                f"The cells of {path} are not labelled yet. Run 'conclave {self._completing_command}' first."
            )

    @cached_property
    def levels(self) -> list[str]:
        """The label columns of cells.parquet, in file order. They include `label_column`."""
        return [name for name in pq.read_schema(self.cells_path).names if self._is_level(name)]

    @property
    @abstractmethod
    def type_names(self) -> list[str]:
        """The types of `label_column` as strings, even empty ones, without the label of excluded cells."""

    @property
    def sample_names(self) -> list[str]:
        """The values of `sample_column`, in input order."""
        return self._manifest["samples"]

    @property
    @abstractmethod
    def inputs(self) -> RecordedInputs | None:
        """The tables with the marker values, row for row; None if cells.parquet itself contains them."""

    def require_workflow(self, command: str, *workflows: Workflow) -> None:
        """Raise `InputError` unless this result is from one of the `workflows` that `command` supports."""
        if self.workflow not in workflows:
            raise InputError(
                f"{self.path} contains a {self.workflow} run, but 'conclave {command}' requires a "
                f"{' or '.join(workflows)} run."
            )

    def _is_complete(self) -> bool:
        return self._manifest.get("state") == LABELED

    @abstractmethod
    def _is_level(self, column: str) -> bool: ...


class _ConsensusResult(LabeledResult):
    workflow = "consensus"
    _completing_command = "label"

    @property
    def type_names(self) -> list[str]:
        return list(self._manifest["summary"]["types"])

    @property
    def inputs(self) -> RecordedInputs:
        manifest = self._manifest
        settings = InputSettings(**manifest["settings"]["input"])
        return RecordedInputs(self.path, manifest["inputs"], manifest["fingerprints"], settings)

    def _is_level(self, column: str) -> bool:
        return column.startswith(("cell_type", "cell_subtype"))


class _PixieResult(LabeledResult):
    workflow = "Pixie"
    sample_column = "fov"
    _completing_command = "pixie"

    @property
    def type_names(self) -> list[str]:
        return self._manifest["summary"]["types"]["cell_type"]

    @property
    def inputs(self) -> None:
        return None

    def _is_level(self, column: str) -> bool:
        return column in ("cell_meta_cluster", "cell_type", *self._manifest["settings"]["hierarchy"])


class _FlowSomResult(LabeledResult):
    """Its labels are integers."""

    workflow = "FlowSOM"
    label_column = "metacluster"
    _completing_command = "flowsom"

    @property
    def type_names(self) -> list[str]:
        return [str(metacluster) for metacluster in range(self._manifest["n_metaclusters"])]

    @cached_property
    def sample_names(self) -> list[str]:
        # The manifest omits them, and the CSV files escape names that a spreadsheet would evaluate.
        names: dict[str, None] = {}
        with pq.ParquetFile(self.cells_path, read_dictionary=[self.sample_column]) as file:
            for batch in file.iter_batches(columns=[self.sample_column]):
                names |= dict.fromkeys(batch.column(0).unique().to_pylist())
        return list(names)

    @property
    def inputs(self) -> RecordedInputs:
        fingerprints = self._manifest["inputs"]
        locations = [fingerprint["path"] for fingerprint in fingerprints]
        return RecordedInputs(self.path, locations, fingerprints, InputSettings(**self._manifest["reading"]))

    def _is_complete(self) -> bool:
        return bool(self._manifest.get("complete"))

    def _is_level(self, column: str) -> bool:
        return column in ("node", "metacluster")


def has_labeling_manifest(path: Path) -> bool:
    """Return whether `path` is the directory of a consensus, FlowSOM or Pixie run, complete or not."""
    return any((path / name).is_file() for name in (RUN_MANIFEST_NAME, FLOWSOM_MANIFEST_NAME))


def open_labeled_result(path: str | Path) -> LabeledResult:
    """Open the result directory `path`; raise `InputError` unless it contains a complete labelled result."""
    path = Path(path)
    if (path / RUN_MANIFEST_NAME).is_file():
        manifest = read_versioned_json(path / RUN_MANIFEST_NAME)
        if manifest.get("kind") == PIXIE_KIND:
            return _PixieResult(path, manifest)
        return _ConsensusResult(path, manifest)
    if (path / FLOWSOM_MANIFEST_NAME).is_file():
        return _FlowSomResult(path, read_versioned_json(path / FLOWSOM_MANIFEST_NAME, format_key="format"))
    raise InputError(
        f"{path} is not a run directory: it has no {RUN_MANIFEST_NAME} or {FLOWSOM_MANIFEST_NAME}. "
        "Create one with "
        "'conclave run'."
    )
