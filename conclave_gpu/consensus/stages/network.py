"""The default classifier: a small network, trained on the host, whose cost per cell is fixed."""

from typing import Annotated, NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import allocate_even_quotas, group_indices_by_label
from conclave_gpu.algorithms.stratified_sampling import sample_from_groups
from conclave_gpu.backends.labeler import MAX_HIDDEN_UNITS, Network
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.stages.prototypes import fit_prototypes
from conclave_gpu.consensus.stages.template import DISTANCE_WEIGHT, compute_type_statistics
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.core.settings import Bounds

NETWORK = "network"
"""This classifier's name in the settings."""
_MAX_TRAINING_CELLS = 100_000
_MIN_EPOCH_CELLS, _MAX_EPOCH_CELLS = 5_000, 20_000
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.2
_TEMPERATURE = 1.5
"""Divides the logits. Cluster boundaries are sharper than true ones, so raw probabilities are too high."""
_MAX_RELATIVE_DISPERSION, _MAX_DIFFUSE_PENALTY = 1.5, 3
_MASKED_LOGIT = np.float32(-1e30)


class TrainingSet(NamedTuple):
    """Host arrays. Labels are indices into `type_codes`."""

    features: np.ndarray  # float32 (cells, markers)
    labels: np.ndarray  # int32 (cells, 1 + methods): the consensus, then each method's label
    type_codes: np.ndarray  # int32 (outputs,): indices in the vocabulary
    min_squared_radius: float  # of a prototype


def select_training_set(
    backend: Backend,
    features: Array,
    labels: np.ndarray,
    *,
    type_order: np.ndarray,
    min_squared_radius: float,
    seed: int,
) -> TrainingSet:
    """Copy a bounded subsample to the host, reducing the largest types. `labels` index `type_order`."""
    groups = group_indices_by_label(labels[:, 0], len(type_order))
    quotas = allocate_even_quotas(np.array([len(group) for group in groups]), _MAX_TRAINING_CELLS)
    rows = sample_from_groups(groups, quotas, derive_rng_key(seed, NETWORK, "cells"))
    # A type that is no head's target needs no output.
    is_used = np.bincount(labels[rows].ravel(), minlength=len(type_order)) > 0
    return TrainingSet(
        features=backend.to_host(features[backend.asarray(rows)]),
        labels=(np.cumsum(is_used, dtype=np.int32) - 1)[labels[rows]],
        type_codes=type_order[is_used],
        min_squared_radius=min_squared_radius,
    )


def train_network(
    training_set: TrainingSet,
    seed: int,
    *,
    n_hidden: Annotated[int, Bounds(16, MAX_HIDDEN_UNITS, multiple=16)] = 64,
    n_epochs: Annotated[int, Bounds(1, 1000)] = 12,
    noise: Annotated[float, Bounds(0, 10)] = 0.3,
    n_prototypes: Annotated[int, Bounds(1, 1024)] = 64,
) -> Network:
    """Fit one head to each column of labels, and prototypes to the consensus types."""
    from conclave_gpu.backends.cpu.training import BATCH_SIZE, train_weights

    features, labels, type_codes, min_squared_radius = training_set
    consensus, output_count = labels[:, 0], len(type_codes)
    origin = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    centered = features - origin
    input_factors = _compute_input_factors(centered)
    step_count = n_epochs * int(np.clip(len(features), _MIN_EPOCH_CELLS, _MAX_EPOCH_CELLS)) // BATCH_SIZE
    rows = _sample_rows(consensus, step_count * BATCH_SIZE, derive_rng_key(seed, NETWORK, "batches"))
    weights = train_weights(
        centered * input_factors,
        labels,
        rows.reshape(step_count, BATCH_SIZE),
        derive_rng_key(seed, NETWORK),
        output_count=output_count,
        hidden_count=n_hidden,
        learning_rate=_LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY,
        noise_std=noise,
    )
    is_target = np.stack([np.bincount(column, minlength=output_count) > 0 for column in labels.T])
    centers, dispersions = compute_type_statistics(centered, consensus, output_count)
    prototypes, max_squared_distances = fit_prototypes(
        centered, consensus, seed, prototype_count=n_prototypes, min_squared_radius=min_squared_radius
    )
    return Network(
        origin=origin,
        hidden_weights=weights.hidden_weights * input_factors[:, None],
        hidden_bias=weights.hidden_bias.copy(),
        output_weights=weights.output_weights * is_target[:, :, None] / _TEMPERATURE,
        output_bias=np.where(is_target, weights.output_bias / _TEMPERATURE, _MASKED_LOGIT),
        type_codes=type_codes,
        centers=centers,
        misfit_weights=_compute_distance_weights(dispersions, consensus),
        prototypes=prototypes,
        max_squared_distances=max_squared_distances,
    )


def _compute_input_factors(centered: np.ndarray) -> np.ndarray:
    """Return one factor for all markers, which preserves the clusterers' metric, and 0 for a constant one."""
    variances = np.square(centered, dtype=np.float64).mean(axis=0)
    return ((variances > 0) / max(np.sqrt(variances.mean()), 1e-30)).astype(np.float32)


def _compute_distance_weights(dispersions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `DISTANCE_WEIGHT` divided by each type's dispersion, up to tripled for a diffuse type.

    Scattered artefacts can form a cluster, which a network separates as confidently as a true type.
    """
    relative_dispersions = dispersions / np.median(dispersions[labels])
    penalties = np.clip(relative_dispersions / _MAX_RELATIVE_DISPERSION, 1, _MAX_DIFFUSE_PENALTY)
    return (DISTANCE_WEIGHT * penalties / dispersions).astype(np.float32)


def _sample_rows(labels: np.ndarray, row_count: int, key: np.uint64) -> np.ndarray:
    """Sample with replacement, each label in proportion to the square root of its count."""
    counts = np.bincount(labels)
    cumulative_weights = np.cumsum(np.sqrt(counts))
    sampled_labels = np.searchsorted(
        cumulative_weights / cumulative_weights[-1], generate_uniform(key, row_count), "right"
    )
    offsets = (generate_uniform(key, row_count, start=row_count) * counts[sampled_labels]).astype(np.int64)
    return np.argsort(labels, kind="stable")[(np.cumsum(counts) - counts)[sampled_labels] + offsets]
