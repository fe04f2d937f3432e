"""Backends for tests. `cuda` is the emulator, or the real GPU under `pytest --hardware`."""

import pytest

from conclave_gpu.backends import select_backend
from tests.backends.cuda.emulator.install import emulate_gpu

EMULATED_GPUS = [
    {"architecture": architecture, "backwards": is_reversed}
    for architecture in (75, 90)
    for is_reversed in (False, True)
]


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="Test the CUDA backend on the real GPU.")


def pytest_collection_modifyitems(config, items):
    """On hardware, keep only the GPU tests, and only one of each test's emulated configurations."""

    def is_gpu_test(item):
        callspec = getattr(item, "callspec", None)
        if callspec and "backend" in callspec.params:
            return callspec.params["backend"] == "cuda"
        if callspec and isinstance(callspec.params.get("cuda"), dict):
            return callspec.params["cuda"] == EMULATED_GPUS[0]
        return bool({"cuda", "rapids"} & set(getattr(item, "fixturenames", ())))

    if config.getoption("--hardware"):
        items[:] = filter(is_gpu_test, items)


@pytest.fixture
def cpu():
    return select_backend("cpu")


@pytest.fixture
def cuda(request, monkeypatch):
    """The CUDA backend without RAPIDS. While it is active, the devices "cuda" and "auto" select it too.

    Parametrize it indirectly with `EMULATED_GPUS`, which a real GPU ignores. Import libraries that look
    for CuPy, such as anndata, before it starts: they would treat the fake module as CuPy.
    """
    if request.config.getoption("--hardware"):
        monkeypatch.setenv("CONCLAVE_RAPIDS", "0")
        yield select_backend("cuda")
    else:
        with emulate_gpu(**getattr(request, "param", {})):
            yield select_backend("cuda")


@pytest.fixture
def traffic(request, cuda):
    """The emulator's running counts, which `Machine.counts` lists."""
    from tests.backends.cuda.emulator.machine import machine

    if request.config.getoption("--hardware"):
        pytest.skip("only the emulator counts transfers")
    machine.counts.clear()
    return machine.counts


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    return request.getfixturevalue(request.param)
