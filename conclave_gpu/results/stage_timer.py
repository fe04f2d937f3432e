"""The duration of each stage, and the implementations of the primitives that it called."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.progress import log, report_progress
from conclave_gpu.results.manifest import StageRecord


class StageTimer:
    """Collects the `stages` entry of a manifest."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.stages: dict[str, StageRecord] = {}

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Time the block, and record and log it as the stage `name`."""
        self.backend.implementations.clear()
        report_progress(name, 0, 1)
        start_time = time.perf_counter()
        yield
        seconds = time.perf_counter() - start_time
        implementations = dict(self.backend.implementations)
        self.stages[name] = StageRecord(
            seconds=round(seconds, 3), device=self.backend.name, implementation=implementations
        )
        report_progress(name, 1, 1)
        suffix = f" ({', '.join(sorted(set(implementations.values())))})" if implementations else ""
        log.info("%s: %.2f s%s", name, seconds, suffix)
