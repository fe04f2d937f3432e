"""Results are bit-identical to the CPU for any shape on any emulated GPU."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.backends import select_backend
from conclave_gpu.backends.protocol import Metric
from tests.backends.calls import (
    create_maps,
    create_schedule,
    create_step_ranges,
    generate_blobs,
    generate_lattice,
)
from tests.backends.cuda.emulator.install import emulate_gpu
from tests.backends.cuda.emulator.machine import SHARED_MEMORY_LIMITS
from tests.backends.cuda.test_equal_bits import assert_backends_match

device_strategy = st.fixed_dictionaries(
    {
        "architecture": st.sampled_from(sorted(SHARED_MEMORY_LIMITS)),
        "backwards": st.booleans(),
        "multiprocessors": st.integers(1, 7),
    }
)
cell_factory_strategy = st.sampled_from([generate_blobs, generate_lattice])
step_range_strategy = st.tuples(st.integers(0, 2**60), st.integers(0, 150)).map(
    lambda pair: (pair[0], sum(pair))
)


@given(
    device_strategy,
    cell_factory_strategy,
    st.sampled_from(Metric),
    st.integers(1, 256),
    st.lists(st.tuples(st.integers(1, 300), step_range_strategy), min_size=1, max_size=3),
)
def test_som_primitives_match_cpu(device_settings, create_cells, metric, n_markers, map_specs):
    node_counts, step_ranges = zip(*map_specs, strict=True)
    cells, maps, map_step_ranges = (
        create_cells(77, n_markers),
        create_maps(create_cells, node_counts, n_markers),
        create_step_ranges(*step_ranges),
    )
    with emulate_gpu(**device_settings):
        backends = select_backend("cpu"), select_backend("cuda")
        assert_backends_match(*backends, "find_nearest_codes", cells, maps.codes[0], cells[0], metric)
        assert_backends_match(
            *backends,
            "compute_code_sums",
            cells,
            maps,
            cells[0],
            np.abs(cells[1]) * 1000,
            metric,
            map_step_ranges,
        )
        assert_backends_match(
            *backends,
            "train_online_som",
            cells,
            maps,
            create_schedule(maps, 2**61 - 1),
            metric,
            map_step_ranges,
        )


@given(device_strategy, cell_factory_strategy, st.integers(1, 256), st.integers(1, 127), st.integers(1, 100))
def test_neighbor_primitives_match_cpu(device_settings, create_cells, n_markers, k, n_extra_cells):
    cells = create_cells(k + n_extra_cells, n_markers)
    labels = (cells[:, :3] > 0).astype(np.int32)
    with emulate_gpu(**device_settings):
        backends = select_backend("cpu"), select_backend("cuda")
        assert_backends_match(*backends, "build_neighbor_graph", cells, k)
        assert_backends_match(
            *backends,
            "count_neighbor_votes",
            create_cells(n_extra_cells, n_markers, seed=3),
            cells,
            labels,
            k,
        )
