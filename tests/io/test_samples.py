"""Each cell is read once and assigned to the correct sample."""

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.core.errors import InputError
from tests.io.helpers import read_inputs


def write_table(path, **columns):
    rng = np.random.default_rng(0)
    pd.DataFrame({**columns, "CD3": rng.random(12), "CD4": rng.random(12)}).to_csv(path, index=False)
    return path


def test_region_ids_that_restart_per_patient_are_qualified_by_patient(tmp_path):
    patients, crp = np.repeat(["p1", "p2", "p3"], 4), np.repeat([2.5, 7.1, 0.3], 4)
    path = write_table(tmp_path / "a.csv", patient=patients, roi=[1, 1, 2, 2] * 3, crp=crp)
    result = read_inputs(path)
    assert result.samples == [f"p{patient}/{roi}" for patient in "123" for roi in "1122"]
    assert result.source.markers == ["CD3", "CD4"]
    assert result.source.settings.sample_column == "patient+roi"
    assert read_inputs(path, sample_column="patient+roi").samples == result.samples
    assert read_inputs(path, sample_column="roi").sample_names == ["1", "2"]


def test_unique_region_ids_are_not_qualified(tmp_path):
    path = write_table(tmp_path / "a.csv", patient=np.repeat(["p1", "p2"], 6), roi=np.repeat([1, 2, 3, 4], 3))
    assert read_inputs(path).sample_names == ["1", "2", "3", "4"]


@pytest.mark.parametrize(
    "columns, expected_names",
    [
        ({"ROI": "Polygon"}, ["a", "b"]),
        ({"SampleID": np.linspace(0.91, 1.13, 12)}, ["a", "b"]),
        ({"ROI": "ROI_001"}, ["a/ROI_001", "b/ROI_001"]),
        ({"orig.ident": "m1"}, ["m1"]),
    ],
)
def test_sample_column_is_inferred_from_header_and_values(columns, expected_names, tmp_path):
    paths = [write_table(tmp_path / f"{name}.csv", **columns) for name in "ab"]
    assert read_inputs(*paths).sample_names == expected_names


@pytest.mark.parametrize("step", [1, -1])
def test_sample_column_missing_from_some_files_is_rejected(step, tmp_path):
    paths = [write_table(tmp_path / "a.csv"), write_table(tmp_path / "b.csv", sample=["s1", "s2"] * 6)]
    with pytest.raises(InputError, match=r"a\.csv has no column 'sample'"):
        read_inputs(*paths[::step])


@pytest.mark.parametrize(
    "names",
    [
        ["Expt_Cells", "Expt_Nuclei", "Expt_Cytoplasm", "Expt_Image"],
        ["s1--unmicst_cell", "s1--unmicst_nuclei"],
        ["cell_table_size_normalized", "cell_table_arcsinh_transformed"],
    ],
)
def test_redundant_tables_in_a_directory_are_skipped(names, tmp_path):
    paths = [write_table(tmp_path / f"{name}.csv") for name in names]
    assert read_inputs(tmp_path).source.paths == paths[:1]


@pytest.mark.parametrize("manifest", ["run.json", "flowsom.json", "tune.json"])
def test_output_directories_are_excluded_from_the_input(manifest, tmp_path):
    for directory_name in "day1", "out":
        (tmp_path / directory_name).mkdir()
        write_table(tmp_path / directory_name / "cells.csv")
    (tmp_path / "out" / manifest).write_text("{}")
    assert read_inputs(tmp_path).source.paths == [tmp_path / "day1" / "cells.csv"]
