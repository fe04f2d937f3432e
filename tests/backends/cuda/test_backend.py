"""Device initialization, device errors, kernel caching and launches."""

import logging
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conclave_gpu.backends import select_backend
from conclave_gpu.backends.protocol import Metric
from conclave_gpu.core.errors import DeviceError, InputError
from tests.backends.calls import (
    call_primitive,
    create_maps,
    create_schedule,
    create_step_ranges,
    generate_blobs,
)
from tests.backends.cuda.emulator.install import emulate_gpu, get_fake_cupy


def test_importing_the_backend_imports_no_gpu_library():
    code = (
        "import sys, conclave_gpu.backends.cuda.backend; sys.exit(bool({'cupy', 'rmm'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_driver_fails_cuda_and_falls_back_for_auto(monkeypatch, caplog):
    def raise_driver_error():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(get_fake_cupy().cuda.runtime, "getDevice", raise_driver_error)
    with emulate_gpu():
        with pytest.raises(DeviceError, match=r"cudaErrorInsufficientDriver.*nvidia-smi"):
            select_backend("cuda")
        assert select_backend("auto").name == "cpu"
    assert "cudaErrorInsufficientDriver" in caplog.text


def test_unsupported_compute_capability_raises_device_error():
    with emulate_gpu(architecture=61), pytest.raises(DeviceError, match=r"capability 6\.1"):
        select_backend("cuda")


def test_invalid_rapids_variable_raises_input_error(monkeypatch):
    with emulate_gpu(), monkeypatch.context() as patch, pytest.raises(InputError, match="CONCLAVE_RAPIDS"):
        patch.setenv("CONCLAVE_RAPIDS", "off")
        select_backend("cuda")


def test_out_of_memory_raises_device_error_without_cpu_fallback():
    with emulate_gpu(memory=50_000):
        cuda = select_backend("cuda")
        with pytest.raises(DeviceError, match=r"Out of memory.*device cpu"):
            cuda.asarray(generate_blobs(10_000, 2))
        with pytest.raises(DeviceError, match=r"Out of memory.*build_neighbor_graph"):
            call_primitive(cuda, "build_neighbor_graph", generate_blobs(1000, 2), 30)
        assert not cuda.host_backend.implementations


@pytest.mark.parametrize(("cache_directory", "n_compilations"), [("cache", 1), ("file/cache", 2)])
def test_kernels_compile_once_if_the_cache_is_writable(tmp_path, caplog, cache_directory, n_compilations):
    (tmp_path / "file").touch()
    caplog.set_level(logging.INFO, "conclave_gpu")
    for _process in range(2):
        with emulate_gpu(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUPY_CACHE_DIR", str(tmp_path / cache_directory))
            for _backend in range(2):
                call_primitive(select_backend("cuda"), "count_shared_neighbors", np.int32([[1], [0]]))
    assert caplog.text.count("Compiling jaccard.cu") == n_compilations


def test_long_online_training_is_split_into_launches(cpu, cuda, traffic, monkeypatch):
    monkeypatch.setattr(sys.modules[type(cuda).__module__], "_MAX_ONLINE_STEPS_PER_LAUNCH", 50)
    maps = create_maps(generate_blobs, [9, 4], 4)
    arguments = (
        generate_blobs(100, 4),
        maps,
        create_schedule(maps, 400),
        Metric.EUCLIDEAN,
        create_step_ranges((7, 70), (100, 320)),
    )
    assert_array_equal(
        call_primitive(cuda, "train_online_som", *arguments),
        call_primitive(cpu, "train_online_som", *arguments),
    )
    assert traffic["launches"] == 5


def test_strided_input_matches_cpu(cpu, cuda):
    cells = generate_blobs(80, 6)
    indices, _ = cuda.build_neighbor_graph(cuda.asarray(cells)[::2, 1:], 4)
    assert_array_equal(cuda.to_host(indices), cpu.build_neighbor_graph(cells[::2, 1:].copy(), 4)[0])


def test_more_neighbors_than_references_raises_value_error(cuda):
    with pytest.raises(ValueError, match="3 references"):
        call_primitive(
            cuda,
            "count_neighbor_votes",
            generate_blobs(5, 2),
            generate_blobs(3, 2),
            np.zeros((3, 1), np.int32),
            4,
        )
