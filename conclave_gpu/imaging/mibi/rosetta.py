"""Rosetta compensation: subtract from each channel the spillover from the other channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conclave_gpu.backends.cpu.pixels import blur_image, get_blur_radius
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.tiles import Tile

FLAT_FIELD_SIGMA = 100
_BATCH_PIXELS = 1 << 18


@dataclass(frozen=True)
class Rosetta:
    """The parameters of Rosetta compensation."""

    channels: Sequence[str]
    matrix: np.ndarray  # (sources, targets)
    sigma: float = 1
    flat_field_channels: Sequence[str] = ()
    """Channels that are first divided by their low-frequency variation across the field."""
    divisor: float = 1

    def compensate_tiles(self, backend: Backend, field: ImageField) -> Iterator[tuple[Tile, np.ndarray]]:
        """Yield each tile of `field` and its compensated float32 (channels, rows, columns) host array."""
        xp, n_channels = backend.xp, len(self.channels)
        means = {channel: _compute_channel_mean(field, channel) for channel in self.flat_field_channels}
        spillover = backend.asarray(self.matrix.T, np.float32)
        for tile in field.get_tiles():
            stack = backend.blur_channels(
                partial(self._read_channel, field, tile), tile.shape, np.ones(n_channels), self.sigma
            )
            for channel, mean in means.items():
                if mean:
                    read_input = partial(self._read_flat_field_input, field, tile, channel)
                    factors = np.array([1 / mean])
                    gain = backend.blur_channels(read_input, tile.shape, factors, FLAT_FIELD_SIGMA)[0]
                    stack[self.channels.index(channel)] /= xp.where(gain > 0, gain, np.float32(np.inf))
            pixels = stack.reshape(n_channels, -1)
            for start in range(0, pixels.shape[1], _BATCH_PIXELS):
                batch = pixels[:, start : start + _BATCH_PIXELS]
                batch[...] = xp.maximum(batch - spillover @ batch, 0) / np.float32(self.divisor)
            yield tile, backend.to_host(stack)

    def _read_channel(self, field: ImageField, tile: Tile, channel_index: int) -> np.ndarray:
        return field.read_channel(self.channels[channel_index], tile, get_blur_radius(self.sigma))

    def _read_flat_field_input(self, field: ImageField, tile: Tile, channel: str, _: int) -> np.ndarray:
        """Return `channel` blurred by `sigma`, with the halo that the flat-field blur requires."""
        halo = get_blur_radius(self.sigma) + get_blur_radius(FLAT_FIELD_SIGMA)
        return blur_image(field.read_channel(channel, tile, halo), self.sigma)


def _compute_channel_mean(field: ImageField, channel: str) -> float:
    """Return the mean of the unblurred `channel`, which a blur with reflected edges preserves."""
    total = sum(float(field.read_channel(channel, tile).sum(dtype=np.float64)) for tile in field.get_tiles())
    return total / field.n_pixels
