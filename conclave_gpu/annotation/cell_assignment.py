"""Assigning single cells to the types of a signature table.

The rules give each cell a first type. Each marker's negative and positive level are then refitted to the
types that the table declares negative and positive, and a linear discriminant on all markers moves the
boundaries between types to where the cells separate. The rules count in every iteration, so a type cannot
drift away from its signature.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.annotation.marker_aliases import make_marker_key
from conclave_gpu.annotation.marker_levels import MarkerLevels, compute_marker_levels
from conclave_gpu.annotation.matching import restrict_signatures
from conclave_gpu.annotation.signatures import MarkerRule, Signatures
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.arithmetic import ceil_div

_MAX_FITTED_CELLS = 30_000
_MAX_COVARIANCE_CELLS = 5_000
_NEIGHBOR_COUNT = 15
_RULE_ITERATIONS, _DISCRIMINANT_ITERATIONS = 4, 6
_LEVEL_STD = 0.25
_DEGREES_OF_FREEDOM = 12
"""Of the Student's t distribution around a rule's level. Heavy tails limit the cost of one wrong marker."""
_POSITIVE_LOG_ODDS, _NEGATIVE_LOG_ODDS = 1.3, 0.3
"""The evidence from a satisfied rule: -log of the chance that it holds anyway, about 1/4 and 3/4."""
_HALF_WEIGHT_CELL_COUNT = 20
"""Types count equally toward a marker's levels, except that a type of this size counts half."""
_MIN_LEVEL_GAP = 0.3
_COVARIANCE_RIDGE = 0.005
_MIN_POSITIVE_LEVEL = 0.35
_VIOLATION_DISTANCE = 0.8
_MIN_LOG_ODDS = -3
_ABSENT_LEVEL = 0.1


class CellTypes(NamedTuple):
    """A type for each cell."""

    names: list[str]
    codes: np.ndarray
    """int32 (cells,): indices into `names`, or `len(names)` for a cell of no listed type."""


class _RuleTable(NamedTuple):
    """The distinct rules of all types. Arrays have the shape (rules,) unless stated otherwise."""

    is_member: np.ndarray  # bool (types, rules)
    is_positive: np.ndarray
    is_negative: np.ndarray  # a rule with an intermediate level is neither positive nor negative
    targets: np.ndarray
    groups: np.ndarray  # rules on the same markers are in one group, and share their levels
    is_bimodal: np.ndarray
    cell_levels: np.ndarray  # (cells, rules)
    neighborhood_levels: np.ndarray  # (cells, rules)


def assign_cell_types(
    backend: Backend,
    signatures: Signatures,
    standardized: np.ndarray,
    features: Array,
    markers: Sequence[str],
) -> CellTypes:
    """Return the types of the `standardized` cells, whose neighbors are searched in `features`.

    The result's `names` omit the types that `markers` cannot identify.
    """
    stride = ceil_div(len(standardized), _MAX_FITTED_CELLS)
    fitted_features = backend.xp.ascontiguousarray(features[::stride])
    neighbor_count = min(_NEIGHBOR_COUNT, ceil_div(len(fitted_features), 50))
    neighbor_indices, _ = backend.find_neighbors(fitted_features, fitted_features, neighbor_count)
    levels = compute_marker_levels(standardized[::stride], backend.to_host(neighbor_indices))
    names, codes = assign_from_levels(signatures, levels, markers)
    if stride > 1:
        codes = codes[backend.to_host(backend.find_neighbors(features, fitted_features, 1)[0])[:, 0]]
    return CellTypes(names, codes)


def assign_from_levels(signatures: Signatures, levels: MarkerLevels, markers: Sequence[str]) -> CellTypes:
    """Return the types of the cells with the marker `levels`."""
    columns_by_key = _find_usable_columns(signatures, levels, markers)
    signatures = restrict_signatures(signatures, set(columns_by_key))
    type_counts = Counter(signatures.values())
    signatures = {name: rules for name, rules in signatures.items() if type_counts[rules] == 1}
    if not signatures:
        return CellTypes([], np.zeros(len(levels.cell_levels), np.int32))
    rules = _build_rule_table(signatures, levels, columns_by_key)
    coordinates = levels.cell_levels[:, levels.is_informative]
    negative, positive = np.zeros_like(rules.targets), np.ones_like(rules.targets)
    codes = np.zeros(len(coordinates), np.intp)
    for iteration in range(_RULE_ITERATIONS + _DISCRIMINANT_ITERATIONS):
        log_odds = _score_rules(rules, (rules.cell_levels - negative) / (positive - negative))
        scores = log_odds
        if iteration >= _RULE_ITERATIONS:
            scores = log_odds + _score_discriminant(coordinates, codes, len(signatures))
        best = scores.argmax(axis=1)
        is_rejected = _find_violations(
            rules, (rules.neighborhood_levels - negative) / (positive - negative), best
        )
        is_rejected |= log_odds[np.arange(len(best)), best] < _MIN_LOG_ODDS
        codes = np.where(is_rejected, len(signatures), best)
        negative, positive = _fit_levels(rules, codes)
    return CellTypes(list(signatures), codes.astype(np.int32))


def _find_usable_columns(
    signatures: Signatures, levels: MarkerLevels, markers: Sequence[str]
) -> dict[str, list[int]]:
    """Return, by marker key, the columns that have both negative and positive cells."""
    signs = Counter(
        (key, rule.is_positive) for rules in signatures.values() for rule in rules for key in rule.marker_keys
    )
    columns_by_key: dict[str, list[int]] = {}
    for column, key in enumerate(map(make_marker_key, markers)):
        # All cells have a marker such as CD45 in blood if neither the table nor the values suggest otherwise.
        is_shared = not signs[key, False] and 2 * signs[key, True] > len(signatures)
        if levels.is_informative[column] and (levels.has_negative_peak[column] or not is_shared):
            columns_by_key.setdefault(key, []).append(column)
    return columns_by_key


def _build_rule_table(
    signatures: Signatures, levels: MarkerLevels, columns_by_key: dict[str, list[int]]
) -> _RuleTable:
    rules = sorted(
        frozenset().union(*signatures.values()),
        key=lambda rule: (sorted(rule.marker_keys), rule.target_level),
    )

    def get_columns(rule: MarkerRule) -> list[int]:
        return [column for key in rule.marker_keys for column in columns_by_key[key]]

    def reduce_levels(marker_levels: np.ndarray) -> np.ndarray:
        """Return, per rule, the level of the marker that satisfies it best."""
        columns = []
        for rule in rules:
            values = marker_levels[:, get_columns(rule)]
            columns.append(values.max(axis=1) if rule.is_positive else values.min(axis=1))
        return np.column_stack(columns)

    targets, key_sets = (
        np.array([rule.target_level for rule in rules], np.float32),
        [rule.marker_keys for rule in rules],
    )
    return _RuleTable(
        is_member=np.array([[rule in type_rules for rule in rules] for type_rules in signatures.values()]),
        is_positive=targets == 1,
        is_negative=targets == 0,
        targets=targets,
        groups=np.array([key_sets.index(keys) for keys in key_sets]),
        is_bimodal=np.array([levels.is_bimodal[get_columns(rule)].all() for rule in rules]),
        cell_levels=reduce_levels(levels.cell_levels),
        neighborhood_levels=reduce_levels(levels.neighborhood_levels),
    )


def _compute_deviations(rules: _RuleTable, levels: np.ndarray) -> np.ndarray:
    """Return the distances of `levels` from the rules' targets. No cell is too positive or too negative."""
    lower, upper = np.where(rules.is_negative, 0, -np.inf), np.where(rules.is_positive, 0, np.inf)
    return np.abs(np.clip(levels - rules.targets, lower, upper, dtype=np.float32))


def _score_rules(rules: _RuleTable, levels: np.ndarray) -> np.ndarray:
    """Return the (cells, types) log odds against a type without rules, from `levels` (cells, rules)."""
    squared_errors = np.square(_compute_deviations(rules, levels) / _LEVEL_STD)
    rewards = np.where(rules.is_negative, _NEGATIVE_LOG_ODDS, _POSITIVE_LOG_ODDS).astype(np.float32)
    log_odds = rewards - _DEGREES_OF_FREEDOM / 2 * np.log1p(squared_errors / _DEGREES_OF_FREEDOM)
    # Unlike BLAS, einsum has the same summation order at any thread count.
    return np.einsum("cr,tr->ct", log_odds, rules.is_member.astype(np.float32))


def _find_violations(rules: _RuleTable, levels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return whether each cell's neighborhood, with `levels`, contradicts the type in `codes`.

    A bimodal marker on the wrong side does, and so do positive markers that are absent or dim on average.
    A negative marker that is not bimodal does not, since it may spill over from adjacent cells.
    """
    is_member = rules.is_member[codes]
    is_opposite = is_member & rules.is_bimodal & (_compute_deviations(rules, levels) > _VIOLATION_DISTANCE)
    is_opposite |= is_member & rules.is_positive & (levels < _ABSENT_LEVEL)
    margins = (np.clip(levels, 0, 1) - _MIN_POSITIVE_LEVEL) * (is_member & rules.is_positive)
    return is_opposite.any(axis=1) | (margins.sum(axis=1) < 0)


def _compute_type_means(
    values: np.ndarray, codes: np.ndarray, type_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (types, columns) means of `values`, and the cell counts, without the unassigned cells."""
    counts = np.bincount(codes, minlength=type_count)[:type_count]
    sums = np.column_stack([np.bincount(codes, column, type_count)[:type_count] for column in values.T])
    return sums / np.maximum(counts, 1)[:, None], counts


def _fit_levels(rules: _RuleTable, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each rule's negative and positive level: the mean of the types with that sign in the table."""
    means, counts = _compute_type_means(rules.cell_levels, codes, len(rules.is_member))
    weights = rules.is_member * (counts / (counts + _HALF_WEIGHT_CELL_COUNT))[:, None]

    def average_levels(has_sign: np.ndarray, initial_level: float) -> np.ndarray:
        sums = np.bincount(rules.groups, (weights * means).sum(axis=0) * has_sign)
        total_weights = np.bincount(rules.groups, weights.sum(axis=0) * has_sign)
        # The initial level counts as half a type.
        return ((sums + 0.5 * initial_level) / (total_weights + 0.5))[rules.groups].astype(np.float32)

    negative = average_levels(rules.is_negative, 0)
    return negative, np.maximum(average_levels(rules.is_positive, 1), negative + _MIN_LEVEL_GAP)


def _score_discriminant(coordinates: np.ndarray, codes: np.ndarray, type_count: int) -> np.ndarray:
    """Return the (cells, types) log posteriors, up to a constant, of Gaussians with a shared covariance."""
    means, counts = _compute_type_means(coordinates, codes, type_count)
    rows = np.flatnonzero(codes < type_count)[:: ceil_div(len(codes), _MAX_COVARIANCE_CELLS)]
    residuals = coordinates[rows] - means[codes[rows]]
    covariance = np.einsum("cm,cn->mn", residuals, residuals) / max(len(rows), 1)
    weights = np.linalg.solve(covariance + _COVARIANCE_RIDGE * np.eye(len(covariance)), means.T).T
    biases = np.where(counts > 0, np.log(np.maximum(counts, 1)) - (weights * means).sum(axis=1) / 2, -1e9)
    return np.einsum("cm,tm->ct", coordinates, weights.astype(np.float32)) + biases.astype(np.float32)
