"""Flagging outlying samples and regions, with the reasons.

A score is flagged only if its difference from the cohort's is large in absolute terms, relative to the
cohort's dispersion and to its own standard error. "Mean plus one deviation" flags a sixth of any cohort.
"""

from itertools import compress
from typing import NamedTuple

import numpy as np

from conclave_gpu.consensus.qc.scores import QualityScores, divide_or_nan
from conclave_gpu.consensus.qc.tiles import TileStatistics
from conclave_gpu.consensus.stages.findings import StainingFindings

MIN_SAMPLE_CELLS = 50
_MIN_REGION_CELLS = 15
_MIN_FLAGGED_MISSING_FRACTION = 0.05
_MAX_NOVEL_FRACTION = 0.1
_MAX_UNNAMED_FRACTION = 0.5
_MAX_DEVIATIONS = 4
_MAD_TO_STD = 1.4826
_MIN_VARIANCE = 0.01


class _SampleCheck(NamedTuple):
    is_flagged: np.ndarray
    reason_format: str
    values: np.ndarray


def find_high_outliers(means: np.ndarray, cell_counts: np.ndarray, *, min_difference: float) -> np.ndarray:
    """Return a mask of the `means` (in [0, 1]) that are far above their median.

    The difference must exceed `min_difference`, 4 scaled MADs and 4 binomial standard errors.
    """
    if not (has_cells := cell_counts > 0).any():
        return has_cells
    median = np.median(means[has_cells])
    scaled_mad = _MAD_TO_STD * np.median(np.abs(means[has_cells] - median)) if has_cells.sum() > 2 else 0
    standard_error = np.sqrt(max(median * (1 - median), _MIN_VARIANCE) / np.maximum(cell_counts, 1))
    threshold = np.maximum(min_difference, _MAX_DEVIATIONS * np.maximum(scaled_mad, standard_error))
    return has_cells & (means - median > threshold)


def find_low_confidence_regions(regions: TileStatistics) -> TileStatistics:
    """Return the `regions` that have enough cells and an outlying mean confidence."""
    eligible_counts = np.where(regions.cell_counts >= _MIN_REGION_CELLS, regions.cell_counts, 0)
    return regions.take(find_high_outliers(1 - regions.confidence, eligible_counts, min_difference=0.15))


def describe_staining_flags(
    findings: StainingFindings | None, is_failed: np.ndarray, markers: list[str]
) -> list[list[str]]:
    """Return each sample's reasons that concern its staining. `is_failed` is (samples, markers)."""
    findings = findings or StainingFindings.create_empty(*is_failed.shape)
    reasons: list[list[str]] = [[] for _ in is_failed]
    for is_selected, description in (
        (is_failed & ~findings.has_no_signal, "zero throughout, and taken as missing"),
        (is_failed & findings.has_no_signal, "background throughout, and taken as missing"),
        (~is_failed & findings.has_no_signal, "almost no signal in cells that are usually positive"),
    ):
        for sample_id in np.flatnonzero(is_selected.any(axis=1)):
            is_marker_selected = is_selected[sample_id]
            names = (
                "every marker"
                if is_marker_selected.all()
                else ", ".join(compress(markers, is_marker_selected))
            )
            reasons[sample_id].append(f"{description}: {names}")
    for sample_id in np.flatnonzero(findings.scale_factors != 1):
        factor = findings.scale_factors[sample_id]
        reasons[sample_id].append(f"every marker has {factor:.3g} times the usual intensity")
    for sample_id, marker_index in np.argwhere(findings.large_shifts):
        shift = findings.large_shifts[sample_id, marker_index]
        reasons[sample_id].append(f"{markers[marker_index]} is shifted by {shift:+.1f} SD")
    for sample_id, marker_index in np.argwhere(findings.large_gains != 1):
        gain = findings.large_gains[sample_id, marker_index]
        reasons[sample_id].append(f"{markers[marker_index]} has {gain:.2g} times the usual signal")
    return reasons


def describe_sample_flags(
    scores: QualityScores,
    *,
    divergences: np.ndarray,
    missing_counts: np.ndarray,
    is_failed: np.ndarray,
    findings: StainingFindings | None,
    markers: list[str],
    flagged_region_counts: np.ndarray,
) -> list[str]:
    """Return the reasons for flagging each sample, or "" if there are none.

    `missing_counts` and `is_failed` are (samples, markers); the other arrays have one value per sample.
    """
    cell_counts = scores.analyzed_counts
    eligible_counts = np.where(cell_counts >= MIN_SAMPLE_CELLS, cell_counts, 0)
    novel_fractions = divide_or_nan(scores.novel_counts, cell_counts)
    missing_fractions = divide_or_nan(missing_counts, cell_counts[:, None])
    unknown_counts = scores.consensus_counts[:, -1]
    unnamed_fractions = divide_or_nan(unknown_counts, cell_counts) - novel_fractions
    checks = [
        _SampleCheck(
            (cell_counts < MIN_SAMPLE_CELLS) & ~is_failed.all(axis=1), "only {:.0f} cells", cell_counts
        ),
        _SampleCheck(
            novel_fractions > _MAX_NOVEL_FRACTION, "{:.0%} of cells are unlike the template", novel_fractions
        ),
        _SampleCheck(
            unnamed_fractions > _MAX_UNNAMED_FRACTION,
            "{:.0%} of cells belong to clusters without a name",
            unnamed_fractions,
        ),
        _SampleCheck(
            find_high_outliers(1 - scores.confidence, eligible_counts, min_difference=0.1),
            "low confidence ({:.2f})",
            scores.confidence,
        ),
        _SampleCheck(
            find_high_outliers(scores.disagreement, eligible_counts, min_difference=0.05),
            "methods disagree on {:.0%} of cells",
            scores.disagreement,
        ),
        _SampleCheck(
            find_high_outliers(divergences, eligible_counts, min_difference=0.05),
            "methods give different proportions (JSD {:.2f})",
            divergences,
        ),
        _SampleCheck(flagged_region_counts > 0, "regions of low confidence: {}", flagged_region_counts),
    ]
    reasons: list[list[str]] = [[] for _ in cell_counts]
    for sample_id, marker_index in np.argwhere(missing_fractions >= _MIN_FLAGGED_MISSING_FRACTION):
        fraction = missing_fractions[sample_id, marker_index]
        reasons[sample_id].append(f"{markers[marker_index]} is missing in {fraction:.0%} of cells")
    for sample_reasons, staining_reasons in zip(
        reasons, describe_staining_flags(findings, is_failed, markers), strict=True
    ):
        sample_reasons += staining_reasons
    for check in checks:
        for sample_id in np.flatnonzero(check.is_flagged):
            reasons[sample_id].append(check.reason_format.format(check.values[sample_id]))
    return ["; ".join(sample_reasons) for sample_reasons in reasons]
