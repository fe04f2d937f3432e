"""Reports the installed versions and devices, and checks each primitive's results on this machine."""

import platform
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

from conclave_gpu import __version__
from conclave_gpu.backends import DEVICES, select_backend
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import DeviceError, require_choice
from conclave_gpu.core.progress import report_progress
from conclave_gpu.evaluation.doctor.checks import iter_checks

_PACKAGES = ("numpy", "numba", "pyarrow", "pandas", "scipy", "scikit-learn")
_GPU_PACKAGES = ("cupy", "cuml", "cugraph", "cudf", "rmm")


class CheckResult(NamedTuple):
    device: str
    operation: str
    implementation: str
    reference: str
    error_message: str  # empty if the check passed


class Diagnosis(NamedTuple):
    versions: dict[str, str]
    cpu_description: str
    gpu_description: str  # the device description, or the reason why no GPU is used
    check_results: list[CheckResult]

    @property
    def is_healthy(self) -> bool:
        return not any(result.error_message for result in self.check_results)


def run_diagnostics(device: str = "auto", threads: int | None = None) -> Diagnosis:
    """Check the CPU's primitives against NumPy and, unless `device` is "cpu", a GPU's against the CPU."""
    require_choice("device", device, DEVICES)
    cpu = select_backend("cpu", threads)
    backends, gpu_description = [cpu], "not probed, because --device is cpu"
    if device != "cpu":
        try:
            backends.append(select_backend("cuda", threads))
            gpu_description = backends[-1].description
        except DeviceError as error:
            if device == "cuda":
                raise
            gpu_description = f"none. {error}"
    checks = [(backend, *check) for backend in backends for check in iter_checks(backend, cpu)]
    results = []
    for done_count, check in enumerate(checks, 1):
        results.append(_run_check(*check))
        report_progress("Checking", done_count, len(checks))
    return Diagnosis(_get_versions(), cpu.description, gpu_description, results)


def _run_check(backend: Backend, operation: str, reference: str, check: Callable[[], bool]) -> CheckResult:
    try:
        error_message = "" if check() else "wrong result"
    except Exception as error:  # noqa: BLE001 - report the failure and continue with the other checks
        error_message = f"{type(error).__name__}: {error}"
    return CheckResult(
        backend.name, operation, backend.implementations.get(operation, "-"), reference, error_message
    )


def _get_versions() -> dict[str, str]:
    # The names of GPU wheels include the CUDA version, as in cupy-cuda13x.
    gpu_packages = {
        package.name for package in metadata.distributions() if package.name.split("-")[0] in _GPU_PACKAGES
    }
    packages = {name: metadata.version(name) for name in (*_PACKAGES, *sorted(gpu_packages))}
    return {"conclave": __version__, "Python": platform.python_version(), **packages}
