"""Exports after the sample sheet was corrected or removed."""

import pandas as pd
import pytest

from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table


@pytest.fixture(params=["sample", "file"])
def key_column(request, conclave, tmp_path):
    """The key column of sheet.csv, with which the run in `tmp_path` was made."""
    cells = make_cohort_table(dict.fromkeys("ab", MIXED_TYPE_COUNTS))
    columns = [*PANEL, "sample"] if request.param == "sample" else PANEL
    for sample, sample_cells in cells.groupby("sample"):
        sample_cells[columns].to_parquet(tmp_path / f"{sample}.parquet", index=False)
    (tmp_path / "sheet.csv").write_text(f"{request.param},condition,note\na,treated,x\nb,control,y\n")
    inputs = tmp_path / "a.parquet", tmp_path / "b.parquet", "--sample-sheet", tmp_path / "sheet.csv"
    conclave("run", *inputs, "--out", tmp_path / "run", "--no-report")
    return request.param


@pytest.fixture
def export_table(conclave, tmp_path):
    def export_and_read(name, file_format):
        conclave("export", tmp_path / "run", "--out", tmp_path / name, "--format", file_format)
        return pd.read_csv(tmp_path / name)

    return export_and_read


@pytest.mark.parametrize("file_format", ["counts", "csv"])
def test_export_has_the_corrected_sheet(key_column, export_table, tmp_path, file_format):
    before = export_table("before.csv", file_format)
    (tmp_path / "sheet.csv").write_text(f"{key_column},condition,donor\nb,treated,d2\na,control,d1\n")
    after = export_table("after.csv", file_format)
    assert set(zip(after["sample"], after["condition"], after["donor"], strict=True)) == {
        ("a", "control", "d1"),
        ("b", "treated", "d2"),
    }
    pd.testing.assert_frame_equal(
        after.drop(columns=["condition", "donor"]), before.drop(columns=["condition", "note"])
    )


def test_counts_are_exported_without_the_input_and_sheet_files(key_column, export_table, tmp_path):
    expected = export_table("expected.csv", "counts")
    for index, name in enumerate(["a.parquet", "sheet.csv"]):
        (tmp_path / name).unlink()
        pd.testing.assert_frame_equal(export_table(f"counts{index}.csv", "counts"), expected)


def test_sheet_without_a_sample_is_rejected(key_column, conclave, tmp_path):
    (tmp_path / "sheet.csv").write_text(f"{key_column},condition\na,treated\n")
    arguments = tmp_path / "run", "--out", tmp_path / "counts.csv", "--format", "counts"
    assert "has no row for" in conclave("export", *arguments, status=2).output
    assert not (tmp_path / "counts.csv").exists()
