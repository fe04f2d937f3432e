"""Segmentation and measurement of collagen fibres."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.extras import require_extra
from conclave_gpu.imaging.tiles import Shape, make_tile_grid
from conclave_gpu.spatial.field import divide_or_nan
from conclave_gpu.spatial.images.compartments import smooth_image
from conclave_gpu.spatial.preprocessing import compute_group_moments
from conclave_gpu.spatial.settings import FiberSettings

require_extra("imaging", "Finding fibres", "skimage")
from skimage import exposure, filters, measure, segmentation  # noqa: E402

FiberTable = dict[str, np.ndarray]
FIBER_METRICS = (
    *("major_axis_length", "minor_axis_length", "elongation", "area", "eccentricity", "euler_number"),
    "alignment_score",
)
_FRANGI_SIGMAS, _FRANGI_BETA, _FRANGI_GAMMA = (1, 3, 5, 7, 9), 0.5, 15
_RIDGE_SCALE = 10_000
_MIN_ELONGATION = 2
_FIBER_SEED = 2
"""The watershed marker of fibres; that of the background is 1."""


def apply_frangi_filter(image: np.ndarray) -> np.ndarray:
    """Return Frangi's response to bright ridges. scikit-image omits the σ² weighting since version 0.20."""
    response = np.zeros(image.shape, np.float32)
    for sigma in _FRANGI_SIGMAS:
        gradient_y, gradient_x = np.gradient(smooth_image(image, sigma) * np.float32(sigma**2))
        (hessian_yy, hessian_xy), hessian_xx = np.gradient(gradient_y), np.gradient(gradient_x, axis=1)
        half_trace = (hessian_yy + hessian_xx) / 2
        half_difference = np.hypot((hessian_yy - hessian_xx) / 2, hessian_xy)
        # The Hessian's eigenvalues along and across a ridge.
        tangential, normal = half_trace + half_difference, half_trace - half_difference
        blobness = np.divide(tangential, normal, out=np.full_like(normal, np.inf), where=half_trace < 0) ** 2
        strength = -np.expm1(-(tangential**2 + normal**2) / (2 * _FRANGI_GAMMA**2))
        np.maximum(response, np.exp(-blobness / (2 * _FRANGI_BETA**2)) * strength, out=response)
    return response


def find_fibers(collagen: np.ndarray, settings: FiberSettings) -> np.ndarray:
    """Return an int32 image of the fibres in `collagen`, labelled from 1."""
    blurred, empty_labels = smooth_image(np.maximum(collagen, 0), 2), np.zeros(collagen.shape, np.int32)
    if min(collagen.shape) < 4 or not np.ptp(collagen) or not blurred.any():
        return empty_labels
    equalized = exposure.equalize_adapthist(
        blurred / blurred.max(), kernel_size=max(2, len(blurred) // 128), clip_limit=0.01, nbins=256
    )
    widths = smooth_image(
        ndimage.distance_transform_edt(_RIDGE_SCALE * apply_frangi_filter(equalized) > settings.ridge_cutoff),
        1,
    )
    if np.count_nonzero(np.histogram(widths, 256)[0]) < 3:
        return empty_labels
    low, high = filters.threshold_multiotsu(widths, 3)
    seeds = (widths < low) + _FIBER_SEED * (widths > high).astype(np.int32)
    gradients = filters.sobel(smooth_image(widths, 1)).astype(np.int32)
    objects = ndimage.label(segmentation.watershed(gradients, seeds) == _FIBER_SEED)[0]
    is_retained = np.bincount(objects.ravel()) >= settings.min_area
    is_retained[0] = False
    return (np.cumsum(is_retained) * is_retained).astype(np.int32)[objects]


def measure_fibers(labels: np.ndarray, settings: FiberSettings) -> FiberTable:
    """Return a row per fibre in `labels`, with ark-analysis's column names."""
    properties = (
        "label",
        "centroid",
        "axis_major_length",
        "axis_minor_length",
        "orientation",
        "area",
        "eccentricity",
        "euler_number",
    )
    ark_names = {"axis_major_length": "major_axis_length", "axis_minor_length": "minor_axis_length"}
    table = {
        ark_names.get(name, name): values
        for name, values in measure.regionprops_table(labels, properties=properties).items()
    }
    major, minor = table["major_axis_length"], table["minor_axis_length"]
    table["elongation"], table["alignment_score"] = divide_or_nan(major, minor), np.full(len(major), np.nan)
    is_elongated = major >= _MIN_ELONGATION * minor
    centers = np.column_stack([table["centroid-0"], table["centroid-1"]])
    table["alignment_score"][is_elongated] = compute_alignment_scores(
        centers[is_elongated], table["orientation"][is_elongated], settings
    )
    return table


def compute_alignment_scores(centers: np.ndarray, angles: np.ndarray, settings: FiberSettings) -> np.ndarray:
    """Return each fibre's angle to its nearest neighbours, in radians; NaN if there are too few fibres."""
    if len(angles) <= settings.neighbours:
        return np.full(len(angles), np.nan)
    # Includes the fibre itself, which adds an angle of 0.
    neighbor_indices = KDTree(centers).query(centers, settings.neighbours + 1)[1]
    differences = np.abs((angles[neighbor_indices] - angles[:, None] + np.pi / 2) % np.pi - np.pi / 2)
    total = differences.sum(axis=1) if settings.alignment == "mean" else np.sqrt((differences**2).sum(axis=1))
    return total / settings.neighbours


def compute_fiber_features(table: FiberTable, shape: Shape, settings: FiberSettings) -> dict[str, float]:
    """Return field-wide means and densities, and their mean or maximum over tiles with `min_fibres`."""
    values = np.array([table[name] for name in FIBER_METRICS], np.float64)

    def summarize_groups(groups: np.ndarray, pixel_counts: np.ndarray) -> np.ndarray:
        n_groups = len(pixel_counts)
        fiber_counts, fiber_areas = (
            np.bincount(groups, weights, n_groups) for weights in (None, table["area"])
        )
        means = compute_group_moments(values, groups, n_groups)[0]
        return np.vstack([means, 100 * fiber_counts / pixel_counts, 100 * fiber_areas / pixel_counts])

    row, column = ((table[f"centroid-{axis}"] // settings.tile).astype(np.int64) for axis in range(2))
    tiles_per_row = ceil_div(shape[1], settings.tile)
    tile_indices = row * tiles_per_row + column
    tile_areas = [np.prod(tile.shape) for tile in make_tile_grid(shape, (settings.tile,) * 2)]
    has_enough_fibers = np.bincount(tile_indices, minlength=len(tile_areas)) >= settings.min_fibres
    tile_values = summarize_groups(tile_indices, np.array(tile_areas))[:, has_enough_fibers]
    if settings.tile_summary == "max":
        prefix, tile_summary = "max", np.fmax.reduce(tile_values, axis=1, initial=np.nan)
    else:
        single_group = np.zeros(tile_values.shape[1], np.int64)
        prefix, tile_summary = "tile", compute_group_moments(tile_values, single_group, 1)[0][:, 0]
    names = [f"fiber_{name}" for name in (*FIBER_METRICS, "density", "pixel_density")]
    tile_names = [f"{prefix}_{name}" for name in names]
    field_values = summarize_groups(np.zeros_like(tile_indices), np.array([shape[0] * shape[1]]))[:, 0]
    return dict(zip([*names, *tile_names], [*field_values, *tile_summary], strict=True))
