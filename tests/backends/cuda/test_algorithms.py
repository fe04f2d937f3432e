"""Complete algorithms and estimators on the CUDA backend, compared with the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conclave_gpu import PhenoGraph
from conclave_gpu.algorithms.graph.umap import fit_umap
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan, train_maps
from conclave_gpu.backends import is_on_device
from conclave_gpu.core.errors import InputError
from tests.backends.calls import generate_blobs

CELLS = generate_blobs(600, 8)


def test_kmeans_matches_cpu(cpu, cuda):
    for actual, expected in zip(
        fit_kmeans(cuda, cuda.asarray(CELLS), 9, 0), fit_kmeans(cpu, CELLS, 9, 0), strict=True
    ):
        assert_array_equal(cuda.to_host(actual), expected)


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_train_maps_matches_cpu(cpu, cuda, algorithm):
    plans = [MapPlan(SomSettings((n, 4), rlen=n, algorithm=algorithm), seed=n) for n in (2, 5)]
    trained_maps = train_maps(cuda, cuda.asarray(CELLS), plans), train_maps(cpu, CELLS, plans)
    for actual, expected in zip(*trained_maps, strict=True):
        assert_array_equal(actual.codes, expected.codes)
        assert actual.n_steps == expected.n_steps


def test_umap_records_host_layout_implementation(cpu, cuda):
    points = fit_umap(cuda, cuda.asarray(CELLS), 0, n_epochs=20)
    assert_array_equal(cuda.to_host(points), fit_umap(cpu, CELLS, 0, n_epochs=20))
    assert cuda.implementations == {"neighbour_graph": "cuda kernel", "layout": "numba"}


def test_labels_are_on_the_device_of_the_input(cuda):
    expected = PhenoGraph(device="cpu").fit_predict(CELLS)
    assert_array_equal(PhenoGraph(device="cuda").fit_predict(CELLS), expected, strict=True)
    labels = PhenoGraph().fit_predict(cuda.xp.asfortranarray(cuda.asarray(CELLS, np.float64)))
    assert is_on_device(labels)
    assert_array_equal(cuda.to_host(labels), expected)


def test_invalid_device_input_raises_input_error(cuda):
    cells = cuda.asarray(CELLS)
    with pytest.raises(InputError, match="on a GPU"):
        PhenoGraph(device="cpu").fit(cells)
    with pytest.raises(InputError, match="cells by markers"):
        PhenoGraph().fit(cells[0])
    cells[3, 2] = np.nan
    with pytest.raises(InputError, match="NaN"):
        PhenoGraph().fit(cells)
