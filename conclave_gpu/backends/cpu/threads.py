"""A thread pool for compiled code that releases the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.cpus import get_usable_cpu_count
from conclave_gpu.core.errors import InputError

_MIN_FLOPS_PER_THREAD = 4_000_000
"""The number of multiply-adds that take about as long as waking a thread."""


class ThreadPool:
    """A pool whose size cannot change a result: tasks write disjoint outputs or return integer sums."""

    def __init__(self, count: int | None) -> None:
        if count is not None and count < 1:
            raise InputError(f"threads must be at least 1; got {count}.")
        self.count: int = count or get_usable_cpu_count()
        self._executor = ThreadPoolExecutor(self.count, "conclave")

    def map[Item, Result](self, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `task(item)` for all `items`, in order. `task` must not use this pool."""
        item_list = list(items)
        if self.count == 1 or len(item_list) <= 1:
            return [task(item) for item in item_list]
        if len(item_list) > self.count:
            return list(self._executor.map(task, item_list))
        # The calling thread runs the first task, which saves one thread wake-up.
        futures = [self._executor.submit(task, item) for item in item_list[1:]]
        return [task(item_list[0]), *(future.result() for future in futures)]

    def split(self, start: int, stop: int, flops_per_item: int, max_length: int = 1 << 22) -> list[slice]:
        """Split [start, stop) evenly: one slice per thread, or fewer if `flops_per_item` is too low.

        No slice exceeds `max_length`, so that an interrupt is handled promptly.
        """
        length = stop - start
        n_slices = max(1, min(self.count, length * flops_per_item // _MIN_FLOPS_PER_THREAD))
        n_slices *= ceil_div(length, n_slices * max_length)
        bounds = [start + length * i // n_slices for i in range(n_slices + 1)] if length > 0 else []
        return [slice(lower, upper) for lower, upper in pairwise(bounds) if upper > lower]
