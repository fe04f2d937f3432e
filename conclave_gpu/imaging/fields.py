"""A field of view: the named channels of one image, and its masks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from functools import cached_property, partial

import numpy as np

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.progress import report_progress
from conclave_gpu.core.strings import NameIndex, format_list
from conclave_gpu.imaging.tiff import Plane
from conclave_gpu.imaging.tiles import Shape, Tile, make_tile_grid, read_with_halo

PLANE_CACHE_BYTES = 768 << 20
_MAX_INTENSITY = 1e30


class PlaneCache:
    """Decoded planes, cached between passes. Nothing is evicted: access is cyclic, so LRU would never hit."""

    def __init__(self, capacity_bytes: int = PLANE_CACHE_BYTES) -> None:
        self._available_bytes = capacity_bytes
        self._pixels_by_plane: dict[Plane, np.ndarray] = {}

    def read_window(self, plane: Plane, window: Tile) -> np.ndarray:
        """Return `window` of `plane`, and cache it if it is an entire plane that had to be decoded."""
        if plane in self._pixels_by_plane:
            return self._pixels_by_plane[plane][window.slices]
        pixels = plane.read(window)
        if (
            window.shape == plane.shape
            and plane.data_offset is None
            and pixels.nbytes <= self._available_bytes
        ):
            self._available_bytes -= pixels.nbytes
            self._pixels_by_plane[plane] = pixels
        return pixels


@dataclass
class ImageField:
    """A field of view whose planes all have the same shape. Reads are thread-safe and return new arrays."""

    name: str
    planes: dict[str, Plane]
    mask: Plane | None = None
    nuclear_mask: Plane | None = None
    tile_side: int | None = None
    cache: PlaneCache = dataclass_field(default_factory=PlaneCache, repr=False)

    @property
    def channels(self) -> list[str]:
        return list(self.planes)

    @property
    def shape(self) -> Shape:
        return self._first_plane.shape

    @property
    def n_pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    def get_tiles(self) -> list[Tile]:
        """Return square tiles, or full-width bands of the same area if the file is stored in strips."""
        side = self.tile_side or (2048 if len(self.planes) <= 64 else 1024)
        _, width = self.shape
        _, chunk_width = self._first_plane.chunk_shape
        use_bands = chunk_width >= width and self.tile_side is None
        return make_tile_grid(self.shape, (max(64, side**2 // width), width) if use_bands else (side, side))

    def has_channel(self, name: str) -> bool:
        """Return whether `name` matches exactly one channel."""
        return len(self._channel_index.find_indices(name)) == 1

    def resolve_channel(self, name: str) -> str:
        """Return this field's spelling of the channel `name`."""
        if len(indices := self._channel_index.find_indices(name)) != 1:
            hint = format_suggestions(name, self.channels) or f" It has {format_list(self.channels)}."
            raise InputError(
                f"Field {self.name} has no channel {name!r}.{hint} Add the image, or omit that channel."
            )
        return self.channels[indices[0]]

    def read_channel(self, channel: str, tile: Tile | None = None, halo: int = 0) -> np.ndarray:
        """Return the finite float32 pixels of `tile` (default: the entire field), extended by `halo`."""
        plane = self.planes[self.resolve_channel(channel)]
        pixels = self._read_window(plane, tile, halo)
        if (
            pixels.dtype.kind == "f"
            and not -_MAX_INTENSITY < float(pixels.min()) <= float(pixels.max()) < _MAX_INTENSITY
        ):
            raise InputError(
                f"{plane.path}: channel {channel} contains NaN or infinite pixels. Replace them, for example "
                "with 0."
            )
        return pixels.astype(np.float32, order="C")

    def read_labels(self, tile: Tile | None = None, halo: int = 0, is_nuclear: bool = False) -> np.ndarray:
        """Return the int64 labels of the cell mask or, if `is_nuclear`, the nuclear mask; 0 is background."""
        if (plane := self.nuclear_mask if is_nuclear else self.mask) is None:
            expected_name = f"{self.name}_{'nuclear' if is_nuclear else 'whole_cell'}.tiff"
            raise InputError(
                f"Field {self.name} is missing the mask {expected_name}. Add it to the --masks directory."
            )
        labels = self._read_window(plane, tile, halo)
        is_integral = labels.dtype.kind != "f" or (labels == np.floor(labels)).all()
        if not (is_integral and labels.min() >= 0 and float(labels.max()) < 2**53):
            raise InputError(
                f"{plane.path} is not a label mask: it contains negative or fractional values. Label each "
                "cell with a positive integer, in a data type that is wide enough."
            )
        return labels.astype(np.int64, order="C")

    def _read_window(self, plane: Plane, tile: Tile | None, halo: int) -> np.ndarray:
        read_window = partial(self.cache.read_window, plane)
        return read_with_halo(read_window, self.shape, tile or Tile.from_shape(self.shape), halo)

    @property
    def _first_plane(self) -> Plane:
        return next(iter(self.planes.values()))

    @cached_property
    def _channel_index(self) -> NameIndex:
        return NameIndex(self.channels)


def resolve_common_channels(
    fields: Sequence[ImageField], requested_channels: Iterable[str] = ()
) -> list[str]:
    """Return `requested_channels` (default: those of any field) as spelled in the first field.

    Raise `InputError` if any field is missing one of them.
    """
    names = list(requested_channels) or dict.fromkeys(name for field in fields for name in field.channels)
    for field in fields:
        for name in names:
            field.resolve_channel(name)
    return list(dict.fromkeys(map(fields[0].resolve_channel, names)))


def iter_fields_with_progress(task: str, fields: Sequence[ImageField]) -> Iterator[ImageField]:
    """Yield `fields`, reporting the progress of `task`."""
    for completed_count, field in enumerate(fields):
        report_progress(task, completed_count, len(fields))
        yield field
    report_progress(task, len(fields), len(fields))
