"""Pixie's pixel phase: train a SOM on a subsample of the pixels, then assign every pixel to a node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key, generate_uniform_for_step
from conclave_gpu.imaging.fields import ImageField, iter_fields_with_progress
from conclave_gpu.imaging.percentiles import StreamingPercentile
from conclave_gpu.imaging.pixie.clusters import (
    N_EXAMPLES,
    ClusterExamples,
    SomClusters,
    convert_to_som_settings,
    group_nodes,
    train_codes,
)
from conclave_gpu.imaging.pixie.preprocess import (
    BlurredTile,
    PixelPreprocessor,
    average_ignoring_nan,
    fit_preprocessor,
)
from conclave_gpu.imaging.settings import ChannelRoles, PixelSettings
from conclave_gpu.imaging.tiff import Plane, open_planes
from conclave_gpu.imaging.tiff_writer import PlaneWriter
from conclave_gpu.imaging.tiles import Tile

_MIN_TRAINING_PIXELS_PER_NODE = 200
"""To reach this, a small cohort is subsampled at more than `training_share`."""
_BATCH_ROWS = {"cpu": 1 << 17, "cuda": 1 << 22}
_FIXED_POINT_SCALE = 2.0**24
"""The integer that represents a channel fraction of 1 in the exact node sums."""
_MIN_FRACTION_SCALE = 1e-12


@dataclass(frozen=True)
class PixelModel:
    """The fitted preprocessing and SOM codes that assign a pixel to a node."""

    preprocessor: PixelPreprocessor
    fraction_scales: np.ndarray
    codes: np.ndarray

    @property
    def channels(self) -> list[str]:
        return [source.name for source in self.preprocessor.sources]

    def iter_row_batches(
        self, backend: Backend, field: ImageField, tile: Tile
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of the retained pixels of `tile`: their flat indices in it, and their SOM input."""
        stack, weights = self.preprocessor.transform_tile(backend, field, tile)
        pixel_indices = backend.xp.flatnonzero(weights > 0)
        factors = (1 / self.fraction_scales).astype(np.float32)
        for start in range(0, len(pixel_indices), _BATCH_ROWS[backend.name]):
            batch_indices = pixel_indices[start : start + _BATCH_ROWS[backend.name]]
            yield batch_indices, backend.gather_pixels(stack, batch_indices, weights, factors)


@dataclass(frozen=True)
class PixelClusters:
    """The result of the pixel phase.

    The metaclusters of a tile are `clusters.lookup[open_node_plane(field).read(tile)]`.
    """

    model: PixelModel
    clusters: SomClusters
    field_counts: np.ndarray  # int64 (fields, nodes)
    examples: ClusterExamples
    mean_distance: float
    """Mean distance from a pixel to the code of its node (the AD of the SOM)."""
    node_directory: Path

    def open_node_plane(self, field: ImageField) -> Plane:
        """Return the image of the 1-based node of each pixel in `field`."""
        planes, _ = open_planes(get_node_image_path(self.node_directory, field.name))
        return planes[0]


def get_node_image_path(node_directory: Path, field_name: str) -> Path:
    return node_directory / f"{field_name}_pixel_nodes.tiff"


def cluster_pixels(
    backend: Backend,
    fields: Sequence[ImageField],
    node_directory: Path,
    roles: ChannelRoles | None = None,
    settings: PixelSettings | None = None,
    seed: int = 0,
) -> PixelClusters:
    """Cluster the pixels on `roles.lineage`, and write each field's node image to `node_directory`."""
    settings = settings or PixelSettings()
    model, examples = fit_pixel_model(backend, fields, roles or ChannelRoles(), settings, seed)
    field_counts, sums, mean_distance = assign_pixels(backend, fields, node_directory, model)
    clusters = group_nodes(model.channels, model.codes, field_counts.sum(axis=0), sums, settings)
    return PixelClusters(model, clusters, field_counts, examples, mean_distance, node_directory)


def fit_pixel_model(
    backend: Backend,
    fields: Sequence[ImageField],
    roles: ChannelRoles,
    settings: PixelSettings,
    seed: int = 0,
) -> tuple[PixelModel, ClusterExamples]:
    """Fit the preprocessing and the SOM to `fields`; also return a subsample of the training pixels."""
    n_nodes, n_pixels = convert_to_som_settings(settings).n_nodes, sum(field.n_pixels for field in fields)
    preprocessor = fit_preprocessor(backend, fields, roles, settings)
    stride = min(round(1 / settings.training_share), n_pixels // (_MIN_TRAINING_PIXELS_PER_NODE * n_nodes))
    stride = max(1, stride, ceil_div(n_pixels, settings.training_pixels))
    percentiles_by_field, rows_by_field, indices_by_field = [], [], []
    for field in iter_fields_with_progress("Sampling pixels", fields):
        accumulators = [
            StreamingPercentile(settings.share_percentile, field.n_pixels, exclusive_minimum=0)
            for _ in preprocessor.sources
        ]
        rng_key = derive_rng_key(seed, "pixel sample", field.name)
        tile_subsamples = [
            _subsample_tile(
                backend,
                preprocessor.transform_tile(backend, field, tile),
                accumulators,
                field=field,
                tile=tile,
                rng_key=rng_key,
                stride=stride,
            )
            for tile in field.get_tiles()
        ]
        pixel_indices, rows = map(np.concatenate, zip(*tile_subsamples, strict=True))
        rows_by_field.append(rows[np.argsort(pixel_indices)] if len(tile_subsamples) > 1 else rows)
        indices_by_field.append(np.sort(pixel_indices))
        percentiles_by_field.append([accumulator.get_percentile() for accumulator in accumulators])
    fraction_scales = average_ignoring_nan(percentiles_by_field)
    fraction_scales[fraction_scales < _MIN_FRACTION_SCALE] = 1  # channels with signal only in dropped pixels
    training_rows = np.concatenate(rows_by_field)
    rows_by_field.clear()
    if not len(training_rows):
        raise InputError(
            "No pixel exceeds the intensity threshold, so none can be clustered. Check the images, or set "
            "pixels.dim_percent to 0."
        )
    training_rows *= (1 / fraction_scales).astype(np.float32)
    codes = train_codes(backend, backend.asarray(training_rows), settings, seed)
    example_indices = choose_random_indices(
        derive_rng_key(seed, "pixel examples"), len(training_rows), N_EXAMPLES
    )
    example_rows = training_rows[example_indices]
    nodes, _ = find_nearest_codes(backend, backend.asarray(example_rows), backend.asarray(codes))
    field_indices = np.searchsorted(np.cumsum(list(map(len, indices_by_field))), example_indices, "right")
    field_widths = np.array([field.shape[1] for field in fields])
    y, x = np.divmod(np.concatenate(indices_by_field)[example_indices], field_widths[field_indices])
    examples = ClusterExamples(backend.to_host(nodes), example_rows, field_indices, x, y)
    return PixelModel(preprocessor, fraction_scales, codes), examples


def _subsample_tile(
    backend: Backend,
    blurred_tile: BlurredTile,
    accumulators: list[StreamingPercentile],
    *,
    field: ImageField,
    tile: Tile,
    rng_key: np.uint64,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices in `field` and the channel fractions of the training pixels in `tile`.

    The fractions of all pixels are also added to `accumulators`.
    """
    n_channels, (height, width) = len(accumulators), tile.shape
    backend.map_array_tasks(
        partial(_accumulate_fractions, backend, blurred_tile, accumulators), range(n_channels)
    )
    # Select one pixel from each segment of `stride` pixels in a row. The random values depend on the position
    # in the field, so the subsample is independent of the tiling.
    segments = np.arange(tile.left // stride, ceil_div(tile.right, stride))
    row_offsets = np.arange(tile.top, tile.bottom)[:, None] * field.shape[1]
    random_values = generate_uniform_for_step(rng_key, (row_offsets + segments).astype(np.uint64))
    x = segments * stride + (random_values * stride).astype(np.int64)
    is_in_tile = (x >= tile.left) & (x < tile.right)
    local_indices = backend.asarray((np.arange(height)[:, None] * width + x - tile.left)[is_in_tile])
    stack, weights = blurred_tile
    is_retained = weights[local_indices] > 0
    rows = backend.gather_pixels(stack, local_indices[is_retained], weights, np.ones(n_channels, np.float32))
    return (row_offsets + x)[is_in_tile][backend.to_host(is_retained)], backend.to_host(rows)


def _accumulate_fractions(
    backend: Backend, blurred_tile: BlurredTile, accumulators: list[StreamingPercentile], channel_index: int
) -> None:
    accumulators[channel_index].add_values(
        blurred_tile.stack[channel_index] * blurred_tile.weights, backend.to_host
    )


def assign_pixels(
    backend: Backend, fields: Sequence[ImageField], node_directory: Path, model: PixelModel
) -> tuple[np.ndarray, np.ndarray, float]:
    """Write the node images; return counts (fields, nodes), sums (nodes, channels) and the mean distance."""
    codes, (n_nodes, n_channels) = backend.asarray(model.codes), model.codes.shape
    fixed_point_scales = (model.fraction_scales * _FIXED_POINT_SCALE).astype(np.float32)
    dtype = np.min_scalar_type(n_nodes)
    sums, counts, total_distance = np.zeros((n_nodes, n_channels)), [], 0.0
    for field in iter_fields_with_progress("Assigning pixels", fields):
        field_totals = np.zeros((n_nodes, n_channels + 1), np.int64)  # channel sums, then the pixel count
        with PlaneWriter(get_node_image_path(node_directory, field.name), field.shape, dtype) as writer:
            for tile in field.get_tiles():
                image = backend.xp.zeros(tile.shape[0] * tile.shape[1], dtype)
                for pixel_indices, rows in model.iter_row_batches(backend, field, tile):
                    nodes, distances = find_nearest_codes(backend, rows, codes)
                    image[pixel_indices] = (nodes + 1).astype(dtype)
                    field_totals += backend.sum_pixels_by_node(rows, nodes, n_nodes, fixed_point_scales)
                    total_distance += float(distances.sum(dtype=np.float64))
                writer.write_tile(tile, backend.to_host(image).reshape(tile.shape))
        sums += field_totals[:, :n_channels] / fixed_point_scales
        counts.append(field_totals[:, n_channels].copy())
    return np.array(counts), sums, total_distance / max(1, int(np.sum(counts)))
