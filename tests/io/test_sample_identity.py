"""Ids that restart for each patient, slide or file never pool different samples."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.io.file_source import open_files
from tests.io.helpers import read_inputs


def write_slide(path, cells_per_row=20, **columns):
    table = pd.DataFrame(columns)
    table = table.loc[table.index.repeat(cells_per_row)]
    table["CD3"], table["CD4"] = np.random.default_rng(0).random((2, len(table))).round(2)
    table.to_csv(path, index=False) if path.suffix == ".csv" else table.to_parquet(path, index=False)
    return path


def count_samples(paths):
    """Return the sample count, which must hold in either file order and with the recorded settings."""
    result = read_inputs(*paths)
    assert sorted(read_inputs(*paths[::-1]).samples) == sorted(result.samples)
    assert read_inputs(*paths, **asdict(result.source.settings)).samples == result.samples
    return len(result.sample_names)


@pytest.mark.parametrize("column", ["core", "image", "spot", "roi", "ImageNumber", "sample"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_numbers_that_restart_are_separated_by_patient(column, suffix, tmp_path):
    paths = [
        write_slide(
            tmp_path / f"{slide}.{suffix}", patient=[f"{slide}{n}" for n in range(6)], **{column: range(6)}
        )
        for slide in "AB"
    ]
    assert count_samples(paths) == 12


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_repeated_number_is_found_at_the_end_of_a_large_file(suffix, tmp_path):
    path = write_slide(tmp_path / f"a.{suffix}", 15_000, patient=list("abcdefghij"), core=[*range(9), 0])
    assert len(read_inputs(path).sample_names) == 10


def test_slide_and_patient_both_separate_cores(tmp_path):
    path = write_slide(tmp_path / "a.csv", slide=list("AABB"), patient=list("abac"), core=[1, 1, 1, 2])
    assert count_samples([path]) == 4


@pytest.mark.parametrize(
    "column, first_ids, second_ids, expected_count",
    [
        ("core", [1, 2, 3], [1, 2, 3], 6),
        ("core", [1], [1, 2, 3], 4),
        ("TMA core", ["A-1", "A-2"], ["A-1", "B-1"], 4),
        ("image", ["image_1", "image_2"], ["image_1", "image_2"], 4),
        ("core", [1, 2, 3], [4, 5], 5),
        ("core", [8, 9, 10], [10, 11], 4),
        ("fov", [1, 2, 3], [3, 4], 4),
        ("image", ["tonsil.tif", "colon.tif"], ["tonsil.tif", "colon.tif"], 2),
        ("sample", [1, 2], [1, 2], 2),
    ],
)
def test_numbering_decides_without_a_patient_column(column, first_ids, second_ids, expected_count, tmp_path):
    paths = [
        write_slide(tmp_path / f"{name}.csv", **{column: ids})
        for name, ids in (("a", first_ids), ("b", second_ids))
    ]
    assert count_samples(paths) == expected_count


def test_cores_of_the_same_patients_continue_across_files(tmp_path):
    paths = [write_slide(tmp_path / f"{name}.csv", patient=list("abcde"), core=range(5)) for name in "ab"]
    assert count_samples(paths) == 5


def test_blank_rows_do_not_count_as_ids(tmp_path):
    path = write_slide(tmp_path / "a.csv", patient=list("ab"), core=[1, 2])
    path.write_text(path.read_text().replace("\n", "\n,,,\n", 2))
    assert read_inputs(path).sample_names == ["1", "2"]


def test_model_settings_separate_the_samples_of_new_files(tmp_path):
    paths = [
        write_slide(tmp_path / f"{slide}.csv", patient=[f"{slide}1", f"{slide}2"], core=[1, 2])
        for slide in "AB"
    ]
    settings = read_inputs(paths[0]).source.settings
    assert settings.sample_column == "core"
    assert open_files(paths, settings.adapt_to_new_files({})).settings.sample_column == "patient+core"
