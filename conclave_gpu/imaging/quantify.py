"""Per-cell measurements of images and masks, in the layout of ark-analysis's size-normalized table."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.objects import find_objects, map_labels_to_indices, sum_by_object
from conclave_gpu.imaging.shapes import AREA, N_SHAPE_SUMS, compute_shape_columns, compute_shape_sums
from conclave_gpu.imaging.tiles import Tile

Columns = dict[str, np.ndarray]


def measure_cells(
    threads: ThreadPool, field: ImageField, channels: Sequence[str], include_nuclei: bool
) -> Columns:
    """Return the size, mean intensities, label and shape of each cell in `field`, by ascending label.

    With `include_nuclei`, a cell is matched to the nucleus with the largest overlap. If there is none, its
    nuclear columns are zero.
    """
    ids, means, shapes = _measure_objects(threads, field, channels, is_nuclear=False)
    columns = [
        ("cell_size", shapes["area"]),
        *zip(channels, means, strict=True),
        ("label", ids),
        *shapes.items(),
    ]
    if include_nuclei:
        nucleus_ids, means, nuclear_shapes = _measure_objects(threads, field, channels, is_nuclear=True)
        nucleus_indices = _match_nuclei(field, ids, nucleus_ids)
        measurements = [
            ("label", nucleus_ids),
            ("area", nuclear_shapes["area"]),
            *zip(channels, means, strict=True),
        ]
        # The index -1 of an unmatched cell selects the appended zero.
        nuclear_columns = [
            (f"{name}_nuclear", np.pad(values, (0, 1))[nucleus_indices]) for name, values in measurements
        ]
        columns += [("nc_ratio", dict(nuclear_columns)["area_nuclear"] / shapes["area"]), *nuclear_columns]
    column_names = [name for name, _ in columns]
    if conflicts := [name for name in channels if [*column_names, "fov"].count(name) > 1]:
        raise InputError(f"The channel {conflicts[0]!r} has the same name as another column. Rename it.")
    return dict(columns)


def _measure_objects(
    threads: ThreadPool, field: ImageField, channels: Sequence[str], *, is_nuclear: bool
) -> tuple[np.ndarray, np.ndarray, Columns]:
    """Return the ids, mean intensities (channels, objects) and shape columns of the objects in a mask."""
    objects = find_objects(field, is_nuclear)
    intensity_sums = np.zeros((len(channels), len(objects.ids)))
    shape_sums = np.zeros((len(objects.ids), N_SHAPE_SUMS))

    def measure_shapes(labels: np.ndarray, window: Tile, indices: np.ndarray) -> None:
        batch_sums = shape_sums[indices]
        boxes = objects.boxes[indices] - np.repeat([window.top, window.left], 2)
        compute_shape_sums(labels, objects.ids[indices], boxes, batch_sums)
        shape_sums[indices] = batch_sums

    def sum_channel(object_indices: np.ndarray, window: Tile, object_count: int, channel: str) -> np.ndarray:
        return sum_by_object(object_indices, field.read_channel(channel, window), object_count)

    for indices, window in objects.iter_windows(field):
        labels = field.read_labels(window, is_nuclear=is_nuclear)
        threads.map(partial(measure_shapes, labels, window), np.array_split(indices, threads.count))
        intensity_sums[:, indices] = threads.map(
            partial(sum_channel, map_labels_to_indices(labels, objects.ids[indices]), window, len(indices)),
            channels,
        )
    means = (intensity_sums / shape_sums[:, AREA]).astype(np.float32)
    return objects.ids, means, compute_shape_columns(shape_sums, objects.boxes)


def _match_nuclei(field: ImageField, cell_ids: np.ndarray, nucleus_ids: np.ndarray) -> np.ndarray:
    """Return, per cell, the index in `nucleus_ids` of its largest overlap (lowest on a tie; -1 if none)."""
    tile_results = []
    for tile in field.get_tiles():
        cell_indices = map_labels_to_indices(field.read_labels(tile), cell_ids)
        nucleus_indices = map_labels_to_indices(field.read_labels(tile, is_nuclear=True), nucleus_ids)
        is_overlap = (cell_indices >= 0) & (nucleus_indices >= 0)
        # A pair is packed into an int64: the cell in the high 32 bits and the nucleus in the low 32 bits.
        pairs = cell_indices[is_overlap].astype(np.int64) << 32 | nucleus_indices[is_overlap]
        tile_results.append(np.unique(pairs, return_counts=True))
    pairs, pixel_counts = map(np.concatenate, zip(*tile_results, strict=True))
    pairs, inverse = np.unique(pairs, return_inverse=True)
    pairs = pairs[np.argsort(-np.bincount(inverse, pixel_counts), kind="stable")]
    matched_cells, best_pair_indices = np.unique(pairs >> 32, return_index=True)
    matches = np.full(len(cell_ids), -1)
    matches[matched_cells] = pairs[best_pair_indices] & 0xFFFFFFFF
    return matches
