"""The properties of one GPU, and just-in-time compilation of kernels for it."""

import os
import re
import threading
from collections.abc import Callable
from functools import cache, cached_property, wraps
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cupy

from conclave_gpu.backends.cuda.plans import KernelVariant, LaunchPlan, plan_packing
from conclave_gpu.backends.cuda.stream_pool import StreamPool
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import DeviceError
from conclave_gpu.core.progress import log

_MIN_ARCHITECTURE = 70
_OUT_OF_MEMORY_PATTERN = re.compile(
    "out.of.memory|bad_alloc|cudaErrorMemoryAllocation|ALLOC_FAILED", re.IGNORECASE
)
"""cuGraph, cuML, cuBLAS, cuSOLVER and CUDA itself report a failed allocation as a `RuntimeError`."""


def translate_memory_errors[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Wrap `function` so that a failed allocation in any GPU library raises `DeviceError`."""

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except DeviceError:
            raise
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error))):
                raise
            raise DeviceError(
                f"Out of memory on the GPU path, in {function.__name__} ({error}). Stop other processes on "
                "the GPU, reduce the number of cells or maps, or use device cpu."
            ) from error

    return wrapper


class CudaDevice:
    """A GPU with its stream pool and compiled kernels."""

    def __init__(self, device_index: int) -> None:
        device_properties = cupy.cuda.runtime.getDeviceProperties(device_index)
        self.name: str = device_properties["name"].decode()
        self.architecture: int = 10 * device_properties["major"] + device_properties["minor"]
        self.multiprocessor_count: int = device_properties["multiProcessorCount"]
        self.max_shared_bytes: int = device_properties["sharedMemPerBlockOptin"]
        self.memory_bytes: int = device_properties["totalGlobalMem"]
        if self.architecture < _MIN_ARCHITECTURE:
            raise DeviceError(
                f"The {self.name} has compute capability {self.architecture / 10}; the minimum is "
                f"{_MIN_ARCHITECTURE / 10}. Select another GPU with CUDA_VISIBLE_DEVICES, or use device cpu."
            )
        self.cupy_device = cupy.cuda.Device(device_index)
        self.stream_pool = StreamPool(self.cupy_device)
        self._compilation_lock = threading.Lock()
        self._get_module = cache(self._load_module)
        self._get_kernel = cache(self._create_kernel)

    def launch_kernel(self, plan: LaunchPlan, kernel_name: str, n_blocks: int, *arguments: Any) -> None:
        """Launch a kernel asynchronously. Scalar `arguments` must be NumPy scalars of its exact types."""
        if n_blocks:
            kernel = self._get_kernel(plan.variant, kernel_name)
            kernel((n_blocks,), (plan.thread_count,), arguments, shared_mem=plan.shared_bytes)

    def load_kernel(self, plan: LaunchPlan, kernel_name: str) -> None:
        """Compile and load a kernel now, rather than at its first launch."""
        self._get_kernel(plan.variant, kernel_name)

    def launch_packing(self, plan: LaunchPlan, kernel_name: str, n_items: int, *arguments: Any) -> None:
        """Launch a kernel that packs the input of `plan`'s kernel, with one thread per item."""
        packing_plan = plan_packing(plan)
        self.launch_kernel(
            packing_plan, kernel_name, ceil_div(n_items, packing_plan.thread_count), *arguments
        )

    def _create_kernel(self, variant: KernelVariant, kernel_name: str) -> Any:
        with self._compilation_lock:  # several threads may make their first launch concurrently
            kernel = self._get_module(variant).get_function(kernel_name)
            kernel.max_dynamic_shared_size_bytes = self.max_shared_bytes
        return kernel

    def _load_module(self, variant: KernelVariant) -> Any:
        # RawModule(code=...) would flush subnormal numbers to zero, unlike the CPU. So the source is
        # compiled separately, and the binary is stored in CuPy's cache directory.
        source, options = variant.read_source(), variant.get_compile_options()
        cache_key = repr((source, options, self.architecture, cupy.cuda.nvrtc.getVersion()))
        file_name = f"conclave-{blake2b(cache_key.encode(), digest_size=16).hexdigest()}.cubin"
        cache_directory = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
        path = cache_directory / file_name
        if not os.access(path, os.R_OK):
            log.info("Compiling %s for this GPU. The result will be cached.", variant.files[-1])
            binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, options)
            try:
                _write_binary(binary, path)
            except OSError:  # for example, a read-only home directory
                path = Path(self._temporary_directory.name, file_name)
                _write_binary(binary, path)
        return cupy.RawModule(path=str(path))

    @cached_property
    def _temporary_directory(self) -> TemporaryDirectory:
        return TemporaryDirectory(prefix="conclave-")


def _write_binary(binary: bytes, path: Path) -> None:
    """Write `binary` to `path` atomically, since other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        temporary_path.write_bytes(binary + b"\0")  # CuPy drops the last byte, and PTX must end with NUL
        temporary_path.replace(path)
