"""`conclave doctor` passes with correct backends and reports injected failures."""

import re
import sys

import pytest

from conclave_gpu.backends.cpu.backend import CpuBackend
from tests.backends.cuda import mock_rapids
from tests.backends.cuda.emulator.install import emulate_gpu, get_fake_cupy


def test_doctor_checks_only_the_cpu_without_a_gpu(conclave, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(get_fake_cupy().cuda.runtime, "getDevice", raise_driver_error)
    with emulate_gpu():
        output = conclave("doctor", "--threads", 1).output
        assert "cudaErrorNoDevice" in conclave("doctor", "--device", "cuda", status=2).output
    assert re.search(r"threads: 1\nGPU: none\. .*cudaErrorNoDevice", output)
    assert len(re.findall(r"^cpu +\w+ +numba .* ok$", output, re.M)) == 13


def test_doctor_checks_kernels_without_rapids(conclave, cuda):
    output = conclave("doctor", "--device", "cuda").output
    assert len(re.findall(r"^cuda +\w+ +cuda kernel +CPU +ok$", output, re.M)) == 9
    assert re.search(r"^cuda +communities +numba", output, re.M)


def test_doctor_checks_rapids_offloads(conclave):
    with emulate_gpu(mock_rapids.create_mock_modules()):
        output = conclave("doctor").output
    assert re.search(r"^cuda +neighbour_graph +cuda kernel +CPU +ok$", output, re.M)
    assert re.search(r"^cuda +communities +numba .* ok$", output, re.M)
    assert re.findall(r"^cuda +\w+ +(cuml|cugraph|cudf) .* ok$", output, re.M) == [
        "cuml",
        "cugraph",
        *["cuml"] * 7,
        "cudf",
        "cudf",
    ]


def test_doctor_detects_one_flipped_bit_on_the_gpu(conclave, cuda, monkeypatch):
    original = type(cuda).find_nearest_codes

    def flip_last_distance_bit(*arguments):
        labels, distances = original(*arguments)
        distances.view("int32")[-1] ^= 1
        return labels, distances

    monkeypatch.setattr(type(cuda), "find_nearest_codes", flip_last_distance_bit)
    output = conclave("doctor", status=1).output
    assert re.findall(r"^(\w+) +(\w+) .*FAILED", output, re.M) == [("cuda", "nearest_code")]


def test_doctor_detects_a_wrong_cpu_result(conclave, monkeypatch):
    original = CpuBackend.find_neighbors
    monkeypatch.setattr(
        CpuBackend, "find_neighbors", lambda *arguments: [array[:, ::-1] for array in original(*arguments)]
    )
    output = conclave("doctor", "--device", "cpu", status=1).output
    assert re.findall(r"^(\w+) +(\w+) .*FAILED", output, re.M) == [("cpu", "neighbours")]


def test_doctor_reports_a_library_error(conclave):
    with emulate_gpu(mock_rapids.create_mock_modules()), pytest.MonkeyPatch.context() as patch:
        patch.delattr(sys.modules["cudf"], "read_csv")
        assert re.search(r"read_csv .*FAILED \(AttributeError", conclave("doctor", status=1).output)
