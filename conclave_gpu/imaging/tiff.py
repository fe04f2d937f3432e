"""Windowed reading of TIFF files."""

import json
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from html import unescape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.protocol import MAX_MARKERS
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.extras import require_extra
from conclave_gpu.imaging.tiles import Shape, Tile

require_extra("imaging", "Reading images", "tifffile")
import tifffile  # noqa: E402

MAX_SIDE = 1 << 19
MAX_CHUNK_PIXELS = 1 << 26
"""Limit for one compressed strip or tile, which cannot be decoded partially."""
_MAX_CHANNELS = 4 * MAX_MARKERS
_UNSUPPORTED_AXES = {"Z": "a z-stack", "T": "a time series"}


class Plane(NamedTuple):
    """One channel or mask in a TIFF file."""

    path: Path
    shape: Shape
    dtype: str
    chunk_shape: Shape
    """Shape of the stored strips or tiles."""
    page_index: int | None
    """None if the channels are the last axis of an array that spans the pages."""
    sample_index: int
    data_offset: int | None = None
    """Byte offset of the pixels, if they are uncompressed and contiguous."""

    def read(self, window: Tile | None = None) -> np.ndarray:
        """Return the pixels of `window` (default: the entire plane) in their stored dtype."""
        window = window or Tile.from_shape(self.shape)
        with _translate_read_errors(self.path):
            if self.data_offset is not None:
                memory_map = np.memmap(self.path, self.dtype, "r", self.data_offset, self.shape)
                return np.array(memory_map[window.slices], memory_map.dtype.newbyteorder("="))
            with tifffile.TiffFile(self.path, is_ome=False) as file:
                if self.page_index is None:
                    return file.asarray().reshape(*self.shape, -1)[(*window.slices, self.sample_index)].copy()
                return _decode_window(file.pages[self.page_index], self, window)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors caused by a corrupt file at `path` to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, RuntimeError, LookupError, struct.error, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a TIFF image ({error}). Copy or export it again."
        ) from error


def _decode_window(page: Any, plane: Plane, window: Tile) -> np.ndarray:
    """Decode only the strips or tiles of `page` that intersect `window`."""
    (chunk_height, chunk_width), (height, width) = plane.chunk_shape, plane.shape
    n_chunk_rows, n_chunk_columns = ceil_div(height, chunk_height), ceil_div(width, chunk_width)
    has_separate_samples = page.shaped[0] > 1
    layer, sample_index = (plane.sample_index, 0) if has_separate_samples else (0, plane.sample_index)
    pixels, file = np.zeros(window.shape, page.dtype), page.parent.filehandle
    for row in range(window.top // chunk_height, ceil_div(window.bottom, chunk_height)):
        for column in range(window.left // chunk_width, ceil_div(window.right, chunk_width)):
            index = (layer * n_chunk_rows + row) * n_chunk_columns + column
            if byte_count := page.databytecounts[index]:  # sparse files omit empty tiles
                file.seek(page.dataoffsets[index])
                chunk, _, _ = page.decode(file.read(byte_count), index, jpegtables=page.jpegtables)
                top, left = row * chunk_height, column * chunk_width
                bounds = Tile(top, top + chunk_height, left, left + chunk_width)
                intersection = bounds.get_intersection(window)
                chunk_pixels = chunk[0, :, :, sample_index]
                pixels[intersection.get_relative_slices(window)] = chunk_pixels[
                    intersection.get_relative_slices(bounds)
                ]
    return pixels


def open_planes(path: Path) -> tuple[list[Plane], list[str] | None]:
    """Return the full-resolution planes of `path` and their names ("" if unnamed; None if all are)."""
    with _translate_read_errors(path), tifffile.TiffFile(path) as file:
        if not file.series:
            raise ValueError("it has no pages")
        full_size_series = [series for series in file.series if series.shape == file.series[0].shape]
        if len(full_size_series) > 1 and full_size_series[0].size > full_size_series[0].keyframe.size:
            raise InputError(
                f"{path} contains {len(full_size_series)} images. Save each field in a separate file."
            )
        planes = [plane for series in full_size_series for plane in _list_series_planes(path, series)]
        names = _read_plane_names(file, len(planes)) if len(planes) > 1 else None
    first_plane = planes[0]
    dtype, (height, width) = np.dtype(first_plane.dtype), first_plane.shape
    if dtype.kind not in "buif" or not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise InputError(
            f"{path} has {height:,}×{width:,} pixels of {dtype}. Images must contain real numbers and have "
            f"at most {MAX_SIDE:,} pixels per side."
        )
    chunk_height, chunk_width = first_plane.chunk_shape
    if first_plane.data_offset is None and chunk_height * chunk_width > MAX_CHUNK_PIXELS:
        raise InputError(
            f"{path} is stored in chunks of {chunk_height * chunk_width:,} pixels; the limit is "
            f"{MAX_CHUNK_PIXELS:,}. Save it as a tiled TIFF."
        )
    return planes, names


def _list_series_planes(path: Path, series: Any) -> list[Plane]:
    keyframe, squeezed_shape = series.keyframe, [size for size in series.shape if size > 1]
    for axis, size in zip(series.axes, series.shape, strict=True):
        if size > 1 and axis in _UNSUPPORTED_AXES:
            raise InputError(
                f"{path} is {_UNSUPPORTED_AXES[axis]}: its axis {axis} has {size:,} planes. Save one plane "
                "or a projection of each channel. If the planes are channels, save them as such (in ImageJ: "
                "Image > Properties)."
            )
    if len(squeezed_shape) > 3 or keyframe.imagedepth > 1:
        raise InputError(
            f"{path} has the axes {series.axes}, of sizes {series.shape}. Save one plane per channel."
        )
    dtype = np.dtype(keyframe.dtype).newbyteorder(series.parent.byteorder).str
    if len(squeezed_shape) == 3 and series.axes[0] == "Q":
        height, width, channel_count = squeezed_shape
        if channel_count < min(height, MAX_MARKERS + 1):
            return _list_channels_last_planes(path, (height, width), dtype, channel_count)
    shape = height, width = keyframe.imagelength, keyframe.imagewidth
    if len(squeezed_shape) == 2 and shape != tuple(squeezed_shape):  # the last axis has length 1
        return _list_channels_last_planes(path, (squeezed_shape[0], squeezed_shape[1]), dtype, 1)
    if (channel_count := series.size // max(1, height * width)) > _MAX_CHANNELS:
        raise InputError(f"{path} has {channel_count:,} channels; the limit is {_MAX_CHANNELS:,}.")
    if series.dataoffset is not None and keyframe.shaped[-1] == 1 and keyframe.bitspersample >= 8:
        plane_bytes = height * width * keyframe.dtype.itemsize
        return [
            Plane(
                path,
                shape,
                dtype,
                chunk_shape=(1, width),
                page_index=0,
                sample_index=0,
                data_offset=series.dataoffset + index * plane_bytes,
            )
            for index in range(channel_count)
        ]
    if any(page is None for page in series.pages):
        raise InputError(f"{path} is missing some of the channels in its metadata. Copy or export it again.")
    chunk_shape = (
        (keyframe.tilelength, keyframe.tilewidth) if keyframe.is_tiled else (keyframe.rowsperstrip, width)
    )
    is_contiguous = keyframe.is_final and keyframe.samplesperpixel == 1 and keyframe.bitspersample >= 8
    return [
        Plane(
            Path(page.parent.filehandle.path) if series.is_multifile else path,
            shape,
            dtype,
            chunk_shape=chunk_shape,
            page_index=page.index,
            sample_index=sample_index,
            data_offset=page.dataoffsets[0] if is_contiguous else None,
        )
        for page in series.pages
        for sample_index in range(keyframe.samplesperpixel)
    ]


def _list_channels_last_planes(path: Path, shape: Shape, dtype: str, channel_count: int) -> list[Plane]:
    return [
        Plane(path, shape, dtype, chunk_shape=shape, page_index=None, sample_index=index)
        for index in range(channel_count)
    ]


def _read_plane_names(file: Any, plane_count: int) -> list[str] | None:
    if file.is_ome:
        first_image_xml = file.ome_metadata.partition("Pixels>")[0]
        matches = re.findall(r"<(?:\w+:)?Channel\b(?:[^>]*?\sName=([\"'])(.*?)\1)?", first_image_xml)
        names = [unescape(name) for _, name in matches]
    elif file.is_imagej:
        names = [str(label).partition("\n")[0] for label in file.imagej_metadata.get("Labels", ())]
    else:
        names = [_read_page_name(page.aspage()) for page in file.pages[:plane_count]]
    return [name.strip() for name in names] if len(names) == plane_count and any(names) else None


def _read_page_name(page: Any) -> str:
    """Return the channel name from the MIBItiff, QPTIFF or plain TIFF metadata of `page`."""
    if match := re.search(r'"channel\.target":\s*("(?:[^"\\]|\\.)*")', page.description):
        return str(json.loads(match[1]))
    for tag in ("Biomarker", "Name"):
        if match := re.search(f"<{tag}>([^<]+)</{tag}>", page.description):
            return unescape(match[1])
    return str(page.tags.valueof("PageName", ""))
