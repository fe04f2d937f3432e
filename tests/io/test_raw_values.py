"""Raw cytometry in a plain table is recognized from its values."""

import json

import numpy as np
import pandas as pd
import pytest

from conclave_gpu import Conclave
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.file_source import open_files
from conclave_gpu.io.raw_values import infer_cofactor

EXPECTED_COFACTORS = {
    "counts": 5,
    "randomized counts": 5,
    "flow": 150,
    "spectral flow": 5000,
    "transformed": None,
    "display scale": None,
    "fluorescence image": None,
    "clipped image": None,
    "principal components": None,
}


def simulate_table(kind, cell_count=3000):
    rng = np.random.default_rng(0)
    shape = cell_count, 8
    signal = (rng.integers(4, size=(cell_count, 1)) == np.arange(8) % 4) * rng.lognormal(0, 0.4, shape)
    counts, noise = rng.poisson(0.7 + 150 * signal), rng.normal(size=shape)
    values = {
        "counts": counts,
        "randomized counts": counts - rng.random(shape),
        "flow": 45 * noise + 20_000 * signal,
        "spectral flow": 1200 * noise + 300_000 * signal,
        "transformed": np.arcsinh(counts / 5),
        "display scale": 600 + 250 * noise + 2200 * (signal > 0),
        "fluorescence image": 400 + 50 * noise + 8000 * signal,
        "clipped image": np.maximum(0, 100 * noise + 3000 * signal),
        "principal components": 300 * noise,
    }[kind]
    return pd.DataFrame(values.astype(np.float32), columns=[f"CD{index + 1}" for index in range(8)])


def resolve_settings(*paths, **settings):
    return open_files(paths, InputSettings(**settings), detect_raw_tables=True).settings


@pytest.mark.parametrize("kind, expected", EXPECTED_COFACTORS.items())
def test_cofactor_is_unaffected_by_saturated_and_missing_values(kind, expected):
    values = simulate_table(kind).to_numpy(copy=True)
    assert infer_cofactor(values) == expected
    values[::200], values[1::50, 2] = 262_143, np.nan
    assert infer_cofactor(values) == expected


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_cells_are_taken_from_across_a_large_file(suffix, tmp_path):
    table, path = simulate_table("counts", 80_000), tmp_path / f"cells.{suffix}"
    table[:30_000] = table[:30_000].clip(upper=2)
    table.to_csv(path, index=False) if suffix == "csv" else table.to_parquet(path, row_group_size=5000)
    assert resolve_settings(path).cofactor == 5


def test_options_and_positions_prevent_the_transform(tmp_path):
    table, path = simulate_table("flow"), tmp_path / "cells.parquet"
    table.to_parquet(path)
    assert resolve_settings(path).cofactor == 150
    assert resolve_settings(path, cofactor=20).cofactor == 20
    assert resolve_settings(path, transform="none").transform == "none"
    assert open_files([path], InputSettings()).settings.transform == "none"
    table.assign(x=table["CD1"], y=table["CD2"]).to_parquet(path)
    assert resolve_settings(path).transform == "none"


def test_estimator_records_its_cofactor(tmp_path):
    table = simulate_table("counts", 600)
    estimator = Conclave(device="cpu").fit(table)
    np.testing.assert_array_equal(estimator.labels_, Conclave(device="cpu", cofactor=5).fit(table).labels_)
    estimator.save(tmp_path / "model")
    loaded = Conclave.load(tmp_path / "model", device="cpu")
    assert loaded.cofactor_ == estimator.cofactor_ == 5
    np.testing.assert_array_equal(loaded.predict(table), estimator.labels_)
    assert Conclave(device="cpu", settings={"input": {"transform": "none"}}).fit(table).cofactor_ is None


@pytest.mark.parametrize("preset, expected", [("default", 5), ("paper", None)])
def test_apply_reuses_the_cofactor_of_the_run(preset, expected, tmp_path):
    for kind in "counts", "flow":
        simulate_table(kind, 300).to_parquet(tmp_path / f"{kind}.parquet")
    backend, settings = (
        select_backend("cpu", 1),
        Settings.build({"preset": preset, "methods": ["kmeans", "phenograph"]}),
    )
    jobs.run_pipeline([tmp_path / "counts.parquet"], tmp_path / "run", settings, backend, write_reports=False)
    jobs.apply_model(tmp_path / "run", [tmp_path / "flow.parquet"], tmp_path / "new", backend, False)
    for name in "run", "new":
        manifest = json.loads((tmp_path / name / "run.json").read_text())
        assert manifest["settings"]["input"]["cofactor"] == expected


@pytest.mark.parametrize(
    ("run_options", "subrun_options", "expected"),
    [
        ([], ["--transform", "none"], ("none", None)),
        (["--transform", "none"], ["--cofactor", 2], ("arcsinh", 2)),
        (["--cofactor", 2], ["--transform", "arcsinh"], ("arcsinh", 2)),
    ],
)
def test_subrun_can_override_the_transform(conclave, tmp_path, run_options, subrun_options, expected):
    simulate_table("counts", 600).to_parquet(tmp_path / "cells.parquet")
    conclave("run", tmp_path / "cells.parquet", "--out", run := tmp_path / "run", "--no-report", *run_options)
    cell_type = pd.read_parquet(run / "cells.parquet")["cell_type"].mode()[0]
    conclave("subcluster", run, "--type", cell_type, "--no-report", *subrun_options)
    (manifest_path,) = run.glob("subclusters/*/run.json")
    settings = json.loads(manifest_path.read_text())["settings"]["input"]
    assert (settings["transform"], settings["cofactor"]) == expected
