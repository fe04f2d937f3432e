"""Numba decorators: compiled code releases the GIL and is cached on disk, once per machine."""

import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

import numba
from numba.core import event
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile, InTreeCacheLocator
from numba.core.codegen import get_host_cpu_features
from numba.core.runtime import rtsys

from conclave_gpu.core.progress import log

_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_PACKAGE_DIRECTORY = Path(__file__).parent
_SOURCE_PATHS = (
    *sorted(_PACKAGE_DIRECTORY.glob("*.py")),
    _PACKAGE_DIRECTORY.parents[1] / "core" / "rng.py",
)
_SOURCES_CHECKSUM = crc32(b"".join(path.read_bytes() for path in _SOURCE_PATHS))
_X86_V3_FEATURES = {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_X86_V4_FEATURES = _X86_V3_FEATURES | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}


@cache
def get_portable_targets() -> list[str]:
    """Return the generic LLVM targets that this CPU supports, fastest first. Container images use them."""
    if platform.machine() != "x86_64":
        return ["generic"]
    features = {name[1:] for name in get_host_cpu_features().split(",") if name.startswith("+")}
    requirements = {"x86-64-v4": _X86_V4_FEATURES, "x86-64-v3": _X86_V3_FEATURES}
    return [target for target, required_features in requirements.items() if required_features <= features]


class _ReadOnlyCacheLocator(InTreeCacheLocator):
    def ensure_cache_path(self) -> None:
        """Skip Numba's check, which rejects a read-only directory."""


class _ReadOnlyFallbackCacheImpl(CompileResultCacheImpl):
    _locator_classes: Any = (*CompileResultCacheImpl._locator_classes, _ReadOnlyCacheLocator)


class _PortableFunctionCache(FunctionCache):
    """Numba's disk cache, with faster loading and invalidation when code inlined from other files changes.

    It also reads code compiled at installation, on another CPU and into a directory that is now read-only.
    """

    _impl_class = _ReadOnlyFallbackCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_path = Path(function.__code__.co_filename)
        checksum = crc32(source_path.read_bytes())  # not the modification time, which image layers round
        self._cache_file, self._installed_cache_file = (
            IndexDataCacheFile(str(directory), self._impl.filename_base, checksum)
            for directory in (self.cache_path, source_path.with_name("__pycache__"))
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base method first imports the compiler and SciPy, which takes a sixth of a typical run.
        rtsys.initialize(target_context)
        key = self._index_key(sig, target_context.codegen())
        _, (target_triple, *_), *checksums = key
        entry = self._cache_file.load(key) or self._installed_cache_file.load(key)
        if "NUMBA_CPU_NAME" not in os.environ:
            for target in get_portable_targets():
                entry = entry or self._installed_cache_file.load(
                    (sig, (target_triple, target, ""), *checksums)
                )
        return entry and self._impl.rebuild(target_context, entry)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # without a writable directory, each process recompiles
            super().save_overload(sig, data)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return *super()._index_key(sig, codegen), _SOURCES_CHECKSUM


def jit_cached(function: Callable[..., Any]) -> Any:
    """Compile `function` for calls from Python, with a disk cache."""
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    dispatcher._cache = _PortableFunctionCache(function)
    return dispatcher


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile `function` for inlining into compiled code. It must not allocate: reference counting is off."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(forceinline=True, **options, **_JIT_OPTIONS)(function)


class _FirstCompilationListener(event.Listener):
    """Logs the first compilation, to explain the delay. Loading from the cache raises no event."""

    has_logged = False

    def on_start(self, compilation: Any) -> None:
        if not self.has_logged and str(compilation.data["dispatcher"].__module__).startswith("conclave_gpu"):
            self.has_logged = True
            log.info("Compiling for this CPU. This happens once, and takes under a minute.")

    def on_end(self, compilation: Any) -> None:
        """Do nothing; the base class requires this method."""


event.register("numba:compile", _FirstCompilationListener())
