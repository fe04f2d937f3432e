"""The objects of a label image. Labels may be in any order and need not be consecutive."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached
from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.tiles import Tile

MAX_OBJECT_EXTENT = 4096
_MAX_COMPONENTS_PER_CELL = 2
_MAX_BOX_AREA_RATIO = 200
"""Limit for the total bounding-box area divided by the field area, because every box is scanned."""
_TOP, _BOTTOM, _LEFT, _RIGHT = range(4)


class MaskObjects(NamedTuple):
    """The labels and bounding boxes of the objects in a mask."""

    ids: np.ndarray  # int64, ascending
    boxes: np.ndarray  # int64 (objects, 4): top, bottom, left, right

    def iter_windows(self, field: ImageField) -> Iterator[tuple[np.ndarray, Tile]]:
        """Yield, per tile, the indices of the objects whose boxes start in it and a window enclosing them."""
        tops, lefts = self.boxes[:, _TOP], self.boxes[:, _LEFT]
        for tile in field.get_tiles():
            indices = np.flatnonzero(
                (tops >= tile.top) & (tops < tile.bottom) & (lefts >= tile.left) & (lefts < tile.right)
            )
            if len(indices):
                _, bottom, _, right = self.boxes[indices].max(axis=0).tolist()
                yield indices, tile._replace(bottom=max(bottom, tile.bottom), right=max(right, tile.right))


def find_objects(field: ImageField, is_nuclear: bool = False) -> MaskObjects:
    """Return the objects in the cell mask of `field` or, if `is_nuclear`, in its nuclear mask."""
    tile_results = []
    for tile in field.get_tiles():
        labels = field.read_labels(tile, is_nuclear=is_nuclear)
        flat = labels.reshape(-1)
        ids = np.setdiff1d(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]), [0])
        boxes = _compute_bounding_boxes(map_labels_to_indices(labels, ids), len(ids)) + np.repeat(
            [tile.top, tile.left], 2
        )
        tile_results.append((ids, boxes))
    tile_ids, tile_boxes = map(np.concatenate, zip(*tile_results, strict=True))
    order = np.argsort(tile_ids, kind="stable")
    ids, group_starts = np.unique(tile_ids[order], return_index=True)
    boxes = np.maximum.reduceat(tile_boxes[order], group_starts)
    starts, stops = slice(_TOP, None, 2), slice(_BOTTOM, None, 2)  # (top, left) and (bottom, right)
    boxes[:, starts] = np.minimum.reduceat(tile_boxes[order, starts], group_starts)
    extents = boxes[:, stops] - boxes[:, starts]
    message_prefix = f"In the {'nuclear' if is_nuclear else 'cell'} mask of field {field.name}"
    if (
        extents.max(initial=0) > MAX_OBJECT_EXTENT
        or extents.prod(axis=1).sum() > _MAX_BOX_AREA_RATIO * field.n_pixels
    ):
        largest_index = extents.max(axis=1).argmax()
        raise InputError(
            f"{message_prefix}, label {ids[largest_index]} spans {extents[largest_index].max():,} pixels, "
            "which is too large for a cell. Assign a unique label to each cell."
        )
    if len(ids) == 1 and _is_binary_mask(field.read_labels(Tile(*boxes[0].tolist()), is_nuclear=is_nuclear)):
        raise InputError(
            f"{message_prefix}, all objects have the value {ids[0]} and would be measured as one cell. "
            "Assign a unique label to each cell."
        )
    return MaskObjects(ids, boxes)


def _is_binary_mask(labels: np.ndarray) -> bool:
    """Return whether the single label in `labels` has too many connected components to be one cell."""
    from scipy import ndimage

    _, component_count = ndimage.label(labels, np.ones((3, 3)))
    return component_count > _MAX_COMPONENTS_PER_CELL


@jit_cached
def map_labels_to_indices(labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the int32 index of each pixel's label in the ascending `ids`, or -1 if it is not in `ids`."""
    object_indices = np.empty(labels.shape, np.int32)
    label, object_index = 0, -1
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            if labels[y, x] != label:
                label = labels[y, x]
                index = np.searchsorted(ids, label)
                object_index = index if index < len(ids) and ids[index] == label else -1
            object_indices[y, x] = object_index
    return object_indices


@jit_cached
def _compute_bounding_boxes(object_indices: np.ndarray, object_count: int) -> np.ndarray:
    boxes = np.zeros((object_count, 4), np.int64)
    for y in range(object_indices.shape[0]):
        for x in range(object_indices.shape[1]):
            index = object_indices[y, x]
            if index >= 0:
                if boxes[index, _BOTTOM] == 0:
                    boxes[index, _TOP], boxes[index, _LEFT] = y, x
                boxes[index, _BOTTOM] = y + 1
                boxes[index, _LEFT] = min(boxes[index, _LEFT], x)
                boxes[index, _RIGHT] = max(boxes[index, _RIGHT], x + 1)
    return boxes


@jit_cached
def sum_by_object(object_indices: np.ndarray, pixels: np.ndarray, object_count: int) -> np.ndarray:
    """Return each object's float64 sum of `pixels`, accumulated in row-major order."""
    sums = np.zeros(object_count)
    for y in range(object_indices.shape[0]):
        for x in range(object_indices.shape[1]):
            if object_indices[y, x] >= 0:
                sums[object_indices[y, x]] += pixels[y, x]
    return sums


@jit_cached
def count_classes(object_indices: np.ndarray, classes: np.ndarray, counts: np.ndarray) -> None:
    """Add each object's pixel count per class to `counts` (objects, classes). Bounds are not checked."""
    for y in range(object_indices.shape[0]):
        for x in range(object_indices.shape[1]):
            if object_indices[y, x] >= 0:
                counts[object_indices[y, x], classes[y, x]] += 1
