"""Three intensity metrics per channel, and their variation between slides and tissue array positions."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.percentiles import StreamingPercentile

METRIC_TITLES = {
    "nonzero_mean": "Non-zero mean intensity",
    "total_intensity": "Total intensity",
    "percentile_99_9": "99.9% intensity value",
}
DEFAULT_IGNORED_CHANNELS = ("Au", "Fe", "Na", "Ta", "Noodle")
_CORE_POSITION_PATTERN = re.compile(r"(.*?)[_ -]*R(\d{1,3})C(\d{1,3})(?!\d)", re.IGNORECASE)


class CorePosition(NamedTuple):
    """The position of a field in a tissue microarray."""

    array_name: str
    row: int
    column: int


def measure_channel(field: ImageField, channel: str) -> tuple[float, float, float]:
    """Return the metrics of `channel` in the order of `METRIC_TITLES`. The mean of an empty channel is 0."""
    total, nonzero_count, accumulator = 0.0, 0, StreamingPercentile(99.9, field.n_pixels)
    for tile in field.get_tiles():
        pixels = field.read_channel(channel, tile)
        total += float(pixels.sum(dtype=np.float64))
        nonzero_count += int(np.count_nonzero(pixels != 0))
        accumulator.add_values(pixels)
    return total / max(nonzero_count, 1), total, accumulator.get_percentile()


def parse_core_position(field_name: str) -> CorePosition | None:
    """Parse a `field_name` such as TMA2_R3C5; return None if it contains no position."""
    if not (match := _CORE_POSITION_PATTERN.match(field_name)):
        return None
    array_name, row, column = match.groups()
    return CorePosition(array_name, int(row), int(column))


def compute_slide_effects(values: np.ndarray, tissues: Sequence[str]) -> np.ndarray:
    """Return log2 of the control `values` (fields, channels) divided by their tissue's mean; NaN for 0."""
    ratios = np.full(values.shape, np.nan)
    for tissue in set(tissues):
        is_tissue = np.array(tissues) == tissue
        means = values[is_tissue].mean(axis=0)
        ratios[is_tissue] = values[is_tissue] / np.where(means > 0, means, np.nan)
    return np.log2(np.where(ratios > 0, ratios, np.nan))


def compute_position_effects(
    values: np.ndarray, cores: Sequence[CorePosition]
) -> Mapping[CorePosition, float]:
    """Return each core's z-score within its array, averaged over non-constant channels; NaN if none vary."""
    scores: dict[CorePosition, list[float]] = {}
    for array_name in dict.fromkeys(core.array_name for core in cores):
        indices = [index for index, core in enumerate(cores) if core.array_name == array_name]
        varying_values = values[indices][:, np.ptp(values[indices], axis=0) > 0]
        z_scores = (varying_values - varying_values.mean(axis=0)) / varying_values.std(axis=0)
        for index, row in zip(indices, z_scores, strict=True):
            scores.setdefault(cores[index], []).append(row.mean() if len(row) else np.nan)
    return {core: float(np.mean(core_scores)) for core, core_scores in scores.items()}
