"""Arrays on every backend: transfers, and offsets beyond 32 bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conclave_gpu.backends import is_on_device
from conclave_gpu.backends.protocol import MapBatch, Metric, OnlineSchedule, StepRanges
from tests.backends import oracles
from tests.backends.calls import (
    call_primitive,
    create_maps,
    create_schedule,
    create_step_ranges,
    generate_blobs,
)


def test_transfer_to_device_and_back_preserves_values(backend):
    values = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    device_values = backend.asarray(values, np.float32)
    assert device_values.flags.c_contiguous and is_on_device(device_values) == (backend.name == "cuda")
    assert backend.asarray(device_values, np.float32) is device_values
    assert backend.asarray(device_values.T).flags.c_contiguous
    assert_array_equal(backend.to_host(device_values), values.astype(np.float32), strict=True)


def test_primitive_records_its_implementation(backend):
    call_primitive(backend, "build_neighbor_graph", generate_blobs(9, 2), 3)
    assert backend.implementations == {
        "neighbour_graph": {"cpu": "numba", "cuda": "cuda kernel"}[backend.name]
    }


def test_element_offsets_may_exceed_31_bits(backend):
    n_cells, step_ranges = 10_000_000, create_step_ranges((0, 40))
    try:
        cells = backend.xp.zeros((n_cells, 256), np.float32)  # on the host, only touched pages exist
    except MemoryError:
        pytest.skip("needs 10 GB of address space")
    rows, sampled_cells = (
        oracles.sample_row_indices(step_ranges.rng_keys[0], 0, 40, n_cells),
        generate_blobs(40, 256),
    )
    assert rows.max() * 256 > 2**31
    cells[backend.asarray(rows)] = backend.asarray(sampled_cells)
    maps = create_maps(generate_blobs, [1], 256)
    schedule = OnlineSchedule(*map(backend.asarray, create_schedule(maps, 40, alpha=(0.5, 0.5))))
    expected = maps.codes[0, 0] / 2**40 + 0.5 ** np.arange(40, 0, -1) @ sampled_cells
    maps, step_ranges = MapBatch(*map(backend.asarray, maps)), StepRanges(*map(backend.asarray, step_ranges))
    scaling = backend.xp.zeros(256, np.float32), backend.xp.ones(256, np.float32)

    sums, _ = backend.compute_code_sums(cells, maps, *scaling, Metric.EUCLIDEAN, step_ranges)
    assert_array_equal(backend.to_host(sums)[0, 0], np.rint(sampled_cells).sum(axis=0))
    backend.train_online_som(cells, maps, schedule, Metric.EUCLIDEAN, step_ranges)
    assert_allclose(backend.to_host(maps.codes)[0, 0], expected, atol=1e-5)
