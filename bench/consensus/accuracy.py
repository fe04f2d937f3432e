"""Measure accuracy against published cell types, and the effect of each deviation from the paper.

Each cluster is annotated with its most frequent true type, as an expert would; Unknown counts as incorrect.
Requires CONCLAVE_TEST_DATA.
"""

import argparse
import json
import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, matthews_corrcoef, roc_auc_score

from conclave_gpu import Conclave
from conclave_gpu.consensus.stages.vote import restore_separated_clusters

IMAGING_DATASETS = ["keren_tnbc_mibi", "upmc_hnscc_codex", "mccaffrey_tb_mibi"]
CYTOMETRY_DATASETS = [
    "mem_pbmc_cytof",
    "flowsom_mouse_flow",
    "samusik01_cytof",
    "levine13_cytof",
    "liu_pbmc_cytof",
    "hipc_tcell_flow",
    "nilsson_rare_flow",
]
# Each ablation reverts one deviation from the paper: (settings, replacement functions by patch target).
ABLATIONS = {
    "default": ({}, {}),
    "per-sample z-scores": ({"normalize": "zscore"}, {}),
    "no alignment": ({"per_sample": False}, {}),
    "no marker weights": (
        {},
        {
            "consensus.stages.marker_weights._compute_weights": lambda cells, _groups, _ranges: (
                1 / cells.std(axis=0)
            )
        },
    ),
    "equal draws from the strata": ({"sampling": "stratified_equal"}, {}),
    "30 neighbours, resolution 1": ({"parameters": {"phenograph": {"n_neighbors": 30, "resolution": 1}}}, {}),
    "no protection of separate clusters": (
        {},
        {f"consensus.model.{restore_separated_clusters.__name__}": lambda *arguments: arguments[-1]},
    ),
    "neighbour vote": ({"classify": "neighbours"}, {}),
    "no safeguards": ({"safeguards": False}, {}),
    "paper preset": ({"preset": "paper"}, {}),
}


class LabeledDataset(NamedTuple):
    values: pd.DataFrame
    truth: np.ndarray
    samples: pd.Series | None
    cofactor: float | None


def load_labeled_dataset(name):
    data_directory = Path(os.environ["CONCLAVE_TEST_DATA"]) / "labelled"
    metadata = json.loads((data_directory / "datasets.json").read_text())[name]
    table = pd.read_parquet(data_directory / f"{name}.parquet")
    samples = table[metadata["sample_column"]] if metadata["sample_column"] else None
    return LabeledDataset(
        table[metadata["markers"]], table["cell_type"].to_numpy(str), samples, metadata["arcsinh_cofactor"]
    )


def score_dataset(dataset, settings, seed):
    model = Conclave(cofactor=dataset.cofactor, settings=settings, random_state=seed, device="cpu")
    clusters = model.fit(dataset.values, samples=dataset.samples).clusters_
    sampled_truth = dataset.truth[clusters["row"]]
    annotations = {
        method: pd.crosstab(clusters[method], sampled_truth).idxmax(axis=1) for method in model.annotations_
    }
    cells = model.annotate(dataset.values, annotations, samples=dataset.samples).cells_
    types = pd.Index(np.unique(dataset.truth))
    truth, predicted = types.get_indexer(dataset.truth), types.get_indexer(cells["cell_type"])
    is_known = predicted >= 0
    return {
        "mcc": matthews_corrcoef(truth, predicted),
        "macro_f1": f1_score(truth, predicted, labels=range(len(types)), average="macro", zero_division=0),
        "auroc": roc_auc_score((truth == predicted)[is_known], cells["confidence"][is_known]),
        "unknown": 1 - is_known.mean(),
        "clusters": sum(map(len, annotations.values())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=IMAGING_DATASETS + CYTOMETRY_DATASETS)
    parser.add_argument("--variants", nargs="+", default=list(ABLATIONS), choices=ABLATIONS)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    datasets = {name: load_labeled_dataset(name) for name in options.sets}
    for variant in options.variants:
        settings, replacements = ABLATIONS[variant]
        with ExitStack() as patches:
            for target, function in replacements.items():
                patches.enter_context(patch(f"conclave_gpu.{target}", function))
            rows = {
                name: pd.DataFrame(
                    score_dataset(dataset, settings, seed) for seed in range(options.seeds)
                ).mean()
                for name, dataset in datasets.items()
            }
        print(f"\n{variant}\n{pd.DataFrame(rows).T.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
