import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage
from skimage import measure

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.imaging.discovery import find_fields
from conclave_gpu.imaging.quantify import measure_cells
from conclave_gpu.io.file_source import open_files
from tests.imaging.tissue import CHANNELS, snapshot_files, write_cohort, write_field, write_mask


def compute_expected_morphology(cell):
    hull = cell.image_convex
    concavities = measure.regionprops(measure.label(hull ^ cell.image, connectivity=1))
    return {
        "label": cell.label,
        "cell_size": cell.area,
        "eccentricity": cell.eccentricity,
        "major_axis_length": cell.axis_major_length,
        "minor_axis_length": cell.axis_minor_length,
        "perimeter": cell.perimeter,
        "convex_area": hull.sum(),
        "equivalent_diameter": cell.equivalent_diameter_area,
        "centroid-0": cell.centroid[0],
        "centroid-1": cell.centroid[1],
        "perim_square_over_area": cell.perimeter**2 / cell.area,
        "convex_hull_resid": 1 - cell.solidity,
        "centroid_dif": np.linalg.norm(np.argwhere(hull).mean(axis=0) - cell.centroid_local) / cell.area**0.5,
        "num_concavities": sum(
            region.area > 150 or (region.area > 10 and region.perimeter**2 / region.area < 60)
            for region in concavities
        ),
    }


def assert_matches_scikit_image(cpu, field, mask):
    measurements = pd.DataFrame(measure_cells(cpu.threads, field, field.channels, include_nuclei=False))
    expected = pd.DataFrame(map(compute_expected_morphology, measure.regionprops(mask)))
    for channel in field.channels:
        expected[channel] = ndimage.mean(field.read_channel(channel), mask, expected.label)
    # For a straight line, scikit-image's minor axis is the square root of a rounding error.
    pd.testing.assert_frame_equal(measurements[expected.columns], expected, check_dtype=False, atol=1e-5)
    return measurements


@pytest.mark.parametrize("seed", range(3))
def test_irregular_disconnected_and_tiny_cells_match_scikit_image(tmp_path, cpu, seed):
    rng = np.random.default_rng(seed)
    blobs = ndimage.gaussian_filter(rng.normal(size=(110, 140)), 1 + seed) > 0.02
    mask = ndimage.label(blobs ^ (rng.random(blobs.shape) < 0.01))[0]
    mask = np.append(0, rng.integers(1, 500, mask.max()))[mask]  # some labels are disconnected
    write_field(tmp_path, "fov1", rng.random((4, *mask.shape), np.float32), mask)
    untiled_field, tiled_field = (
        find_fields(tmp_path / "images", tmp_path / "masks", tile_side=tile_side)[0]
        for tile_side in (None, 31)
    )
    measurements = assert_matches_scikit_image(cpu, untiled_field, mask)
    assert measurements.num_concavities.max() > 1 and measurements.cell_size.min() == 1
    pd.testing.assert_frame_equal(
        assert_matches_scikit_image(cpu, tiled_field, mask), measurements, check_exact=True
    )


def test_real_cells_match_scikit_image(public_data, cpu):
    directory = public_data / "images" / "imc_pancreas"
    for field in find_fields(directory, directory):
        assert_matches_scikit_image(cpu, field, tifffile.imread(directory / f"{field.name[:3]}_mask.tiff"))


def test_cell_is_assigned_nucleus_with_largest_overlap(tmp_path, cpu):
    cells, nuclei = np.zeros((2, 12, 30), np.int32)
    cells[1:11, 1:11], cells[1:11, 11:21], cells[1:5, 25:29] = 8, 2, 5
    nuclei[2:4, 2:4], nuclei[5:8, 7:13] = 1, 40
    write_field(tmp_path, "fov1", [1.0 * nuclei], cells, ["DNA"])
    write_mask(tmp_path, "fov1_nuclear", nuclei)
    (field,) = find_fields(tmp_path / "images", tmp_path / "masks", tile_side=9)
    measurements = measure_cells(cpu.threads, field, ["DNA"], include_nuclei=True)
    column_names = "label", "label_nuclear", "area_nuclear", "nc_ratio", "DNA_nuclear"
    expected = [[2, 5, 8], [40, 0, 40], [18, 0, 18], [0.18, 0, 0.18], [40, 0, 40]]
    assert [measurements[name].tolist() for name in column_names] == expected


def test_oversized_label_raises_input_error(tmp_path, cpu):
    write_field(tmp_path, "fov1", np.ones((4, 2, 5000), np.uint8), np.ones((2, 5000), np.uint8))
    with pytest.raises(InputError, match="label 1 spans 5,000 pixels"):
        measure_cells(cpu.threads, find_fields(tmp_path / "images", tmp_path / "masks")[0], CHANNELS, False)


@pytest.mark.parametrize("file_name", ["cells.csv", "cells.parquet"])
def test_cell_table_is_valid_clustering_input(tmp_path, conclave, file_name):
    synthetic_fields = write_cohort(tmp_path)
    write_field(tmp_path, "fov3", np.ones((4, 9, 9)), np.zeros((9, 9), np.uint8))
    command = "quantify", tmp_path / "images", "--masks", tmp_path / "masks", "--out", tmp_path / file_name
    assert "fov3 has no cells" in conclave(*command).output
    summary = json.loads(conclave("inspect", tmp_path / file_name, "--json").stdout)
    assert summary["markers"] == CHANNELS
    assert summary["n_cells"] == sum(len(field.channel_by_label) for field in synthetic_fields.values())
    input_settings = open_files([tmp_path / file_name], InputSettings()).settings
    columns = (
        input_settings.sample_column,
        input_settings.id_column,
        input_settings.x_column,
        input_settings.y_column,
    )
    assert columns == ("fov", "label", "centroid-1", "centroid-0")
    files_before = snapshot_files(tmp_path)
    assert "already exists" in conclave(*command, status=2).output
    assert snapshot_files(tmp_path) == files_before
