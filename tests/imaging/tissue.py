"""Small synthetic images, and a SciPy reference implementation of Pixie's preprocessing."""

from typing import NamedTuple

import numpy as np
import tifffile
from scipy import ndimage

CHANNELS = ["CD3", "CD20", "CD68", "Keratin"]
SMALL_SOM_SETTINGS = {"grid": (4, 4), "metaclusters": 5, "passes": 3}


class SyntheticField(NamedTuple):
    stack: np.ndarray
    mask: np.ndarray
    channel_by_label: dict[int, int]


def make_synthetic_field(seed, shape=(70, 90), cell_width=10):
    """Return a field of square cells, each with one expressed channel and a random, non-consecutive label."""
    rng = np.random.default_rng(seed)
    corners = [
        (y, x)
        for y in range(2, shape[0] - cell_width, cell_width + 3)
        for x in range(2, shape[1] - cell_width, cell_width + 3)
    ]
    labels = rng.choice(np.arange(1, 60_000), len(corners), replace=False)
    channel_by_label = dict(
        zip(labels.tolist(), (np.arange(len(labels)) % len(CHANNELS)).tolist(), strict=True)
    )
    rates, mask = np.full((len(CHANNELS), *shape), 0.2), np.zeros(shape, np.int32)
    for (y, x), label in zip(corners, labels, strict=True):
        mask[y : y + cell_width, x : x + cell_width] = label
        rates[channel_by_label[label], y : y + cell_width, x : x + cell_width] = 8
    stack = (rng.poisson(rates) * rng.uniform(0.9, 1.1, rates.shape)).astype(np.float32)
    return SyntheticField(stack, mask, channel_by_label)


def write_field(root, name, stack, mask=None, channels=CHANNELS, subfolder=""):
    field_directory = root / "images" / name / subfolder
    field_directory.mkdir(parents=True, exist_ok=True)
    for channel, image in zip(channels, stack, strict=True):
        tifffile.imwrite(field_directory / f"{channel}.tiff", image, compression="zlib", rowsperstrip=16)
    if mask is not None:
        write_mask(root, f"{name}_whole_cell", mask)


def write_mask(root, name, mask):
    (root / "masks").mkdir(exist_ok=True)
    tifffile.imwrite(root / "masks" / f"{name}.tiff", mask)


def write_cohort(root, shapes=((70, 90), (64, 57))):
    fields = {f"fov{index + 1}": make_synthetic_field(index, shape) for index, shape in enumerate(shapes)}
    for name, (stack, mask, _) in fields.items():
        write_field(root, name, stack, mask)
    return fields


def blur_stack(stack, sigma):
    return np.array([ndimage.gaussian_filter(image.astype(np.float64), sigma) for image in stack])


def preprocess_reference(stacks, percentile, like_ark=False):
    """Return the mask of retained pixels and their normalized values, for each of `stacks`."""
    scales = np.mean([[np.percentile(x[x > 0], percentile) for x in stack] for stack in stacks], axis=0)
    scaled_stacks = [stack / scales[:, None, None] for stack in stacks]
    blurred_stacks = [blur_stack(stack, 2) for stack in scaled_stacks]
    threshold_stacks = scaled_stacks if like_ark else blurred_stacks
    thresholds = [np.percentile(x.sum(axis=0), 5) for x in threshold_stacks]
    thresholds = [np.mean(thresholds)] * len(thresholds) if like_ark else thresholds
    retained_masks = [
        x.sum(axis=0) > threshold for x, threshold in zip(blurred_stacks, thresholds, strict=True)
    ]
    fractions = [
        (x[:, is_retained] / x[:, is_retained].sum(axis=0)).T
        for x, is_retained in zip(blurred_stacks, retained_masks, strict=True)
    ]
    fraction_scales = np.mean(
        [[np.percentile(column[column > 0], 99.9) for column in x.T] for x in fractions], axis=0
    )
    return retained_masks, [x / fraction_scales for x in fractions]


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
