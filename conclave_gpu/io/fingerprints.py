"""Checksums of input files, computed on background threads."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Semaphore, Thread
from typing import Any, NamedTuple

import pyarrow as pa

from conclave_gpu.core.errors import InputError
from conclave_gpu.io.remote import restore_urls


class FileState(NamedTuple):
    size: int
    modification_time: int


def get_file_state(path: Path) -> FileState:
    status = path.stat()
    return FileState(status.st_size, status.st_mtime_ns)


def require_unchanged(path: Path, initial_state: FileState) -> None:
    """Raise `InputError` if the file was modified since `initial_state` was recorded."""
    if get_file_state(path) != initial_state:
        raise InputError(f"{path} changed while it was being read. Run again once it is complete.")


class Fingerprinter:
    """Hashes each file once. Its threads are daemons, so that a failed command exits without waiting."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._initial_states = {path: get_file_state(path) for path in paths}
        self._futures: dict[Path, Future[dict[str, Any]]] = {}
        self._queue: deque[Path] = deque()
        # The thread that calls `wait` also hashes, so a job limited to one thread starts none.
        self._thread_semaphore = Semaphore(pa.cpu_count() - 1)

    def start_hashing(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._futures:
                self._futures[path] = Future()
                self._queue.append(path)
                if self._thread_semaphore.acquire(blocking=False):
                    Thread(target=self._run_thread, name="conclave-hashing", daemon=True).start()

    def wait_for_fingerprints(self, paths: Sequence[Path]) -> list[dict[str, Any]]:
        """Block until `paths` are hashed, and return each file's path, size and SHA-256."""
        self.start_hashing(paths)
        self._drain_queue()
        return [self._futures[path].result() for path in paths]

    def _run_thread(self) -> None:
        self._drain_queue()
        self._thread_semaphore.release()

    def _drain_queue(self) -> None:
        with suppress(IndexError):  # the queue is empty
            while path := self._queue.popleft():
                try:
                    fingerprint = _compute_fingerprint(path)
                    # The digest must match the content that was decoded, possibly much earlier.
                    require_unchanged(path, self._initial_states[path])
                    self._futures[path].set_result(fingerprint)
                except (OSError, MemoryError, InputError) as error:
                    self._futures[path].set_exception(error)


def _compute_fingerprint(path: Path) -> dict[str, Any]:
    """Hash the file at `path`, or the relative names and contents of all files in that directory."""
    digest, size = hashlib.sha256(), 0
    for member in sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]:
        if member != path:
            digest.update(os.fsencode(member.relative_to(path).as_posix()) + b"\0")
        with member.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
            size += file.tell()
    return {"path": restore_urls(str(path)), "bytes": size, "digest": f"sha256:{digest.hexdigest()}"}
