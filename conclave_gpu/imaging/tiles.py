"""Rectangular tiles of an image, and reads with a halo."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

Shape = tuple[int, int]


class Tile(NamedTuple):
    """The rows [top, bottom) and columns [left, right) of an image."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def from_shape(cls, shape: Shape) -> Self:
        """Return the tile that spans an entire image of `shape`."""
        height, width = shape
        return cls(0, height, 0, width)

    @property
    def shape(self) -> Shape:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def add_halo(self, halo: int) -> "Tile":
        """Return this tile extended by `halo` pixels on every side."""
        return Tile(self.top - halo, self.bottom + halo, self.left - halo, self.right + halo)

    def get_intersection(self, other: "Tile") -> "Tile":
        """Return the intersection of this tile and `other`."""
        rows = max(self.top, other.top), min(self.bottom, other.bottom)
        return Tile(*rows, max(self.left, other.left), min(self.right, other.right))

    def get_relative_slices(self, outer: "Tile") -> tuple[slice, slice]:
        """Return the slices that select this tile from an array of the pixels of `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)


def make_tile_grid(image_shape: Shape, tile_shape: Shape) -> list[Tile]:
    """Partition an image of `image_shape` into tiles of at most `tile_shape`, in row-major order."""
    (height, width), (tile_height, tile_width) = image_shape, tile_shape
    return [
        Tile(top, min(top + tile_height, height), left, min(left + tile_width, width))
        for top in range(0, height, tile_height)
        for left in range(0, width, tile_width)
    ]


def read_with_halo(
    read_window: Callable[[Tile], np.ndarray], image_shape: Shape, tile: Tile, halo: int
) -> np.ndarray:
    """Read `tile` and `halo` pixels around it. The image is reflected at its edges, as in SciPy's filters."""
    extended = tile.add_halo(halo)
    clipped = extended.get_intersection(Tile.from_shape(image_shape))
    if clipped == extended:
        return read_window(clipped)
    row_padding = clipped.top - extended.top, extended.bottom - clipped.bottom
    column_padding = clipped.left - extended.left, extended.right - clipped.right
    return np.pad(read_window(clipped), (row_padding, column_padding), "symmetric")
