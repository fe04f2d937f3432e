"""Default labels do not depend on the markers' units, on noise markers or on a few extreme values."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.algorithms.quantiles import compute_inlier_bounds
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.calibration import fit_normalizer
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.streaming.subsampling import Subsample
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    fit_annotated_model,
    get_correct_mask,
    make_cohort_table,
)

CPU = select_backend("cpu")


def make_table(seed=0, **extra_type_counts):
    return make_cohort_table({"a": dict.fromkeys(MIXED_TYPE_COUNTS, 500) | extra_type_counts}, seed)


def compute_features(values, input_settings=None):
    values = np.ascontiguousarray(values, np.float32)
    sample_ids = np.zeros(len(values), np.int32)
    pool = Subsample(np.arange(len(values)), sample_ids, values)
    normalizer = fit_normalizer(CPU, pool, 1, Settings.build({"input": input_settings or {}}))
    return normalizer.compute_features(CPU, normalizer.standardize(CPU, values, sample_ids))


def test_features_do_not_depend_on_who_transformed_the_values():
    values = make_table()[PANEL]
    features = compute_features(values, {"transform": "arcsinh", "cofactor": 5})
    np.testing.assert_array_equal(features, compute_features(values))


def test_features_do_not_depend_on_the_units_of_each_marker():
    values = make_table()[PANEL].to_numpy()
    # Powers of two scale without rounding.
    factors = 2.0 ** np.random.default_rng(0).integers(-8, 12, len(PANEL))
    np.testing.assert_allclose(compute_features(values * factors), compute_features(values), atol=1e-6)


@pytest.mark.parametrize("distribution", ["normal", "lognormal"])
def test_types_are_found_among_110_noise_markers(distribution):
    table = make_table()
    noise = getattr(np.random.default_rng(1), distribution)(0, 0.5, (len(table), 110))
    noise_markers = [f"noise_{index}" for index in range(110)]
    table = table.join(pd.DataFrame(noise, columns=noise_markers))
    assert get_correct_mask(fit_annotated_model(table, PANEL + noise_markers), table).mean() > 0.97


@pytest.mark.parametrize("outlier_markers", [["CD56"], PANEL], ids=["saturated", "debris"])
@pytest.mark.parametrize("outlier_value", [30, 65_535])
def test_extreme_values_in_a_few_cells_erase_no_type(outlier_markers, outlier_value):
    table = make_table(NK=90)
    is_outlier = np.arange(len(table)) % 250 == 0
    table.loc[is_outlier, outlier_markers] = outlier_value
    is_correct = get_correct_mask(fit_annotated_model(table), table)
    assert is_correct[~is_outlier].groupby(table["truth"]).mean().min() > 0.95


@given(seed=st.integers(0, 1000), outlier_count=st.integers(0, 60), factor=st.floats(3, 1e6))
def test_inlier_bounds_ignore_values_beyond_a_gap(seed, outlier_count, factor):
    values = np.random.default_rng(seed).normal(size=(5000, 2)).astype(np.float32)
    expected = np.quantile(values, [0.001, 0.999], axis=0)
    np.testing.assert_allclose(compute_inlier_bounds(CPU.threads, values), expected, atol=1e-5)
    values[:outlier_count] = factor * np.array([values.max(), values.min()])
    assert np.abs(compute_inlier_bounds(CPU.threads, values)).min() > 2
    assert np.abs(compute_inlier_bounds(CPU.threads, values)).max() < 6


def test_inlier_bounds_keep_the_positive_cells_of_a_sparse_marker():
    values = np.zeros((10_000, 2), np.float32)
    values[:60, 0] = np.linspace(1, 20, 60)
    values[:3, 1] = 7
    _, upper = compute_inlier_bounds(CPU.threads, values)
    assert upper.tolist() == pytest.approx([np.quantile(values[:, 0], 0.999), 7])


def test_run_records_a_low_weight_for_markers_without_structure(conclave, tmp_path):
    make_table()[PANEL].to_parquet(tmp_path / "cells.parquet")
    conclave("cluster", tmp_path / "cells.parquet", "--out", tmp_path / "run", "--no-report")
    weights = pd.Series(json.loads((tmp_path / "run" / "run.json").read_text())["marker_weights"])
    assert list(weights.index) == PANEL
    assert weights[["CD56", "Ki67"]].max() < 0.5 < weights.drop(["CD56", "Ki67"]).min()


def test_brightness_is_not_compressed_with_a_single_marker():
    values = make_table()[["CD45"]].to_numpy()
    assert np.corrcoef(compute_features(values)[:, 0], values[:, 0])[0, 1] == pytest.approx(1)
