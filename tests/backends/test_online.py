"""The contract of `train_online_som`, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conclave_gpu.backends.protocol import MapBatch, Metric
from tests.backends import oracles
from tests.backends.calls import (
    call_primitive,
    create_maps,
    create_schedule,
    create_step_ranges,
    generate_blobs,
)


def assert_matches_oracle(backend, *arguments):
    # float32 against float64, over a few hundred steps
    assert_allclose(
        call_primitive(backend, "train_online_som", *arguments),
        oracles.train_online_som(*arguments),
        atol=1e-4,
    )


@pytest.mark.parametrize("metric", Metric)
@pytest.mark.parametrize(("n_markers", "sizes"), [(2, [1]), (5, [33, 7, 20]), (39, [100]), (256, [1024, 3])])
def test_online_training_matches_the_oracle(backend, metric, n_markers, sizes):
    maps = create_maps(generate_blobs, sizes, n_markers)
    step_ranges = create_step_ranges(*[(0, 70), (3, 36), (9, 9)][: len(sizes)])
    assert_matches_oracle(
        backend, generate_blobs(300, n_markers), maps, create_schedule(maps, 70), metric, step_ranges
    )


@pytest.mark.parametrize("start", [2**31 - 50, 2**32 - 50, 2**45])
def test_step_indices_may_exceed_32_bits(backend, start):
    maps = create_maps(generate_blobs, [12], 3)
    schedule, step_ranges = create_schedule(maps, 2 * start), create_step_ranges((start, start + 100))
    assert_matches_oracle(backend, generate_blobs(300, 3), maps, schedule, Metric.EUCLIDEAN, step_ranges)


def test_consecutive_step_ranges_equal_one_range(backend):
    cells, maps = generate_blobs(200, 1), create_maps(generate_blobs, [40], 1)
    training_arguments = create_schedule(maps, 500), Metric.EUCLIDEAN
    expected_codes = call_primitive(
        backend, "train_online_som", cells, maps, *training_arguments, create_step_ranges((0, 500))
    )
    for steps in (0, 123), (123, 500):
        maps = maps._replace(
            codes=call_primitive(
                backend, "train_online_som", cells, maps, *training_arguments, create_step_ranges(steps)
            )
        )
    assert_array_equal(maps.codes, expected_codes)


@pytest.mark.parametrize("metric", Metric)
def test_tie_selects_the_lowest_code_index(backend, metric):
    codes = np.zeros((1, 100, 2), np.float32)
    codes[0, [37, 38, 70]] = 4, 2
    maps = MapBatch(codes, np.int32([100]))
    schedule = create_schedule(maps, 1, alpha=(0.5, 0.5), radius=(0, 0))
    updated_codes = call_primitive(
        backend, "train_online_som", np.float32([[6, 2]]), maps, schedule, metric, create_step_ranges((0, 1))
    )
    codes[0, 37] = 5, 2
    assert_array_equal(updated_codes, codes)
