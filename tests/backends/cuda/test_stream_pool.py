"""The labeller's transfers, and the streams and pinned buffers of a pool's threads."""

import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from conclave_gpu.backends import select_backend
from conclave_gpu.backends.labeler_examples import (
    ExampleShape,
    create_example_batch,
    create_example_parameters,
)
from conclave_gpu.core.errors import DeviceError
from tests.backends.calls import call_primitive
from tests.backends.cuda.emulator.install import emulate_gpu, get_fake_cupy
from tests.backends.labeler_cases import assert_equal_bits

SHAPE = ExampleShape(sample_count=1)


@pytest.fixture
def labeler(cuda):
    return cuda.create_labeler(create_example_parameters(SHAPE))


@pytest.mark.parametrize("has_host_values", [True, False])
def test_label_makes_one_upload_one_download_and_one_wait(cuda, labeler, traffic, has_host_values):
    batch = create_example_batch(SHAPE, 2000)
    values = batch.values if has_host_values else cuda.upload(batch.values)
    traffic.clear()
    with cuda.use_thread_stream():
        labeler.label_batch(batch._replace(values=values))
    index_bytes = traffic.pop("uploaded_bytes") - has_host_values * batch.values.nbytes
    assert 8 * 2000 <= index_bytes < 8.2 * 2000
    del traffic["downloaded_bytes"], traffic["pinned_buffers"]
    assert traffic == {"memsets": 1, "uploads": 1, "launches": 2, "downloads": 1, "waits": 1}


def test_label_downloads_under_20_bytes_per_cell_with_one_tile_per_cell(labeler, traffic):
    batch = create_example_batch(SHAPE, 8192)
    labeler.label_batch(batch._replace(tile_indices=np.arange(8192, dtype=np.int32), tile_count=8192))
    assert 19 * 8192 < traffic["downloaded_bytes"] < 20 * 8192


def test_predict_is_one_launch(cuda, labeler, traffic):
    values = cuda.upload(create_example_batch(SHAPE, 100).values)
    traffic.clear()
    labeler.predict(values, None)
    assert traffic == {"launches": 1}


def test_pinned_buffers_are_reused_by_later_threads(cuda, labeler, traffic):
    batch, barrier = create_example_batch(SHAPE, 100), Barrier(3, timeout=60)

    def get_task_stream(_):
        with cuda.use_thread_stream():
            barrier.wait()
            labeler.label_batch(batch)
            cuda.upload(batch.values)
            return cuda.xp.cuda.get_current_stream()

    streams = set()
    for _pass in range(2):
        with ThreadPoolExecutor(3) as pool:
            streams.update(pool.map(get_task_stream, range(6)))
    assert len(streams) == traffic["pinned_buffers"] == 3
    assert cuda.xp.cuda.get_current_stream() not in streams


def test_results_do_not_share_the_pinned_buffer(cuda, labeler):
    first_batch, second_batch = (create_example_batch(SHAPE, 100, seed=seed) for seed in range(2))
    uploaded, results = cuda.upload(first_batch.values), labeler.label_batch(first_batch)
    copies = [type(result)(*map(np.copy, result)) for result in results]
    cuda.upload(second_batch.values), labeler.label_batch(second_batch)
    np.testing.assert_array_equal(cuda.to_host(uploaded), first_batch.values)
    for actual, expected in zip(results, copies, strict=True):
        assert_equal_bits(actual, expected)


def test_use_thread_stream_waits_only_for_pending_work(cuda, traffic):
    with cuda.use_thread_stream():
        values = cuda.upload(np.ones((3, 2)))
    assert traffic["waits"] == 1
    with cuda.use_thread_stream():
        values += 1
    assert traffic["waits"] == 2


def test_pool_threads_use_the_device_of_the_backend(cpu):
    parameters, batch = create_example_parameters(SHAPE), create_example_batch(SHAPE, 50)
    with emulate_gpu():
        with get_fake_cupy().cuda.Device(1):
            labeler = select_backend("cuda").create_labeler(parameters)
        with ThreadPoolExecutor(1) as pool:
            labels, _ = pool.submit(labeler.label_batch, batch).result()
    assert_equal_bits(labels, cpu.create_labeler(parameters).label_batch(batch)[0])


def test_concurrent_first_launches_compile_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "conclave_gpu")
    with emulate_gpu(), pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setenv("CUPY_CACHE_DIR", str(tmp_path))
        cuda = select_backend("cuda")
        list(
            pool.map(lambda _: call_primitive(cuda, "count_shared_neighbors", np.int32([[1], [0]])), range(4))
        )
    assert caplog.text.count("Compiling jaccard.cu") == 1


def test_label_reports_exhausted_memory_and_stays_usable():
    with emulate_gpu(memory=100_000):
        labeler = select_backend("cuda").create_labeler(create_example_parameters(SHAPE))
        with pytest.raises(DeviceError, match=r"Out of memory.*label"):
            labeler.label_batch(create_example_batch(SHAPE, 1000))
        assert labeler.label_batch(create_example_batch(SHAPE, 10))[1].tile_counts.sum() == 10
