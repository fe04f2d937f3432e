"""Convert the path, settings and resource arguments of `conclave_gpu.jobs` to their internal types."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypedDict

from conclave_gpu.backends import open_backend_with_workers
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.limits import MemoryLimits, parse_size
from conclave_gpu.core.settings_layers import read_settings_file
from conclave_gpu.io.remote import is_url

PathArgument = str | os.PathLike[str]
InputsArgument = PathArgument | Iterable[PathArgument]
SettingsArgument = Mapping[str, Any] | PathArgument | None


class ResourceOptions(TypedDict, total=False):
    """The keyword arguments of `open_job_backend`, which `conclave_gpu.jobs.run` documents."""

    device: str
    threads: int | None
    workers: int | None
    scheduler: str | None
    memory_limit: str | None
    gpu_memory_limit: str | None


def open_job_backend(
    *,
    device: str = "auto",
    threads: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory_limit: str | None = None,
    gpu_memory_limit: str | None = None,
) -> AbstractContextManager[Backend]:
    """Return a context manager that yields the backend, and stops any local workers on exit."""
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, or None; got {workers!r}.")
    limits = MemoryLimits(
        parse_size("memory_limit", None if memory_limit is None else str(memory_limit)),
        parse_size("gpu_memory_limit", None if gpu_memory_limit is None else str(gpu_memory_limit)),
    )
    return open_backend_with_workers(device, threads, limits, workers, scheduler)


def to_local_path(parameter_name: str, path: PathArgument) -> Path:
    """Return `path` as a `Path`. Reject a URL, which `Path` would interpret as a relative path."""
    if is_url(path):
        # Report only the scheme: the rest may contain credentials.
        raise InputError(
            f"{parameter_name} must be a local path; got a URL with the scheme "
            f"{str(path).partition(':')[0]!r}. Use a local copy, or the command line."
        )
    return Path(path)


def list_inputs(inputs: InputsArgument | None) -> list[str]:
    """Return `inputs`, which is one location, several or None, as a list of strings."""
    if inputs is None:
        return []
    locations = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(location) for location in locations]


def load_settings_layer(settings: SettingsArgument) -> Mapping[str, Any]:
    """Return `settings`, which is a mapping, the path of a YAML file or None, as a mapping."""
    if isinstance(settings, str | os.PathLike):
        return read_settings_file(to_local_path("settings", settings))
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dict, the path of a YAML file or None; got {settings!r}.")
    return settings or {}
