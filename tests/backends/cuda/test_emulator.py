"""The emulator and the tests that use it detect errors that would corrupt results on a GPU."""

import shutil

import numpy as np
import pytest

from conclave_gpu.backends import select_backend
from conclave_gpu.backends.cuda import plans
from conclave_gpu.backends.protocol import Metric
from tests.backends import test_batch, test_codes, test_labeler, test_neighbors, test_online
from tests.backends.calls import call_primitive, generate_blobs
from tests.backends.cuda.emulator.install import emulate_gpu
from tests.backends.cuda.emulator.kernels import KernelError


def check_online_som(backend):
    test_online.test_online_training_matches_the_oracle(backend, Metric.EUCLIDEAN, 39, [100])


def check_online_som_at_large_step(backend):
    test_online.test_step_indices_may_exceed_32_bits(backend, 2**45)


def check_code_sums_at_large_step(backend):
    test_codes.test_sums_of_sampled_cells_match_the_oracle_for_many_maps(backend, Metric.EUCLIDEAN, 2**45)


def check_batch_som(backend):
    test_batch.test_batch_update_matches_the_oracle(backend, 39, [100] * 3)


def check_labeler(backend):
    test_labeler.test_labels_sums_and_predictions_match_the_oracle(backend, test_labeler.SMALL_SHAPE, {})


def check_jaccard(backend):
    test_neighbors.test_shared_neighbor_counts_match_the_oracle(backend, 203, 30)


@pytest.mark.parametrize(
    ("file_name", "original_code", "mutated_code", "check"),
    [
        ("online.cu", "__syncthreads();\n    u64 min_key", "u64 min_key", check_online_som),
        ("batch.cu", "__syncthreads();\n    if (marker", "if (marker", check_batch_som),
        ("jaccard.cu", "__syncwarp();", "", check_jaccard),
        (
            "online.cu",
            "sample_row(rng_keys[map], batch_start + node",
            "sample_row(rng_keys[map], u32(batch_start + node)",
            check_online_som_at_large_step,
        ),
        (
            "online.cu",
            "double(batch_start + node)",
            "double(u32(batch_start + node))",
            check_online_som_at_large_step,
        ),
        ("codes.cu", "const i64 step =", "const u32 step =", check_code_sums_at_large_step),
        ("network.cuh", "__syncthreads();", "", check_labeler),
    ],
    ids=[
        "block barrier",
        "update barrier",
        "warp barrier",
        "online draw",
        "online schedule",
        "batch step",
        "weights barrier",
    ],
)
def test_mutated_kernel_fails_its_contract_test(
    tmp_path, monkeypatch, file_name, original_code, mutated_code, check
):
    path = shutil.copytree(plans.KERNEL_DIRECTORY, tmp_path / "kernels") / file_name
    assert path.read_text().count(original_code) == 1
    path.write_text(path.read_text().replace(original_code, mutated_code))
    monkeypatch.setattr(plans, "KERNEL_DIRECTORY", path.parent)
    with emulate_gpu(), pytest.raises(AssertionError):
        check(select_backend("cuda"))


@pytest.fixture
def emulated_backend():
    with emulate_gpu():
        yield select_backend("cuda")


def test_shared_memory_overrun_raises_kernel_error(emulated_backend, monkeypatch):
    plan = plans.plan_jaccard(3)
    monkeypatch.setattr(plans, "plan_jaccard", lambda k: plan._replace(shared_bytes=plan.shared_bytes - 4))
    with pytest.raises(KernelError, match="overrun"):
        call_primitive(emulated_backend, "count_shared_neighbors", np.ones((8, 3), np.int32))


def test_kernel_arguments_are_checked(emulated_backend):
    xp = emulated_backend.xp
    valid_arguments = [
        xp.zeros((4, 2), np.int32),
        np.int64(4),
        np.int32(2),
        xp.empty(8, np.int32),
        xp.empty(8, bool),
    ]

    def launch_with_argument(argument_index, value):
        arguments = [*valid_arguments[:argument_index], value, *valid_arguments[argument_index + 1 :]]
        emulated_backend.device.launch_kernel(plans.plan_jaccard(2), "count_shared_neighbors", 1, *arguments)

    launch_with_argument(0, valid_arguments[0])
    for invalid_case in (
        (0, valid_arguments[0].get()),
        (0, valid_arguments[0].T),
        (0, xp.zeros(8)),
        (1, np.int32(4)),
        (2, 2),
    ):
        with pytest.raises(TypeError, match="must be"):
            launch_with_argument(*invalid_case)
    with pytest.raises(KernelError, match="outside an array"):
        launch_with_argument(3, xp.empty(7, np.int32))


def test_mixing_host_and_device_arrays_raises_type_error(emulated_backend):
    xp, host_array = emulated_backend.xp, generate_blobs(4, 2)
    device = emulated_backend.asarray(host_array)
    for invalid_operation in (
        lambda: device + host_array,
        lambda: host_array + device,
        lambda: np.asarray(device),
        lambda: host_array[device > 0],
        lambda: xp.concatenate([device, host_array]),
        lambda: xp.sum(device, where=True),
        lambda: range(device.argmax()),
        lambda: device.__setitem__(0, host_array[0]),
    ):
        with pytest.raises(TypeError):
            invalid_operation()
    assert isinstance(device.sum(), xp.ndarray)
    assert not hasattr(xp, "nanquantile")


def test_asynchronous_copies_run_only_when_waited_for(emulated_backend):
    xp, source, target = emulated_backend.xp, np.zeros(3), np.zeros(3)
    device, stream = xp.empty(3), xp.cuda.Stream(non_blocking=True)
    with stream:
        device.set(source)
        device.get(out=target, blocking=False)
    source[:] = 7
    assert not stream.done and not target.any() and (device.get() != 7).all()
    stream.synchronize()
    assert stream.done and (target == 7).all()
