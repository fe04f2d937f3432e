"""The result directory, through which every command writes its results. docs/formats.md describes it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from conclave_gpu import __version__
from conclave_gpu.core.errors import InputError
from conclave_gpu.io import remote
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.results.checkpoints import Checkpoints, discard_checkpoints
from conclave_gpu.results.lock import lock_output_directory
from conclave_gpu.results.manifest import Manifest, read_versioned_json
from conclave_gpu.results.outputs import write_json

ENTIRE_DIRECTORY = (".",)
"""As `output_names`, rejects an input anywhere in the directory."""


class ResultDirectory[M: Manifest]:
    """A directory of results with a manifest of type `M`. Each workflow subclasses it.

    A command takes the lock, checks its inputs with `protect_inputs`, and writes its files. It writes the
    manifest that marks them as complete last.
    """

    manifest_name: ClassVar[str]
    output_names: ClassVar[tuple[str, ...]] = ()
    """The relative paths that the workflow replaces or removes, if such a file could also be an input."""
    format_version: ClassVar[int] = 1
    format_key: ClassVar[str] = "format_version"
    records_release_version: ClassVar[bool] = True

    def __init__(self, path: Path, manifest: M | None = None) -> None:
        """Write nothing yet. This release's versions are added to `manifest`, unless it has its own."""
        versions: dict[str, Any] = {self.format_key: self.format_version}
        if self.records_release_version:
            versions["version"] = __version__
        self.path = path
        self.manifest = cast("M", {**versions, **(manifest or {})})

    @classmethod
    def read_manifest(cls, path: Path) -> M | None:
        """Return the manifest stored in the directory `path`, or None if it has none."""
        manifest_path = path / cls.manifest_name
        if not manifest_path.is_file():
            return None
        return cast("M", read_versioned_json(manifest_path, cls.format_key))

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Create and lock the directory. It must be empty or contain a manifest that this release reads."""
        with lock_output_directory(self.path, self.manifest_name):
            self.read_manifest(self.path)
            yield self

    def protect_inputs(
        self, inputs: Iterable[str | Path | None], output_names: Iterable[str | Path] | None = None
    ) -> None:
        """Raise `InputError` if an input is at or under one of `output_names`, by default the class's."""
        names = self.output_names if output_names is None else output_names
        output_locations = {_resolve_location(self.path / name) for name in names}
        for input_path in dict.fromkeys(filter(None, inputs)):
            location = _resolve_location(input_path)
            if not output_locations.isdisjoint((location, *location.parents)):
                raise InputError(
                    f"The input {remote.format_manifest_path(input_path)} is inside {self.path}, "
                    "whose files would be "
                    "replaced by the results. Move the input, or write to another directory."
                )

    def update_manifest(self, fields: M) -> None:
        """Add `fields` to the manifest and write it."""
        cast("dict[str, Any]", self.manifest).update(fields)
        write_json(self.path / self.manifest_name, self.manifest)

    def write_file(self, name: str) -> AbstractContextManager[Path]:
        """Return a context whose temporary path atomically replaces the file `name` on success."""
        return write_atomically(self.path / name)

    def open_checkpoints(self, stage: str, get_identity: Callable[[], Iterable[Any]]) -> Checkpoints:
        return Checkpoints(self.path, stage, get_identity)

    def discard_checkpoints(self, stage: str = "") -> None:
        """Remove the checkpoints of `stage`, or of all stages."""
        discard_checkpoints(self.path, stage)


def _resolve_location(path: str | Path) -> Path:
    """Resolve symbolic links, and map the local copy of a remote object to its URL."""
    return Path(remote.format_manifest_path(path if remote.is_url(path) else Path(path).resolve()))
