"""The contract of `update_codes`, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends import oracles
from tests.backends.calls import call_primitive, create_maps, create_update_arguments, generate_blobs

RATES = [(0.05, 2.25, 1), (1, 0, 0), (0.5, 0.01, -1), (0.01, 3, 0), (0.2, 1e12, 0)]


@pytest.mark.parametrize(
    ("n_markers", "sizes"), [(2, [1]), (5, [33, 7, 20, 33, 9]), (39, [100] * 3), (256, [300, 3])]
)
def test_batch_update_matches_the_oracle(backend, n_markers, sizes):
    arguments = create_update_arguments(create_maps(generate_blobs, sizes, n_markers), *RATES[: len(sizes)])
    codes, hit_counts = call_primitive(backend, "update_codes", *arguments)
    expected_codes, expected_hit_counts = oracles.update_codes(*arguments)
    assert_allclose(codes, expected_codes, rtol=2**-23, atol=1e-12)  # one rounding to float32
    assert_array_equal(hit_counts, expected_hit_counts)


def test_map_without_cells_is_unchanged(backend):
    maps, sums, counts, *other_arguments = create_update_arguments(
        create_maps(generate_blobs, [9, 9], 3), (1, 2.5, 1), (1, 0, 0)
    )
    codes, _ = call_primitive(backend, "update_codes", maps, 0 * sums, 0 * counts, *other_arguments)
    assert_array_equal(codes, maps.codes)


@pytest.mark.parametrize(
    ("reseed_mode", "counts", "donor_node"), [(1, [1, 2], 2), (-1, [2, 1], 2), (1, [2, 2], 0)]
)
def test_empty_node_is_reseeded_from_the_closest_nonempty_node(backend, reseed_mode, counts, donor_node):
    maps, sums, _, center, scale, update = create_update_arguments(
        create_maps(generate_blobs, [4], 3), (0.5, 0, reseed_mode)
    )
    sums, node_counts = np.arange(12).reshape(sums.shape) << 26, np.array([[counts[0], 0, counts[1], 9]])
    codes, _ = call_primitive(
        backend,
        "update_codes",
        maps,
        sums,
        node_counts,
        center,
        scale,
        update._replace(hit_counts=0 * node_counts),
    )
    assert_allclose(
        codes[0, 1], sums[0, donor_node] / node_counts[0, donor_node] / scale + center, rtol=2**-23
    )
