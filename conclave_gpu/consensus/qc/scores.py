"""The paper's quality scores, accumulated chunk by chunk."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.labeler import CONFIDENCE_UNITS, LabelSums

_VALUE_BITS = 30
_FIELDS_BY_SAMPLE = (
    "type_counts",
    "confidence_units",
    "disputed_counts",
    "novel_counts",
    "value_sums",
    "missing_counts",
)


def compute_mean_confidence(units: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return divide_or_nan(units / CONFIDENCE_UNITS, counts)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_divergence_by_type(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Return each type's term of the Jensen–Shannon divergence between proportions `p` and `q`, in bits."""
    mixture = (p + q) / 2
    p_terms, q_terms = (
        proportions
        * np.log2(np.divide(proportions, mixture, out=np.ones_like(proportions), where=proportions > 0))
        for proportions in (p, q)
    )
    return (p_terms + q_terms) / 2


class SampleSums(NamedTuple):
    """`LabelSums` without tiles, and the ids of the distinct samples that their rows belong to."""

    sample_ids: np.ndarray
    sums: LabelSums


def merge_sample_sums(total: SampleSums | None, addend: SampleSums) -> SampleSums:
    """Return `total + addend`, sorted by sample. `total` is a previous result, and may be modified."""
    parts = [addend] if total is None else [total, addend]
    sample_ids = np.unique(np.concatenate([part.sample_ids for part in parts]))
    if total is not None and len(sample_ids) == len(total.sample_ids):
        sums, parts = total.sums, [addend]
    else:
        arrays = {name: np.zeros(0, np.int64) for name in LabelSums._fields}
        arrays["agreement_counts"] = np.zeros_like(addend.sums.agreement_counts)
        for name in _FIELDS_BY_SAMPLE:
            arrays[name] = np.zeros((len(sample_ids), *getattr(addend.sums, name).shape[1:]), np.int64)
        sums = LabelSums(**arrays)
    for part in parts:
        rows = np.searchsorted(sample_ids, part.sample_ids)
        for name in _FIELDS_BY_SAMPLE:
            getattr(sums, name)[rows] += getattr(part.sums, name)
        sums.agreement_counts[:] += part.sums.agreement_counts
    return SampleSums(sample_ids, sums)


class QualityScores:
    """Counts per sample over the analysed cells. The last type is Unknown."""

    def __init__(self, n_samples: int, n_types: int, n_methods: int) -> None:
        self.type_counts = np.zeros((1 + n_methods, n_samples, n_types), np.int64)
        """Under the consensus, then under each method."""
        self.confidence_units = np.zeros((n_samples, n_types), np.int64)
        self.disputed_counts = np.zeros(n_samples, np.int64)
        self.novel_counts = np.zeros(n_samples, np.int64)
        self.agreement_counts = np.zeros(1 << n_methods, np.int64)
        """Named cells by the bit set of the methods whose label equals the consensus."""

    def add(self, sample_ids: np.ndarray, sums: LabelSums) -> None:
        """Add the sums of a partition whose distinct samples are `sample_ids`."""
        self.type_counts[:, sample_ids] += sums.type_counts.swapaxes(0, 1)
        self.confidence_units[sample_ids] += sums.confidence_units
        self.disputed_counts[sample_ids] += sums.disputed_counts
        self.novel_counts[sample_ids] += sums.novel_counts
        self.agreement_counts += sums.agreement_counts

    @property
    def consensus_counts(self) -> np.ndarray:
        """(samples, types): the cell counts by consensus type."""
        return self.type_counts[0]

    @property
    def analyzed_counts(self) -> np.ndarray:
        return self.consensus_counts.sum(axis=1)

    @property
    def confidence(self) -> np.ndarray:
        return compute_mean_confidence(self.confidence_units.sum(axis=1), self.analyzed_counts)

    @property
    def disagreement(self) -> np.ndarray:
        """The fraction of disputed cells per sample, in [0, 1]."""
        return divide_or_nan(self.disputed_counts, self.analyzed_counts)

    @property
    def labeling_pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(len(self.type_counts)), 2))

    def compute_divergences(self) -> np.ndarray:
        """Return the divergence terms as (pairs, samples, types); NaN for a sample without analysed cells."""
        proportions = divide_or_nan(self.type_counts, self.analyzed_counts[:, None])
        return np.stack(
            [
                compute_divergence_by_type(proportions[first], proportions[second])
                for first, second in self.labeling_pairs
            ]
        )


class MarkerSums:
    """Fixed-point sums of the input's values per sample, consensus type and marker, exact in any order."""

    def __init__(self, sample_count: int, type_count: int, max_magnitudes: np.ndarray) -> None:
        exponents = np.minimum(_VALUE_BITS - np.frexp(max_magnitudes)[1], 100)
        self.scales = np.ldexp(np.float32(1), exponents)
        """Powers of two, so scaling itself is exact."""
        self._sums, self._missing_counts = np.zeros((2, sample_count, type_count, len(exponents)), np.int64)

    def add(self, sample_ids: np.ndarray, sums: LabelSums) -> None:
        self._sums[sample_ids] += sums.value_sums
        self._missing_counts[sample_ids] += sums.missing_counts

    def compute_means(self, type_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of values and their mean, given the cells per sample and type."""
        value_counts = type_counts[:, :, None] - self._missing_counts
        return value_counts, divide_or_nan(self._sums / self.scales, value_counts)
