"""Access inputs and output directories at fsspec URLs through temporary local copies."""

import glob
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import file_digest
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from typing import IO, Any, NamedTuple

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.extras import get_install_command
from conclave_gpu.core.progress import log

UPLOAD_MARKER_NAME = ".uploading"
"""Exists in a remote directory during an upload, because a store cannot replace several files atomically."""
# A password may contain unescaped slashes. In Azure URLs, the part before @ is a container, not a user.
_USERINFO_PATTERN = re.compile(
    r"(?<=://)(?<!abfs://)(?<!abfss://)(?:[^/:\[]+:(?!\d+/)[^@]*@(?:[^/]*@)?|[^/]*@)"
)
_QUERY_PATTERN = re.compile(r"(https?://[^?]*)\?.*|(://[^?]*)\?[\w.-]+=.*")
_FileStates = dict[str, tuple[int, int]]
"""Modification time in nanoseconds and size in bytes, by relative path."""
_mirror_ids = count(1)


class RemoteOrigin(NamedTuple):
    """The object in a store that a local file is a copy of."""

    url: str  # unredacted: may contain credentials
    store_path: str
    version: str


_origins: dict[Path, RemoteOrigin] = {}
"""By local path, the objects downloaded so far: one command may open its input several times."""


def get_origin(local_copy: Path) -> RemoteOrigin | None:
    return _origins.get(local_copy)


def _get_version(local_copy: Path) -> str | None:
    return _origins[local_copy].version if local_copy in _origins else None


@contextmanager
def open_origin(origin: RemoteOrigin) -> Iterator[IO[bytes]]:
    """Open the remote object `origin` for random access, on a machine that has no local copy."""
    with _open_store(origin.url) as (store, _):
        if store.ukey(origin.store_path) != origin.version:
            raise InputError(f"{redact_url(origin.url)} changed while it was being read. Run again.")
        with store.open(origin.store_path, "rb", cache_type="none") as file:
            yield file


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(re.match(r"[a-z][a-z0-9+]+://", location))


def redact_url(url: str) -> str:
    """Return `url` without user, password or signed query. Only this form may be logged or stored."""
    return _QUERY_PATTERN.sub(r"\1\2", _USERINFO_PATTERN.sub("", url))


def format_manifest_path(location: str | Path) -> str:
    """Return `location` as stored in manifests: an absolute path or a redacted URL."""
    return redact_url(str(location)) if is_url(location) else restore_urls(str(Path(location).absolute()))


def restore_urls(text: str) -> str:
    """Return `text` with the paths of local copies replaced by their URLs."""
    if not _get_download_directory.cache_info().currsize:
        return text
    prefix_pattern = re.escape(_get_download_directory().name) + r"/\d+/([^/]+)/"
    return re.sub(prefix_pattern, lambda match: "file:///" if match[1] == "file" else f"{match[1]}://", text)


def download_url(url: str) -> Path:
    """Download `url` and return the local path; for a glob, download its matches and return a local glob."""
    with _open_store(url) as (store, path):
        if not (is_glob := "*" in path) and not store.exists(path):
            raise InputError(f"{redact_url(url)} does not exist. Check the URL and your credentials.")
        log.info("Downloading %s", redact_url(url))
        base_path = path.partition("*")[0].rpartition("/")[0] if is_glob else path
        # An existing directory, such as run[1], is literal.
        if is_glob and glob.escape(base_path) != base_path and store.isdir(base_path):
            path = glob.escape(base_path) + path.removeprefix(base_path)
        local_path = _get_local_path(url.partition("*")[0].rpartition("/")[0] if is_glob else url)
        for match in store.glob(path) if is_glob else [path]:
            _download_objects(store, url, match, base_path=base_path, local_path=local_path)
    return _get_local_path(url)


class RemoteMirror:
    """A local working copy of a remote output directory or file, which need not exist yet."""

    def __init__(self, url: str) -> None:
        # Use a separate directory: deleting files shared with another copy would delete them remotely too.
        self.url, self.path = url, _get_local_path(url, next(_mirror_ids))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _open_store(url) as (store, path):
            if store.exists(path):
                _download_objects(store, url, path, base_path=path, local_path=self.path)
        self._initial_states = self._get_file_states()
        self._command = shlex.join(["conclave", *map(redact_url, sys.argv[1:])])
        self._has_interrupted_upload = (self.path / UPLOAD_MARKER_NAME).is_file()
        self._uploaded_digests: list[str] | None = None if self._initial_states else []
        """Digests of the files that this command has tried to upload; None unless the directory was empty."""
        if self._has_interrupted_upload:
            self._resume_upload(json.loads((self.path / UPLOAD_MARKER_NAME).read_bytes()))

    def __enter__(self) -> "RemoteMirror":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _resume_upload(self, upload_marker: dict[str, Any]) -> None:
        """Raise `InputError` unless this is the command whose interrupted upload wrote `upload_marker`."""
        if upload_marker["command"] != self._command:
            raise InputError(
                f"An upload to {redact_url(self.url)} is in progress or was interrupted, so its files may be "
                f"inconsistent. Wait for it to finish, or repeat:\n  {upload_marker['command']}"
            )
        self._uploaded_digests = upload_marker["own"]
        # An interrupted first upload has no manifest, so its files would be rejected as unrelated.
        # Discard them, unless any was edited since.
        if self._uploaded_digests and all(
            _compute_digest(self.path.parent / name) in self._uploaded_digests
            for name in self._initial_states
        ):
            shutil.rmtree(self.path)

    def upload_changes(self) -> None:
        """Upload the changes. On failure, move the results to a local directory and raise `InputError`."""
        current_states = self._get_file_states()
        changed_names = [
            name for name, state in current_states.items() if self._initial_states.get(name) != state
        ]
        removed_names = sorted(self._initial_states.keys() - current_states.keys())
        if not (changed_names or removed_names or self._has_interrupted_upload):
            return
        try:
            self._sync_files(changed_names, removed_names)
        except InputError as error:
            backup_path = shutil.move(self.path, mkdtemp(prefix="conclave-results-"))
            raise InputError(f"{error} The results were saved in {backup_path}.") from None
        log.info("Uploaded %d files to %s", len(changed_names), redact_url(self.url))

    def _sync_files(self, changed_names: list[str], removed_names: list[str]) -> None:
        local_directory = self.path.parent
        is_marker_required = len(changed_names + removed_names) > 1 or self._has_interrupted_upload
        if is_marker_required and self._uploaded_digests is not None:
            self._uploaded_digests += [_compute_digest(local_directory / name) for name in changed_names]
        marker_content = json.dumps({"command": self._command, "own": self._uploaded_digests}).encode()
        with _open_store(self.url) as (store, path):
            remote_paths = {
                name: path + name.removeprefix(self.path.name) for name in changed_names + removed_names
            }
            for name, remote_path in remote_paths.items():
                local_path = local_directory / name
                if store.isfile(remote_path) and store.ukey(remote_path) != _get_version(local_path):
                    raise InputError(
                        f"{restore_urls(str(local_path))} was modified by another process while this command "
                        "ran, so nothing was uploaded. Rerun the command."
                    )
            if "s3" not in store.protocol:  # S3 has no directories; makedirs would create a mistyped bucket
                for name in changed_names:
                    store.makedirs(remote_paths[name].rpartition("/")[0], exist_ok=True)
            if is_marker_required:
                store.pipe_file(f"{path}/{UPLOAD_MARKER_NAME}", marker_content)
            # Upload the JSON manifests last, because they mark the other files as complete.
            for name in sorted(changed_names, key=lambda name: (name.endswith(".json"), -name.count("/"))):
                store.put_file(str(local_directory / name), remote_paths[name])
            for name in removed_names:
                store.rm_file(remote_paths[name])
            if is_marker_required:
                store.rm_file(f"{path}/{UPLOAD_MARKER_NAME}")

    def _get_file_states(self) -> _FileStates:
        files = [self.path] if self.path.is_file() else filter(Path.is_file, self.path.rglob("*"))
        return {
            file.relative_to(self.path.parent).as_posix(): (file.stat().st_mtime_ns, file.stat().st_size)
            for file in files
            # Skip hidden files such as the lock, except Zarr's metadata.
            if not file.name.startswith(".") or file.name.startswith(".z")
        }


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


@cache
def _get_download_directory() -> TemporaryDirectory:
    return TemporaryDirectory(prefix="conclave-")


def _get_local_path(url: str, mirror_id: int = 0) -> Path:
    protocol, _, remote_path = redact_url(url).partition("://")
    return _join_relative_path(
        Path(_get_download_directory().name, str(mirror_id), protocol), remote_path, source_url=url
    )


def _join_relative_path(directory: Path, name: str, source_url: str) -> Path:
    parts = PurePosixPath(name.strip("/")).parts
    if ".." in parts:
        raise InputError(
            f"{redact_url(source_url)} has '..' in its path. Pass a URL without it, and rename such objects."
        )
    return directory.joinpath(*parts)


def _download_objects(store: Any, url: str, path: str, base_path: str, local_path: Path) -> None:
    for file in store.find(path) if not path.startswith("http") and store.isdir(path) else [path]:
        if not file.endswith("/"):  # skip an object store's directory placeholders
            local_copy = _join_relative_path(local_path, file.removeprefix(base_path), file)
            local_copy.parent.mkdir(parents=True, exist_ok=True)
            version = store.ukey(file)
            if not (local_copy.exists() and _get_version(local_copy) == version):
                store.get_file(file, os.fspath(local_copy))
                _origins[local_copy] = RemoteOrigin(url, file, version)


@contextmanager
def _open_store(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the filesystem and path of `url`. Convert errors to `InputError`, with credentials redacted."""
    try:
        import fsspec

        store, path = fsspec.url_to_fs(url, use_listings_cache=False)
        yield store, path.rstrip("/")
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"{redact_url(url)} needs the extra cloud, or its store's fsspec package ({error}). "
            f"For S3 and HTTP, run:\n  {get_install_command('cloud')}"
        ) from None
    except Exception as error:  # noqa: BLE001, because each store raises its own exception types
        userinfo, reason = _USERINFO_PATTERN.search(url), f"{type(error).__name__}: {error}"
        credentials = re.split("[:/@]", userinfo[0] if userinfo else "")
        for secret in filter(None, (url.partition("?")[2], *credentials)):
            reason = reason.replace(secret, "...")
        reason = re.sub(r"\?\S+", "?...", reason)
        raise InputError(
            f"Cannot use {redact_url(url)} ({reason}). Check the URL and your credentials."
        ) from None
