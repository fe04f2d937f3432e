"""A pool of CUDA streams and pinned buffers, with one of each per thread that is using the GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np


class StreamContext:
    """A stream and a pinned buffer. One thread uses it at a time, and synchronizes after each transfer."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._pinned_buffer = np.empty(0, np.uint8)

    def reserve_pinned(self, byte_count: int) -> np.ndarray:
        """Return the first `byte_count` bytes of the pinned buffer, which grows if necessary."""
        if byte_count > len(self._pinned_buffer):
            capacity = 1 << (byte_count - 1).bit_length()  # CuPy's pinned pool rounds to this size anyway
            self._pinned_buffer = np.frombuffer(cupy.cuda.alloc_pinned_memory(capacity), np.uint8, capacity)
        return self._pinned_buffer[:byte_count]


class StreamPool:
    """The stream contexts of one GPU. The pool grows to the peak number of concurrent threads.

    Streams outlive their threads, because the memory pool keeps its free blocks by stream.
    """

    def __init__(self, cupy_device: Any) -> None:
        self._cupy_device = cupy_device
        self._idle_contexts: list[StreamContext] = []
        self._thread_state = threading.local()

    @contextmanager
    def acquire_context(self) -> Iterator[StreamContext]:
        """Make the GPU current, and yield the context that this thread has acquired, or an idle one."""
        with self._cupy_device:
            if context := getattr(self._thread_state, "context", None):
                yield context
                return
            try:
                context = self._idle_contexts.pop()
            except IndexError:
                context = StreamContext()
            self._thread_state.context = context
            try:
                yield context
            finally:
                self._thread_state.context = None
                self._idle_contexts.append(context)

    @contextmanager
    def use_stream(self) -> Iterator[StreamContext]:
        """Acquire a context and make its stream current. All of its work is complete on exit."""
        with self.acquire_context() as context:
            stream, previous_stream = context.stream, cupy.cuda.get_current_stream()
            if previous_stream is not stream:
                # Work pending on `previous_stream` may write the inputs, or read memory that `stream` reuses.
                stream.wait_event(previous_stream.record())
            try:
                with stream:
                    yield context
            finally:
                if not stream.done:
                    stream.synchronize()

    def upload_values(self, values: Any) -> Any:
        """Return `values` as a float32 device array, after the transfer has completed.

        It is allocated on the current stream, where the caller will use it, as the pool is stream-ordered.
        """
        with self.acquire_context() as context:
            if hasattr(values, "__cuda_array_interface__"):
                device_values = cupy.asarray(values, np.float32, order="C")
            else:
                values = np.asarray(values)
                pinned_values = context.reserve_pinned(4 * values.size).view(np.float32).reshape(values.shape)
                pinned_values[...] = values
                device_values = cupy.empty(values.shape, np.float32)
                device_values.set(pinned_values)
            if device_values is not values:
                cupy.cuda.get_current_stream().synchronize()
            return device_values
