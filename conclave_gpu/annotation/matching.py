"""Matching clusters to cell types, using signatures or labelled cells."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.annotation.marker_aliases import make_marker_key
from conclave_gpu.annotation.positivity import ClusterProfiles, compute_positivity
from conclave_gpu.annotation.signatures import MarkerRule, Signatures

_SCORE_THRESHOLD = 0.5
"""A match with a lower score does not name a cluster."""
_MIN_REPORTED_SCORE = 0.05
_TIE_LOG_ODDS = 0.25
"""Types whose natural-log odds differ by less than this are tied."""
_POSITIVE_PRIOR = 0.25
"""The probability that a marker is positive in a type whose signature has no rule for it."""
_VIOLATION_PROBABILITY = 0.03
"""The probability that a cluster violates a particular rule of its true type."""


class ClusterMatch(NamedTuple):
    """A cluster's two best types. `name` is `best_match`, or "" if that has a low score or is tied."""

    name: str
    best_match: str
    score: float
    runner_up: str
    runner_up_score: float


NO_MATCH = ClusterMatch("", "", 0.0, "", 0.0)


def compute_positive_probabilities(method_profiles: Sequence[ClusterProfiles]) -> np.ndarray:
    """Return the (clusters of all methods, markers) probabilities that a marker is positive.

    The probability is 0.5 midway between the marker's median negative and median positive cluster.
    It is NaN for a marker without a positive cluster.
    """
    medians = np.concatenate([profiles.medians for profiles in method_profiles])
    sizes = np.concatenate([profiles.sizes for profiles in method_profiles])
    pooled = ClusterProfiles(
        medians, sizes, np.mean([profiles.noise_std for profiles in method_profiles], axis=0)
    )
    probabilities = np.full(medians.shape, np.nan)
    for marker_index, is_positive in enumerate(compute_positivity(pooled).T > 0):
        if is_positive.any():
            intensities = medians[:, marker_index] / pooled.noise_std[marker_index]
            intensities -= np.median(intensities[~is_positive])
            threshold = np.median(intensities[is_positive]) / 2
            probabilities[:, marker_index] = (1 + np.tanh(2 * (intensities / threshold - 1))) / 2
    return probabilities


def restrict_signatures(signatures: Signatures, measured_keys: set[str]) -> Signatures:
    """Restrict `signatures` to the markers in `measured_keys`, omitting types that become ambiguous.

    Without FoxP3, a regulatory T cell equals a CD4 T cell and is omitted. Without CD45, a B cell remains.
    A subtype whose rules become those of its parent is omitted, so that the parent gets the cells.
    """
    positive_rules = {
        name: {rule for rule in rules if rule.is_positive} for name, rules in signatures.items()
    }
    restricted = {}
    for name, rules in signatures.items():
        remaining_rules = {rule for rule in positive_rules[name] if rule.marker_keys & measured_keys}
        has_dropped_rules = remaining_rules != positive_rules[name]
        if has_dropped_rules and (
            not remaining_rules
            or any(
                remaining_rules <= other_rules and not positive_rules[name] <= other_rules
                for other_rules in positive_rules.values()
            )
        ):
            continue
        if measured_rules := {
            rule._replace(marker_keys=rule.marker_keys & measured_keys)
            for rule in rules
            if rule.marker_keys & measured_keys
        }:
            restricted[name] = frozenset(measured_rules)
    return {
        name: rules
        for name, rules in restricted.items()
        if not any(
            rules == restricted[other] and signatures[other] < signatures[name] for other in restricted
        )
    }


def match_signatures(
    signatures: Signatures, profiles_by_method: Mapping[str, ClusterProfiles], markers: Sequence[str]
) -> tuple[dict[str, list[ClusterMatch]], list[str]]:
    """Return each cluster's match by method, and the types in `signatures` that `markers` cannot identify."""
    method_profiles = list(profiles_by_method.values())
    probabilities: dict[str, np.ndarray] = {}
    for marker, column in zip(markers, compute_positive_probabilities(method_profiles).T, strict=True):
        if not np.isnan(column[0]):
            key = make_marker_key(marker)
            probabilities[key] = np.maximum(column, probabilities.get(key, 0))
    restricted = restrict_signatures(signatures, set(probabilities))
    offsets = np.cumsum([0, *(len(profiles.sizes) for profiles in method_profiles)])
    matches = [NO_MATCH] * offsets[-1]
    if restricted:
        type_results = [_score_rules(rules, probabilities) for rules in restricted.values()]
        scores, log_odds = np.array(type_results).transpose(1, 2, 0)
        matches = [
            _select_match(restricted, cluster_scores, cluster_log_odds)
            for cluster_scores, cluster_log_odds in zip(scores, log_odds, strict=True)
        ]
    matches_by_method = {
        method: matches[offsets[i] : offsets[i + 1]] for i, method in enumerate(profiles_by_method)
    }
    return matches_by_method, [name for name in signatures if name not in restricted]


def _score_rules(
    rules: frozenset[MarkerRule], probabilities: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's score for `rules`, and its log odds against a type without rules.

    The odds favour the type that explains the most positive markers, so "CD4 T cell" ranks above "T cell".
    """
    sorted_rules = sorted(rules, key=lambda rule: (rule.target_level, sorted(rule.marker_keys)))
    rule_scores = np.array(
        [
            np.max([_score_probability(probabilities[key], rule) for key in rule.marker_keys], axis=0)
            for rule in sorted_rules
        ]
    )
    is_positive = np.array([rule.is_positive for rule in sorted_rules])
    priors = np.where(is_positive, _POSITIVE_PRIOR, 1 - _POSITIVE_PRIOR)[:, None]
    log_ratios = np.log(
        rule_scores * (1 - _VIOLATION_PROBABILITY) / priors
        + (1 - rule_scores) * _VIOLATION_PROBABILITY / (1 - priors)
    )
    # Many satisfied negative rules must not outweigh a positive marker.
    log_odds = log_ratios[is_positive].sum(axis=0) + np.minimum(log_ratios[~is_positive], 0).sum(axis=0)
    # Signal spills over from adjacent cells, so a violated negative rule costs less than a positive one.
    positive_score = rule_scores[is_positive].min(axis=0, initial=1)
    negative_score = rule_scores[~is_positive].mean(axis=0) if not is_positive.all() else 1
    return positive_score * negative_score, log_odds


def _score_probability(probabilities: np.ndarray, rule: MarkerRule) -> np.ndarray:
    """Return how well a marker that is positive with `probabilities` satisfies `rule`, from 0 to 1."""
    if rule.intermediate_level is not None:
        return 1 - np.abs(probabilities - rule.intermediate_level)
    return probabilities if rule.is_positive else 1 - probabilities


def _select_match(signatures: Signatures, scores: np.ndarray, log_odds: np.ndarray) -> ClusterMatch:
    """Return a cluster's match from its `scores` and `log_odds` for each type in `signatures`."""
    names, rules = list(signatures), list(signatures.values())
    is_candidate = (scores >= _SCORE_THRESHOLD) & (log_odds > -_TIE_LOG_ODDS)
    ranking = np.lexsort((-np.where(is_candidate, log_odds, scores), ~is_candidate)).tolist()
    tied = [i for i in ranking if is_candidate[i] and log_odds[i] > log_odds[ranking[0]] - _TIE_LOG_ODDS]
    # A tie between a type and its subtypes is not ambiguous: the most specific with a similar score wins.
    lineage = sorted(tied, key=lambda i: len(rules[i]))
    is_unambiguous = bool(lineage) and all(
        rules[parent] < rules[child] for parent, child in pairwise(lineage)
    )
    best = [i for i in lineage if scores[i] >= 0.9 * scores[lineage[0]]][-1] if is_unambiguous else ranking[0]
    runner_up = next(
        ((names[i], float(scores[i])) for i in ranking if i != best and scores[i] >= _MIN_REPORTED_SCORE),
        ("", 0.0),
    )
    if scores[best] < _MIN_REPORTED_SCORE:
        return NO_MATCH
    return ClusterMatch(names[best] if is_unambiguous else "", names[best], float(scores[best]), *runner_up)


def match_majority_types(cluster_ids: np.ndarray, codes: np.ndarray, types: list[str]) -> list[ClusterMatch]:
    """Match each cluster to its most frequent type, scored by that type's fraction of all its cells.

    `codes` has one index into `types` per cell, or `len(types)` for a cell without a type.
    """
    counts = compute_contingency_table(cluster_ids, codes, (cluster_ids.max() + 1, len(types) + 1))
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    matches = []
    for scores in fractions[:, :-1]:
        ranking = [
            (types[code], float(scores[code]))
            for code in np.argsort(-scores, kind="stable")
            if scores[code] >= _MIN_REPORTED_SCORE
        ]
        (best_match, score), runner_up, *_ = [*ranking, ("", 0.0), ("", 0.0)]
        matches.append(
            ClusterMatch(best_match if score > _SCORE_THRESHOLD else "", best_match, score, *runner_up)
        )
    return matches


def match_labels(
    cluster_ids: np.ndarray, cluster_sizes: np.ndarray, labels: np.ndarray, types: list[str]
) -> list[ClusterMatch]:
    """Match each cluster to the majority label of its labelled cells, scored by that label's fraction.

    `cluster_ids` and `labels` have one entry per labelled cell. To ignore isolated labels, a cluster is
    named only if the label's density in it is at least a tenth of the label's mean density.
    """
    counts = compute_contingency_table(cluster_ids, labels, (len(cluster_sizes), len(types) + 1))
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    densities = counts / cluster_sizes[:, None]
    mean_densities = (densities * counts).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    matches = []
    for cluster_id, (best, second) in enumerate(np.argsort(-counts, axis=1, kind="stable")[:, :2]):
        scores = fractions[cluster_id]
        is_unambiguous = (
            scores[best] > _SCORE_THRESHOLD and densities[cluster_id, best] >= 0.1 * mean_densities[best]
        )
        best_match, runner_up = (types[label] if scores[label] else "" for label in (best, second))
        name = best_match if is_unambiguous else ""
        matches.append(ClusterMatch(name, best_match, scores[best], runner_up, scores[second]))
    return matches
