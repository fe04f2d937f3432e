"""The labeller's contract in plain float64 NumPy, which shares no code with the backends."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from conclave_gpu.backends.labeler import SKIPPED, CellLabels, Flag, LabelSums


class ExpectedLabels(NamedTuple):
    labels: CellLabels
    margins: np.ndarray
    """Each cell's distance from the nearest decision boundary, near which float32 may decide otherwise."""


def compute_inputs(parameters, batch):
    standardization, marker_count = parameters.standardization, len(parameters.network.origin)
    values, rows = batch.values[:, :marker_count].astype(np.float64), batch.sample_ids[batch.sample_indices]
    inputs = np.clip(
        (values - standardization.offsets[rows]) * standardization.factors[rows],
        standardization.lower[rows],
        standardization.upper[rows],
    )
    if standardization.zero_values is not None:
        inputs = np.where(
            (values == 0) & ~np.isnan(standardization.factors[rows]), standardization.zero_values, inputs
        )
    if standardization.is_logarithmic:
        inputs = np.log10(np.where(inputs > -1, 1 + inputs, np.nan))
    missing_counts = np.isnan(inputs).sum(axis=1)
    inputs = np.nan_to_num(inputs)
    if standardization.radius:
        inputs /= np.sqrt((inputs**2).sum(axis=1, keepdims=True) + standardization.radius**2)
    return inputs - parameters.network.origin, missing_counts


def compute_labels(parameters, batch):
    network, unknown_code = parameters.network, parameters.unknown_code
    inputs, missing_counts = compute_inputs(parameters, batch)
    hidden = np.maximum(0, inputs @ network.hidden_weights + network.hidden_bias)
    logits = hidden @ network.output_weights.transpose(0, 2, 1) + network.output_bias[:, None]
    best_outputs = logits.argmax(axis=2)
    probabilities = softmax(logits, axis=2)[:, np.arange(len(inputs)), best_outputs[0]]
    types, probability = network.type_codes[best_outputs], probabilities[0]
    margins = np.diff(np.sort(logits, axis=2)[..., -2:], axis=2).min(axis=(0, 2), initial=np.inf)
    confidence, is_novel = probability.copy(), np.zeros(len(inputs), bool)
    if parameters.has_safeguards:
        normalized_distance = network.misfit_weights[best_outputs[0]] * (
            (inputs - network.centers[best_outputs[0]]) ** 2
        ).sum(axis=1)
        confidence = np.sqrt(probability * probabilities[1:].mean(axis=0)) / (1 + normalized_distance)
        excess = (cdist(inputs, network.prototypes, "sqeuclidean") - network.max_squared_distances).min(
            axis=1
        )
        is_novel, margins = excess > 0, np.minimum(margins, np.abs(excess))
    margins = np.minimum(margins, np.abs(confidence - 0.5))
    is_skipped = batch.sample_indices == SKIPPED
    conditions = {
        Flag.EXCLUDED: is_skipped,
        Flag.NO_VALUES: missing_counts == inputs.shape[1],
        Flag.MISSING_MARKERS: missing_counts > 0,
        Flag.UNLIKE_TEMPLATE: is_novel,
        Flag.UNNAMED: types[0] == unknown_code,
        Flag.LOW_CONFIDENCE: confidence < 0.5,
    }
    flags = np.select(list(conditions.values()), list(conditions))
    is_unclassified = is_skipped | (missing_counts > 0)
    types[0, is_novel] = types[:, is_unclassified] = unknown_code
    types[:, is_skipped] += 1
    confidence[types[0] >= unknown_code] = probability[is_unclassified] = 0
    margins[is_unclassified] = np.inf
    return ExpectedLabels(CellLabels(types, confidence, probability, flags), margins)


def compute_sums(batch, labels, *, unknown_code, is_summed):
    head_count, sample_count, type_count = len(labels.types), len(batch.sample_ids), unknown_code + 1
    column_count = 0 if batch.value_scales is None else len(batch.value_scales)
    shapes = LabelSums(
        type_counts=(sample_count, head_count, type_count),
        confidence_units=(sample_count, type_count),
        disputed_counts=sample_count,
        novel_counts=sample_count,
        agreement_counts=2 ** (head_count - 1),
        value_sums=(sample_count, type_count, column_count),
        missing_counts=(sample_count, type_count, column_count),
        tile_counts=batch.tile_count,
        tile_confidence_units=batch.tile_count,
    )
    sums = LabelSums(*(np.zeros(shape, np.int64) for shape in shapes))
    for cell in np.flatnonzero(is_summed):
        sample, (consensus, *methods) = batch.sample_indices[cell], labels.types[:, cell].tolist()
        units = round(float(labels.confidence[cell]) * 2**24)
        sums.type_counts[sample, range(head_count), [consensus, *methods]] += 1
        sums.confidence_units[sample, consensus] += units
        sums.disputed_counts[sample] += len(set(methods) - {unknown_code}) == len(methods) > 1
        sums.novel_counts[sample] += labels.flags[cell] == Flag.UNLIKE_TEMPLATE
        if consensus != unknown_code:
            sums.agreement_counts[sum(2**bit for bit, code in enumerate(methods) if code == consensus)] += 1
        if column_count:
            with np.errstate(over="ignore"):
                scaled = np.clip(np.rint(batch.values[cell] * batch.value_scales), -(2**30), 2**30)
            sums.value_sums[sample, consensus] += np.nan_to_num(scaled).astype(np.int64)
            sums.missing_counts[sample, consensus] += np.isnan(batch.values[cell])
        if batch.tile_indices is not None and (tile := batch.tile_indices[cell]) != SKIPPED:
            sums.tile_counts[tile] += 1
            sums.tile_confidence_units[tile] += units
    return sums
