"""Which problems are offloaded to RAPIDS: by default, when forced and when disabled."""

import json
import os
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conclave_gpu import PhenoGraph
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.backends import offload_policy, select_backend
from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.classifiers import train_predictor
from conclave_gpu.consensus.stages.reduce import reduce_cells
from conclave_gpu.core.errors import InputError
from tests.backends.calls import generate_blobs
from tests.backends.cuda import mock_rapids
from tests.backends.cuda.emulator.install import emulate_gpu
from tests.consensus.cohorts import make_tissue_table


@contextmanager
def emulate_rapids(variable_value=""):
    """Yield the CUDA backend with RAPIDS installed. `emulate_gpu` restores the environment."""
    mock_rapids.recorded_calls.clear()
    with emulate_gpu(mock_rapids.create_mock_modules()):
        os.environ["CONCLAVE_RAPIDS"] = variable_value
        yield select_backend("cuda")


def get_called_libraries():
    return {name.split(".")[0] for name, *_ in mock_rapids.recorded_calls} & {"cuml", "cugraph"}


@pytest.mark.parametrize(
    ("variable_value", "cell_count", "prefer_seeded", "is_offloaded"),
    [
        ("", 99_999, False, False),
        ("", 100_000, False, True),
        ("", 2_000_000, True, False),
        ("1", 10, False, True),
        ("1", 10, True, True),
        ("0", 10**8, False, False),
    ],
)
def test_offload_decision(variable_value, cell_count, prefer_seeded, is_offloaded):
    with emulate_rapids(variable_value) as backend:
        offloads = select_offloads(backend, cell_count, prefer_seeded=prefer_seeded)
    assert (offloads.fit_kmeans is not None) == is_offloaded


def test_disabled_rapids_is_never_called():
    with emulate_rapids("0") as backend:
        PhenoGraph(device="cuda").fit(generate_blobs(99, 3))
    assert not mock_rapids.recorded_calls and backend.offloads.read_parquet is None


def test_small_problems_use_seeded_code(cpu):
    cells, labels = generate_blobs(120, 5), np.resize(np.int32([0, 1, 2]), (120, 1))
    with emulate_rapids() as backend:
        device_cells = backend.asarray(cells)
        assert_array_equal(fit_kmeans(backend, device_cells, 4, 0)[0].get(), fit_kmeans(cpu, cells, 4, 0)[0])
        PhenoGraph(10, search="approximate").fit(device_cells)
        parameters = {"tsne": {"n_components": 2, "max_iter": 250}}
        for name in "pca", "umap", "tsne":
            reduce_cells(backend, device_cells, Settings.build({"reduce": name, "parameters": parameters}))
        for name in "forest", "svm":
            train_predictor(backend, device_cells, labels, Settings(classify=name))
    assert get_called_libraries() == set()


def test_large_estimator_input_uses_rapids(monkeypatch):
    monkeypatch.setattr(offload_policy, "MIN_OFFLOAD_CELLS", 200)
    with emulate_rapids():
        PhenoGraph(10).fit(generate_blobs(200, 5))
    assert get_called_libraries() == {"cuml", "cugraph"}


@pytest.fixture
def run_cohort(conclave, tmp_path, monkeypatch):
    """Run on 900 cells with the threshold at 600, and return the stages that used cuML or cuGraph."""
    monkeypatch.setattr(offload_policy, "MIN_OFFLOAD_CELLS", 600)
    make_tissue_table(900, 2)[0].to_parquet(path := tmp_path / "cells.parquet")
    small_settings = "--sample-size", 300, "--set", "landmarks=100", "--set", "flowsom.rlen=1"

    def run(*options):
        with emulate_rapids():
            conclave("run", path, "--out", tmp_path / "run", "--no-report", *small_settings, *options)
        stages = json.loads((tmp_path / "run" / "run.json").read_text())["stages"]
        return {
            name
            for name, stage in stages.items()
            if {"cuml", "cugraph"} & {*stage["implementation"].values()}
        }

    return run


def test_default_run_uses_no_rapids_algorithm(run_cohort):
    assert run_cohort() == get_called_libraries() == set()


def test_run_without_sampling_offloads_only_clustering(run_cohort):
    assert run_cohort("--sampling", "none") == {"phenograph", "kmeans"}


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_forcing_missing_rapids_raises_input_error(device, monkeypatch):
    monkeypatch.setenv("CONCLAVE_RAPIDS", "1")
    monkeypatch.setattr(offload_policy, "find_spec", lambda name: name in ("cudf", "rmm"))
    with pytest.raises(InputError, match=r"CONCLAVE_RAPIDS=1 .*not installed: cuml, cugraph\. .*cu13"):
        select_backend(device)
    assert select_backend("cpu").name == "cpu"
