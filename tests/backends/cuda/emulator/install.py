"""Installs the fake CuPy in `sys.modules` for the duration of a `with` block."""

import os
import sys
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

from tests.backends.cuda.emulator import arrays, kernels, streams
from tests.backends.cuda.emulator.machine import Machine, machine

_CUPY_DEPENDENT_MODULES = ("device", "stream_pool", "labeler", "primitives", "rapids", "tables")


def create_module(name, **members):
    """Return a module that `import` and `find_spec` accept once it is in `sys.modules`."""
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def _get_device_properties(index):
    major, minor = divmod(machine.architecture, 10)
    return {
        "name": f"Emulated sm_{machine.architecture}".encode(),
        "major": major,
        "minor": minor,
        "multiProcessorCount": machine.multiprocessors,
        "sharedMemPerBlockOptin": machine.shared_limit,
        "totalGlobalMem": machine.memory,
    }


def _wrap_numpy_members(numpy_module, prefix):
    names = {name.removeprefix(prefix) for name in arrays.SURFACE if name.startswith(prefix)}
    members = {name: getattr(numpy_module, name) for name in names & set(dir(numpy_module))}
    return {
        name: arrays.wrap_numpy_function(prefix + name, value)
        if callable(value) and not isinstance(value, type)
        else value
        for name, value in members.items()
    }


@cache
def get_fake_cupy():
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            getDevice=streams.get_device, getDeviceCount=lambda: 1, getDeviceProperties=_get_device_properties
        ),
        compiler=SimpleNamespace(
            compile_using_nvrtc=kernels.compile_using_nvrtc,
            CompileException=type("CompileException", (Exception,), {}),
        ),
        Device=streams.Device,
        nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
        get_current_stream=streams.get_current_stream,
        Stream=streams.Stream,
        alloc_pinned_memory=arrays.PinnedBuffer,
        set_allocator=lambda allocator=None: None,
    )
    overridden_names = "ndarray", "empty", "zeros", "array", "asarray", "ascontiguousarray", "asnumpy"
    return create_module(
        "cupy",
        **_wrap_numpy_members(np, "") | {name: getattr(arrays, name) for name in overridden_names},
        linalg=SimpleNamespace(**_wrap_numpy_members(np.linalg, "linalg.")),
        cuda=cuda,
        RawModule=kernels.RawModule,
        get_default_memory_pool=lambda: SimpleNamespace(
            free_all_blocks=lambda: None, set_limit=lambda size: setattr(machine, "memory", size)
        ),
        __version__="fake",
    )


def _unload_backend():
    """Unload the modules that reference `cupy`, so that the next use imports them again."""
    from conclave_gpu.backends import cuda
    from conclave_gpu.backends.cuda import backend

    backend._get_device.cache_clear()
    for name in _CUPY_DEPENDENT_MODULES:
        sys.modules.pop(f"{cuda.__name__}.{name}", None)
        vars(cuda).pop(name, None)


@contextmanager
def emulate_gpu(libraries=None, **settings):
    """Yield a `Machine` with `settings`, on which `select_backend("cuda")` runs.

    `libraries` maps module names to mocks of RAPIDS; without any, RAPIDS is disabled.
    """
    modules = {"cupy": get_fake_cupy(), **(libraries or {})}
    previous_modules = {name: sys.modules[name] for name in modules if name in sys.modules}
    environment = {
        "CONCLAVE_RAPIDS": "1" if libraries else "0",
        "CUPY_CACHE_DIR": str(kernels.BUILD_DIRECTORY),
    }
    vars(machine).update(vars(Machine(**settings)))
    _unload_backend()
    sys.modules.update(modules)
    try:
        with mock.patch.dict(os.environ, environment):
            yield machine
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(previous_modules)
        _unload_backend()
