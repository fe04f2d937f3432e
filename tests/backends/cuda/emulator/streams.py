"""CuPy's devices, streams and events. As in CuPy, each thread has its own current device and stream."""

import threading
from collections import deque

from tests.backends.cuda.emulator.machine import lock, machine


class Stream:
    """A copy or a memset runs only when it is waited for, or when later work on its stream needs it.

    This exposes a buffer that is read or reused too early, and work on the wrong stream.
    """

    def __init__(self, non_blocking=False):
        self._device_id, self._queue, self._is_busy = get_device(), deque(), False

    def __enter__(self):
        if self._device_id != get_device():
            raise RuntimeError(f"This stream was not created on device {get_device()}")
        _thread_state.streams.append(self)
        return self

    def __exit__(self, *_):
        _thread_state.streams.pop()

    @property
    def done(self):
        return not (self._is_busy or self._queue)

    def synchronize(self):
        machine.counts.update(waits=1)
        self._finish()

    def wait_event(self, event):
        event._finish()

    def record(self):
        return Event(self)

    def _enqueue(self, operation):
        with lock:
            self._queue.append(operation)

    def _run_queued(self, last_operation=None):
        """Run the queue up to `last_operation` if that is still queued; by default, run all of it."""
        with lock:
            while last_operation in self._queue if last_operation else self._queue:
                self._queue.popleft()()

    def _start_kernel(self):
        """Flush the queue and mark the stream busy: kernels run immediately, but count as pending."""
        self._run_queued()
        self._is_busy = True

    def _finish(self):
        self._run_queued()
        self._is_busy = False


class Event:
    def __init__(self, stream):
        with lock:
            self._stream, self._last_operation = stream, stream._queue[-1] if stream._queue else None

    def synchronize(self):
        machine.counts.update(waits=1)
        self._finish()

    def _finish(self):
        if self._last_operation:
            self._stream._run_queued(self._last_operation)


class Device:
    def __init__(self, device=None):
        self.id = get_device() if device is None else device
        self.attributes = {"ClockRate": 1_000_000}

    def __enter__(self):
        _thread_state.device_ids.append(self.id)
        return self

    def __exit__(self, *_):
        _thread_state.device_ids.pop()


class _ThreadState(threading.local):
    def __init__(self):
        self.device_ids, self.streams = [0], []


def get_device():
    return _thread_state.device_ids[-1]


def get_current_stream():
    return _thread_state.streams[-1] if _thread_state.streams else _default_stream


_thread_state = _ThreadState()
_default_stream = Stream()
