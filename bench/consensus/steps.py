"""Compare each step with its fastest baseline, after warm-up, on real cells. Requires CONCLAVE_TEST_DATA."""

import contextlib
import io
import warnings

import faiss
import numpy as np
import phenograph
from sklearn.cluster import KMeans
from sklearn.manifold import trustworthiness
from sklearn.neighbors import NearestNeighbors
from umap import UMAP

from bench.algorithms.som_data import simulate_mixture
from bench.consensus.accuracy import load_labeled_dataset
from bench.timing import measure_best_time
from conclave_gpu import SOM, PhenoGraph
from conclave_gpu.algorithms.graph.umap import fit_umap
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.backends import select_backend


def print_comparison(step, seconds, baseline_name, baseline_seconds, quality):
    print(
        f"{step}: {seconds:.3f} s; {baseline_name} {baseline_seconds:.3f} s; "
        f"{baseline_seconds / seconds:.1f}×; {quality}",
        flush=True,
    )


def measure_sgemm_flops():
    """Return the float32 FLOP/s of a large matrix product on all cores, which is the practical limit."""
    matrix = np.ones((4096, 4096), "f4")
    return 2 * 4096**3 / measure_best_time(3, lambda: matrix @ matrix)[0]


def compare_som(peak_flops):
    cells = simulate_mixture(2_000_000)
    seconds, som = measure_best_time(3, lambda: SOM(rlen=10, device="cpu").fit(cells))
    flops = 2 * som.codes_.size * (som.n_steps_ + len(cells)) / seconds
    print(
        f"Batch SOM, 2,000,000 × 39: {seconds:.3f} s; "
        f"{flops / peak_flops:.0%} of sgemm's {peak_flops / 1e9:.0f} GFLOP/s"
    )


def compare_votes(backend, queries, template, peak_flops):
    labels = np.random.default_rng(0).integers(15, size=(len(template), 4), dtype="i4")
    seconds, vote = measure_best_time(3, lambda: backend.count_neighbor_votes(queries, template, labels, 25))
    faiss_seconds, (distances, _) = measure_best_time(2, lambda: faiss.knn(queries, template, 25))
    sklearn_seconds, _ = measure_best_time(
        2, lambda: NearestNeighbors(n_neighbors=25).fit(template).kneighbors(queries)
    )
    baseline_seconds, baseline_name = min((faiss_seconds, "faiss"), (sklearn_seconds, "scikit-learn"))
    max_difference = np.abs(vote.max_distances - distances[:, -1]).max()
    print_comparison(
        "Vote, 25 of 7,500 (baselines only search)",
        seconds,
        baseline_name,
        baseline_seconds,
        f"25th distances within {max_difference:.0e}",
    )
    print(f"  All distances at sgemm's rate would take {2 * len(queries) * template.size / peak_flops:.3f} s")


def compare_phenograph(cells):
    seconds, model = measure_best_time(3, lambda: PhenoGraph(device="cpu").fit(cells))
    with contextlib.redirect_stdout(io.StringIO()):
        baseline_seconds, (_, _, modularity) = measure_best_time(1, lambda: phenograph.cluster(cells, k=30))
    print_comparison(
        f"PhenoGraph, {len(cells):,}",
        seconds,
        "phenograph",
        baseline_seconds,
        f"modularity {model.modularity_:.4f}, {modularity:.4f}",
    )


def compare_kmeans(backend, cells):
    seeds = range(5)
    seconds, fits = measure_best_time(2, lambda: [fit_kmeans(backend, cells, 40, seed) for seed in seeds])
    baseline_seconds, models = measure_best_time(
        2, lambda: [KMeans(40, random_state=seed).fit(cells) for seed in seeds]
    )
    inertia = sum(((cells - centers[labels]) ** 2).sum() for centers, labels in fits)
    ratio = inertia / sum(model.inertia_ for model in models)
    print_comparison(
        "k-means, 40 of 20,000",
        seconds / 5,
        "scikit-learn",
        baseline_seconds / 5,
        f"inertia {ratio:.3f} of theirs",
    )


def compare_umap(backend, cells):
    seconds, embedding = measure_best_time(2, lambda: fit_umap(backend, cells, 0))
    baseline = UMAP(n_epochs=200, force_approximation_algorithm=True)
    baseline_seconds, baseline_embedding = measure_best_time(2, lambda: baseline.fit_transform(cells))
    scores = [
        trustworthiness(cells[:4000], coordinates[:4000], n_neighbors=15)
        for coordinates in (embedding, baseline_embedding)
    ]
    print_comparison(
        f"UMAP, {len(cells):,}",
        seconds,
        "umap-learn",
        baseline_seconds,
        f"trustworthiness {scores[0]:.3f}, {scores[1]:.3f}",
    )


def main():
    values = load_labeled_dataset("keren_tnbc_mibi").values.sample(frac=1, random_state=0).to_numpy("f4")
    cells, backend = np.ascontiguousarray(np.arcsinh(values / values.std(axis=0))), select_backend("cpu")
    warnings.simplefilter("ignore", FutureWarning)  # raised by umap-learn
    peak_flops = measure_sgemm_flops()
    compare_som(peak_flops)
    compare_votes(backend, cells[-100_000:], cells[:7500], peak_flops)
    compare_kmeans(backend, cells[:20_000])
    for n_cells in 20_000, 100_000:
        compare_phenograph(cells[:n_cells])
    for n_cells in 2000, 20_000:
        compare_umap(backend, cells[:n_cells])


if __name__ == "__main__":
    main()
