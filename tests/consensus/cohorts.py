"""Small simulated cohorts with known cell types, and cluster annotations derived from those types."""

import numpy as np
import pandas as pd

from conclave_gpu import Conclave
from conclave_gpu.evaluation.tissue import MARKERS, simulate_tissue_cohort

PANEL = ["CD45", "CD3", "CD4", "CD8", "CD20", "CD68", "PanCK", "SMA", "CD56", "Ki67"]
POSITIVE_MARKERS_BY_TYPE = {
    "CD4 T": ["CD45", "CD3", "CD4"],
    "CD8 T": ["CD45", "CD3", "CD8"],
    "B cell": ["CD45", "CD20"],
    "Macrophage": ["CD45", "CD68"],
    "Tumour": ["PanCK"],
    "Stroma": ["SMA"],
    "NK": ["CD45", "CD56"],
}
MIXED_TYPE_COUNTS = dict.fromkeys(list(POSITIVE_MARKERS_BY_TYPE)[:6], 100)


def make_cohort_table(type_counts_by_sample, seed=0, gain_sigma=0.0):
    """Return a cell table with the given cell count per sample and type, and the true type in `truth`.

    Noise is Gaussian, as in the paper. Each sample and marker has a log-normal gain with `gain_sigma`.
    """
    rng, sample_tables = np.random.default_rng(seed), []
    is_positive_by_type = np.array(
        [np.isin(PANEL, POSITIVE_MARKERS_BY_TYPE[name]) for name in POSITIVE_MARKERS_BY_TYPE]
    )
    for sample, type_counts in type_counts_by_sample.items():
        types = rng.permutation(np.repeat(list(type_counts), list(type_counts.values())))
        is_positive = is_positive_by_type[pd.Index(POSITIVE_MARKERS_BY_TYPE).get_indexer(types)]
        values = rng.normal(2 + 6 * is_positive, 0.8) * rng.lognormal(0, gain_sigma, len(PANEL))
        x, y = rng.random((2, len(types))) * 20 * np.sqrt(len(types))
        sample_tables.append(
            pd.DataFrame(values.astype("f4"), columns=PANEL).assign(sample=sample, x=x, y=y, truth=types)
        )
    return pd.concat(sample_tables, ignore_index=True)


def make_tissue_table(n_cells, n_samples, seed=0):
    """Return a simulated tissue table, with the true type in `truth`, and its marker names."""
    table = (
        simulate_tissue_cohort(n_cells, n_samples, seed).to_pandas().rename(columns={"cell_type": "truth"})
    )
    return table, list(MARKERS)


def get_majority_types(clusters, truth):
    """Return, per method, the most frequent type in `truth` for each cluster."""
    sampled_types = np.asarray(truth)[clusters["row"]]
    methods = clusters.columns.difference(["row", "sample", "umap_1", "umap_2"], sort=False)
    return {
        method: pd.crosstab(clusters[method].to_numpy(), sampled_types).idxmax(axis=1) for method in methods
    }


def fit_annotated_model(table, markers=PANEL, rename=lambda method, names: names, **options):
    """Fit a model on `table` and annotate its clusters with `rename(method, majority_types)`."""
    cell_metadata = {"samples": table["sample"], "positions": table[["x", "y"]]}
    model = Conclave(**{"device": "cpu", **options}).fit(table[markers], **cell_metadata)
    names = {
        method: rename(method, cluster_names)
        for method, cluster_names in get_majority_types(model.clusters_, table["truth"]).items()
    }
    return model.annotate(table[markers], names, **cell_metadata)


def get_correct_mask(model, table):
    """Return a mask of the cells that `model` labelled with their true type in `table`."""
    return model.cells_["cell_type"].astype(str) == table["truth"]


def write_true_annotations(run_directory, truth):
    """Write each cluster's most frequent type in `truth` to the annotation files of `run_directory`."""
    for method, names in get_majority_types(
        pd.read_parquet(run_directory / "clusters.parquet"), truth
    ).items():
        path = run_directory / "annotations" / f"annotation_template_{method}.csv"
        annotation_table = pd.read_csv(path)
        annotation_table["annotation"] = annotation_table["cluster_id"].map(names)
        annotation_table.to_csv(path, index=False)
