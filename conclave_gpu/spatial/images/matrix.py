"""The extracellular matrix (ECM): tile classes, and the shapes and neighbourhoods of pixel clusters."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.imaging.tiles import make_tile_grid
from conclave_gpu.spatial.features.proximity import fit_best_centers
from conclave_gpu.spatial.field import divide_or_nan
from conclave_gpu.spatial.images.compartments import (
    EIGHT_CONNECTIVITY,
    compute_distance_transform,
    smooth_image,
)
from conclave_gpu.spatial.settings import MatrixSettings

TILE_CLASSES = ("No_ECM", "Cold_Coll", "Hot_Coll")
_MASK_SIGMA, _EROSION_COUNT = 5, 5
_MAX_NOISE_AREA = 10
_BAND_PIXELS = 1 << 19


class MatrixTiles(NamedTuple):
    """A field's tiles in row-major order. Those at the right and bottom edges may be smaller."""

    pixel_counts: np.ndarray
    matrix_areas: np.ndarray
    scaled_sums: np.ndarray
    """(tiles, channels): channel sums, scaled to a full-size tile that is entirely matrix."""

    @property
    def matrix_fractions(self) -> np.ndarray:
        return (self.matrix_areas + 1) / self.pixel_counts


def measure_tiles(
    mask_signal: np.ndarray, channels: Sequence[np.ndarray], settings: MatrixSettings
) -> MatrixTiles:
    """Sum `channels` per tile. All images are scaled, and clipped at 1.

    `mask_signal` is the sum of the channels that define the matrix mask.
    """
    mask = smooth_image(mask_signal, _MASK_SIGMA) > settings.threshold
    mask = compute_distance_transform(mask) > _EROSION_COUNT
    tiles = make_tile_grid(mask.shape, (settings.tile, settings.tile))
    matrix_areas, *channel_sums = (
        np.array([image[tile.slices].sum(dtype=np.float64) for tile in tiles]) for image in (mask, *channels)
    )
    pixel_counts = np.array([np.prod(tile.shape) for tile in tiles])
    scaled_sums = np.column_stack(channel_sums) * settings.tile**2 / (matrix_areas[:, None] + 1)
    return MatrixTiles(pixel_counts, matrix_areas, scaled_sums)


def classify_tiles(
    backend: Backend, field_tiles: Sequence[MatrixTiles], settings: MatrixSettings, seed: int
) -> list[np.ndarray]:
    """Return each tile's index in `TILE_CLASSES`, or -1 if the tiles with matrix do not differ.

    Collagen must be the first channel.
    """
    from sklearn.preprocessing import PowerTransformer

    has_matrix = np.concatenate([tiles.matrix_fractions >= settings.min_share for tiles in field_tiles])
    channel_sums = np.concatenate([tiles.scaled_sums for tiles in field_tiles])[has_matrix]
    classes = -has_matrix.astype(np.int64)
    if len(channel_sums) > 1 and (is_variable := np.ptp(channel_sums, axis=0) > 0).any():
        points = np.zeros(channel_sums.shape, np.float32)
        points[:, is_variable] = PowerTransformer().fit_transform(channel_sums[:, is_variable])
        centers = fit_best_centers(backend, points, 2, seed)
        cold_index = np.argmax(centers[:, 0] - centers[:, 1:].mean(axis=1))
        classes[has_matrix] = 1 + (find_nearest_codes(backend, points, centers)[0] != cold_index)
    return np.split(classes, np.cumsum([len(tiles.pixel_counts) for tiles in field_tiles])[:-1])


def compute_tile_features(tiles: MatrixTiles, classes: np.ndarray) -> dict[str, float]:
    """Return each class's proportion of the field, and of the field's tiles with matrix."""
    areas = np.array(
        [tiles.pixel_counts[classes == index].sum() for index in range(len(TILE_CLASSES))], np.float64
    )
    areas[1:] = np.nan if (classes < 0).any() else areas[1:]
    names = [
        *(f"{name}__proportion" for name in TILE_CLASSES),
        *(f"{name}_Norm__proportion" for name in TILE_CLASSES[1:]),
    ]
    proportions = [*areas / tiles.pixel_counts.sum(), *divide_or_nan(areas[1:], areas[1:].sum())]
    ecm_fraction = tiles.matrix_areas.sum() / tiles.pixel_counts.sum()
    return dict(zip(names, proportions, strict=True)) | {"ecm_fraction": ecm_fraction}


def compute_pixel_count_features(
    category: str, names: Sequence[str], counts: np.ndarray, area: float
) -> dict[str, float]:
    """Return the pixel `counts` of clusters or neighbourhoods, divided by `area` and by their sum."""
    metrics = {
        "density": divide_or_nan(counts, area, counts.any()),
        "proportion": divide_or_nan(counts, counts.sum()),
    }
    return {
        f"Pixie__{category}__{name}__{metric}": values[index]
        for index, name in enumerate(names)
        for metric, values in metrics.items()
    }


def compute_shape_features(clusters: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Return the mean elongation of the connected components of each 1-based label in `clusters`."""
    features = {}
    for label, name in enumerate(names, 1):
        objects = ndimage.label(clusters == label, EIGHT_CONNECTIVITY)[0]
        rows, columns = np.nonzero(objects)
        object_indices = objects[rows, columns] - 1
        areas = np.bincount(object_indices)
        dy, dx = (
            axis - (np.bincount(object_indices, axis) / areas)[object_indices] for axis in (rows, columns)
        )
        variance_y, covariance, variance_x = (
            np.bincount(object_indices, products) / areas for products in (dy**2, dy * dx, dx**2)
        )
        half_trace = (variance_y + variance_x) / 2
        half_difference = np.hypot((variance_y - variance_x) / 2, covariance)
        major = 4 * np.sqrt(half_trace + half_difference)
        minor = 4 * np.sqrt(np.maximum(half_trace - half_difference, 0))
        # A straight line of pixels has a minor axis of 0, and so no ratio.
        for metric, values in (
            ("ratio", divide_or_nan(major, minor, minor > 1e-4)),
            ("diff", (major - minor) / areas),
        ):
            values = values[(areas > _MAX_NOISE_AREA) & ~np.isnan(values)]
            features[f"Pixie__major_minor_{metric}__{name}"] = float(divide_or_nan(values.sum(), len(values)))
    return features


def iter_window_counts(
    clusters: np.ndarray, n_clusters: int, window_size: int, pixel_mask: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield cluster counts in the square window around each pixel of `pixel_mask`.

    Each array is float32 (pixels, n_clusters), for one band of rows.
    """
    half_window, (height, width) = window_size // 2, clusters.shape
    padded = np.pad(clusters, (half_window + 1, window_size - half_window - 1))
    band_height = max(window_size, _BAND_PIXELS // width)
    for top in range(0, height, band_height):
        pixel_indices = np.flatnonzero(pixel_mask[top : top + band_height])
        counts = np.empty((n_clusters, len(pixel_indices)), np.float32)
        for index in range(n_clusters):
            sums = (padded[top : top + band_height + window_size] == index + 1).cumsum(axis=1, dtype=np.int32)
            sums = (sums[:, window_size:] - sums[:, :-window_size]).cumsum(axis=0, dtype=np.int32)
            counts[index] = (sums[window_size:] - sums[:-window_size]).take(pixel_indices)
        yield np.ascontiguousarray(counts.T)
