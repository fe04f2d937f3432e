"""`conclave remap`: merging and naming a Pixie run's clusters."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from conclave_gpu.annotation.tables import AnnotationTable
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.imaging.cell_table import list_image_files
from conclave_gpu.imaging.pixie import names
from conclave_gpu.imaging.pixie.clusters import convert_to_som_settings, group_nodes
from conclave_gpu.imaging.pixie.job import complete_run
from conclave_gpu.imaging.pixie.result_files import list_result_files, require_distinct_column_names
from conclave_gpu.imaging.pixie.run_directory import PHASE_NAMES, PixieRun
from conclave_gpu.imaging.settings import ImagingSettings, MapSettings
from conclave_gpu.results.stage_timer import StageTimer


@dataclass(frozen=True)
class RemapChanges:
    """The changes requested in addition to edits of the run's files. Dictionaries are keyed by phase."""

    annotation_paths: Sequence[Path] = ()
    mapping_paths: dict[str, Path] = field(default_factory=dict)
    metacluster_counts: dict[str, int] = field(default_factory=dict)
    settings: ImagingSettings | None = None
    recluster_cells: bool = False
    relocated_masks: Path | None = None

    @property
    def regrouped_phases(self) -> set[str]:
        """The names of the phases whose metaclusters are replaced."""
        return {*self.mapping_paths, *self.metacluster_counts, *["cell"] * self.recluster_cells}


def remap_clusters(
    run_directory: Path, changes: RemapChanges, backend: Backend, write_reports: bool = True
) -> PixieRun:
    """Merge and rename clusters by lookup. Only `changes.recluster_cells` trains a map, the cell SOM."""
    with PixieRun.open(run_directory).lock():
        # Open the run again, as it may have changed before the lock was acquired.
        return _remap_locked_run(PixieRun.open(run_directory), changes, backend, write_reports)


def _remap_locked_run(
    run: PixieRun, changes: RemapChanges, backend: Backend, write_reports: bool
) -> PixieRun:
    if changes.settings:
        cell_settings = (changes.settings if changes.recluster_cells else run.settings).cells
        run.settings = replace(
            changes.settings, channels=run.settings.channels, pixels=run.settings.pixels, cells=cell_settings
        )
        require_distinct_column_names(run.settings, run.manifest["markers"])
    annotation_tables = {
        phase_name: names.read_phase_annotations(run, phase_name) for phase_name in PHASE_NAMES
    }
    for phase_name, imported_table in (
        names.read_downloaded_annotations(run, path) for path in changes.annotation_paths
    ):
        if phase_name in changes.regrouped_phases:
            raise InputError(
                f"--annotations names the current {phase_name} clusters, which another option would replace. "
                "Omit one of the two options."
            )
        annotation_tables[phase_name] = annotation_tables[phase_name].merge_imported(
            imported_table, run.get_annotation_path(phase_name)
        )
    backup_paths: list[Path] = []
    for phase_name in PHASE_NAMES:
        is_edited = names.is_mapping_edited(run, phase_name)
        mapping_path, metacluster_count = (
            changes.mapping_paths.get(phase_name),
            changes.metacluster_counts.get(phase_name),
        )
        is_reclustered = phase_name == "cell" and changes.recluster_cells
        if mapping_path and (metacluster_count or is_reclustered):
            raise InputError(
                f"--{phase_name}-mapping applies to the current clusters. "
                "Omit the options that would replace them."
            )
        if is_edited and phase_name not in changes.regrouped_phases:
            mapping_path = run.get_mapping_path(phase_name)
            if annotation_tables[phase_name].names != run.manifest.get("names", {}).get(phase_name):
                raise InputError(
                    f"Both {mapping_path} and the names of the {phase_name} clusters were changed. "
                    f"To use the file, pass it as --{phase_name}-mapping; to use the names, remove it."
                )
        if is_edited:
            backup_paths.append(run.get_mapping_path(phase_name))
        if is_edited or phase_name in changes.regrouped_phases:
            if (
                annotation_tables[phase_name].has_manual_edits
                and run.get_annotation_path(phase_name).exists()
            ):
                backup_paths.append(run.get_annotation_path(phase_name))
            annotation_tables[phase_name] = _regroup_phase(
                run, phase_name, mapping_path, metacluster_count, is_reclustered
            )
    if changes.recluster_cells:
        del annotation_tables["cell"]
    fields = run.open_fields(changes.relocated_masks)
    run.protect_inputs(list_image_files(fields), list_result_files(run.path))
    return complete_run(run, fields, annotation_tables, StageTimer(backend), write_reports, backup_paths)


def _regroup_phase(
    run: PixieRun,
    phase_name: str,
    mapping_path: Path | None,
    metacluster_count: int | None,
    is_reclustered: bool,
) -> AnnotationTable:
    """Replace a phase's metaclusters from `mapping_path` or `metacluster_count`; return its new table."""
    phase, section = run.phases[phase_name], f"{phase_name}s"
    if mapping_path:
        metaclusters, cluster_names = names.read_run_mapping(run, phase_name, mapping_path)
        run.phases[phase_name] = phase.replace_metaclusters(metaclusters)
        return names.create_phase_annotations(run, phase_name, cluster_names)
    map_settings: MapSettings = getattr(run.settings, section)
    map_settings = parse_setting(
        type(map_settings),
        asdict(map_settings) | {"metaclusters": metacluster_count or map_settings.metaclusters},
        section,
    )
    convert_to_som_settings(map_settings)  # rejects more metaclusters than nodes
    run.settings = replace(run.settings, **{section: map_settings})
    if not is_reclustered:
        old_clusters = phase.clusters
        sums = old_clusters.means * old_clusters.counts[:, None]
        new_clusters = group_nodes(
            old_clusters.features, old_clusters.codes, old_clusters.counts, sums, map_settings
        )
        run.phases[phase_name] = phase.replace_metaclusters(new_clusters.metaclusters)
    return names.create_phase_annotations(run, phase_name)
