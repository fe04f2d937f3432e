"""Compare the recall that the approximate graph reports with that of 5,000 other cells, by scikit-learn."""

import argparse
import time

import numpy as np
from sklearn.neighbors import NearestNeighbors

from bench.algorithms.som_data import load_labeled_datasets, simulate_mixture
from conclave_gpu.algorithms.graph.neighbor_search import build_approximate_graph
from conclave_gpu.backends import select_backend

N_NEIGHBORS = 30


def generate_datasets(n_cells):
    for name, cells, _ in load_labeled_datasets():
        yield name, np.ascontiguousarray(cells)
    yield "24 populations", simulate_mixture(n_cells, 30, seed=1)
    noise = np.random.default_rng(1).standard_normal((n_cells, 30), np.float32)
    yield "one Gaussian", noise
    yield "80% copies of one cell", noise * (np.arange(n_cells) % 5 == 0)[:, None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=120_000)
    backend = select_backend("cpu")
    print(f"{'':24}{'cells':>9}{'reported':>10}{'measured':>10}{'CPU s':>8}")
    for name, cells in generate_datasets(parser.parse_args().cells):
        start = time.process_time()
        graph = build_approximate_graph(backend, cells, N_NEIGHBORS, 0)
        seconds = time.process_time() - start
        cells = cells[graph.order].astype(np.float64)
        rows = np.random.default_rng(0).permutation(len(cells))[:5000]
        exact_neighbors = (
            NearestNeighbors(algorithm="brute").fit(cells).kneighbors(cells[rows], N_NEIGHBORS + 1)[1]
        )
        exact_distances, approximate_distances = (
            np.linalg.norm(cells[indices] - cells[rows, None], axis=2)
            for indices in (exact_neighbors, graph.neighbors[rows])
        )
        recall = (approximate_distances <= exact_distances.max(axis=1, keepdims=True)).mean()
        print(f"{name:24}{len(cells):9,}{graph.recall:10.3f}{recall:10.3f}{seconds:8.1f}")


if __name__ == "__main__":
    main()
