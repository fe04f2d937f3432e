"""Balanced subsamples keep rare populations, and their weights restore the proportions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.algorithms.balanced_sampling import select_balanced_rows
from conclave_gpu.backends import select_backend
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    fit_annotated_model,
    get_correct_mask,
    make_cohort_table,
)

CPU = select_backend("cpu")


def make_cells(type_counts, seed):
    types = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(type_counts)), type_counts))
    cells = np.random.default_rng(seed).normal(8 * np.eye(8)[types]).astype(np.float32)
    return cells, types


@given(
    seed=st.integers(0, 1000), size=st.integers(50, 3500), duplicate_count=st.sampled_from([0, 2900, 3000])
)
def test_subsample_has_the_requested_size_and_weights_sum_to_the_cell_count(seed, size, duplicate_count):
    cells, _ = make_cells([2000, 900, 100], seed)
    cells[:duplicate_count] = 1
    rows, weights = select_balanced_rows(CPU, cells, size, seed)
    assert len(rows) == min(size, len(cells))
    assert (np.diff(rows) > 0).all()
    assert weights.min() >= 1
    assert weights.sum() == pytest.approx(len(cells))


@pytest.mark.parametrize("seed", range(3))
def test_rare_populations_are_kept_and_weights_restore_their_proportions(seed):
    type_counts = np.array([70_000, 29_000, 950, 30, 20])
    cells, types = make_cells(type_counts, seed)
    rows, weights = select_balanced_rows(CPU, cells, 5000, seed)
    # A uniform subsample would have one or two cells of each rare type.
    assert (np.bincount(types[rows])[3:] >= 0.8 * type_counts[3:]).all()
    np.testing.assert_allclose(np.bincount(types[rows], weights), type_counts, rtol=0.15)


def test_a_type_of_one_cell_in_3000_gets_its_own_label():
    table = make_cohort_table({"a": dict.fromkeys(MIXED_TYPE_COUNTS, 20_000) | {"NK": 40}})
    is_correct = get_correct_mask(fit_annotated_model(table, sample_size=4000), table)
    assert is_correct.groupby(table["truth"]).mean().min() > 0.85
