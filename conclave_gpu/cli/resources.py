"""The device, memory and worker options of streaming commands, and their SIGTERM handling."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Annotated, Any

from typer import Option

from conclave_gpu.cli.groups import Command, add_option_group
from conclave_gpu.cli.options import Device, Threads
from conclave_gpu.core.limits import MemoryLimits, parse_size
from conclave_gpu.core.progress import log

BackendOpener = Callable[..., AbstractContextManager[Any]]


def _parse_limit_options(
    device: Device = "auto",
    threads: Threads = None,
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Maximum host memory, such as 4GB.")
    ] = None,
    gpu_memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Maximum memory to allocate on a GPU.")
    ] = None,
) -> BackendOpener:
    from conclave_gpu.backends import open_backend_with_workers

    host_bytes = parse_size("--memory-limit", memory_limit)
    gpu_bytes = parse_size("--gpu-memory-limit", gpu_memory_limit)
    return partial(open_backend_with_workers, device, threads, MemoryLimits(host_bytes, gpu_bytes))


@add_option_group("open_backend", _parse_limit_options)
def _parse_worker_options(
    open_backend: BackendOpener,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Number of worker processes, or GPUs.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on an existing Dask cluster.")
    ] = None,
) -> BackendOpener:
    return partial(open_backend, workers, scheduler)


def _make_backend_decorator(parse_options: Callable[..., BackendOpener]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_with_backend(backend: BackendOpener, **options: Any) -> Any:
            with _exit_on_sigterm(), backend() as active_backend:
                return command(backend=active_backend, **options)

        return add_option_group("backend", parse_options)(run_with_backend)

    return decorate


add_limit_options = _make_backend_decorator(_parse_limit_options)
add_worker_options = _make_backend_decorator(_parse_worker_options)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """On SIGTERM, unwind as for Ctrl-C: save checkpoints, remove temporary files and stop workers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    exit_status, is_terminating = 128 + signal.SIGTERM, False

    def handle_sigterm(*_: object) -> None:
        nonlocal is_terminating
        if not is_terminating:  # a second signal must not interrupt the cleanup
            is_terminating = True
            sys.exit(exit_status)

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    except BaseException:
        if not is_terminating:
            raise
        # An interrupted library may raise another exception instead of SystemExit.
        log.warning("Stopped by SIGTERM. Rerun the command to resume from its last checkpoint.")
        sys.exit(exit_status)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
