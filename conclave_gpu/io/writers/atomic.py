"""Atomic, durable file writes: after a crash or power loss, a path has its old or its new content."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TEMPORARY_PREFIX = ".partial-"
# Some network and FUSE file systems implement no fsync, and a writable directory need not be readable.
_SYNC_UNAVAILABLE_ERRNOS = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES


@contextmanager
def write_atomically(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    It has the suffix of `path`, from which libraries infer the format. `sync=False` skips fsync, for a
    file whose reader detects and tolerates corruption.
    """
    create_directory(path.parent)
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        if sync:
            replace_durably(temporary_path, path)
        else:
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_durably(temporary_path: Path, path: Path) -> None:
    """Sync the data of `temporary_path`, rename it to `path`, and sync the directory entry."""
    sync_path(temporary_path)
    temporary_path.replace(path)
    sync_path(path.parent)


def create_directory(directory: Path) -> list[Path]:
    """Create `directory` and its missing parents durably. Return those created, innermost first."""
    if directory.is_dir():
        return []
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing_directories:
        sync_path(path.parent)
    return missing_directories


def sync_path(path: Path) -> None:
    """Flush a file or directory to storage, where the platform and file system support that."""
    is_windows = sys.platform == "win32"  # which syncs only files that are open for writing
    try:
        descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNAVAILABLE_ERRNOS:
            raise


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files that a killed process left under `directory`."""
    for path in directory.rglob(f"{_TEMPORARY_PREFIX}[0-9]*-*"):
        if path.is_file():
            path.unlink()
