"""Tile-wise writing of TIFF files."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile

from conclave_gpu.imaging.tiff import Plane
from conclave_gpu.imaging.tiles import Shape, Tile, make_tile_grid
from conclave_gpu.io.writers.atomic import create_directory, replace_durably

_TIFF_TILE_SHAPE = 512, 512


class PlaneWriter:
    """Context manager that accepts tiles in any order and writes a compressed TIFF on a successful exit."""

    def __init__(self, path: Path, shape: Shape, dtype: Any) -> None:
        create_directory(path.parent)
        self._path, self._shape, self._dtype = path, shape, np.dtype(dtype)
        self._temporary_path = path.with_name(f".{path.name}.part")
        self._raw_path = path.with_name(f".{path.name}.raw")
        self._has_raw_file = False

    def __enter__(self) -> Self:
        return self

    def write_tile(self, tile: Tile, pixels: np.ndarray) -> None:
        """Write `pixels` at `tile`. Tiles smaller than the image are buffered in an uncompressed file."""
        if tile.shape == self._shape:
            self._write_tiff(pixels.astype(self._dtype, copy=False))
            return
        if not self._has_raw_file:
            self._raw_path.write_bytes(b"")
        self._has_raw_file = True
        with self._raw_path.open("r+b") as file:
            for y, row in enumerate(np.ascontiguousarray(pixels, self._dtype), tile.top):
                file.seek((y * self._shape[1] + tile.left) * self._dtype.itemsize)
                file.write(row.data)

    def __exit__(self, exception_type: Any, *_: Any) -> None:
        try:
            if exception_type is None:
                if self._has_raw_file:
                    self._convert_raw_file()
                replace_durably(self._temporary_path, self._path)
        finally:
            self._temporary_path.unlink(missing_ok=True)
            self._raw_path.unlink(missing_ok=True)

    def _convert_raw_file(self) -> None:
        raw_plane = Plane(
            self._raw_path,
            self._shape,
            self._dtype.str,
            chunk_shape=self._shape,
            page_index=0,
            sample_index=0,
            data_offset=0,
        )
        self._write_tiff(
            map(raw_plane.read, make_tile_grid(self._shape, _TIFF_TILE_SHAPE)), tile=_TIFF_TILE_SHAPE
        )

    def _write_tiff(self, pixels: Any, **layout_options: Any) -> None:
        tifffile.imwrite(
            self._temporary_path,
            pixels,
            shape=self._shape,
            dtype=self._dtype,
            bigtiff=self._shape[0] * self._shape[1] * self._dtype.itemsize > 2**31,
            compression="zlib",
            compressionargs={"level": 1},
            maxworkers=1,
            **layout_options,
        )


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write the 2-D array `pixels` to `path` as a compressed TIFF."""
    with PlaneWriter(path, pixels.shape, pixels.dtype) as writer:
        writer.write_tile(Tile.from_shape(pixels.shape), pixels)
