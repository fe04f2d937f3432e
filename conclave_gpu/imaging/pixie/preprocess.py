"""Pixie's preprocessing (Liu et al. 2023): convert images to per-pixel channel fractions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.pixels import blur_image, get_blur_radius
from conclave_gpu.backends.protocol import MAX_MARKERS, Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import make_natural_sort_key
from conclave_gpu.imaging.fields import ImageField, iter_fields_with_progress, resolve_common_channels
from conclave_gpu.imaging.percentiles import StreamingPercentile
from conclave_gpu.imaging.settings import ChannelRoles, PixelSettings
from conclave_gpu.imaging.tiles import Tile

_MIN_INTENSITY = 1e-30
"""A smaller sum or scale is treated as zero, because its reciprocal could overflow float32."""


class ChannelSource(NamedTuple):
    """An image channel, with the smoothing and nuclear masking that are applied before clustering."""

    channel: str
    smoothing: float = 0
    in_nuclei: bool | None = None
    """True retains only the signal inside nuclei, False only the signal outside."""

    @property
    def name(self) -> str:
        nuclear_suffix = {None: "", True: "_nuc_include", False: "_nuc_exclude"}[self.in_nuclei]
        return self.channel + "_smoothed" * bool(self.smoothing) + nuclear_suffix

    def read_tile(self, field: ImageField, tile: Tile, halo: int = 0) -> np.ndarray:
        """Return `tile` extended by `halo`. Negative values (from background subtraction) become 0."""
        pixels = field.read_channel(self.channel, tile, halo + get_blur_radius(self.smoothing))
        if (
            np.dtype(field.planes[field.resolve_channel(self.channel)].dtype).kind in "if"
            and pixels.min() < 0
        ):
            pixels[pixels < 0] = 0
        if self.smoothing:
            pixels = blur_image(pixels, self.smoothing)
        if self.in_nuclei is not None:
            pixels *= (field.read_labels(tile, halo, is_nuclear=True) > 0) == self.in_nuclei
        return pixels


class BlurredTile(NamedTuple):
    """A tile on the device. `stack * weights` is the channel fractions, or 0 for dropped pixels."""

    stack: Array  # float32 (channels, pixels)
    weights: Array  # float32 (pixels,)


@dataclass(frozen=True)
class PixelPreprocessor:
    """Cohort-wide channel scales, and the per-field threshold that a pixel's channel sum must exceed."""

    sources: list[ChannelSource]
    scales: np.ndarray
    thresholds: dict[str, float]
    sigma: float
    empty_channels: list[str]
    """Channels that were excluded because they have no signal in any field."""

    def transform_tile(self, backend: Backend, field: ImageField, tile: Tile) -> BlurredTile:
        """Scale and blur the channels of `tile`, and compute the weights that normalize each pixel."""
        halo = get_blur_radius(self.sigma)
        stack = backend.blur_channels(
            lambda index: self.sources[index].read_tile(field, tile, halo),
            tile.shape,
            1 / self.scales,
            self.sigma,
        ).reshape(len(self.sources), -1)
        totals = backend.sum_channels(stack)
        is_retained = totals > np.float32(max(self.thresholds[field.name], _MIN_INTENSITY))
        weights = is_retained.astype(np.float32) / backend.xp.maximum(totals, np.float32(_MIN_INTENSITY))
        return BlurredTile(stack, weights)


def average_ignoring_nan(values: Sequence[Sequence[float]]) -> np.ndarray:
    """Return the column means of `values` (fields, columns), ignoring NaN; 0 for an all-NaN column."""
    return np.nansum(values, axis=0) / np.maximum(np.isfinite(values).sum(axis=0), 1)


def select_channel_sources(
    fields: Sequence[ImageField], roles: ChannelRoles, smoothing: float
) -> list[ChannelSource]:
    """Return the lineage channels in natural order, with the smoothing and masking that `roles` specifies."""
    channels = sorted(resolve_common_channels(fields, roles.lineage), key=make_natural_sort_key)
    if not 2 <= len(channels) <= MAX_MARKERS:
        raise InputError(
            f"Pixie requires 2 to {MAX_MARKERS} channels; got {len(channels)}. Correct --channels."
        )
    smoothed, included, excluded = (
        set(map(fields[0].resolve_channel, names))
        for names in (roles.smoothed, roles.nuclear_include, roles.nuclear_exclude)
    )
    if conflicts := included & excluded:
        raise InputError(
            f"{min(conflicts)} is in both nuclear_include and nuclear_exclude. Remove it from one list."
        )
    return [
        ChannelSource(
            name,
            smoothing=smoothing * (name in smoothed),
            in_nuclei=name in included if name in included | excluded else None,
        )
        for name in channels
    ]


def fit_preprocessor(
    backend: Backend, fields: Sequence[ImageField], roles: ChannelRoles, settings: PixelSettings
) -> PixelPreprocessor:
    """Compute the channel scales and thresholds in two passes on the host, where decoding dominates."""
    sources = select_channel_sources(fields, roles, settings.smoothing)
    scales = average_ignoring_nan(
        [
            _compute_channel_percentiles(backend, field, sources, settings)
            for field in iter_fields_with_progress("Scaling channels", fields)
        ]
    )
    has_signal = scales > _MIN_INTENSITY
    empty_channels = [source.name for source, is_used in zip(sources, has_signal, strict=True) if not is_used]
    if empty_channels:
        channel_list = ", ".join(empty_channels)
        if has_signal.sum() < 2:
            raise InputError(f"Pixie requires two channels with signal, but {channel_list} have none.")
        log.warning("Excluding channels that are empty in every field: %s.", channel_list)
    sources = [source for source, is_used in zip(sources, has_signal, strict=True) if is_used]
    scales = scales[has_signal]
    thresholds = [
        _compute_intensity_threshold(backend, field, sources, scales, settings) if settings.dim_percent else 0
        for field in iter_fields_with_progress("Finding dim pixels", fields)
    ]
    if settings.dim_scope == "cohort":
        thresholds = [float(average_ignoring_nan([[threshold] for threshold in thresholds])[0])] * len(fields)
    threshold_by_field = {
        field.name: float(np.nan_to_num(threshold))
        for field, threshold in zip(fields, thresholds, strict=True)
    }
    return PixelPreprocessor(sources, scales, threshold_by_field, settings.blur, empty_channels)


def _compute_channel_percentiles(
    backend: Backend, field: ImageField, sources: list[ChannelSource], settings: PixelSettings
) -> list[float]:
    """Return the `channel_percentile` of the positive pixels of each of `sources` in `field`."""
    accumulators = [
        StreamingPercentile(settings.channel_percentile, field.n_pixels, exclusive_minimum=0) for _ in sources
    ]

    def accumulate_channel(tile: Tile, index: int) -> None:
        accumulators[index].add_values(sources[index].read_tile(field, tile))

    for tile in field.get_tiles():
        backend.threads.map(partial(accumulate_channel, tile), range(len(sources)))
    return [accumulator.get_percentile() for accumulator in accumulators]


def _compute_intensity_threshold(
    backend: Backend,
    field: ImageField,
    sources: list[ChannelSource],
    scales: np.ndarray,
    settings: PixelSettings,
) -> float:
    """Return the `dim_percent` percentile of the channel sums. Blur is linear, so only sums are blurred."""
    sigma = settings.blur if settings.dim_measured == "blurred" else 0
    # The accumulator tracks high percentiles, so it receives negated sums.
    accumulator, threads = (
        StreamingPercentile(100 - settings.dim_percent, field.n_pixels),
        backend.threads,
    )
    batch_size = 2 * threads.count

    def read_scaled_channel(tile: Tile, index: int) -> np.ndarray:
        pixels = sources[index].read_tile(field, tile, get_blur_radius(sigma))
        pixels *= np.float32(1 / scales[index])
        return pixels

    for tile in field.get_tiles():
        totals = np.zeros(tile.add_halo(get_blur_radius(sigma)).shape, np.float32)
        for start in range(0, len(sources), batch_size):
            channel_indices = range(start, min(start + batch_size, len(sources)))
            for pixels in threads.map(partial(read_scaled_channel, tile), channel_indices):
                totals += pixels
        totals = blur_image(totals, sigma)
        accumulator.add_values(-totals)
    return -accumulator.get_percentile()
