"""Subruns: each subclustering of a type is a run under subclusters/ that excludes all other cells."""

import re
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

from conclave_gpu.annotation.hierarchy import Hierarchy, qualify_subtype_name
from conclave_gpu.annotation.naming import NO_MARKER_NAME
from conclave_gpu.consensus.annotations import get_qualified_name, list_type_names, list_voted_names
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.cell_types import Vocabulary, make_label_key
from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.progress import log
from conclave_gpu.core.settings_layers import merge_layers
from conclave_gpu.results.manifest import RUN_MANIFEST_NAME


def _list_clustered_subruns(run: RunDirectory) -> list[RunDirectory]:
    subruns = (
        RunDirectory.open(path.parent) for path in sorted(run.path.glob(f"subclusters/*/{RUN_MANIFEST_NAME}"))
    )
    return [subrun for subrun in subruns if subrun.has_clusters]


def list_current_subruns(run: RunDirectory) -> list[RunDirectory]:
    """Return the subruns of the current input and types of `run`. The others' files are kept, unused."""
    current = _find_current_subruns(run)
    current_paths = {subrun.path for subrun in current}
    for subrun in _list_clustered_subruns(run):
        if subrun.path not in current_paths:
            log.warning(
                "Skipping %s: its input changed, or its type %r no longer exists.",
                subrun.path,
                subrun.manifest["within"],
            )
    return current


def _find_current_subruns(run: RunDirectory) -> list[RunDirectory]:
    def get_digests(subrun: RunDirectory) -> list[str]:
        return [fingerprint["digest"] for fingerprint in subrun.manifest["fingerprints"]]

    types, subruns = _get_types_by_key(run), _list_clustered_subruns(run)
    types_without_subrun = types.keys() - {make_label_key(subrun.manifest["within"]) for subrun in subruns}
    # A directory is named after its type's original name, which applies again if the renames are undone.
    types_by_directory_name = {
        _make_directory_name(key): types[key]
        for key in types_without_subrun
        if make_label_key(run.hierarchy.get_current_name(key)) == key
    }
    current = []
    for subrun in subruns:
        name = types.get(make_label_key(subrun.manifest["within"])) or types_by_directory_name.get(
            subrun.path.name
        )
        if name and get_digests(subrun) == get_digests(run):
            subrun.manifest["within"] = name
            current.append(subrun)
    return current


def build_subrun_settings(run: RunDirectory, overrides: Sequence[Mapping[str, Any]]) -> Settings:
    """Return the settings of `run` with `overrides`. Another transform inherits no transform parameter."""
    inherited = run.manifest["settings"]
    input_overrides = merge_layers(Settings, *overrides).get("input") or {}
    transform = input_overrides.get("transform") or ("arcsinh" if input_overrides.get("cofactor") else None)
    if transform in (None, inherited["input"]["transform"]):
        return Settings.build(inherited, *overrides)
    input_settings = inherited["input"] | {"transform": transform, "cofactor": None, "logicle_top": None}
    return Settings.build(inherited | {"input": input_settings}, *overrides)


def resolve_type_name(run: RunDirectory, name: str) -> str:
    """Return the run's spelling of the type `name`; raise `InputError` if no cell has it."""
    types = _get_types_by_key(run)
    if make_label_key(name) not in types:
        raise InputError(
            f"No cell of {run.path} has the type {name!r}.{format_suggestions(name, types.values())}"
        )
    return types[make_label_key(name)]


def list_annotated_names(run: RunDirectory) -> list[str]:
    """Return every type and subtype name in the annotation tables, before renames."""
    names = _list_annotated_types(run)
    for subrun in _find_current_subruns(run):
        names += [name for name in _list_annotated_types(subrun) if not name.endswith(NO_MARKER_NAME)]
    return names


def propagate_renames(run: RunDirectory, hierarchy: Hierarchy) -> None:
    """Update each subrun to its type's name in the new `hierarchy`, unless the type is merged with others.

    Subtype names that start with their type's name change too, so their entries in `hierarchy` are moved.
    """
    renames = {
        (make_label_key(run.hierarchy.get_current_name(name)), hierarchy.get_current_name(name))
        for name in Vocabulary.from_names(list_voted_names(run)).types[:-1]
    }
    for subrun in _find_current_subruns(run):
        type_key = make_label_key(subrun.manifest["within"])
        new_names = {new_name for old_key, new_name in renames if old_key == type_key}
        source_keys = {
            old_key
            for old_key, new_name in renames
            if make_label_key(new_name) in map(make_label_key, new_names)
        }
        if source_keys == {type_key}:
            for name in set(list_type_names(subrun)):
                hierarchy.move_entries(
                    get_qualified_name(subrun, name), qualify_subtype_name(min(new_names), name)
                )
            subrun.record_state(subrun.manifest["state"], within=min(new_names))


def _get_types_by_key(run: RunDirectory) -> dict[str, str]:
    return {make_label_key(name): name for name, count in run.manifest["summary"]["types"].items() if count}


def _list_annotated_types(run: RunDirectory) -> list[str]:
    vocabulary = Vocabulary.from_names(get_qualified_name(run, name) for name in list_type_names(run))
    return vocabulary.types[:-1]  # without the final Unknown


def get_subrun_directory(run: RunDirectory, cell_type: str) -> Path:
    """Return the subrun directory of `cell_type`, never that of another type that once had this name."""
    directories_by_type = {
        make_label_key(subrun.manifest["within"]): subrun.path for subrun in _list_clustered_subruns(run)
    }
    path = run.path / "subclusters" / _make_directory_name(cell_type)
    while path in directories_by_type.values():
        path = path.with_name(f"{path.name}-new")
    return directories_by_type.get(make_label_key(cell_type), path)


def _make_directory_name(cell_type: str) -> str:
    """Return a slug and a hash of `cell_type`, which may contain characters that paths cannot."""
    slug = re.sub(r"[^a-z0-9]+", "-", make_label_key(cell_type))[:40].strip("-") or "type"
    return f"{slug}-{blake2b(make_label_key(cell_type).encode(), digest_size=3).hexdigest()}"
