"""Compartment, fibre and matrix features, compared with brute-force reference implementations."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

tifffile = pytest.importorskip("tifffile")
from skimage import draw, measure  # noqa: E402

from conclave_gpu.spatial.images import fibers, matrix  # noqa: E402
from conclave_gpu.spatial.images.compartments import MASK_NAMES, CompartmentInputs, find_compartments  # noqa: E402
from conclave_gpu.spatial.settings import CompartmentSettings, FiberSettings, MatrixSettings  # noqa: E402

SHAPE = 192, 288


def make_box_mask(top, bottom, left, right):
    mask = np.zeros(SHAPE, bool)
    mask[top:bottom, left:right] = True
    return mask


def remove_small_objects_and_holes(mask, min_area, max_hole):
    mask = mask.copy()
    for value, connectivity, area_threshold in (True, 2, min_area), (False, 1, max_hole):
        for region in measure.regionprops(measure.label(mask == value, connectivity=connectivity)):
            if region.area < area_threshold:
                mask[tuple(region.coords.T)] = not value
    return mask


def blur_and_threshold(image, sigma, threshold):
    return ndimage.gaussian_filter(image.astype(float), sigma) > threshold


def erode_mask(mask, iterations):
    return ndimage.binary_erosion(mask, iterations=iterations, border_value=1)


def draw_fibers(angle, seed=0):
    image = np.random.default_rng(seed).poisson(0.05, SHAPE).astype(np.float32)
    for row in range(32, SHAPE[0], 64):
        for column in range(36, SHAPE[1], 72):
            image[draw.ellipse(row, column, 24, 3, SHAPE, rotation=angle)] += 10
    return image


def test_compartments_equal_reference_morphology():
    cancer = (make_box_mask(0, 120, 0, 130) & ~make_box_mask(40, 75, 40, 75)) | make_box_mask(
        160, 180, 20, 40
    )
    channel, slide_channel = (
        0.004 * make_box_mask(80, 130, 110, 170),
        700 * make_box_mask(0, 70, 200, 288) + 1,
    )
    t_cells, b_cells = (
        make_box_mask(140, 192, 90, 150) | make_box_mask(110, 150, 220, 280),
        make_box_mask(150, 180, 220, 280),
    )
    cells = cancer | t_cells | b_cells | make_box_mask(10, 20, 250, 260)
    settings = CompartmentSettings(
        border=12, min_area=2000, slide_min_area=500, aggregate_min_area=900, aggregate_max_hole=50
    )
    tumor = remove_small_objects_and_holes(
        blur_and_threshold(channel, 10, 0.0015) | blur_and_threshold(cancer, 10, 0.3),
        min_area=2000,
        max_hole=1000,
    )
    expected = np.select(
        [erode_mask(tumor, 12), tumor, ndimage.binary_dilation(tumor, iterations=12)], [1, 2, 3], 4
    )
    slide = remove_small_objects_and_holes(
        blur_and_threshold(slide_channel, 2, 350), min_area=500, max_hole=1000
    )
    expected[erode_mask(slide, 15) & ~cells] = 7
    aggregates = remove_small_objects_and_holes(
        blur_and_threshold(t_cells | b_cells, 4, 0.3), min_area=900, max_hole=50
    )
    expected[aggregates] = np.where(make_box_mask(0, 192, 200, 288), 5, 6)[aggregates]
    assert len(np.unique(expected)) == len(MASK_NAMES)
    np.testing.assert_array_equal(
        find_compartments(
            CompartmentInputs(cells, cancer, t_cells, b_cells, channel, slide_channel), settings
        ),
        expected,
    )
    empty_mask = np.zeros(SHAPE, bool)
    for cancer, expected_code in (empty_mask, 4), (~empty_mask, 1):
        assert (
            find_compartments(CompartmentInputs(cancer, cancer, empty_mask, empty_mask), settings)
            == expected_code
        ).all()


def test_fiber_detection_recovers_orientation_and_tile_statistics():
    settings = FiberSettings(tile=144, min_fibres=4)
    table = fibers.measure_fibers(
        fibers.find_fibers(draw_fibers(0.5) * (draw_fibers(0.5) > 5), settings), settings
    )
    assert len(table["label"]) == 12
    np.testing.assert_allclose(table["orientation"], 0.5, atol=0.03)
    table["area"] = np.arange(12.0) + 20
    actual, rows = fibers.compute_fiber_features(table, SHAPE, settings), pd.DataFrame(table)
    tiles = (
        rows.groupby([rows["centroid-0"] // 144, rows["centroid-1"] // 144])
        .area.agg(["size", "mean"])
        .query("size >= 4")
    )
    assert len(tiles) == 2 and actual["tile_fiber_area"] == pytest.approx(tiles["mean"].mean())
    assert actual["fiber_density"] == pytest.approx(100 * 12 / (192 * 288))
    assert actual["fiber_pixel_density"] == pytest.approx(100 * rows.area.sum() / (192 * 288))
    assert actual["fiber_alignment_score"] < 0.02
    max_features = fibers.compute_fiber_features(
        table, SHAPE, FiberSettings(tile=144, min_fibres=4, tile_summary="max")
    )
    assert max_features["max_fiber_area"] == tiles["mean"].max()


def test_alignment_wraps_angles_and_equals_brute_force():
    rng = np.random.default_rng(0)
    centers, angles = rng.uniform(0, 100, (20, 2)), rng.uniform(-np.pi / 2, np.pi / 2, 20)
    neighbor_indices = np.argsort(np.linalg.norm(centers[:, None] - centers, axis=2))[:, 1:]
    angle_differences = np.arccos(np.abs(np.cos(angles[neighbor_indices] - angles[:, None])))
    np.testing.assert_allclose(
        fibers.compute_alignment_scores(centers, angles, FiberSettings()),
        angle_differences[:, :5].mean(axis=1),
    )
    root_alignment = fibers.compute_alignment_scores(
        centers, angles, FiberSettings(alignment="root", neighbours=4)
    )
    np.testing.assert_allclose(root_alignment, np.linalg.norm(angle_differences[:, :4], axis=1) / 4)
    assert np.isnan(fibers.compute_alignment_scores(centers[:5], angles[:5], FiberSettings())).all()


def test_matrix_tiles_windows_and_shapes_equal_brute_force(monkeypatch):
    collagen = 0.7 * make_box_mask(20, 150, 30, 200)
    tiles = matrix.measure_tiles(collagen, [collagen], MatrixSettings(tile=96))
    mask = erode_mask(blur_and_threshold(collagen, sigma=5, threshold=0.1), iterations=5)
    mask_areas, sums = (image.reshape(2, 96, 3, 96).sum(axis=(1, 3)).ravel() for image in (mask, collagen))
    np.testing.assert_allclose(tiles.scaled_sums[:, 0], sums / ((mask_areas + 1) / 96**2))
    clusters = (
        np.random.default_rng(0).integers(0, 3, (12, 9)).repeat(3, axis=0).repeat(2, axis=1).astype(np.uint8)
    )
    monkeypatch.setattr(matrix, "_BAND_PIXELS", 1)
    expected = [
        np.bincount(clusters[max(0, y - 5) : y + 5, max(0, x - 5) : x + 5].ravel(), minlength=3)[1:]
        for y, x in np.argwhere(clusters)
    ]
    np.testing.assert_array_equal(
        np.concatenate(list(matrix.iter_window_counts(clusters, 2, 10, clusters > 0))), expected
    )
    patches = [region for region in measure.regionprops(measure.label(clusters == 1)) if region.area > 10]
    major, minor, area = np.array(
        [(region.axis_major_length, region.axis_minor_length, region.area) for region in patches]
    ).T
    actual = matrix.compute_shape_features(clusters, ["a", "b", "absent"])
    assert actual["Pixie__major_minor_ratio__a"] == pytest.approx(np.mean(major / minor))
    assert actual["Pixie__major_minor_diff__a"] == pytest.approx(np.mean((major - minor) / area))
    assert np.isnan(actual["Pixie__major_minor_ratio__absent"])


@pytest.fixture
def imaged_cohort(tmp_path):
    """A cell table with shuffled labels, and the `--images` and `--masks` options for it.

    Field a has only collagen, b has collagen and fibronectin, and c has neither.
    """
    rng, tables = np.random.default_rng(0), []
    (tmp_path / "masks").mkdir()
    for name, tumor_boundary in zip("abc", (100, 140, 180), strict=True):
        label_grid = 3 * rng.permutation(16 * 24).reshape(16, 24) + 1
        tifffile.imwrite(
            tmp_path / "masks" / f"{name}_whole_cell.tiff",
            label_grid.repeat(12, axis=0).repeat(12, axis=1).astype(np.int32),
        )
        y, x = 12 * np.indices(label_grid.shape).reshape(2, -1) + 6
        types = np.where(x < tumor_boundary, "Tumour", rng.choice(["T", "Fibroblast"], len(x)))
        tables.append(
            pd.DataFrame({"fov": name, "label": label_grid.ravel(), "x": x, "y": y, "cell_type": types})
        )
        (tmp_path / "images" / name).mkdir(parents=True)
        channels = {
            "Col1": (draw_fibers(0.3) + 4) * (name != "c"),
            "FN": rng.poisson({"a": 0.1, "b": 6, "c": 0}[name], SHAPE),
        }
        for channel, pixels in channels.items():
            tifffile.imwrite(tmp_path / "images" / name / f"{channel}.tiff", pixels.astype(np.float32))
    return pd.concat(tables), ("--images", tmp_path / "images", "--masks", tmp_path / "masks")


def test_images_yield_compartment_fiber_and_matrix_features(features, imaged_cohort, tmp_path):
    cells, options = imaged_cohort
    settings = {
        "channels": {"collagen": "Col1", "matrix": ["FN"]},
        "cell_types": {"cancer": ["Tumour"]},
        "compartments": {"border": 30},
        "matrix": {
            "tile": 96,
            "window": 20,
            "neighbourhoods": 2,
            "pixels": {"grid": [3, 3], "metaclusters": 3},
        },
    }
    actual = features(cells, *options, "--vary", "compartments.border=10", settings=settings)
    labels = tifffile.imread(tmp_path / "masks" / "b_whole_cell.tiff")
    types = cells.query("fov == 'b'").set_index("label").cell_type
    masks = [
        tifffile.imread(features.output_directory / "images" / "compartments" / "b" / f"{name}.tiff")
        for name in MASK_NAMES[:4]
    ]
    compartment_indices = np.argmax([ndimage.sum_labels(mask, labels, types.index) for mask in masks], axis=0)
    for index, (name, mask) in enumerate(zip(MASK_NAMES, masks, strict=False)):
        assert actual.b[f"{name}__proportion"] == pytest.approx(mask.mean())
        assert actual.b[f"T__cell_type_density__{name}"] == pytest.approx(
            1000 * (types[compartment_indices == index] == "T").sum() / mask.sum()
        )
    np.testing.assert_array_equal(
        actual.loc[[f"{name}__proportion" for name in matrix.TILE_CLASSES], [*"cab"]], np.eye(3)
    )
    assert actual.c.filter(regex="fiber|Pixie|_Norm").isna().all() and actual.a["fiber_density"] > 0
    for feature_group in "cluster", "neighborhood":
        np.testing.assert_allclose(
            actual.filter(regex=f"Pixie__{feature_group}.*proportion", axis=0)[["a", "b"]].sum(), 1
        )
    robustness = pd.read_csv(features.output_directory / "robustness.csv", index_col="feature_name_unique")
    assert robustness["mean"]["cancer_border__proportion"] == pytest.approx(10 / SHAPE[1])


def test_mismatched_images_and_settings_are_rejected(features, imaged_cohort):
    cells, options = imaged_cohort
    settings = {"cell_types": {"cancer": ["Tumour"]}}
    assert "cell_types.cancer" in features(cells, *options, status=2)
    assert "cell_types.cancer" in features(
        cells, *options, settings={"cell_types": {"cancer": ["Tumor"]}}, status=2
    )
    assert "has no cell" in features(
        cells.assign(label=cells.label + 1), *options, settings=settings, status=2
    )
    assert "no field named d" in features(cells.replace("c", "d"), *options, settings=settings, status=2)
    assert "no channel 'Au'" in features(
        cells, *options, settings=settings | {"channels": {"slide": "Au"}}, status=2
    )
