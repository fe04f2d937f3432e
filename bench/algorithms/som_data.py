"""Datasets and the baseline for the SOM benchmarks."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


def load_labeled_datasets():
    """Yield each public dataset's name, cells (arcsinh if raw, then z-scored) and types (-1: unlabelled)."""
    data_directory = Path(os.environ["CONCLAVE_TEST_DATA"]) / "labelled"
    for name, metadata in json.loads((data_directory / "datasets.json").read_text()).items():
        table = pq.ParquetFile(data_directory / f"{name}.parquet").read(use_threads=False)
        cells = np.column_stack([table[marker].to_numpy() for marker in metadata["markers"]]).astype(
            np.float64
        )
        if metadata["arcsinh_cofactor"]:
            cells = np.arcsinh(cells / metadata["arcsinh_cofactor"])
        names = np.array(table["cell_type"].to_pylist(), str)
        types = np.where(names == "Unlabeled", -1, np.unique(names, return_inverse=True)[1])
        yield name, ((cells - cells.mean(axis=0)) / cells.std(axis=0)).astype(np.float32), types


def simulate_mixture(n_cells, n_markers=39, seed=0):
    """Return cells of 24 populations whose sizes span a factor of 100, generated in blocks to save memory."""
    rng = np.random.default_rng(seed)
    centers = ((rng.random((24, n_markers)) < 0.3) * rng.uniform(1, 5, (24, n_markers))).astype(np.float32)
    stds, weights = 0.3 + 0.15 * centers, np.geomspace(1, 0.01, 24)
    cells = np.empty((n_cells, n_markers), np.float32)
    for start in range(0, n_cells, 1 << 16):
        block = cells[start : start + (1 << 16)]
        types = rng.choice(24, len(block), p=weights / weights.sum())
        rng.standard_normal(dtype=np.float32, out=block)
        block *= stds[types]
        block += centers[types]
    return cells


def fit_baseline_codes(cells, seed, use_batch=False, **options):
    """Return the codes that flowsom (PyPI) fits to `cells`, which it also maps. Defaults: 10×10, rlen 10."""
    from flowsom.models import SOMEstimator
    from flowsom.models.batch import BatchSOMEstimator

    estimator = (BatchSOMEstimator if use_batch else SOMEstimator)(seed=seed, **options)
    estimator.fit(cells)
    return np.asarray(estimator.codes, np.float32)
