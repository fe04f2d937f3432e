"""Backend selection. The CUDA backend is imported only when it may be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from conclave_gpu.backends.offload_policy import find_rapids_libraries
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import DeviceError, InputError, require_choice
from conclave_gpu.core.extras import get_install_command
from conclave_gpu.core.limits import MemoryLimits
from conclave_gpu.core.progress import log

DEVICES = ("auto", "cpu", "cuda")


def select_backend(
    device: str = "auto", threads: int | None = None, limits: MemoryLimits | None = None
) -> Backend:
    """Return the backend for `device`. Without a usable GPU, "auto" uses the CPU and "cuda" raises."""
    from conclave_gpu.backends.cpu.backend import CpuBackend

    require_choice("device", device, DEVICES)
    cpu_backend = CpuBackend(threads)
    cpu_backend.limits = limits or MemoryLimits()
    if device == "cpu":
        return cpu_backend
    find_rapids_libraries()  # if RAPIDS is forced but missing, "auto" must fail too
    if find_spec("cupy") is None:
        if device == "auto":
            return cpu_backend
        raise DeviceError(
            "Device cuda requires CuPy, which is not installed. Use device cpu, or install the extra "
            f"for the driver version:\n  {get_install_command('cupy12')}\n  {get_install_command('cupy13')}"
        )
    from conclave_gpu.backends.cuda.backend import open_cuda_backend

    try:
        return open_cuda_backend(cpu_backend)
    except DeviceError as error:
        if device == "cuda":
            raise
        log.warning("Using the CPU. %s", error)
        return cpu_backend


@contextmanager
def open_backend_with_workers(
    device: str = "auto",
    threads: int | None = None,
    limits: MemoryLimits | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Iterator[Backend]:
    """Yield `select_backend`'s result, with `workers` local Dask workers or the cluster at `scheduler`."""
    if workers and scheduler:
        raise InputError(f"Set --workers or --scheduler, not both; got {workers} and {scheduler!r}.")
    backend = select_backend(device, threads, (limits or MemoryLimits())._replace(n_workers=workers or 0))
    if not (workers or scheduler):
        yield backend
        return
    from conclave_gpu.backends.distributed.dask import connect_to_scheduler, start_local_workers

    with (
        connect_to_scheduler(scheduler, device, backend.limits)
        if scheduler
        else start_local_workers(backend, workers or 1) as backend.workers
    ):
        yield backend


def is_on_device(values: Any) -> bool:
    """Return whether `values` is a CuPy array or a cuDF table, without importing either library."""
    return hasattr(values, "__cuda_array_interface__") or hasattr(values, "to_cupy")
