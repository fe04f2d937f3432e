import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conclave_gpu.backends.cpu.blocks import interleave_columns, sample_rows, scan_values
from conclave_gpu.backends.cpu.grouping import group_coordinates
from conclave_gpu.core.rng import derive_rng_key, generate_uniform

SHAPES = {"row_count": st.integers(1, 120), "column_count": st.integers(1, 70)}


@settings(max_examples=200)
@given(**SHAPES)
def test_interleaving_equals_a_transposition_and_stays_in_bounds(row_count, column_count):
    columns = np.random.default_rng(row_count).random((column_count, row_count), np.float32)
    padded_rows = np.full((row_count + 32, column_count), -1, np.float32)
    interleave_columns(list(columns), padded_rows[16:-16])
    np.testing.assert_array_equal(padded_rows, np.pad(columns.T, ((16, 16), (0, 0)), constant_values=-1))


def test_interleaving_rejects_a_short_column():
    with pytest.raises(ValueError, match="length 40"):
        interleave_columns([np.zeros(39, np.float32)], np.empty((40, 1), np.float32))


@given(**SHAPES)
def test_scan_equals_numpy(row_count, column_count):
    rng = np.random.default_rng(row_count)
    values = (
        rng.normal(size=(row_count, column_count)) * 10.0 ** rng.integers(-44, 37, column_count)
    ).astype("f4")
    values[rng.random(values.shape) < 0.003] = -np.nan
    max_magnitudes, checksum = scan_values(values)
    np.testing.assert_array_equal(max_magnitudes, np.abs(values).max(axis=0))
    assert checksum == values.view(np.int32).sum(dtype=np.int64)
    assert values.flags.writeable


@given(st.integers(0, 10**6), st.sampled_from([0, 2**31 - 50, 2**40]))
def test_sampled_rows_match_the_random_stream(seed, start):
    groups, probabilities = np.random.default_rng(seed).integers(4, size=300), np.array([0, 0.1, 0.5, 1])
    expected = np.flatnonzero(generate_uniform(derive_rng_key(seed), 300, start) < probabilities[groups])
    np.testing.assert_array_equal(sample_rows(derive_rng_key(seed), start, groups, probabilities), expected)


@settings(max_examples=100)
@given(st.integers(0, 400), st.sampled_from([1, 3, 100, 10**5, 10**13]))
def test_grouping_equals_unique_rows(row_count, extent):
    rng = np.random.default_rng(row_count)
    rows = rng.integers(-extent, extent, (50, 3))[rng.integers(50, size=row_count)]
    groups, coordinates = group_coordinates(list(rows.T))
    assert coordinates.tolist() == sorted(map(list, set(map(tuple, rows.tolist()))))
    np.testing.assert_array_equal(coordinates[groups], rows)
