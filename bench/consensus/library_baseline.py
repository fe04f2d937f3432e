"""The CONCLAVE paper's pipeline from standard libraries: python -m bench.consensus.library_baseline INPUT OUT

Every choice favours this baseline: UMAP is unseeded, so that it uses every core, and avoids its slow path
for small templates; the consensus and all methods share one projection; and only two plots are rendered.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import phenograph
from flowsom.models import FlowSOMEstimator
from scipy.stats import mode
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors
from umap import UMAP


def normalize_sample(values):
    z_scores = (values - values.mean()) / values.std()
    return z_scores.clip(z_scores.quantile(0.01), z_scores.quantile(0.99), axis=1)


def sample_per_group(max_count, groups):
    """Return the indices of up to `max_count` random rows per value of `groups`."""
    shuffled = pd.Series(groups).sample(frac=1, random_state=0)
    return shuffled.groupby(shuffled).head(max_count).index.to_numpy()


def main(input_path, output_directory):
    table = pd.read_parquet(input_path)
    markers = table.columns.difference(["sample", "cell_id", "x", "y", "cell_type"], sort=False)
    cells = (
        table[markers]
        .groupby(table["sample"], group_keys=False)
        .apply(normalize_sample)
        .sort_index()
        .to_numpy("f4")
    )
    x_bins, y_bins = (pd.qcut(axis, 4, labels=False) for axis in UMAP().fit_transform(cells).T)
    rows = sample_per_group(20_000 // 16, 4 * x_bins + y_bins)
    sampled_cells, truth = cells[rows], pd.factorize(table["cell_type"], sort=True)[0]

    communities = phenograph.cluster(sampled_cells, k=30)[0]
    n_clusters = communities.max() + 1
    som = FlowSOMEstimator(xdim=10, ydim=10, n_clusters=n_clusters, seed=0)
    clusterings = (
        communities,
        KMeans(n_clusters, random_state=0).fit_predict(sampled_cells),
        som.fit_predict(sampled_cells),
    )
    method_labels = np.column_stack(
        [pd.crosstab(cluster_ids, truth[rows]).idxmax(axis=1)[cluster_ids] for cluster_ids in clusterings]
    )

    consensus, votes = mode(method_labels, axis=1)
    consensus_rows = np.flatnonzero(votes >= 2)
    template_rows = consensus_rows[sample_per_group(500, consensus[consensus_rows])]
    projection = UMAP(n_components=3, force_approximation_algorithm=True).fit(sampled_cells[template_rows])
    search = NearestNeighbors(n_neighbors=25, n_jobs=-1).fit(projection.embedding_)
    neighbors = search.kneighbors(projection.transform(cells), return_distance=False)
    result = table[["sample", "x", "y"]].copy()
    for name, labels in zip(
        ("cell_type", "phenograph", "kmeans", "flowsom"), (consensus, *method_labels.T), strict=True
    ):
        vote_counts = np.stack(
            [(labels[template_rows][neighbors] == label).sum(axis=1) for label in range(truth.max() + 1)]
        )
        result[name], result[f"{name}_share"] = vote_counts.argmax(axis=0), vote_counts.max(axis=0) / 25

    output_directory.mkdir(exist_ok=True)
    result.to_parquet(output_directory / "cells.parquet")
    _, (heatmap_axes, tissue_axes) = plt.subplots(1, 2)
    heatmap_axes.imshow(pd.DataFrame(cells).groupby(result["cell_type"]).mean())
    first_sample = result[result["sample"] == result["sample"].iloc[0]]
    tissue_axes.scatter(first_sample["x"], first_sample["y"], c=first_sample["cell_type"], s=1)
    plt.savefig(output_directory / "report.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
