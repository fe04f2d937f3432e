"""Compare UMAP with umap-learn: neighbour preservation, and accuracy of a kNN vote in each embedding.

    python -m bench.algorithms.umap_baseline [--cells 4200]

The public datasets are included if CONCLAVE_TEST_DATA is set.
"""

import argparse
import os

import numpy as np
from sklearn.manifold import trustworthiness
from sklearn.metrics import matthews_corrcoef
from sklearn.neighbors import KNeighborsClassifier
from umap import UMAP

from bench.algorithms.som_data import load_labeled_datasets
from conclave_gpu.algorithms.graph.umap import fit_umap, transform_umap
from conclave_gpu.backends import select_backend
from conclave_gpu.evaluation.dummy import simulate_dummy_cells


def generate_datasets():
    simulated = simulate_dummy_cells("dummy25")
    yield "dummy25", (simulated.values - simulated.values.mean(0)) / simulated.values.std(0), simulated.truth
    if "CONCLAVE_TEST_DATA" in os.environ:
        yield from load_labeled_datasets()


def embed_with_conclave(training_cells, test_cells):
    backend = select_backend("cpu")
    embedding = fit_umap(backend, training_cells, 0, n_components=3)
    return embedding, transform_umap(backend, test_cells, training_cells, embedding, 0)


def embed_with_baseline(training_cells, test_cells):
    model = UMAP(n_components=3, random_state=0, n_jobs=1).fit(training_cells)
    return model.embedding_, model.transform(test_cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=4200, help="number of cells to fit and to project")
    n_cells = parser.parse_args().cells
    print("| Data | Trustworthiness: ours | umap-learn | MCC of the vote: ours | umap-learn |")
    for name, cells, types in generate_datasets():
        if len(cells) < 2 * n_cells:
            continue
        training_rows, test_rows = (
            np.random.default_rng(0).permutation(len(cells))[: 2 * n_cells].reshape(2, -1)
        )
        scores = []
        for embed in embed_with_conclave, embed_with_baseline:
            embedding, test_embedding = embed(cells[training_rows], cells[test_rows])
            predicted_types = (
                KNeighborsClassifier(25).fit(embedding, types[training_rows]).predict(test_embedding)
            )
            trustworthiness_score = trustworthiness(cells[training_rows], embedding, n_neighbors=15)
            scores.append((trustworthiness_score, matthews_corrcoef(types[test_rows], predicted_types)))
        print(f"| {name} |", *(f"{score:.3f} |" for score in np.ravel(scores, "F")), flush=True)


if __name__ == "__main__":
    main()
