"""Pixie's cell phase: cluster cells by the fraction of their pixels in each pixel metacluster."""

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.backends.protocol import MAX_MARKERS, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.objects import count_classes, map_labels_to_indices
from conclave_gpu.imaging.pixie.clusters import SomClusters, group_nodes, train_codes
from conclave_gpu.imaging.settings import CellSettings
from conclave_gpu.imaging.tiff import Plane


def count_pixels(
    field: ImageField, cell_ids: np.ndarray, node_plane: Plane, lookup: np.ndarray
) -> np.ndarray:
    """Return the pixel counts of `cell_ids` per class `lookup[node]`; column 0 counts dropped pixels."""
    # int32 suffices, because a cell's bounding box has at most 2**24 pixels.
    counts = np.zeros((len(cell_ids), int(lookup.max()) + 1), np.int32)
    for tile in field.get_tiles():
        count_classes(
            map_labels_to_indices(field.read_labels(tile), cell_ids),
            lookup.astype(np.int32)[node_plane.read(tile)],
            counts,
        )
    return counts


def cluster_cells(
    backend: Backend, counts: np.ndarray, metacluster_names: list[str], settings: CellSettings, seed: int
) -> tuple[SomClusters, np.ndarray]:
    """Return the cell clusters and each cell's 1-based node (0 if all its pixels were dropped).

    `counts` is the result of `count_pixels`; `metacluster_names` names its columns after the first.
    """
    has_pixels, used_indices = counts[:, 1:].any(axis=1), np.flatnonzero(counts[:, 1:].any(axis=0))
    if not has_pixels.any():
        raise InputError("No cell has a clustered pixel. Check that the masks overlap the image signal.")
    if len(used_indices) > MAX_MARKERS:
        raise InputError(
            f"Cell clustering supports at most {MAX_MARKERS} pixel metaclusters; got {len(used_indices)}. "
            "Reduce pixels.metaclusters."
        )
    cell_sizes = counts.sum(axis=1)[has_pixels]
    scaled_fractions = np.empty((len(cell_sizes), len(used_indices)), np.float32)
    for column_index, metacluster_index in enumerate(used_indices):
        fractions = counts[has_pixels, metacluster_index + 1] / cell_sizes
        scale = np.percentile(fractions[fractions > 0], settings.percentile)
        scaled_fractions[:, column_index] = fractions / scale
    rows = backend.asarray(scaled_fractions)
    codes = train_codes(backend, rows, settings, seed)
    node_indices = backend.to_host(find_nearest_codes(backend, rows, backend.asarray(codes))[0])
    sums = np.column_stack([np.bincount(node_indices, column, len(codes)) for column in scaled_fractions.T])
    nodes = np.zeros(len(counts), np.int32)
    nodes[has_pixels] = node_indices + 1
    features = [metacluster_names[index] for index in used_indices]
    node_counts = np.bincount(node_indices, minlength=len(codes))
    return group_nodes(features, codes, node_counts, sums, settings), nodes
