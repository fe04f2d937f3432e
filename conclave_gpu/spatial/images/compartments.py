"""Segmentation of an image into tumour compartments, empty slide and immune aggregates."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from conclave_gpu.backends.cpu.pixels import blur_image, get_blur_radius
from conclave_gpu.spatial.cohort import TUMOR_COMPARTMENTS
from conclave_gpu.spatial.settings import CompartmentSettings

MASK_NAMES = (*TUMOR_COMPARTMENTS, "tls", "tagg", "empty_slide")
"""The names of labels 1 to 7 in a compartment image."""
_CANCER_CORE, _CANCER_BORDER, _STROMA_BORDER, _STROMA_CORE, _TLS, _T_AGGREGATE, _EMPTY_SLIDE = range(1, 8)
EIGHT_CONNECTIVITY = np.ones((3, 3), bool)
_SLIDE_SIGMA, _AGGREGATE_SIGMA = 2, 4
_MIN_B_CELL_FRACTION = 0.2


class CompartmentInputs(NamedTuple):
    """Images of one field: boolean masks of all cells and of three cell types, and two optional channels."""

    cells: np.ndarray
    cancer_cells: np.ndarray
    t_cells: np.ndarray
    b_cells: np.ndarray
    cancer_channel: np.ndarray | None = None
    slide_channel: np.ndarray | None = None


def smooth_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return a float32 Gaussian blur of `image`, with reflected edges."""
    return blur_image(np.pad(image.astype(np.float32), get_blur_radius(sigma), "symmetric"), sigma)


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's city-block distance to the nearest pixel outside `mask`.

    The image border does not count as outside.
    """
    if mask.all():
        return np.full(mask.shape, np.iinfo(np.int32).max, np.int32)
    return ndimage.distance_transform_cdt(mask, "taxicab")


def clean_mask(mask: np.ndarray, min_area: int, max_hole: int) -> np.ndarray:
    """Remove objects smaller than `min_area` from `mask`, then fill holes smaller than `max_hole`."""
    objects = ndimage.label(mask, EIGHT_CONNECTIVITY)[0]
    mask = mask & (np.bincount(objects.ravel()) >= min_area)[objects]
    holes = ndimage.label(~mask)[0]
    return mask | (mask.any() & (np.bincount(holes.ravel()) < max_hole)[holes])


def find_compartments(images: CompartmentInputs, settings: CompartmentSettings) -> np.ndarray:
    """Return a uint8 image of 1-based indices in `MASK_NAMES`.

    Aggregates override empty slide, which overrides the tumour compartments.
    """
    is_cancer = smooth_image(images.cancer_cells, settings.blur) > settings.cell_share
    if images.cancer_channel is not None:
        is_cancer |= smooth_image(images.cancer_channel, settings.blur) > settings.cancer_threshold
    is_cancer = clean_mask(is_cancer, settings.min_area, settings.max_hole)
    # The label after `_CANCER_CORE` is `_CANCER_BORDER`, and that after `_STROMA_BORDER` is `_STROMA_CORE`.
    labels = np.where(
        is_cancer,
        _CANCER_CORE + (compute_distance_transform(is_cancer) <= settings.border),
        _STROMA_BORDER + (compute_distance_transform(~is_cancer) > settings.border),
    ).astype(np.uint8)
    if images.slide_channel is not None:
        is_slide = smooth_image(images.slide_channel, _SLIDE_SIGMA) > settings.slide_threshold
        is_slide = clean_mask(is_slide, settings.slide_min_area, settings.max_hole)
        labels[(compute_distance_transform(is_slide) > settings.slide_margin) & ~images.cells] = _EMPTY_SLIDE
    if (is_lymphocyte := images.t_cells | images.b_cells).any():
        is_dense = smooth_image(is_lymphocyte, _AGGREGATE_SIGMA) > settings.cell_share
        objects, n_objects = ndimage.label(
            clean_mask(is_dense, settings.aggregate_min_area, settings.aggregate_max_hole), EIGHT_CONNECTIVITY
        )
        b_cell_areas, lymphocyte_areas = (
            np.bincount(objects[mask], minlength=n_objects + 1) for mask in (images.b_cells, is_lymphocyte)
        )
        object_labels = np.where(b_cell_areas < _MIN_B_CELL_FRACTION * lymphocyte_areas, _T_AGGREGATE, _TLS)
        labels[objects > 0] = object_labels[objects[objects > 0]]
    return labels


def count_overlap_pixels(compartment_image: np.ndarray, cell_indices: np.ndarray, n_cells: int) -> np.ndarray:
    """Return each cell's pixel count in each compartment, as (n_cells, masks + 1).

    `cell_indices` is an image of each pixel's cell, or -1.
    """
    is_cell, n_labels = cell_indices >= 0, len(MASK_NAMES) + 1
    keys = cell_indices[is_cell].astype(np.int64) * n_labels + compartment_image[is_cell]
    return np.bincount(keys, minlength=n_cells * n_labels).reshape(-1, n_labels)
