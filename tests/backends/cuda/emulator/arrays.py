"""Fake CuPy arrays and functions: NumPy computes the results, and input that CuPy rejects is rejected."""

import math
from pathlib import Path

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.backends.cuda.emulator.machine import machine
from tests.backends.cuda.emulator.streams import get_current_stream

_SURFACE_LINES = Path(__file__).with_name("surface.txt").read_text().splitlines()
SURFACE = {
    name: keywords
    for name, *keywords in (line.split() for line in _SURFACE_LINES if not line.startswith("#"))
}
"""The names that CuPy and NumPy share, with the keywords that CuPy accepts ("*" if they are not listed)."""
wildcard_calls = set()
"""(name, positional argument count, keywords) of calls to the "*" entries, which `test_bindings` checks."""

_GUARD_BYTES, _POISON_BYTE = 256, 0xA5
_SYNCHRONIZING_FUNCTIONS = {"argwhere", "bincount", "flatnonzero", "nonzero", "unique"}
"""CuPy synchronizes in these, and for a boolean index, to get the size of the result."""


class PinnedBuffer(bytearray):
    def __init__(self, size):
        super().__init__(size)
        np.frombuffer(self, np.uint8).fill(_POISON_BYTE)
        machine.counts.update(pinned_buffers=1)


class MemoryPointer:
    def __init__(self, host):
        self._bytes = host.reshape(-1).view(np.uint8)

    def memset_async(self, value, size, stream=None):
        if size > len(self._bytes):
            raise ValueError(f"A memset of {size} bytes overruns an array of {len(self._bytes)}")
        machine.counts.update(memsets=1)
        (stream or get_current_stream())._enqueue(lambda: self._bytes[:size].fill(value))


class ndarray(NDArrayOperatorsMixin):
    __hash__ = None

    def __init__(self, host, allocation=None):
        if host.dtype.kind not in "biufc":
            raise TypeError(f"Unsupported dtype {host.dtype}")
        self._host, self._allocation = host, allocation

    @property
    def __cuda_array_interface__(self):
        return {**self._host.__array_interface__, "stream": 1}

    @property
    def data(self):
        return MemoryPointer(self._host)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return wrap_numpy_function(ufunc.__name__, getattr(ufunc, method))(*inputs, **options)

    def __array_function__(self, numpy_function, types, arguments, options):
        if (
            name := f"{numpy_function.__module__}.{numpy_function.__name__}".removeprefix("numpy.")
        ) not in SURFACE:
            return NotImplemented
        return wrap_numpy_function(name, numpy_function)(*arguments, **options)

    def __getattr__(self, name):
        if f"ndarray.{name}" not in SURFACE:
            raise AttributeError(f"CuPy's ndarray has no attribute {name!r}")
        value = getattr(self._host, name)
        if callable(value):
            return wrap_numpy_function(f"ndarray.{name}", value)
        return ndarray(value) if isinstance(value, np.ndarray) else value

    def __getitem__(self, index):
        components = _unwrap_index(index if isinstance(index, tuple) else (index,))
        if any(isinstance(part, np.ndarray | list) for part in components):
            _start_array_call()
        return ndarray(np.asarray(self._host[components]))

    def __setitem__(self, index, value):
        _start_array_call()
        self._host[_unwrap_index(index)] = _unwrap_operand(value, allow_sequences=False)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, format_spec):
        return format(self.get(), format_spec)

    def __repr__(self):
        return f"device {self._host!r}"

    def __reduce__(self):
        return array, (self.get(),)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self):
        return self.get().tobytes()

    def get(self, stream=None, *, out=None, blocking=True):
        stream, out = stream or get_current_stream(), np.empty(self.shape, self.dtype) if out is None else out
        self._require_same_layout(out)
        machine.counts.update(downloads=1, downloaded_bytes=self.nbytes)
        stream._enqueue(lambda: np.copyto(out, self._host))
        if blocking:
            stream._finish()
        return out

    def set(self, arr, stream=None):
        self._require_same_layout(arr)
        machine.counts.update(uploads=1, uploaded_bytes=arr.nbytes)
        (stream or get_current_stream())._enqueue(lambda: np.copyto(self._host, arr))

    def _require_same_layout(self, host):
        if not isinstance(host, np.ndarray) or (host.dtype, host.shape) != (self.dtype, self.shape):
            raise ValueError(f"Expected a {self.dtype} NumPy array of shape {self.shape}; got {host!r:.80}")

    def _has_intact_guards(self):
        allocation = self._allocation
        return allocation is None or (
            (allocation[:_GUARD_BYTES] == _POISON_BYTE).all()
            and (allocation[-_GUARD_BYTES:] == _POISON_BYTE).all()
        )


def _start_array_call():
    machine.counts.update(array_calls=1)
    get_current_stream()._start_kernel()


def _unwrap_index(index):
    """Return `index` for NumPy. CuPy accepts host arrays as indices, and uploads them."""
    if isinstance(index, tuple):
        return tuple(map(_unwrap_index, index))
    if isinstance(index, np.ndarray | list):
        machine.counts.update(uploads=1, uploaded_bytes=np.asarray(index).nbytes)
    if isinstance(index, ndarray) and index.dtype == bool:
        machine.counts.update(waits=1)
    return index._host if isinstance(index, ndarray) else index


def _unwrap_operand(value, allow_sequences=True):
    if isinstance(value, ndarray):
        return value._host
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and allow_sequences:
        return type(value)(map(_unwrap_operand, value))
    if is_sequence or (hasattr(value, "__array__") and not isinstance(value, np.generic | type)):
        raise TypeError(f"Unsupported type {type(value)}: host data was mixed with device arrays")
    return value


def _wrap_result(value):
    if isinstance(value, list | tuple):
        components = map(_wrap_result, value)
        return type(value)(*components) if hasattr(value, "_fields") else type(value)(components)
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _is_view(result, source):
    return (
        isinstance(result, np.ndarray)
        and isinstance(source, np.ndarray)
        and np.may_share_memory(result, source)
    )


def wrap_numpy_function(name, numpy_function):
    """Adapt `numpy_function` to device arrays. Reductions return 0-d arrays; warnings are suppressed."""
    keywords = SURFACE[name]
    allow_sequences = not isinstance(getattr(np, name, None), np.ufunc) and name != "where"

    def call_on_host(*arguments, **options):
        if "*" in keywords:
            is_method = name.startswith("ndarray.")
            wildcard_calls.add((name, len(arguments) + is_method, tuple(options)))
        elif unknown_keywords := set(options) - set(keywords):
            raise TypeError(f"CuPy's {name} does not accept the keywords {unknown_keywords}")
        if "sort" in name:  # CuPy only has a stable sort
            assert options.get("kind") in (None, "stable")
            options |= {"kind": "stable"} if name.endswith(("sort", "argsort")) and name != "lexsort" else {}
        if name == "lexsort" and not isinstance(arguments[0], ndarray):
            raise TypeError("CuPy's lexsort takes one stacked array")
        if name == "bincount" and not arguments[0].size:
            raise ValueError("CuPy's bincount takes the maximum of its input, which must not be empty")
        host_arguments = [_unwrap_operand(argument, allow_sequences) for argument in arguments]
        if name.removeprefix("ndarray.") not in ("view", "reshape"):
            get_current_stream()._run_queued()
        with np.errstate(all="ignore"):
            result = numpy_function(
                *host_arguments, **{key: _unwrap_operand(value) for key, value in options.items()}
            )
        sources = *host_arguments, getattr(numpy_function, "__self__", None)
        if isinstance(getattr(numpy_function, "__self__", numpy_function), np.ufunc) or not any(
            _is_view(result, source) for source in sources
        ):
            _start_array_call()
        if name.removeprefix("ndarray.") in _SYNCHRONIZING_FUNCTIONS:
            machine.counts.update(waits=1)
        return _wrap_result(result)

    return call_on_host


def _allocate_array(shape, dtype):
    """Allocate zeros between guard regions, which each launch checks. Untouched pages use no memory."""
    shape = (shape,) if np.isscalar(shape) else shape
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > machine.memory:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    allocation = np.zeros(size + 2 * _GUARD_BYTES, np.uint8)
    allocation[:_GUARD_BYTES] = allocation[-_GUARD_BYTES:] = _POISON_BYTE
    return ndarray(allocation[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(shape), allocation)


def zeros(shape, dtype=float):
    _start_array_call()
    return _allocate_array(shape, dtype)


def empty(shape, dtype=float):
    device_array = _allocate_array(shape, dtype)
    device_array._allocation[:] = _POISON_BYTE
    return device_array


def array(obj, dtype=None):
    if isinstance(obj, ndarray):
        return obj.astype(dtype or obj.dtype)
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        return ndarray(np.array(_unwrap_operand(obj), dtype))
    host = np.asarray(obj, dtype)
    machine.counts.update(uploads=1, uploaded_bytes=host.nbytes)
    device_array = empty(host.shape, host.dtype)
    device_array._host[...] = host
    return device_array


def asarray(a, dtype=None, order=None):
    if not isinstance(a, ndarray):
        return array(a, dtype)
    if np.asarray(a._host, dtype, order) is a._host:
        return a
    _start_array_call()
    return ndarray(np.asarray(a._host, dtype, order))


def ascontiguousarray(a, dtype=None):
    if not isinstance(a, ndarray):
        raise TypeError(f"Argument 'a' has incorrect type (expected cupy.ndarray, got {type(a)})")
    return asarray(a, dtype, "C")


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)
