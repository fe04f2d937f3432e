"""One function over many tasks, on threads or on Dask workers, with the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from conclave_gpu.backends.protocol import Backend, TaskFactory

type Task[Tag] = tuple[Tag, tuple[Any, ...]]
"""A tag that stays in this process, and the function's arguments."""


def map_tasks[Tag](
    backend: Backend, task_factory: TaskFactory, tasks: Iterable[Task[Tag]], *, thread_count: int = 1
) -> Iterator[tuple[Tag, Any]]:
    """Yield each task's tag and result, computed by the backend's workers or else by `thread_count` threads.

    `task_factory` creates the function, once per process. Only a few tasks are submitted in advance.
    """
    if workers := backend.workers:
        return yield_in_order(
            workers.create_submitter(backend, task_factory), tasks, lambda: workers.capacity
        )
    return map_local_tasks(backend, task_factory, tasks, thread_count=thread_count)


def map_local_tasks[Tag](
    backend: Backend, task_factory: TaskFactory, tasks: Iterable[Task[Tag]], *, thread_count: int
) -> Iterator[tuple[Tag, Any]]:
    """Like `map_tasks`, but always in this process."""
    get_function = cache(partial(task_factory, backend))
    if thread_count == 1:
        for tag, arguments in tasks:
            yield tag, get_function()(*arguments)
        return

    def run_task(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with backend.use_thread_stream():
            return function(*arguments)

    def submit_task(*arguments: Any) -> Callable[[], Any]:
        return pool.submit(run_task, get_function(), arguments).result

    backend.synchronize()  # the tasks' streams do not wait for this thread's
    # Not the backend's own pool, which the tasks may use.
    pool = ThreadPoolExecutor(thread_count, "conclave-tasks")
    try:
        yield from yield_in_order(submit_task, tasks, partial(get_max_pending_tasks, thread_count))
    finally:
        pool.shutdown(cancel_futures=True)


def get_max_pending_tasks(thread_count: int) -> int:
    """Return how many tasks may be running or awaiting the caller, so that no thread is idle."""
    return thread_count + (thread_count + 1) // 2


def yield_in_order[Tag](
    submit: Callable[..., Callable[[], Any]], tasks: Iterable[Task[Tag]], get_max_pending: Callable[[], int]
) -> Iterator[tuple[Tag, Any]]:
    """Yield each task's tag and result. `submit` starts a task and returns a blocking result getter."""
    pending: deque[tuple[Tag, Callable[[], Any]]] = deque()

    def wait_for_oldest() -> tuple[Tag, Any]:
        tag, get_result = pending.popleft()
        return tag, get_result()

    for tag, arguments in tasks:
        pending.append((tag, submit(*arguments)))
        while len(pending) > get_max_pending():
            yield wait_for_oldest()
    while pending:
        yield wait_for_oldest()
