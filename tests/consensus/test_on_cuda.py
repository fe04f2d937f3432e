"""End-to-end runs on the CUDA backend, compared with the CPU backend."""

import json

import numpy as np
import pandas as pd

from conclave_gpu import Conclave
from tests.consensus.cohorts import make_tissue_table

SMALL_FIT_OPTIONS = {
    "sample_size": 1200,
    "settings": {"landmarks": 300, "parameters": {"flowsom": {"rlen": 20}}},
}


def make_noisy_tissue():
    table, markers = make_tissue_table(2000, 3)
    table[markers] += np.random.default_rng(0).normal(0, 2, (len(table), len(markers))).astype("f4")
    table.loc[::40, "CD8"] = np.nan
    return table, markers


def test_cuda_run_equals_cpu_run(conclave, cuda, tmp_path, monkeypatch):
    table, _ = make_noisy_tissue()
    table.to_parquet(path := tmp_path / "cells.parquet")
    options = "--sample-size", 1200, "--set", "landmarks=300", "--set", "flowsom.rlen=20"
    options += "--transform", "arcsinh", "--cofactor", 5
    for device in "cpu", "cuda":
        conclave("run", path, "--out", tmp_path / device, "--device", device, *options)
    cpu_cells, cuda_cells = (
        pd.read_parquet(tmp_path / device / "cells.parquet") for device in ("cpu", "cuda")
    )
    pd.testing.assert_frame_equal(cuda_cells, cpu_cells, check_exact=True)
    stages = json.loads((tmp_path / "cuda" / "run.json").read_text())["stages"]
    assert stages["classify"]["implementation"]["neighbour_vote"] == "cuda kernel"
    assert stages["classify"]["implementation"]["labeller"] == "cuda kernel"
    assert stages["flowsom"]["implementation"]["code_sums"] == "cuda kernel"


def test_device_input_returns_device_labels(cuda):
    table, markers = make_noisy_tissue()
    device_values = cuda.asarray(table[markers].to_numpy("f4"))
    model = Conclave(**SMALL_FIT_OPTIONS).fit(device_values, samples=table["sample"])
    cpu_model = Conclave(**SMALL_FIT_OPTIONS, device="cpu").fit(
        table[markers].to_numpy(), samples=table["sample"]
    )
    assert hasattr(model.labels_, "__cuda_array_interface__")
    np.testing.assert_array_equal(cuda.to_host(model.labels_), cpu_model.labels_)
    assert hasattr(model.predict(device_values[:10]), "__cuda_array_interface__")
