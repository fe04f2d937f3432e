"""The cluster names of a Pixie run: annotation tables and mapping CSVs. Manual edits are never discarded."""

from itertools import count
from pathlib import Path

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.annotation.positivity import ClusterProfiles
from conclave_gpu.annotation.tables import (
    AnnotationTable,
    make_blank_annotation_table,
    read_annotation_columns,
    validate_annotation_table,
)
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import casefold_name
from conclave_gpu.imaging.pixie.mapping import ClusterMapping, read_mapping
from conclave_gpu.imaging.pixie.run_directory import PHASE_NAMES, PixiePhase, PixieRun
from conclave_gpu.io.small_tables import read_small_table
from conclave_gpu.io.writers.atomic import write_atomically


def compute_phase_profiles(phase: PixiePhase) -> ClusterProfiles:
    """Return metacluster profiles from the examples of `phase`. A metacluster without any uses its means."""
    cluster_ids, values = phase.example_cluster_ids, phase.examples.values
    index_groups = group_indices_by_label(cluster_ids, phase.clusters.n_metaclusters)
    _, means = phase.clusters.aggregate_metaclusters()
    medians = np.array(
        [
            np.median(values[indices], axis=0) if len(indices) else mean
            for indices, mean in zip(index_groups, means, strict=True)
        ]
    )
    residual_std = (values - medians[cluster_ids]).std(axis=0)
    counts = np.bincount(cluster_ids, minlength=len(index_groups))
    return ClusterProfiles(medians, counts, np.maximum(residual_std, 1e-6))


def create_phase_annotations(
    run: PixieRun, phase_name: str, names: list[str] | None = None
) -> AnnotationTable:
    """Return a new annotation table for a phase, with `names` as its annotations if set."""
    phase = run.phases[phase_name]
    table = make_blank_annotation_table(compute_phase_profiles(phase), run.channels, phase.fingerprint)
    return AnnotationTable(table.columns | {"annotation": names or table.names})


def read_phase_annotations(run: PixieRun, phase_name: str) -> AnnotationTable:
    """Read the annotation table of a phase, or create one if its file does not exist."""
    path = run.get_annotation_path(phase_name)
    if not path.exists():
        return create_phase_annotations(run, phase_name)
    return _validate_annotations(run, phase_name, read_annotation_columns(path), path)


def _validate_annotations(
    run: PixieRun, phase_name: str, columns: dict[str, list[str]], path: Path
) -> AnnotationTable:
    phase = run.phases[phase_name]
    cluster_sizes = np.bincount(phase.example_cluster_ids, minlength=phase.clusters.n_metaclusters)
    return validate_annotation_table(columns, cluster_sizes, phase.fingerprint, path)


def read_downloaded_annotations(run: PixieRun, path: Path) -> tuple[str, AnnotationTable]:
    """Return the phase name and annotation table in a file downloaded from an annotation page."""
    columns = read_annotation_columns(path, "method", "clustering")
    phase_names = set(map(casefold_name, columns["method"]))
    if len(phase_names) != 1 or not phase_names <= set(PHASE_NAMES) or not any(columns["clustering"]):
        raise InputError(
            f"{path} must annotate either pixel or cell clusters. Download it from an annotation page of "
            "this run."
        )
    (phase_name,) = phase_names
    return phase_name, _validate_annotations(run, phase_name, columns, path)


def read_run_mapping(run: PixieRun, phase_name: str, path: Path) -> ClusterMapping:
    """Read the mapping CSV at `path` and validate it against the non-empty nodes of a phase."""
    return read_mapping(path, phase_name, run.phases[phase_name].clusters.counts > 0)


def is_mapping_edited(run: PixieRun, phase_name: str) -> bool:
    """Return whether the mapping CSV of a phase differs from the mapping in the manifest of `run`."""
    if not (path := run.get_mapping_path(phase_name)).exists():
        return False
    if not (manifest_entry := run.manifest.get("mappings", {}).get(phase_name)):
        return True
    try:
        current = read_mapping(path, phase_name, np.array(manifest_entry["metaclusters"]) > 0)
    except InputError:
        return True
    original = ClusterMapping(np.array(manifest_entry["metaclusters"]), manifest_entry["names"])
    return not current.equals(original) or len(read_small_table(path)) > len(original.to_columns(phase_name))


def find_manually_edited_files(run: PixieRun) -> list[Path]:
    """Return the files of `run` in which clusters were manually named or merged."""
    annotation_paths = [
        path
        for path in map(run.get_annotation_path, PHASE_NAMES)
        if path.exists() and AnnotationTable(read_annotation_columns(path)).has_manual_edits
    ]
    return annotation_paths + [
        run.get_mapping_path(name) for name in PHASE_NAMES if is_mapping_edited(run, name)
    ]


def back_up_edited_file(run: PixieRun, path: Path) -> None:
    """Back up the manually edited file at `path` before it is overwritten."""
    candidates = (run.path / "annotations" / f"replaced_{number}_{path.name}" for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    with write_atomically(backup_path) as temporary_path:
        temporary_path.write_bytes(path.read_bytes())
    log.info("The previous %s was backed up as %s.", path.name, backup_path)
