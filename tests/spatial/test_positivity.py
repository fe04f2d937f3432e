"""Fitted thresholds separate the modes of a marker, whatever their sizes, and ignore saturated cells."""

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.spatial.features import extraction
from conclave_gpu.spatial.features.positivity import fit_threshold

CELL_COUNT = 8000
BIMODAL_MARKERS = {
    "intensity": lambda rng, is_positive: np.where(is_positive, 80, 3) * rng.lognormal(0, 0.3, CELL_COUNT),
    "transformed": lambda rng, is_positive: rng.normal(0.5 + 3 * is_positive, 0.4),
    "centered": lambda rng, is_positive: rng.normal(3 * (is_positive - is_positive.mean()), 0.4),
    "offset": lambda rng, is_positive: rng.normal(1000 + 60 * is_positive, 5),
    "flow": lambda rng, is_positive: rng.normal(is_positive * rng.lognormal(8.5, 0.6, CELL_COUNT), 80),
    "counts": lambda rng, is_positive: rng.poisson(0.5 + 30 * is_positive),
    "zero background": lambda rng, is_positive: is_positive * rng.lognormal(2, 0.4, CELL_COUNT),
    "binary": lambda rng, is_positive: is_positive,
}
UNIMODAL_MARKERS = {
    "normal": lambda rng: rng.normal(0, 1, CELL_COUNT),
    "lognormal": lambda rng: rng.lognormal(0, 1, CELL_COUNT),
    "counts": lambda rng: rng.poisson(2, CELL_COUNT),
    "transformed counts": lambda rng: np.arcsinh(rng.poisson(3, CELL_COUNT) / 5),
    "randomized counts": lambda rng: rng.negative_binomial(0.4, 0.2, CELL_COUNT) - rng.random(CELL_COUNT),
    "sparse": lambda rng: rng.exponential(1, CELL_COUNT) * (rng.random(CELL_COUNT) < 0.1),
}


@pytest.mark.parametrize("fraction", [0.02, 0.25, 0.5, 0.75, 0.97])
@pytest.mark.parametrize("kind", BIMODAL_MARKERS)
def test_threshold_separates_two_modes(kind, fraction):
    rng = np.random.default_rng(0)
    is_positive = rng.random(CELL_COUNT) < fraction
    values = BIMODAL_MARKERS[kind](rng, is_positive).astype(np.float32)
    threshold = fit_threshold(np.r_[values, [65535] * 20, np.nan])
    assert np.mean((values >= threshold.value) != is_positive) < 0.005


@pytest.mark.parametrize("kind", UNIMODAL_MARKERS)
def test_one_mode_gets_median_plus_sd_despite_a_saturated_cell(kind):
    values = UNIMODAL_MARKERS[kind](np.random.default_rng(0)).astype(np.float32)
    threshold = fit_threshold(np.r_[values, 65535])
    assert threshold.source == "robust median + SD"
    assert threshold.value == pytest.approx(np.median(values) + values.std(), rel=0.15)


def test_constant_values_are_negative():
    assert all(np.float32(fit_threshold(np.full(50, value)).value) > value for value in (0.0, 7.0))


def test_subsampled_thresholds_are_independent_of_row_order(features, monkeypatch):
    monkeypatch.setattr(extraction, "_THRESHOLD_CELLS", 2000)
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 500, (2, CELL_COUNT))
    cells = pd.DataFrame({"fov": np.arange(CELL_COUNT) // 500, "x": x, "y": y, "cell_type": "T"})
    cells["Ki67"] = BIMODAL_MARKERS["intensity"](rng, rng.random(CELL_COUNT) < 0.75)
    cells.loc[5, "Ki67"] = 65535
    tables = []
    for table in cells, cells.sample(frac=1, random_state=0):
        features(table)
        tables.append(pd.read_csv(features.output_directory / "marker_thresholds.csv"))
    pd.testing.assert_frame_equal(*tables)
    assert tables[0]["source"].tolist() == ["between modes"]
    assert np.mean(cells["Ki67"] >= tables[0]["threshold"][0]) == pytest.approx(0.75, abs=0.02)
