"""A field's masks of pixel clusters and cell types, and downsampled PNG overlays of both."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.objects import map_labels_to_indices
from conclave_gpu.imaging.tiff_writer import PlaneWriter
from conclave_gpu.imaging.tiles import Tile
from conclave_gpu.io.writers.atomic import write_atomically

_MAX_OVERLAY_SIDE = 1024
_MIN_OVERLAY_SIDE = 400
_BACKGROUND_COLOR = "#000000"
_OUTLINE_COLORS = {"pixel": "#ffffff", "cell": "#202020"}
_MAX_OUTLINE_STRIDE = 2
"""Cell outlines are omitted from overlays that are downsampled by a larger stride."""


def get_overlay_path(run_directory: Path, field_name: str, phase_name: str) -> Path:
    return run_directory / "overlays" / f"{field_name}_{phase_name}s.png"


def write_masks(
    run_directory: Path,
    lookup: np.ndarray,
    palettes: tuple[Sequence[str], Sequence[str]],
    field: ImageField,
    cell_ids: np.ndarray,
    cell_types: np.ndarray,
) -> None:
    """Write the masks and overlays of `field`, which must have the channel "nodes".

    `cell_types` has the 1-based types of `cell_ids`. `palettes` has the pixel and cell colours, starting with
    that of cluster 1.
    """
    _, cell_palette = palettes
    type_lookup = np.append(cell_types, 0).astype(np.min_scalar_type(len(cell_palette)))
    stride = ceil_div(max(field.shape), _MAX_OVERLAY_SIDE)
    thumbnails = np.zeros((3, *(ceil_div(side, stride) for side in field.shape)), np.int32)
    pixel_path, cell_path = (
        run_directory / f"{phase_name}_masks" / f"{field.name}_{phase_name}_mask.tiff"
        for phase_name in _OUTLINE_COLORS
    )
    with (
        PlaneWriter(pixel_path, field.shape, lookup.dtype) as pixel_writer,
        PlaneWriter(cell_path, field.shape, type_lookup.dtype) as cell_writer,
    ):
        for tile in field.get_tiles():
            cell_indices = map_labels_to_indices(field.read_labels(tile), cell_ids)
            pixel_mask, cell_mask = lookup[field.planes["nodes"].read(tile)], type_lookup[cell_indices]
            pixel_writer.write_tile(tile, pixel_mask)
            cell_writer.write_tile(tile, cell_mask)
            target = Tile(*(ceil_div(bound, stride) for bound in tile))
            for thumbnail, image in zip(thumbnails, (pixel_mask, cell_mask, cell_indices), strict=True):
                thumbnail[target.slices] = image[-tile.top % stride :: stride, -tile.left % stride :: stride]
    zoom = ceil_div(_MIN_OVERLAY_SIDE, max(thumbnails.shape[1:]))
    *overlays, cell_indices = thumbnails.repeat(zoom, axis=1).repeat(zoom, axis=2)
    is_outline = np.diff(cell_indices, axis=0, prepend=cell_indices[:1]) != 0
    is_outline |= np.diff(cell_indices, axis=1, prepend=cell_indices[:, :1]) != 0
    for (phase_name, outline_color), overlay, palette in zip(
        _OUTLINE_COLORS.items(), overlays, palettes, strict=True
    ):
        overlay[is_outline & (stride <= _MAX_OUTLINE_STRIDE)] = len(palette) + 1
        path = get_overlay_path(run_directory, field.name, phase_name)
        _write_png(path, overlay, [_BACKGROUND_COLOR, *palette, outline_color])


def _write_png(path: Path, color_indices: np.ndarray, colors: list[str]) -> None:
    palette = b"".join(bytes.fromhex(color[1:]) for color in colors)
    if len(colors) <= 256:
        image = Image.fromarray(color_indices.astype(np.uint8))
        image.putpalette(palette)
    else:
        image = Image.fromarray(np.frombuffer(palette, np.uint8).reshape(-1, 3)[color_indices])
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=3)
