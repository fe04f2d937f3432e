"""A Pixie run's directory, with its manifest and clusters. docs/imaging.md describes the files."""

from dataclasses import asdict, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.imaging.cell_table import CELL_TABLE
from conclave_gpu.imaging.discovery import attach_masks, open_mask
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.pixie.clusters import ClusterExamples, SomClusters
from conclave_gpu.imaging.pixie.pixels import get_node_image_path
from conclave_gpu.imaging.settings import ImagingSettings
from conclave_gpu.imaging.tiff import open_planes
from conclave_gpu.io.arrays import to_numpy
from conclave_gpu.io.remote import download_url, format_manifest_path, is_url
from conclave_gpu.results.arrays import load_arrays, save_arrays
from conclave_gpu.results.directory import ResultDirectory
from conclave_gpu.results.manifest import PIXIE_KIND, RUN_MANIFEST_NAME, STARTED, RunManifest

PHASE_NAMES = ("pixel", "cell")


class PixiePhase(NamedTuple):
    """The clusters of pixels, or of cells."""

    clusters: SomClusters
    examples: ClusterExamples

    @property
    def fingerprint(self) -> str:
        content = self.clusters.codes.tobytes() + self.clusters.metaclusters.astype("<i4").tobytes()
        return "c" + blake2b(content, digest_size=5).hexdigest()

    @property
    def example_cluster_ids(self) -> np.ndarray:
        """Each example's metacluster, 0-based as in annotation tables."""
        return self.clusters.metaclusters[self.examples.nodes] - 1

    def replace_metaclusters(self, metaclusters: np.ndarray) -> "PixiePhase":
        return self._replace(clusters=replace(self.clusters, metaclusters=metaclusters))


def _pack_phase(phase: PixiePhase, prefix: str) -> dict[str, Any]:
    return {
        f"{prefix}.features": phase.clusters.features,
        f"{prefix}.codes": phase.clusters.codes,
        f"{prefix}.counts": phase.clusters.counts,
        f"{prefix}.means": phase.clusters.means,
        f"{prefix}.metaclusters": phase.clusters.metaclusters,
        f"{prefix}.examples.nodes": phase.examples.nodes,
        f"{prefix}.examples.values": phase.examples.values,
        f"{prefix}.examples.fields": phase.examples.field_indices,
        f"{prefix}.examples.x": phase.examples.x,
        f"{prefix}.examples.y": phase.examples.y,
    }


def _unpack_phase(arrays: dict[str, np.ndarray], prefix: str) -> PixiePhase:
    clusters = SomClusters(
        features=arrays[f"{prefix}.features"].tolist(),
        codes=arrays[f"{prefix}.codes"],
        counts=arrays[f"{prefix}.counts"],
        means=arrays[f"{prefix}.means"],
        metaclusters=arrays[f"{prefix}.metaclusters"],
    )
    examples = ClusterExamples(
        nodes=arrays[f"{prefix}.examples.nodes"],
        values=arrays[f"{prefix}.examples.values"],
        field_indices=arrays[f"{prefix}.examples.fields"],
        x=arrays[f"{prefix}.examples.x"],
        y=arrays[f"{prefix}.examples.y"],
    )
    return PixiePhase(clusters, examples)


class PixieManifest(RunManifest, total=False):
    seed: int
    image_files: list[str]
    mask_files: list[str]
    cells_per_field: list[int]
    pixels: dict[str, Any]
    names: dict[str, list[str]]
    mappings: dict[str, dict[str, Any]]


class PixieRun(ResultDirectory[PixieManifest]):
    manifest_name = RUN_MANIFEST_NAME

    def __init__(self, path: Path, settings: ImagingSettings, manifest: PixieManifest | None = None) -> None:
        super().__init__(path, manifest)
        self.settings = settings
        self.phases: dict[str, PixiePhase] = {}
        self.cell_nodes: np.ndarray = np.empty(0, np.int32)
        """The 1-based node of each row of the cell table; 0 if unassigned."""

    @classmethod
    def open(cls, directory: Path) -> Self:
        manifest = cls.read_manifest(directory)
        if not manifest or manifest.get("kind") != PIXIE_KIND or manifest["state"] == STARTED:
            raise InputError(f"{directory} contains no finished Pixie run. Create one with 'conclave pixie'.")
        arrays = load_arrays(directory / "model" / "clusters.npz")
        run = cls(directory, parse_setting(ImagingSettings, manifest["settings"]), manifest)
        run.phases = {name: _unpack_phase(arrays, prefix=name) for name in PHASE_NAMES}
        run.cell_nodes = arrays["cell_nodes"]
        return run

    @property
    def node_directory(self) -> Path:
        return self.path / "model" / "pixel_nodes"

    @property
    def channels(self) -> list[str]:
        """The channels that were clustered."""
        return self.phases["pixel"].clusters.features

    def get_annotation_path(self, phase_name: str) -> Path:
        return self.path / "annotations" / f"annotation_template_{phase_name}.csv"

    def get_mapping_path(self, phase_name: str) -> Path:
        return self.path / f"{phase_name}_meta_cluster_mapping.csv"

    def record_state(self, state: str, /, **fields: Unpack[PixieManifest]) -> None:
        self.update_manifest({"state": state, "settings": asdict(self.settings), **fields})

    def save_clusters(self) -> None:
        arrays = {"cell_nodes": self.cell_nodes}
        for name, phase in self.phases.items():
            arrays |= _pack_phase(phase, prefix=name)
        save_arrays(self.path / "model" / "clusters.npz", arrays)

    def read_cell_table(self) -> "CellTable":
        try:
            table = pq.ParquetFile(self.path / CELL_TABLE).read()
        except pa.ArrowInvalid as error:
            raise InputError(f"{self.path / CELL_TABLE} is corrupt. Repeat the run.") from error
        cell_counts = self.manifest["cells_per_field"]
        if len(table) != sum(cell_counts):
            raise InputError(
                f"{self.path / CELL_TABLE} has {len(table):,} rows; expected {sum(cell_counts):,}. "
                "Restore it, or repeat the run."
            )
        return CellTable(table, np.repeat(np.arange(len(cell_counts)), cell_counts))

    def open_fields(self, relocated_masks: Path | None = None) -> list[ImageField]:
        """Return the fields with their masks and node image as the only channel; no input image is read."""
        names = self.manifest["samples"]
        fields = [
            ImageField(name, {"nodes": open_planes(get_node_image_path(self.node_directory, name))[0][0]})
            for name in names
        ]
        if relocated_masks:
            fields = attach_masks(fields, relocated_masks)
            self.manifest["mask_files"] = [
                format_manifest_path(field.mask.path) for field in fields if field.mask
            ]
            return fields
        paths = [
            download_url(location) if is_url(location) else Path(location)
            for location in self.manifest["mask_files"]
        ]
        if missing_paths := [path for path in paths if not path.is_file()]:
            raise InputError(
                f"The mask {missing_paths[0]} does not exist. Pass the masks' new location with --masks."
            )
        return [
            replace(field, mask=open_mask(path, field)) for field, path in zip(fields, paths, strict=True)
        ]


class CellTable(NamedTuple):
    """The cell table, and the field index of each row."""

    table: pa.Table
    field_indices: np.ndarray

    def get_column(self, name: str) -> np.ndarray:
        return to_numpy(self.table[name])

    def get_field_rows(self, field_index: int) -> slice:
        return slice(*np.searchsorted(self.field_indices, [field_index, field_index + 1]).tolist())
