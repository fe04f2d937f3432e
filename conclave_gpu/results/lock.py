"""The exclusive lock of a result directory. The operating system releases it if its process dies."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from conclave_gpu.core.errors import ConclaveError, InputError
from conclave_gpu.core.progress import log
from conclave_gpu.io.writers.atomic import create_directory, remove_partial_files
from conclave_gpu.results.outputs import require_empty_or_result_directory

_LOCK_NAME = ".lock"
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def lock_output_directory(output_directory: Path, manifest_name: str) -> Iterator[None]:
    """Create and exclusively lock `output_directory`; remove it on exit if it was created here and is empty.

    Raise `InputError` if it is locked, or contains files but no `manifest_name`.
    """
    require_empty_or_result_directory(output_directory, manifest_name)
    created_directories = []
    try:
        created_directories = create_directory(output_directory)
        has_stale_lock = (output_directory / _LOCK_NAME).exists()
        with _lock_file(output_directory / _LOCK_NAME):
            if has_stale_lock:
                remove_partial_files(output_directory)
            yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise ConclaveError(
            f"Cannot write to {output_directory}: {os.strerror(error.errno)}. Free disk space and rerun to "
            "resume from the last checkpoint."
        ) from error
    finally:
        with suppress(OSError):  # not empty
            for directory in created_directories:
                directory.rmdir()


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    try:
        descriptor = _acquire_lock(path)
    except (BlockingIOError, FileExistsError):
        raise InputError(
            f"Another conclave command is writing to {path.parent}. Wait for it, or use another directory."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _acquire_lock(path: Path) -> int:
    if sys.platform == "win32":  # which deletes an O_TEMPORARY file when its last handle is closed
        return os.open(path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:  # Lustre, for example, may be mounted without lock support
            log.warning("%s cannot be locked on this file system. Run one command at a time.", path.parent)
            return descriptor
        with suppress(FileNotFoundError):  # the previous owner removed the file after it was opened here
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)
