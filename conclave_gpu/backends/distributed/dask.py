"""Dask workers. A task depends only on its arguments and the input, so a lost task is recomputed."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from conclave_gpu import __version__
from conclave_gpu.backends import is_on_device, select_backend
from conclave_gpu.backends.protocol import Backend, TaskFactory
from conclave_gpu.core.errors import ConclaveError, InputError
from conclave_gpu.core.extras import require_extra
from conclave_gpu.core.limits import MemoryLimits
from conclave_gpu.core.progress import log

_LOOPBACK_HOST = "127.0.0.1"
_FIRST_WORKER_TIMEOUT_SECONDS = 600
CAPACITY_REFRESH_SECONDS = 2.0
_DASK_CONFIG: dict[str, Any] = {
    "distributed.admin.large-graph-warning-threshold": "2GB",
    # With this variable, glibc maps and unmaps every array of a chunk, which slows the workers.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}
# The terminal sends SIGINT to every process, but only the main process should stop the workers.
_IGNORE_SIGINT_SCRIPT = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
_worker_cache: "WeakKeyDictionary[_WorkerInitializer, tuple[Backend, Callable[..., Any]]]" = (
    WeakKeyDictionary()
)
"""An entry lives as long as Dask keeps its initializer, so a shared cluster retains no cells after a run."""
_worker_cache_lock = Lock()


class DaskWorkerPool:
    """See `WorkerPool`. Each worker passes `backend_arguments` to `select_backend`."""

    def __init__(self, client: Any, *backend_arguments: Any) -> None:
        self.client, self._backend_arguments = client, backend_arguments
        self._update_capacity()

    def _update_capacity(self) -> None:
        self.capacity, self._capacity_update_time = (
            2 * max(1, sum(self.client.nthreads().values())),
            time.monotonic(),
        )

    def create_submitter(
        self, backend: Backend, task_factory: TaskFactory
    ) -> Callable[..., Callable[[], Any]]:
        with _translate_cluster_errors():
            # A task's result, unlike scattered data, outlives its worker.
            initializer = self.client.submit(
                _WorkerInitializer(task_factory, self._backend_arguments).get_self, pure=False
            )

        @_translate_cluster_errors()
        def wait_for_result(future: Any) -> Any:
            result, implementations = future.result()
            backend.implementations.update(implementations)
            return result

        @_translate_cluster_errors()
        def submit_task(*arguments: Any) -> Callable[[], Any]:
            # A cluster may grow, but a memory budget covers only the initial capacity.
            if (
                not backend.limits.host_bytes
                and time.monotonic() - self._capacity_update_time >= CAPACITY_REFRESH_SECONDS
            ):
                self._update_capacity()
            host_arguments = [
                backend.to_host(argument) if is_on_device(argument) else argument for argument in arguments
            ]
            return partial(
                wait_for_result, self.client.submit(_run_task, initializer, *host_arguments, pure=False)
            )

        return submit_task


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError, FutureCancelledError
    from distributed.comm import CommClosedError

    hint = "rerun the command to resume from the last checkpoint."
    try:
        yield
    except KilledWorker as error:
        raise ConclaveError(
            f"Workers were killed repeatedly, probably out of memory. Use fewer or larger workers, and {hint}"
        ) from error
    except (FutureCancelledError, ClosedClientError, CommClosedError) as error:
        raise ConclaveError(
            f"The scheduler disconnected or cancelled a task. Check the cluster, and {hint}"
        ) from error


class _WorkerInitializer:
    def __init__(self, task_factory: TaskFactory, backend_arguments: tuple[Any, ...]) -> None:
        self.task_factory, self.backend_arguments, self.version = task_factory, backend_arguments, __version__

    def get_self(self) -> "_WorkerInitializer":
        return self


def _run_task(initializer: _WorkerInitializer, *arguments: Any) -> tuple[Any, dict[str, str]]:
    with _worker_cache_lock:
        if initializer.version != __version__:
            raise InputError(f"Workers must have conclave-gpu {initializer.version}; one has {__version__}.")
        if initializer not in _worker_cache:
            backend = select_backend(*initializer.backend_arguments)
            _worker_cache[initializer] = backend, initializer.task_factory(backend)
        backend, function = _worker_cache[initializer]
    return function(*arguments), dict(backend.implementations)


@contextmanager
def start_local_workers(backend: Backend, worker_count: int) -> Iterator[DaskWorkerPool]:
    """Start `worker_count` processes, which divide the threads of `backend` or have one GPU each."""
    require_extra("dask", "--workers", "distributed", "cryptography")
    import dask
    from distributed import Client, LocalCluster

    threads_per_worker = max(1, backend.threads.count // worker_count)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_DASK_CONFIG))
        options = build_cluster_options(
            worker_count, stack.enter_context(TemporaryDirectory(prefix="conclave-"))
        )
        if backend.name == "cuda":
            if find_spec("dask_cuda") is None:
                raise InputError(
                    "--workers on GPUs requires RAPIDS. In a clone: pip install '.[cu13]' (or cu12)."
                )
            from conclave_gpu.backends.cuda.rapids import start_gpu_cluster

            cluster = stack.enter_context(start_gpu_cluster(options))
        else:
            cluster = stack.enter_context(LocalCluster(**options))
        client = stack.enter_context(Client(cluster, set_as_default=False, direct_to_workers=True))
        log.info("Started %d workers on %s.", worker_count, _LOOPBACK_HOST)
        yield DaskWorkerPool(
            client, backend.name, threads_per_worker, MemoryLimits(device_bytes=backend.limits.device_bytes)
        )


def build_cluster_options(worker_count: int, scratch_directory: str) -> dict[str, Any]:
    """Return the options of a local cluster. TLS stops other local users from running code on it."""
    return {
        "n_workers": worker_count,
        "threads_per_worker": 1,
        "host": _LOOPBACK_HOST,
        "protocol": "tls://",
        "security": True,
        "dashboard_address": f"{_LOOPBACK_HOST}:0",
        "scheduler_kwargs": {"dashboard": False},
        "memory_limit": 0,
        "local_directory": scratch_directory,
        "silence_logs": logging.CRITICAL,
        # dask-cuda extends this argument, and then Dask ignores the setting distributed.worker.preload.
        "preload": [_IGNORE_SIGINT_SCRIPT],
    }


@contextmanager
def connect_to_scheduler(address: str, device: str, limits: MemoryLimits) -> Iterator[DaskWorkerPool]:
    """Yield the workers of the cluster at `address`, which stays running. Each thread runs one task."""
    require_extra("dask", "--scheduler", "distributed")
    import dask
    from distributed import Client

    with dask.config.set(_DASK_CONFIG), ExitStack() as stack:
        try:
            client = stack.enter_context(Client(address, set_as_default=False))
            if not client.nthreads():
                log.info("Waiting for the scheduler's first worker.")
                client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"--scheduler {address} has no workers ({error}). Check the address and the cluster."
            ) from error
        for worker_address, module_spec in client.run(find_spec, "conclave_gpu").items():
            if not module_spec:
                raise InputError(
                    f"Worker {worker_address} must have conclave-gpu {__version__}; it is not installed."
                )
        yield DaskWorkerPool(client, device, 1, MemoryLimits(device_bytes=limits.device_bytes))
