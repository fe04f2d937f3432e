"""Kernels are bit-identical to the CPU, with small and large shared memory and in both thread orders."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conclave_gpu.backends.labeler_examples import ExampleShape
from conclave_gpu.backends.protocol import MapBatch, Metric
from tests.backends.calls import (
    call_primitive,
    create_maps,
    create_schedule,
    create_step_ranges,
    create_update_arguments,
    generate_blobs,
)
from tests.backends.fixtures import EMULATED_GPUS
from tests.backends.labeler_cases import assert_equal_bits, create_irregular_case, predict_batch

pytestmark = pytest.mark.parametrize(
    "cuda",
    EMULATED_GPUS,
    ids=["sm75", "sm75-backwards", "sm90", "sm90-backwards"],
    indirect=True,
)
# (markers, nodes); together they cover every shared memory layout.
CODEBOOK_SHAPES = [(1, 3), (39, 100), (60, 400), (39, 1024), (256, 20), (256, 1024)]


def assert_backends_match(cpu, cuda, primitive, *arguments):
    for actual, expected in zip(
        call_primitive(cuda, primitive, *arguments), call_primitive(cpu, primitive, *arguments), strict=True
    ):
        assert_array_equal(actual, expected, strict=True)


def create_near_ties(n_cells, n_markers, seed=0):
    """Return copies of six cells perturbed in the last bits, so that different rounding changes an argmin."""
    rng = np.random.default_rng(seed)
    cells = generate_blobs(6, n_markers)[rng.integers(6, size=n_cells)]
    return (cells * rng.normal(1, 1e-6, cells.shape)).astype(np.float32)


@pytest.mark.parametrize("metric", Metric, ids=lambda metric: metric.name)
@pytest.mark.parametrize(("n_markers", "n_nodes"), CODEBOOK_SHAPES)
def test_nearest_code_and_code_sums_match_cpu(cpu, cuda, metric, n_markers, n_nodes):
    cells = generate_blobs(2000 if n_markers * n_nodes < 5000 else 150, n_markers)
    maps = create_maps(create_near_ties, [n_nodes, n_nodes // 2], n_markers)
    center, scale = cells.mean(axis=0), np.full(n_markers, 2.0**25, np.float32)
    step_ranges = create_step_ranges((2**33, 2**33 + len(cells)), (0, 70))
    assert_backends_match(cpu, cuda, "find_nearest_codes", cells, maps.codes[0], center, metric)
    assert_backends_match(cpu, cuda, "compute_code_sums", cells, maps, center, scale, metric, step_ranges)


@pytest.mark.parametrize("metric", Metric, ids=lambda metric: metric.name)
@pytest.mark.parametrize(("n_markers", "n_nodes"), CODEBOOK_SHAPES)
def test_online_som_matches_cpu(cpu, cuda, metric, n_markers, n_nodes):
    maps, n_steps = (
        create_maps(create_near_ties, [n_nodes, n_nodes // 2], n_markers),
        300 if n_nodes <= 100 else 20,
    )
    step_ranges = create_step_ranges((2**33, 2**33 + n_steps), (0, 17))
    assert_backends_match(
        cpu,
        cuda,
        "train_online_som",
        generate_blobs(200, n_markers),
        maps,
        create_schedule(maps, 2**34 + 1),
        metric,
        step_ranges,
    )


@pytest.mark.parametrize(("n_markers", "n_nodes"), [*CODEBOOK_SHAPES[:-1], (256, 200)])
def test_batch_update_matches_cpu(cpu, cuda, n_markers, n_nodes):
    maps = create_maps(generate_blobs, [n_nodes, n_nodes // 2], n_markers)
    assert_backends_match(
        cpu, cuda, "update_codes", *create_update_arguments(maps, (0.05, 7.3, 1), (1, 0.01, -1))
    )


@pytest.mark.parametrize(("n_markers", "k"), [(1, 1), (7, 5), (25, 25), (60, 127), (256, 127)])
def test_neighbor_primitives_match_cpu(cpu, cuda, n_markers, k):
    queries, references = generate_blobs(150, n_markers), create_near_ties(200, n_markers)
    queries[100::7, ::3] = np.nan
    labels = np.random.default_rng(0).integers(5, size=(200, 3), dtype=np.int32)
    assert_backends_match(cpu, cuda, "find_neighbors", queries, references, k + 1)
    assert_backends_match(cpu, cuda, "count_neighbor_votes", queries, references, labels, k + 1)
    assert_backends_match(cpu, cuda, "build_neighbor_graph", references, k)
    assert_backends_match(
        cpu, cuda, "count_shared_neighbors", call_primitive(cpu, "build_neighbor_graph", references, k)[0]
    )


@pytest.mark.parametrize(("n_markers", "k", "n_rows"), [(7, 5, 1100), (25, 30, 40), (256, 127, 300)])
def test_partitioned_search_matches_cpu(cpu, cuda, n_markers, k, n_rows):
    """Cover empty, short and long partitions, and blocks that are full, partial or span partitions."""
    cells, starts = create_near_ties(1200, n_markers), np.cumsum([0, 1, 0, 32, 33, 100, 7, 0])
    rng = np.random.default_rng(0)
    rows, probes = rng.permutation(1200)[:n_rows], rng.random((n_rows, 7)).argsort()[:, :3].astype(np.int32)
    actual = cuda.create_list_search(cuda.asarray(cells), starts)(cuda.asarray(rows), cuda.asarray(probes), k)
    assert_array_equal(
        cuda.to_host(actual), cpu.create_list_search(cells, starts)(rows, probes, k), strict=True
    )


def test_subnormals_are_not_flushed_to_zero(cpu, cuda):
    """A marker that is zero in a population moves its codes through the subnormal range."""
    maps = MapBatch(np.ones((1, 1, 1), np.float32), np.int32([1]))
    training_arguments = (
        create_schedule(maps, 140, alpha=(0.5, 0.5)),
        Metric.EUCLIDEAN,
        create_step_ranges((0, 140)),
    )
    assert (
        call_primitive(
            cuda, "train_online_som", np.zeros((1, 1), np.float32), maps, *training_arguments
        ).item()
        == 2.0**-140
    )
    assert_backends_match(cpu, cuda, "build_neighbor_graph", generate_blobs(50, 3) * np.float32(1e-21), 5)


def assert_same_labels(cpu, cuda, parameters, batch):
    actual, expected = cuda.create_labeler(parameters), cpu.create_labeler(parameters)
    for actual_part, expected_part in zip(
        actual.label_batch(batch), expected.label_batch(batch), strict=True
    ):
        assert_equal_bits(actual_part, expected_part)
    assert_array_equal(predict_batch(cuda, actual, batch), predict_batch(cpu, expected, batch), strict=True)


@pytest.mark.parametrize("seed", range(16))
def test_labeler_matches_cpu_on_random_shapes(cpu, cuda, seed):
    rng = np.random.default_rng(seed)

    def draw_log_uniform(maximum):
        return round(maximum ** rng.random())

    shape = ExampleShape(
        marker_count=draw_log_uniform(256),
        hidden_count=int(rng.integers(1, 129)),
        head_count=1 + draw_log_uniform(15),
        output_count=draw_log_uniform(600),
        prototype_count=draw_log_uniform(1000),
        sample_count=draw_log_uniform(20),
    )
    options = {"radius": 0.0, "zero_values": None} if seed % 4 == 1 else {}
    options |= {"is_logarithmic": seed % 3 == 2, "has_safeguards": seed % 5 != 4}
    case = create_irregular_case(
        shape, draw_log_uniform(900), seed=seed, carried_count=draw_log_uniform(70) - 1, **options
    )
    assert_same_labels(cpu, cuda, *case)


@pytest.mark.parametrize(
    ("shape", "cell_count"),
    [
        (ExampleShape(), 1700),
        (ExampleShape(256, 128, 3, 300, 70, 2), 200),
        (ExampleShape(1, 20, 16, 400, 1, 1), 200),
    ],
    ids=["typical", "max_markers", "max_heads"],
)
def test_labeler_matches_cpu_on_near_ties(cpu, cuda, shape, cell_count):
    """Outputs differ only in their last bits, so that different rounding changes an argmax."""
    parameters, batch = create_irregular_case(shape, cell_count)
    weights, bias = parameters.network.output_weights, parameters.network.output_bias
    weights[:] = weights[:, :1] * np.random.default_rng(0).normal(1, 1e-7, weights.shape)
    bias[:] = 0
    assert_same_labels(cpu, cuda, parameters, batch)


@pytest.mark.parametrize("radius", [0.0, 1e-20, 2.0])
@pytest.mark.parametrize("is_logarithmic", [False, True])
def test_labeler_matches_cpu_on_extreme_values(cpu, cuda, radius, is_logarithmic):
    shape = ExampleShape(marker_count=6, hidden_count=9, output_count=7, prototype_count=5, sample_count=2)
    parameters, batch = create_irregular_case(shape, 400, radius=radius, is_logarithmic=is_logarithmic)
    standardization = parameters.standardization
    (
        standardization.offsets[:],
        standardization.lower[:],
        standardization.upper[:],
        standardization.zero_values[:],
    ) = 0, -np.inf, np.inf, 0
    standardization.factors[0] *= 1e3
    batch.values[:] = np.clip(batch.values, -3, 3) * np.logspace(-45, 38, 400, dtype=np.float32)[:, None]
    batch.value_scales[0] = 3e38
    assert_same_labels(cpu, cuda, parameters, batch)
