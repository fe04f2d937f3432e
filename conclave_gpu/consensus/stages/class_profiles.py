"""Each marker's mean and variance per sample, in cell classes that are assigned from the other markers.

A class that was assigned from a marker has the expected value of that marker by construction, so it is no
evidence about staining. With leave-one-out assignment, a marker that the others do not predict has a large
variance within the class, and a difference in composition is small relative to that variance.
"""

from typing import NamedTuple

import numpy as np

_MIN_CLASS_CELLS = 5
_MIN_DEVIATION = 0.25
"""In standardized units. The negative classes of a sparse marker have almost no variance."""
_MIN_CLASS_FRACTION = 0.02
_MIN_SEPARATION = 1.5
"""Two classes are distinct if a marker's means differ by this many standard deviations."""
_BLOCK_VALUES = 1 << 15


class ClassProfiles(NamedTuple):
    """Statistics (samples, classes, markers) of standardized values; 0 where the count is 0."""

    cell_counts: np.ndarray
    means: np.ndarray
    variances: np.ndarray


class ClassReference(NamedTuple):
    """The profiles (classes, markers) of a typical sample. A class without cells has infinite deviations."""

    means: np.ndarray
    deviations: np.ndarray
    origins: np.ndarray
    """(markers,): the value that a gain leaves unchanged. It is a raw zero, or the background if lower."""
    gain_spreads: np.ndarray
    """(markers,): the robust standard deviation of the fitted samples' signal ratios."""
    shift_spreads: np.ndarray
    """(markers,): the robust standard deviation of the fitted samples' shifts, in units of `noise`."""

    @property
    def background(self) -> np.ndarray:
        """(markers,): the lowest class mean."""
        lowest = np.where(np.isfinite(self.deviations), self.means, np.inf).min(axis=0)
        return np.where(np.isfinite(lowest), lowest, 0)

    @property
    def noise(self) -> np.ndarray:
        """(markers,): the median standard deviation within a class, which is the unit of offsets."""
        return compute_masked_median(self.deviations, np.isfinite(self.deviations), default=1)


def compute_masked_median(
    values: np.ndarray, is_valid: np.ndarray, *, default: float, use_lower: bool = False
) -> np.ndarray:
    """Return the median (axis 0) of the valid `values`, or the lower of two middle values if `use_lower`."""
    counts = np.broadcast_to(is_valid, values.shape).sum(axis=0, keepdims=True)
    sorted_values = np.sort(np.where(is_valid, values, np.inf), axis=0)
    lower = np.take_along_axis(sorted_values, np.maximum(counts - 1, 0) // 2, axis=0)
    upper = lower if use_lower else np.take_along_axis(sorted_values, counts // 2, axis=0)
    return np.where(counts > 0, (lower + upper) / 2, default)[0]


def assign_leave_one_out(features: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return, per cell and marker, the index of the nearest of `centers` in all other markers.

    NaN `features` are ignored.
    """
    labels = np.empty(features.shape, np.int32)
    index_mask = (1 << len(centers).bit_length()) - 1
    block_size = max(1, _BLOCK_VALUES // features.shape[1])
    for start in range(0, len(features), block_size):
        block = np.ascontiguousarray(features[start : start + block_size].T)
        has_missing = np.isnan(block).any()
        min_keys = np.full(block.shape, np.iinfo(np.int32).max, np.int32)
        for index, center in enumerate(centers):
            squares = np.square(block - center[:, None])
            if has_missing:
                np.fmax(squares, 0, out=squares)
            # Non-negative floats have the order of their bit patterns. The lowest bits store `index`.
            keys = np.subtract(squares.sum(axis=0), squares, out=squares).view(np.int32)
            keys &= ~index_mask
            keys |= index
            np.minimum(min_keys, keys, out=min_keys)
        labels[start : start + block_size] = (min_keys & index_mask).T
    return labels


def measure_class_profiles(
    values: np.ndarray, labels: np.ndarray, samples: np.ndarray, *, sample_count: int, class_count: int
) -> ClassProfiles:
    """Return the statistics of `values` by sample and by `labels` (cells, markers), without NaN values."""
    marker_count = values.shape[1]
    shape, size = (sample_count, class_count, marker_count), sample_count * class_count * marker_count
    bins = (samples[:, None].astype(np.int64) * class_count + labels) * marker_count + np.arange(marker_count)
    bins[np.isnan(values)] = size
    flat_values = values.astype(np.float64).ravel()
    counts, sums, squares = (
        np.bincount(bins.ravel(), weights, size + 1)[:size].reshape(shape)
        for weights in (None, flat_values, flat_values**2)
    )
    means = sums / np.maximum(counts, 1)
    return ClassProfiles(counts, means, np.maximum(squares - sums * means, 0) / np.maximum(counts - 1, 1))


def compute_class_reference(profiles: ClassProfiles, zero_values: np.ndarray) -> ClassReference:
    """Return the median of `profiles` over the samples that have enough cells of each class.

    `zero_values` (markers,) is the standardized value of a raw zero.
    """
    has_cells = profiles.cell_counts >= _MIN_CLASS_CELLS
    variances = compute_masked_median(profiles.variances, has_cells, default=np.inf)
    means = compute_masked_median(profiles.means, has_cells, default=0)
    cell_counts = (profiles.cell_counts * has_cells).sum(axis=0)
    reference = ClassReference(
        means=_shrink_means(means, sampling_variances=variances / np.maximum(cell_counts, 1)),
        deviations=np.maximum(np.sqrt(variances), _MIN_DEVIATION),
        origins=zero_values,
        gain_spreads=np.zeros(len(zero_values)),
        shift_spreads=np.zeros(len(zero_values)),
    )
    return reference._replace(origins=np.minimum(zero_values, reference.background))


def _shrink_means(means: np.ndarray, *, sampling_variances: np.ndarray) -> np.ndarray:
    """Shrink each marker's class `means` toward their average, as far as sampling explains their differences.

    New samples do not repeat such differences, which would be mistaken for a low gain.
    """
    precisions = 1 / np.maximum(sampling_variances, 1e-12)
    averages = (precisions * means).sum(axis=0) / np.maximum(precisions.sum(axis=0), 1e-12)
    chi_squares = (precisions * (means - averages) ** 2).sum(axis=0)
    # Twice the expected value, because a median of samples is noisier than their mean.
    max_chi_squares = 2 * (precisions > 0).sum(axis=0)
    return averages + (means - averages) * np.maximum(1 - max_chi_squares / np.maximum(chi_squares, 1e-12), 0)


def count_distinct_classes(profiles: ClassProfiles) -> np.ndarray:
    """Return each sample's number of mutually distinct classes, selected greedily by decreasing size.

    One population can be split among several classes, which then have similar means in the sample.
    """
    counts, means = profiles.cell_counts, profiles.means
    variances = np.where(
        counts >= _MIN_CLASS_CELLS, np.maximum(profiles.variances, _MIN_DEVIATION**2), np.inf
    )
    sizes = np.median(counts, axis=2)
    is_candidate = sizes >= np.maximum(_MIN_CLASS_CELLS, _MIN_CLASS_FRACTION * sizes.sum(axis=1)[:, None])
    class_counts = np.zeros(len(sizes), np.int64)
    while is_candidate.any():
        class_counts += is_candidate.any(axis=1)
        largest = np.arange(len(sizes))[:, None], (sizes * is_candidate).argmax(axis=1)[:, None]
        squared_separations = 2 * (means - means[largest]) ** 2 / (variances + variances[largest])
        is_candidate &= (squared_separations > _MIN_SEPARATION**2).any(axis=2)
    return class_counts


def compute_total_moments(profiles: ClassProfiles) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and standard deviations (samples, markers) over all classes."""
    cell_counts, means, variances = profiles
    fractions = cell_counts / np.maximum(cell_counts.sum(axis=1, keepdims=True), 1)
    total_means = (fractions * means).sum(axis=1)
    return total_means, np.sqrt((fractions * (variances + (means - total_means[:, None]) ** 2)).sum(axis=1))
