"""Locate the accuracy limit of the paper's pipeline on dummy25: the MCC of ideal stages and of k-means.

python -m bench.evaluation.ceilings [--sets 5]
"""

import argparse
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import matthews_corrcoef

from conclave_gpu import Conclave
from conclave_gpu.algorithms.labels import compute_contingency_table
from conclave_gpu.evaluation.dummy import simulate_dummy_cells


def compute_upper_bounds(seed):
    cells = simulate_dummy_cells("dummy25", seed=seed)
    # The types are Gaussians of one covariance, for which LDA is the optimal classifier.
    optimal_labels = LinearDiscriminantAnalysis().fit(cells.values, cells.truth).predict(cells.values)
    model = Conclave(preset="paper", settings={"landmarks": 2000}, random_state=seed, device="cpu")
    clustering = model.fit(cells.values).clustering_
    truth = cells.truth[clustering.rows]
    sklearn_clusters = KMeans(len(clustering.get_cluster_sizes("kmeans")), random_state=seed).fit_predict(
        clustering.values
    )
    model.clustering_ = replace(clustering, clusters=dict.fromkeys(clustering.clusters, truth))
    model.annotate(cells.values, {"phenograph": cells.types})

    def score_clusters(clusters):
        """Return the MCC when each of `clusters` predicts its most frequent true type."""
        return matthews_corrcoef(truth, compute_contingency_table(clusters, truth).argmax(axis=1)[clusters])

    return {
        "pairs of types one marker apart": int((pdist(cells.is_positive, "cityblock") == 1).sum()),
        "best possible rule": matthews_corrcoef(cells.truth, optimal_labels),
        "recipe given the true clusters": matthews_corrcoef(cells.truth, model.labels_),
        "our k-means": score_clusters(clustering.clusters["kmeans"]),
        "scikit-learn's k-means": score_clusters(sklearn_clusters),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=5)
    results = [compute_upper_bounds(seed) for seed in range(parser.parse_args().sets)]
    for name in results[0]:
        values = [result[name] for result in results]
        print(f"| {name} |", *(f"{value:.3g} |" for value in (*values, np.mean(values))))


if __name__ == "__main__":
    main()
