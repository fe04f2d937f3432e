"""Directory options that accept URLs. A command uses a local copy, which is uploaded on success."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from conclave_gpu.core.errors import ConclaveError, InputError
from conclave_gpu.io.remote import RemoteMirror, is_url, restore_urls

_mirror_stacks: list[ExitStack] = []


def parse_location(location: str) -> Path:
    """Return `location` as a local path; a URL is mirrored until the command ends."""
    try:
        return (
            _mirror_stacks[-1].enter_context(_mirror_directory(location))
            if is_url(location)
            else Path(location)
        )
    except InputError as error:  # Click may report a ValueError with the full URL, including its password
        raise ConclaveError(str(error)) from None


@contextmanager
def manage_remote_mirrors() -> Iterator[None]:
    """Keep the mirrors of one command open while it is parsed and run."""
    with ExitStack() as mirrors:
        _mirror_stacks.append(mirrors)
        mirrors.callback(_mirror_stacks.pop)
        yield


@contextmanager
def _mirror_directory(url: str) -> Iterator[Path]:
    # The summary names remote files, so it is buffered until the upload has succeeded.
    with RemoteMirror(url) as mirror, redirect_stdout(io.StringIO()) as summary:
        yield mirror.path
        mirror.upload_changes()
    sys.stdout.write(restore_urls(summary.getvalue()))
