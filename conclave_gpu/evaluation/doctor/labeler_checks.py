"""Checks of the fused labelling primitive: the CPU against NumPy, and a GPU against the CPU."""

import numpy as np

from conclave_gpu.backends.cpu.label_sums import sum_labels
from conclave_gpu.backends.labeler import SKIPPED, Flag
from conclave_gpu.backends.labeler_examples import (
    ExampleShape,
    create_example_batch,
    create_example_parameters,
)
from conclave_gpu.backends.protocol import Backend

_SHAPE = ExampleShape()
_CELL_COUNT = 1500


def check_labeler_against_numpy(cpu: Backend) -> bool:
    """Return whether the methods' types and the top probability match a float64 reference."""
    parameters, batch = create_example_parameters(_SHAPE), create_example_batch(_SHAPE, _CELL_COUNT)
    scaling, network = parameters.standardization, parameters.network
    sample_ids = batch.sample_ids[batch.sample_indices]
    inputs = (batch.values.astype(np.float64) - scaling.offsets[sample_ids]) * scaling.factors[sample_ids]
    inputs = np.clip(inputs, scaling.lower[sample_ids], scaling.upper[sample_ids])
    inputs = inputs / np.sqrt((inputs**2).sum(axis=1, keepdims=True) + scaling.radius**2) - network.origin
    hidden = np.maximum(0, inputs @ network.hidden_weights + network.hidden_bias)
    logits = hidden @ network.output_weights.transpose(0, 2, 1) + network.output_bias[:, None]
    top_probability = np.exp(logits[0].max(axis=1)) / np.exp(logits[0]).sum(axis=1)
    labeler = cpu.create_labeler(parameters)
    labels, sums = labeler.label_batch(batch)
    is_named = labels.flags <= Flag.LOW_CONFIDENCE
    return bool(
        np.array_equal(labels.types[1:], network.type_codes[logits[1:].argmax(axis=2)])
        and np.allclose(labels.neighbour_share, top_probability, 0, 1e-4)  # float32, rounded to 2**-15
        and sums.tile_counts.sum() == _CELL_COUNT
        and all(map(np.array_equal, sums, sum_labels(batch, labels, unknown_code=parameters.unknown_code)))
        and np.array_equal(labeler.predict(batch.values, sample_ids)[is_named], labels.types[0, is_named])
    )


def check_labeler_against_cpu(backend: Backend, cpu: Backend) -> bool:
    """Return whether all results are bit-identical, with inputs on the host and on the device."""
    return all(map(np.array_equal, _run_labeler(backend), _run_labeler(cpu)))


def _run_labeler(backend: Backend) -> list[np.ndarray]:
    parameters = create_example_parameters(_SHAPE)
    batch = create_example_batch(_SHAPE, _CELL_COUNT, carried_count=2)
    batch.values[::17, 3] = batch.values[::5, -1] = batch.values[::101] = np.nan
    batch.values[::3, 7], batch.sample_indices[::23] = 0, SKIPPED
    device_values, results = backend.upload(batch.values), []
    logarithmic = parameters.standardization._replace(
        lower=0 * parameters.standardization.upper, is_logarithmic=True
    )
    for standardization, values in (parameters.standardization, batch.values), (logarithmic, device_values):
        labeler = backend.create_labeler(parameters._replace(standardization=standardization))
        labels, sums = labeler.label_batch(batch._replace(values=values))
        codes = labeler.predict(device_values, backend.asarray(batch.sample_indices))
        results += [*labels, *sums, backend.to_host(codes)]
    return results
