"""Compare consensus metaclusters with those of R's ConsensusClusterPlus under FlowSOM's settings."""

import argparse
import subprocess
import tempfile
from itertools import combinations, product
from pathlib import Path

import numpy as np
from sklearn.metrics import adjusted_rand_score

from bench.algorithms.som_data import load_labeled_datasets
from conclave_gpu import SOM
from conclave_gpu.algorithms.som.metaclusters import compute_code_partitions

R_SCRIPT = """
args <- commandArgs(TRUE)
codes <- as.matrix(read.table("codes.txt"))
max_clusters <- as.integer(args[1])
pdf(NULL)
for (seed in seq_len(as.integer(args[2]))) {
  result <- suppressMessages(ConsensusClusterPlus::ConsensusClusterPlus(
    t(codes), maxK = max_clusters, reps = 100, pItem = 0.9, pFeature = 1, clusterAlg = "hc",
    distance = args[3], seed = seed))
  for (k in 2:max_clusters) cat(result[[k]]$consensusClass, "\\n", file = "labels.txt", append = TRUE)
}
"""


def run_r_consensus(codes, max_clusters, n_seeds, distance="euclidean"):
    """Return R's labels for 2 to `max_clusters` clusters, with shape (seeds, cluster counts, nodes)."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        np.savetxt(directory / "codes.txt", codes)
        (directory / "consensus.R").write_text(R_SCRIPT)
        subprocess.run(
            ["Rscript", "consensus.R", str(max_clusters), str(n_seeds), distance], cwd=directory, check=True
        )
        return np.loadtxt(directory / "labels.txt", int).reshape(n_seeds, max_clusters - 1, len(codes))


def compute_mean_ari(run_pairs):
    """Return the adjusted Rand index, averaged over `run_pairs` and cluster counts."""
    return np.mean(
        [
            adjusted_rand_score(*label_pair)
            for first_run, second_run in run_pairs
            for label_pair in zip(first_run, second_run, strict=True)
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--most", dest="max_clusters", type=int, default=20, help="compare cluster counts from 2 to this"
    )
    options = parser.parse_args()
    print("| Data | R with R | Ours with R |\n|---|---|---|")
    for name, cells, _ in load_labeled_datasets():
        codes = SOM(device="cpu").fit(cells).codes_
        baseline_runs = run_r_consensus(codes, options.max_clusters, options.seeds)
        conclave_runs = [
            compute_code_partitions(codes, range(2, options.max_clusters + 1), "consensus", seed)
            for seed in range(options.seeds)
        ]
        print(
            f"| {name} | {compute_mean_ari(combinations(baseline_runs, 2)):.3f} "
            f"| {compute_mean_ari(product(conclave_runs, baseline_runs)):.3f} |"
        )


if __name__ == "__main__":
    main()
