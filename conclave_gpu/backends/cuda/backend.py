"""GPU initialization. CuPy is imported lazily, so that an import failure becomes a `DeviceError`."""

from functools import cache
from typing import TYPE_CHECKING

from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.backends.offload_policy import find_rapids_libraries
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import DeviceError
from conclave_gpu.core.limits import MIN_DEVICE_BYTES

if TYPE_CHECKING:
    from conclave_gpu.backends.cuda.device import CudaDevice

_POOL_ALIGNMENT = 256


def open_cuda_backend(host_backend: CpuBackend) -> Backend:
    """Return the backend for CuPy's current GPU. `host_backend` runs whatever has no GPU implementation."""
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f"CuPy is installed but cannot be imported ({str(error).strip()}). Install only the extra that "
            "matches the driver, cupy12 or cupy13, or use device cpu."
        ) from error
    except OSError as error:  # the import creates CuPy's cache directory, by default in the home directory
        raise DeviceError(
            f"CuPy cannot be imported ({error}). Set CUPY_CACHE_DIR to a writable directory."
        ) from error
    from conclave_gpu.backends.cuda.primitives import CudaBackend

    limit_bytes = host_backend.limits.device_bytes
    if limit_bytes is not None:
        # A lower limit is rejected later, when the cell count determines the required memory.
        limit_bytes = max(limit_bytes, MIN_DEVICE_BYTES) // _POOL_ALIGNMENT * _POOL_ALIGNMENT
    try:
        device = _get_device(cupy.cuda.runtime.getDevice(), limit_bytes)
    except DeviceError:
        raise
    except (RuntimeError, OSError, ImportError, cupy.cuda.compiler.CompileException) as error:
        raise DeviceError(
            f"No usable GPU was found ({str(error).strip()}). Check that nvidia-smi lists an available GPU, "
            "that CUDA_VISIBLE_DEVICES does not exclude it, and that the extra matches the driver version "
            "(cupy12 needs 535 or later, cupy13 needs 580 or later); or use device cpu."
        ) from error
    return CudaBackend(device, host_backend)


@cache
def _get_device(device_index: int, limit_bytes: int | None) -> "CudaDevice":
    """Initialize GPU `device_index` and its memory pool, once per process."""
    import cupy

    from conclave_gpu.backends.cuda import rapids
    from conclave_gpu.backends.cuda.device import CudaDevice, translate_memory_errors

    @translate_memory_errors
    def initialize_device() -> CudaDevice:
        device = CudaDevice(device_index)
        if "rmm" in find_rapids_libraries():
            rapids.configure_memory_pool(limit_bytes)
        elif limit_bytes:
            cupy.get_default_memory_pool().set_limit(size=limit_bytes)
        # One launch verifies that the driver, NVRTC and the GPU are compatible.
        (cupy.zeros(1, "float32") + 1).get()
        return device

    return initialize_device()
