"""Classifiers and batches with every irregularity that a labeller must handle."""

import numpy as np

from conclave_gpu.backends.labeler import SKIPPED, Flag
from conclave_gpu.backends.labeler_examples import create_example_batch, create_example_parameters


def create_irregular_case(
    shape, cell_count, *, seed=0, carried_count=0, has_safeguards=True, **standardization
):
    """Return parameters and a batch with NaNs, zeros, skipped cells, a failed stain and mixed samples."""
    rng = np.random.default_rng(seed)
    parameters = create_example_parameters(shape, seed=seed)
    parameters = parameters._replace(
        standardization=parameters.standardization._replace(**standardization), has_safeguards=has_safeguards
    )
    batch = create_example_batch(shape, cell_count, carried_count=carried_count, seed=seed)

    def select_cells(fraction):
        return rng.random(cell_count) < fraction

    if parameters.standardization.is_logarithmic:
        parameters.standardization.lower[:] = 0
        parameters.standardization.lower[:, 0] = -2  # below -1, the logarithm is NaN
    if shape.output_count > 1:
        parameters.network.output_bias[-1, 0] = -1e30
    batch.values[rng.random(batch.values.shape) < 0.1] = 0
    batch.values[select_cells(0.05), rng.integers(shape.marker_count)] = np.nan
    batch.values[select_cells(0.03), : shape.marker_count] = np.nan
    batch.values[select_cells(0.2), shape.marker_count + 1 :] = np.nan
    batch.values[select_cells(0.02), -1] = 1e6  # beyond MAX_VALUE_UNITS once scaled
    rng.shuffle(batch.sample_indices[cell_count // 2 :])
    if shape.sample_count > 2:
        parameters.standardization.factors[batch.sample_ids[0], -1] = np.nan
    batch.sample_indices[select_cells(0.05)] = SKIPPED
    batch.tile_indices[select_cells(0.1)] = SKIPPED
    return parameters, batch


def get_classified_mask(labels):
    return ~np.isin(labels.flags, [Flag.EXCLUDED, Flag.NO_VALUES, Flag.MISSING_MARKERS])


def predict_batch(backend, labeler, batch):
    sample_ids = np.where(batch.sample_indices == SKIPPED, SKIPPED, batch.sample_ids[batch.sample_indices])
    return backend.to_host(labeler.predict(backend.asarray(batch.values), backend.asarray(sample_ids)))


def assert_equal_bits(actual, expected):
    """Compare two named tuples of arrays."""
    for name, actual_array, expected_array in zip(expected._fields, actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, err_msg=name, strict=True)
        assert actual_array.tobytes() == expected_array.tobytes(), name
