"""The directory of a consensus run and its manifest, run.json. docs/formats.md describes them."""

import platform
import shutil
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

from conclave_gpu.annotation.hierarchy import Hierarchy
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.storage.serialization import load_clustering, load_model
from conclave_gpu.core.errors import InputError
from conclave_gpu.io import remote
from conclave_gpu.io.file_source import FileSource
from conclave_gpu.io.source import CellSource
from conclave_gpu.results.directory import ResultDirectory
from conclave_gpu.results.inputs import RecordedInputs, list_input_files
from conclave_gpu.results.manifest import (
    CLUSTERED,
    FORMAT_VERSION,
    LABELED,
    PIXIE_KIND,
    RUN_MANIFEST_NAME,
    STARTED,
    RunManifest,
)
from conclave_gpu.results.stage_timer import StageTimer
from conclave_gpu.streaming.cohort import CellTypeFilter, Cohort

_LABELING_FILES = ("cells.parquet", "report.html", "model/model.json", "model/arrays.npz")
_RECORDED_PACKAGES = (
    "numpy",
    "numba",
    "pyarrow",
    "scipy",
    "sklearn",
    "cupy",
    "cuml",
    "cugraph",
    "cudf",
    "rmm",
)


class ConsensusManifest(RunManifest, total=False):
    inputs: list[str]
    fingerprints: list[dict[str, Any]]
    packages: dict[str, str]
    n_sampled: int
    marker_weights: dict[str, float]
    clusters: dict[str, int]
    named_by: dict[str, int]
    cell_signatures: bool
    compensation: dict[str, Any]
    applied_steps: dict[str, bool]
    qc_files: list[str]
    hierarchy: dict[str, Any]
    subtypes: dict[str, str]
    within: str
    model_from: str


class RunDirectory(ResultDirectory[ConsensusManifest]):
    """A consensus run. The manifest's `state` marks files as valid only after they are written."""

    manifest_name = RUN_MANIFEST_NAME
    format_version = FORMAT_VERSION
    output_names = (
        *(f"{name}.parquet" for name in ("cells", "clusters", "positions")),
        *(f"qc/{name}.parquet" for name in ("tiles", "means", "embedding")),
        *(f"qc/{name}.csv" for name in ("samples", "types", "jsd", "regions", "region_neighbours")),
        *(f"qc/{name}.csv" for name in ("agreement", "clusters", "overlaps", "markers")),
    )

    @classmethod
    def open(cls, path: str | Path) -> Self:
        if not (manifest := cls.read_manifest(Path(path))):
            raise InputError(
                f"{path} is not a run directory: it has no {RUN_MANIFEST_NAME}. Create one with "
                "'conclave cluster'."
            )
        return cls(Path(path), manifest)

    @classmethod
    def from_source(
        cls, path: Path, inputs: Sequence[str | Path], source: CellSource, settings: Settings
    ) -> Self:
        """Return a new run at `path` without writing anything."""
        manifest = ConsensusManifest(
            state=STARTED,
            inputs=[remote.format_manifest_path(location) for location in inputs],
            fingerprints=[],  # filled in once the input has been read
            settings=settings.as_dict(),
            markers=source.markers,
            stages={},
        )
        return cls(path, manifest)

    @property
    def _consensus_manifest(self) -> ConsensusManifest:
        """The manifest. Jobs read it before they write, so this check protects a Pixie run's files."""
        if self.manifest.get("kind") == PIXIE_KIND:
            raise InputError(
                f"{self.path} contains a Pixie run. Use 'conclave remap' on it, or pass this command "
                "another directory."
            )
        return self.manifest

    @property
    def settings(self) -> Settings:
        return Settings.restore(self._consensus_manifest["settings"])

    @property
    def is_labeled(self) -> bool:
        return self._consensus_manifest["state"] == LABELED

    @property
    def has_clusters(self) -> bool:
        return self._consensus_manifest["state"] != STARTED and "clusters" in self.manifest

    @cached_property
    def clustering(self) -> Clustering:
        if not self.has_clusters:
            raise InputError(f"{self.path} contains no finished clustering. Run 'conclave cluster' first.")
        return load_clustering(self.path, self.manifest["markers"], self.settings.methods)

    @cached_property
    def model(self) -> Model:
        self.require_labels()
        return load_model(self.path / "model")

    @property
    def parent(self) -> "RunDirectory | None":
        """The run whose type this run subclusters, or None for a top-level run."""
        return RunDirectory.open(self.path.resolve().parents[1]) if "within" in self.manifest else None

    @property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(**(self.parent or self).manifest.get("hierarchy", {}))

    def create_cohort(self, source: CellSource, backend: Backend) -> Cohort:
        """Return the cells of `source`, restricted to the parent's type if this is a subrun."""
        if not (parent := self.parent):
            return Cohort(source, backend)
        parent.require_labels()
        if not parent.manifest["summary"]["types"].get(cell_type := self.manifest["within"]):
            raise InputError(
                f"The type {cell_type!r} no longer has cells in {parent.path}. Subcluster another type."
            )
        return Cohort(source, backend, CellTypeFilter(parent.path / "cells.parquet", cell_type))

    def require_labels(self) -> None:
        if not self.is_labeled:
            raise InputError(f"The cells of {self.path} are not labelled yet. Run 'conclave label' first.")

    def get_annotation_path(self, method: str) -> Path:
        return self.path / "annotations" / f"annotation_template_{method}.csv"

    def reopen_inputs(
        self, backend: Backend | None = None, relocated_inputs: Sequence[str | Path] = ()
    ) -> CellSource:
        """Open the recorded inputs or `relocated_inputs`; raise `InputError` if their content changed."""
        source = self._recorded_inputs.open_source(relocated_inputs, backend)
        self._verify_inputs(source, relocated_inputs)
        return source

    def reopen_cohort(self, backend: Backend, relocated_inputs: Sequence[str | Path] = ()) -> Cohort:
        """Reopen the inputs as a cohort, hashing the files while the first pass reads them."""
        source = self._recorded_inputs.open_source(relocated_inputs, backend)
        self.protect_inputs(list_input_files(source))
        cohort = self.create_cohort(source, backend)
        sizes = [path.stat().st_size for path in source.files]
        # Input of another size is rejected before it is parsed, which could fail for that reason.
        if sizes == [fingerprint["bytes"] for fingerprint in self.manifest["fingerprints"]]:
            cohort.run_first_pass()
        self._verify_inputs(source, relocated_inputs)
        return cohort

    @property
    def _recorded_inputs(self) -> RecordedInputs:
        settings = self.settings.input
        return RecordedInputs(self.path, self.manifest["inputs"], self.manifest["fingerprints"], settings)

    def _verify_inputs(self, source: FileSource, relocated_inputs: Sequence[str | Path]) -> None:
        self._recorded_inputs.verify_source(source)
        if relocated_inputs:
            self.manifest["inputs"] = [remote.format_manifest_path(location) for location in relocated_inputs]
            self.manifest["fingerprints"] = source.get_fingerprints()

    def record_state(
        self, state: str, timer: StageTimer | None = None, /, **fields: Unpack[ConsensusManifest]
    ) -> None:
        """Write run.json with `state`, `fields` and the stage times of `timer`."""
        fields["state"] = state
        if timer:
            versions = {
                name: sys.modules[name].__version__ for name in _RECORDED_PACKAGES if name in sys.modules
            }
            packages = {**self.manifest.get("packages", {}), "python": platform.python_version(), **versions}
            fields |= {"device": timer.backend.description, "packages": packages}
            fields["stages"] = self.manifest["stages"] | timer.stages
        self.update_manifest(fields)

    def discard_results(self) -> None:
        """Remove the files of phase 2, so that stale results cannot be read as current."""
        self.manifest.pop("summary", None)
        self.manifest.pop("subtypes", None)
        self.record_state(CLUSTERED if self.has_clusters else STARTED)
        shutil.rmtree(self.path / "model" / "subtypes", ignore_errors=True)
        for name in _LABELING_FILES:
            (self.path / name).unlink(missing_ok=True)
        for name in self.manifest.pop("qc_files", ()):
            (self.path / "qc" / Path(name).name).unlink(missing_ok=True)
