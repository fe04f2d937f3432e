"""The labeller's contract, on both backends."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from conclave_gpu.backends.cpu.label_sums import sum_labels
from conclave_gpu.backends.labeler import MAX_BATCH_CELLS, PROBABILITY_UNITS, SKIPPED, Flag, get_type_dtype
from conclave_gpu.backends.labeler_examples import (
    ExampleShape,
    create_example_batch,
    create_example_parameters,
)
from tests.backends.labeler_cases import (
    assert_equal_bits,
    create_irregular_case,
    get_classified_mask,
    predict_batch,
)
from tests.backends.labeler_oracle import compute_labels, compute_sums

TYPICAL_SHAPE = ExampleShape()
SMALL_SHAPE = ExampleShape(marker_count=5, hidden_count=7, head_count=3, output_count=6, prototype_count=3)
CASES = {
    "typical": (TYPICAL_SHAPE, {}),
    "carried_columns": (SMALL_SHAPE, {"carried_count": 40}),
    "no_safeguards": (SMALL_SHAPE, {"has_safeguards": False}),
    "no_radius_or_zero_values": (SMALL_SHAPE, {"radius": 0.0, "zero_values": None}),
    "logarithmic": (TYPICAL_SHAPE, {"is_logarithmic": True}),
    "smallest": (ExampleShape(1, 1, 2, 1, 1, 1), {}),
    "largest_uint8_types": (SMALL_SHAPE._replace(output_count=255), {}),
    "smallest_uint16_types": (SMALL_SHAPE._replace(output_count=256), {}),
    "max_heads": (SMALL_SHAPE._replace(head_count=16, output_count=40), {}),
    "largest": (ExampleShape(256, 128, 2, 2001, 3001, 2), {}),
}
FLOAT32_TOLERANCE = 1e-4
"""Logits reach about 30 and are sums of up to 256 float32 terms, which leaves errors of about 1e-5."""


@pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)
def test_labels_sums_and_predictions_match_the_oracle(backend, shape, options):
    parameters, batch = create_irregular_case(shape, 333, **options)
    labeler, unknown_code = backend.create_labeler(parameters), parameters.unknown_code
    labels, sums = labeler.label_batch(batch)

    expected, margins = compute_labels(parameters, batch)
    is_unambiguous = margins > FLOAT32_TOLERANCE
    assert is_unambiguous.mean() > 0.97
    assert [array.dtype for array in labels] == [get_type_dtype(unknown_code), "f4", "f4", "i1"]
    np.testing.assert_array_equal(labels.types[:, is_unambiguous], expected.types[:, is_unambiguous])
    np.testing.assert_array_equal(labels.flags[is_unambiguous], expected.flags[is_unambiguous])
    np.testing.assert_allclose(
        labels.confidence[is_unambiguous], expected.confidence[is_unambiguous], FLOAT32_TOLERANCE, 1e-12
    )
    np.testing.assert_allclose(
        labels.neighbour_share, expected.neighbour_share, FLOAT32_TOLERANCE, 0.5 / PROBABILITY_UNITS
    )
    assert not (labels.neighbour_share * PROBABILITY_UNITS % 1).any()

    assert_equal_bits(
        sums, compute_sums(batch, labels, unknown_code=unknown_code, is_summed=get_classified_mask(labels))
    )

    codes = np.where(labels.types[0] >= unknown_code, -1, labels.types[0].astype(np.int32))
    codes[labels.flags == Flag.MISSING_MARKERS] = -2
    np.testing.assert_array_equal(predict_batch(backend, labeler, batch), codes, strict=True)


def test_typical_case_has_every_flag_and_every_sum(cpu):
    parameters, batch = create_irregular_case(TYPICAL_SHAPE, 333, carried_count=2)
    labels, sums = cpu.create_labeler(parameters).label_batch(batch)
    assert set(labels.flags) == set(Flag)
    assert all(array.any() for array in sums)


def test_tie_selects_the_first_output(backend):
    parameters, batch = create_example_parameters(SMALL_SHAPE), create_example_batch(SMALL_SHAPE, 50)
    network = parameters.network
    network.output_weights[:] = network.output_weights[:, :1]
    network.output_bias[:] = [-1e30, 2, -1e30, 2, 2, 2]
    network.type_codes[:] = range(6)
    labels, _ = backend.create_labeler(parameters._replace(has_safeguards=False)).label_batch(batch)
    assert (labels.types == 1).all()
    assert (labels.confidence == 0.25).all()


def test_batch_without_tiles_or_scales_has_empty_sums(backend):
    parameters, batch = create_irregular_case(SMALL_SHAPE, 100)
    batch = batch._replace(tile_indices=None, tile_count=0, value_scales=None)
    labels, sums = backend.create_labeler(parameters).label_batch(batch)
    assert sums.value_sums.shape == (3, 6, 0)
    assert_equal_bits(
        sums, compute_sums(batch, labels, unknown_code=5, is_summed=get_classified_mask(labels))
    )


def test_batch_without_samples_is_excluded(backend):
    batch = create_example_batch(SMALL_SHAPE, 3)
    batch = batch._replace(sample_ids=batch.sample_ids[:0], sample_indices=np.full(3, SKIPPED, np.int32))
    labels, sums = backend.create_labeler(create_example_parameters(SMALL_SHAPE)).label_batch(batch)
    assert (labels.flags == Flag.EXCLUDED).all()
    assert not any(array.any() for array in sums)


def test_uploaded_strided_and_read_only_values_give_the_same_results(backend):
    parameters, batch = create_irregular_case(SMALL_SHAPE, 100)
    labeler, read_only = backend.create_labeler(parameters), batch.values.copy()
    read_only.flags.writeable = False
    expected_labels, expected_sums = labeler.label_batch(batch)
    for values in backend.upload(batch.values.astype(np.float64)), np.asfortranarray(batch.values), read_only:
        labels, sums = labeler.label_batch(batch._replace(values=values))
        assert_equal_bits(labels, expected_labels)
        assert_equal_bits(sums, expected_sums)


def test_concurrent_calls_give_the_results_of_serial_calls(backend):
    labeler = backend.create_labeler(create_example_parameters(SMALL_SHAPE))
    batches = [create_example_batch(SMALL_SHAPE, 1 + 37 * index % 500, seed=index) for index in range(40)]

    def label_in_pool(index):
        with backend.use_thread_stream():
            batch = batches[index]
            return labeler.label_batch(
                batch._replace(values=backend.upload(batch.values)) if index % 2 else batch
            )

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(label_in_pool, range(len(batches))))
    for batch, (labels, sums) in zip(batches, results, strict=True):
        expected_labels, expected_sums = labeler.label_batch(batch)
        assert_equal_bits(labels, expected_labels)
        assert_equal_bits(sums, expected_sums)


def test_predict_uses_row_zero_by_default_and_rejects_other_ids(backend):
    labeler = backend.create_labeler(create_example_parameters(SMALL_SHAPE))
    values = backend.asarray(create_example_batch(SMALL_SHAPE, 200).values)

    def predict_sample(sample_id):
        return backend.to_host(labeler.predict(values, backend.asarray(np.full(200, sample_id, np.int32))))

    np.testing.assert_array_equal(backend.to_host(labeler.predict(values, None)), predict_sample(0))
    assert (predict_sample(0) != predict_sample(1)).any()
    assert (predict_sample(SMALL_SHAPE.sample_count) == -1).all()
    assert labeler.predict(values[:0], None).shape == (0,)


def test_largest_batch_in_one_tile_does_not_overflow(backend):
    shape = ExampleShape(1, 1, 2, 1, 1, 1)
    parameters = create_example_parameters(shape)._replace(unknown_code=1, has_safeguards=False)
    batch = create_example_batch(shape, MAX_BATCH_CELLS)
    batch.values[:], batch.tile_indices[:] = -1e9, 0
    _, sums = backend.create_labeler(parameters).label_batch(batch)
    assert sums.tile_counts[0] == sums.type_counts[0, 1, 0] == MAX_BATCH_CELLS
    assert sums.tile_confidence_units[0] == sums.confidence_units[0, 0] == MAX_BATCH_CELLS * 2**24
    assert sums.value_sums[0, 0, 0] == -MAX_BATCH_CELLS * 2**30


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"values": np.zeros((10, 4), np.float32)}, r"values must have shape \(cells, 5 or more\)"),
        ({"sample_ids": np.array([0, 1, 3], np.int32)}, "sample_ids must be between 0 and 2; got 3"),
        ({"sample_indices": np.full(10, 3, np.int32)}, "sample_indices must be between -1 and 2; got 3"),
        ({"tile_indices": np.full(10, -2, np.int32)}, "tile_indices must be between -1 and 0; got -2"),
        ({"value_scales": np.ones(6, np.float32)}, r"value_scales must have shape \(5,\)"),
    ],
)
def test_invalid_batch_raises_value_error(backend, fields, expected_message):
    labeler = backend.create_labeler(create_example_parameters(SMALL_SHAPE))
    with pytest.raises(ValueError, match=expected_message):
        labeler.label_batch(create_example_batch(SMALL_SHAPE, 10)._replace(**fields))


def test_invalid_parameters_raise_value_error(backend):
    parameters = create_example_parameters(SMALL_SHAPE)
    with pytest.raises(ValueError, match="type_codes must be between 0 and 4; got 5"):
        backend.create_labeler(parameters._replace(unknown_code=4))
    with pytest.raises(ValueError, match="hidden unit count must be between 1 and 128; got 129"):
        backend.create_labeler(create_example_parameters(SMALL_SHAPE._replace(hidden_count=129)))


def test_sum_labels_counts_every_cell_that_is_not_skipped(cpu):
    parameters, batch = create_irregular_case(SMALL_SHAPE, 300, carried_count=20)
    labels, _ = cpu.create_labeler(parameters).label_batch(batch)
    expected = compute_sums(batch, labels, unknown_code=5, is_summed=batch.sample_indices != SKIPPED)
    assert_equal_bits(sum_labels(batch, labels, unknown_code=5), expected)
    with pytest.raises(ValueError, match=r"labels\.types must be between 0 and 4; got 5"):
        sum_labels(batch, labels, unknown_code=4)
