"""The emulated GPU's settings and operation counts."""

import threading
from collections import Counter
from dataclasses import dataclass, field

SHARED_MEMORY_LIMITS = {75: 64 << 10, 80: 163 << 10, 90: 227 << 10, 120: 99 << 10}
"""Maximum bytes of shared memory per block, by architecture."""
lock = threading.RLock()
"""Guards what threads share: the counts, the streams' queues and the fibres."""


class ThreadSafeCounter(Counter):
    def update(self, *counts, **named_counts):
        with lock:
            super().update(*counts, **named_counts)


@dataclass
class Machine:
    architecture: int = 90
    backwards: bool = False
    """Whether blocks, warps and lanes run from last to first."""
    multiprocessors: int = 2
    memory: int = 16 << 30
    """Maximum size of a single array, in bytes."""
    counts: Counter = field(default_factory=ThreadSafeCounter)
    """launches (of raw kernels), array_calls (to CuPy, except views: at least one launch each), uploads,
    downloads, uploaded_bytes, downloaded_bytes, memsets, pinned_buffers, and waits (besides a blocking
    download's own)."""

    @property
    def shared_limit(self):
        return SHARED_MEMORY_LIMITS.get(self.architecture, 48 << 10)


machine = Machine()
