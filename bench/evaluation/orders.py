"""Rank the paper's normalizations and classifiers on the public datasets, using the `paper` preset.

    python -m bench.evaluation.orders OUT [--scored-cells 20000] [--sample-size 10000]

Requires CONCLAVE_TEST_DATA. Each dataset's study is written to a subdirectory of OUT and can be resumed.
"""

import argparse
import json
import os
from pathlib import Path

import pandas as pd

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.evaluation.datasets import open_study_dataset
from conclave_gpu.evaluation.grid import PipelineGrid
from conclave_gpu.evaluation.study import MethodStudy

CHOICES = {
    "normalize": ["zscore", "minmax", "none", "log"],
    "classify": ["forest", "svm", "umap_vote", "lda", "neighbours"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scored-cells", type=int, default=20_000)
    parser.add_argument("--sample-size", type=int, default=10_000)
    options, backend = parser.parse_args(), select_backend("cpu")
    data_directory, scores = Path(os.environ["CONCLAVE_TEST_DATA"]) / "labelled", {}
    for name, metadata in json.loads((data_directory / "datasets.json").read_text()).items():
        cofactor = metadata["arcsinh_cofactor"]
        input_settings = {"markers": metadata["markers"], "sample_column": metadata["sample_column"] or ""}
        input_settings |= {"transform": "arcsinh" if cofactor else "none", "cofactor": cofactor}
        sizes = {"landmarks": 2000, "sample_size": options.sample_size}
        base_settings = Settings.build({"preset": "paper", "input": input_settings, **sizes})
        dataset = open_study_dataset(
            backend, [data_directory / f"{name}.parquet"], base_settings.input, "cell_type"
        )
        study = MethodStudy(
            dataset, PipelineGrid.build(base_settings, CHOICES), scored_cell_count=options.scored_cells
        )
        scores[name] = study.run(options.out / name)["scores"]
    all_scores = pd.concat(scores, names=["data", None])
    for step, metric in ("normalize", "mcc"), ("normalize", "clusters"), ("classify", "mcc"):
        table = all_scores.pivot_table(metric, "data", step, sort=False)
        print(f"\nMean {metric}\n{table.round(3).to_string()}")


if __name__ == "__main__":
    main()
