"""Completed work, stored in a result directory so that an interrupted command can resume."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, Self

import numpy as np

from conclave_gpu import __version__
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.io.writers.atomic import sync_path, write_atomically
from conclave_gpu.results.arrays import CORRUPTION_ERRORS

CHECKPOINT_DIRECTORY_NAME = ".checkpoints"
FLUSH_INTERVAL_SECONDS = 5.0
"""The interval between flushes. A shorter stage writes no checkpoint."""
_MAX_BUFFERED_BYTES = 32 << 20

ArrayGroup = dict[str, np.ndarray]


class Checkpoints:
    """Named groups of arrays, valid only for the same identity: a sequence of arrays and JSON values."""

    def __init__(self, output_directory: Path, stage: str, get_identity: Callable[[], Iterable[Any]]) -> None:
        """`get_identity` is called lazily, because it may wait for the input to be hashed."""
        self.output_directory = output_directory
        self._root = output_directory / CHECKPOINT_DIRECTORY_NAME
        self._stage = stage
        self._get_identity = get_identity
        self._buffer: ArrayGroup = {}
        self._buffered_bytes = 0
        self._last_flush_time = time.monotonic()
        # Groups are requested in the order in which they were written, so each file is read once.
        self._load_groups = lru_cache(maxsize=1)(_load_groups)
        self._paths_by_group: dict[str, Path] = {}
        if self.has_any_directory():
            for path in self.directory.glob("[!.]*.npz"):
                self._paths_by_group |= dict.fromkeys(_read_group_names(path), path)
        if self._paths_by_group:
            log.info("Resuming from the checkpoints of the %s stage in %s.", stage, output_directory)

    @cached_property
    def directory(self) -> Path:
        digest = blake2b(__version__.encode(), digest_size=12)
        for component in self._get_identity():
            is_array = isinstance(component, np.ndarray)
            digest.update(json.dumps(component.shape if is_array else component, default=str).encode())
            digest.update(component.tobytes() if is_array else b"")
        return self._root / f"{self._stage}-{digest.hexdigest()}"

    def has_any_directory(self) -> bool:
        """Return whether this stage has checkpoints of any identity."""
        return any(self._root.glob(f"{self._stage}-*"))

    def load_group(self, name: str) -> ArrayGroup:
        """Return the group `name`, or an empty dictionary if it is missing or corrupt."""
        if name not in self._paths_by_group:
            return {}
        return dict(self._load_groups(self._paths_by_group[name]).get(name, {}))

    def store_group(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Buffer `arrays` as the group `name`. They must not be modified afterwards."""
        self._buffer |= {f"{name}:{key}": np.asarray(value) for key, value in arrays.items()}
        self._buffered_bytes += sum(np.asarray(value).nbytes for value in arrays.values())
        if (
            time.monotonic() - self._last_flush_time >= FLUSH_INTERVAL_SECONDS
            or self._buffered_bytes > _MAX_BUFFERED_BYTES
        ):
            self._flush_buffer()

    @contextmanager
    def flush_on_exit(self) -> Iterator[Self]:
        """Flush the buffer if the block is interrupted, or on exit if the stage already has checkpoints."""
        try:
            yield self
        except (KeyboardInterrupt, SystemExit):
            with suppress(OSError):
                self._flush_buffer()
            raise
        if self.has_any_directory():
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if self._buffer:
            file_stem = blake2b(repr(list(self._buffer)).encode(), digest_size=12).hexdigest()
            # No fsync: a group that a power loss corrupts fails its checksum and is recomputed.
            with write_atomically(self.directory / f"{file_stem}.npz", sync=False) as temporary_path:
                np.savez(temporary_path, **self._buffer)  # type: ignore[arg-type]
        self._buffer = {}
        self._buffered_bytes = 0
        self._last_flush_time = time.monotonic()


class Journal:
    """Checkpoints that remain part of the result: an append-only file with one JSON record per line."""

    def __init__(self, path: Path, key_fields: Sequence[str]) -> None:
        self._path = path
        self._key_fields = key_fields

    def recover_records(self) -> dict[tuple[Any, ...], dict[str, Any]]:
        """Return the records by their `key_fields`, and remove a last line that a crash left incomplete."""
        content = self._path.read_bytes() if self._path.exists() else b""
        complete_lines, newline, incomplete_line = content.rpartition(b"\n")
        try:
            records = {
                tuple(record[name] for name in self._key_fields): record
                for record in map(json.loads, complete_lines.splitlines())
            }
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._path} is corrupt. Delete it to start again.") from error
        if incomplete_line:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_bytes(complete_lines + newline)
        return records

    def append_record(self, record: Mapping[str, Any]) -> None:
        """Append `record` durably."""
        is_new_file = not self._path.exists()
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        sync_path(self._path)
        if is_new_file:
            sync_path(self._path.parent)


def discard_checkpoints(output_directory: Path, stage: str = "") -> None:
    """Remove the checkpoints of `stage`, or of all stages."""
    for directory in (output_directory / CHECKPOINT_DIRECTORY_NAME).glob(f"{stage}*"):
        shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):  # it does not exist, or contains another stage's checkpoints
        (output_directory / CHECKPOINT_DIRECTORY_NAME).rmdir()


def _read_group_names(path: Path) -> set[str]:
    with suppress(*CORRUPTION_ERRORS), path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        return {key.partition(":")[0] for key in archive.files}
    return set()


def _load_groups(path: Path) -> dict[str, ArrayGroup]:
    """Return a file's groups by name, except those whose checksums show corruption."""
    groups: dict[str, ArrayGroup] = defaultdict(dict)
    corrupt_names = set()
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        for key in archive.files:
            name, _, field = key.partition(":")
            try:
                groups[name][field] = archive[key]
            except CORRUPTION_ERRORS:
                corrupt_names.add(name)
    return {name: arrays for name, arrays in groups.items() if name not in corrupt_names}
