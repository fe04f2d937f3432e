"""Every later release must fully load an annotated format 1 Pixie run (made from synthetic images)."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import tifffile


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch):
    """The unpacked run and its masks, without the images. SOM training is disabled."""
    shutil.unpack_archive(Path(__file__).with_name("pixie_format_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("conclave_gpu.imaging.pixie.clusters.train_maps", None)


def read_results():
    tables = [pd.read_parquet(f"run/{name}.parquet") for name in ("cells", "cell_pixel_counts")]
    masks = [tifffile.imread(path).tolist() for path in sorted(Path("run").glob("*_masks/*.tiff"))]
    return [table.to_csv() for table in tables], masks


def test_remap_reproduces_results_and_writes_report(conclave):
    expected = read_results()
    for path in Path("run/cells.parquet"), *Path("run").glob("*_masks/*.tiff"):
        path.unlink()
    conclave("remap", "run")
    assert read_results() == expected
    assert "Bright T" in Path("run/report.html").read_text()


def test_features_accepts_stored_run(conclave):
    conclave("features", "run", "--out", "features", "--set", "neighbourhoods=0")
    assert pd.read_csv("features/fields.csv")["n_cells"].tolist() == [9, 6]
