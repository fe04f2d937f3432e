import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.evaluation.dummy import add_noise, simulate_dummy_cells
from conclave_gpu.evaluation.simulation import simulate_table


@given(st.integers(0, 2**32))
def test_dummy25_matches_the_published_specification(seed):
    cells = simulate_dummy_cells("dummy25", 1000, seed=seed)
    proportions = np.bincount(cells.truth) / 1000
    assert cells.values.shape == (1000, 25)
    assert (len(proportions), proportions.max(), proportions.min(), (proportions < 0.03).sum()) == (
        15,
        0.25,
        0.005,
        7,
    )
    assert len(np.unique(cells.is_positive, axis=0)) == 15
    assert sorted(np.bincount(cells.is_positive.sum(axis=1))) == [0, 3, 4, 4, 4]


@pytest.mark.parametrize("overlap", [0, 0.1, 0.35])
def test_overlap_equals_the_histogram_intersection(overlap):
    cells = simulate_dummy_cells("dummy6", overlap=overlap)
    is_positive, bins = cells.is_positive[cells.truth], np.linspace(-3, 21, 97)
    proportions = [
        np.histogram(cells.values[mask], bins)[0] / mask.sum() for mask in (is_positive, ~is_positive)
    ]
    assert np.minimum(*proportions).sum() == pytest.approx(overlap, abs=0.005)


@pytest.mark.parametrize("dataset_name", ["dummy6", "tissue"])
def test_noise_is_a_fraction_of_marker_standard_deviation(dataset_name):
    clean, noisy = (
        simulate_table(dataset_name, 20_000, noise=noise_level).to_pandas() for noise_level in (0, 0.5)
    )
    markers = clean.select_dtypes("float32").columns
    np.testing.assert_allclose((noisy[markers] - clean[markers]).std() / clean[markers].std(), 0.5, rtol=0.03)
    assert noisy.drop(columns=markers).equals(clean.drop(columns=markers))


@given(st.integers(0, 99))
def test_noise_is_independent_of_chunking(start_row):
    values, standard_deviations = np.zeros((100, 3), "f4"), np.ones(3)
    all_rows, chunk = (
        add_noise(values, 1, 0, standard_deviations),
        add_noise(values[start_row:], 1, 0, standard_deviations, start_row),
    )
    np.testing.assert_array_equal(all_rows[start_row:], chunk)


def test_simulate_writes_csv_and_parquet_and_does_not_overwrite(conclave, tmp_path):
    for name in "a.csv", "a.parquet":
        conclave(
            "simulate", "dummy6", "--cells", 300, "--overlap", 0.2, "--noise", 0.1, "--out", tmp_path / name
        )
    table = pd.read_parquet(tmp_path / "a.parquet")
    assert (table.shape, table["cell_type"].nunique()) == ((300, 7), 5)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv"), table, check_dtype=False)
    assert (
        "already exists" in conclave("simulate", "tissue", "--out", tmp_path / "a.parquet", status=2).output
    )
    assert pd.read_parquet(tmp_path / "a.parquet").equals(table)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("dummy7", "one of dummy6"),
        ("dummy6 --overlap 10", "0.1 for 10%"),
        ("dummy6 --noise 25", "0.25 for 25%"),
        ("dummy6 --noise nan", "--noise"),
        ("tissue --cells 0", "--cells"),
        ("dummy6 --cells 1000000000", "20,000,000"),
        ("tissue --overlap 0.1", "Omit it"),
    ],
)
def test_invalid_options_are_rejected_without_output(conclave, tmp_path, options, expected_message):
    assert (
        expected_message
        in conclave("simulate", *options.split(), "--out", tmp_path / "a.csv", status=2).output
    )
    assert not list(tmp_path.iterdir())
