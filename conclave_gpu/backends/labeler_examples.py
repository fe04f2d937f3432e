"""Seeded classifiers and batches, on which `conclave doctor`, the benchmarks and the tests run a labeller."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.labeler import CellBatch, LabelerParameters, Network, Standardization


class ExampleShape(NamedTuple):
    """The defaults are those of a typical cohort with three methods."""

    marker_count: int = 39
    hidden_count: int = 64
    head_count: int = 4
    output_count: int = 20
    prototype_count: int = 64
    sample_count: int = 3


def create_example_parameters(shape: ExampleShape, *, seed: int = 0) -> LabelerParameters:
    """Return a random classifier whose heads often agree, and to which some example cells are novel."""
    rng = np.random.default_rng(seed)
    marker_count, hidden_count, head_count, output_count, prototype_count, sample_count = shape

    def sample_normal(std: float, *size: int) -> np.ndarray:
        return rng.normal(0, std, size).astype(np.float32)

    def sample_uniform(low: float, high: float, *size: int) -> np.ndarray:
        return rng.uniform(low, high, size).astype(np.float32)

    input_std, weight_std = (2 * marker_count) ** -0.5, 8 * hidden_count**-0.5
    prototypes = sample_normal(input_std, prototype_count, marker_count)
    standardization = Standardization(
        offsets=sample_normal(0.2, sample_count, marker_count),
        factors=sample_uniform(0.8, 1.2, sample_count, marker_count),
        lower=sample_uniform(-3, -2, sample_count, marker_count),
        upper=sample_uniform(2, 3, sample_count, marker_count),
        zero_values=sample_normal(0.2, marker_count),
        is_logarithmic=False,
        radius=marker_count**0.5,
    )
    network = Network(
        origin=sample_normal(0.1 * input_std, marker_count),
        hidden_weights=sample_normal(1, marker_count, hidden_count),
        hidden_bias=sample_normal(0.2, hidden_count),
        output_weights=sample_normal(weight_std, output_count, hidden_count)
        + sample_normal(0.5 * weight_std, head_count, output_count, hidden_count),
        output_bias=sample_normal(0.2, head_count, output_count),
        type_codes=rng.permutation(output_count).astype(np.int32),
        centers=sample_normal(input_std, output_count, marker_count),
        misfit_weights=sample_uniform(0.05, 0.2, output_count),
        prototypes=prototypes,
        max_squared_distances=sample_uniform(0.6, 0.75, prototype_count),
    )
    return LabelerParameters(standardization, network, unknown_code=output_count - 1, has_safeguards=True)


def create_example_batch(
    shape: ExampleShape, cell_count: int, *, carried_count: int = 0, seed: int = 0
) -> CellBatch:
    """Return complete cells in runs of one sample, with about 16 cells per tile and every column summed."""
    rng = np.random.default_rng([seed, cell_count])
    column_count, tile_count = shape.marker_count + carried_count, 1 + cell_count // 16
    return CellBatch(
        values=rng.standard_normal((cell_count, column_count), np.float32),
        sample_ids=rng.permutation(shape.sample_count).astype(np.int32),
        sample_indices=np.sort(rng.integers(shape.sample_count, size=cell_count, dtype=np.int32)),
        tile_indices=rng.integers(tile_count, size=cell_count, dtype=np.int32),
        tile_count=tile_count,
        value_scales=rng.uniform(2**20, 2**26, column_count).astype(np.float32),
    )
