"""Measure the lineage accuracy of the starter signatures on the public labelled datasets.

python -m bench.annotation.signatures [--seeds 3] [NAME...]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import pandas as pd

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs
from conclave_gpu.consensus.settings import Settings

# Written by a language model. Samusik's gates have no names, so their marker medians set their lineages.
# A published class without a single lineage (unassigned cells, progenitors, "other immune") is not scored.
LINEAGES = {
    "T": "T cell|CD4 T cell|CD8 T cell|Regulatory T cell|Gamma delta T cell|NKT cell|CD4 T|CD8 T|CD4_T|CD8_T|"
    "CD3_T|Treg|CD4 T cells|CD8 T cells|gd T cells|NK T cells|gate_03|gate_04|gate_21",
    "B": "B cell|Plasma cell|B|IgM+ B|IgM- B|B cells|gate_01|gate_12|gate_13|gate_14|gate_24",
    "NK": "NK cell|NK|NK cells|gate_20",
    "myeloid": "Monocyte or macrophage|Dendritic cell|Plasmacytoid dendritic cell|Neutrophil|Eosinophil|"
    "Myeloid cell|Basophil|Mast cell|Monocyte|DC|Macrophage|DC_Mono|Mono_neutrophil|Granulocyte|APC|"
    "gate_02|gate_05|gate_08|gate_15|gate_16|gate_17|gate_22|gate_23",
    "epithelial": "Epithelial or tumour cell|Tumor|Tumor (Ki67+)|Tumor (Podo+)|Tumor (CD21+)|Tumor (CD20+)|"
    "Tumor (CD15+)",
    "endothelial": "Endothelial cell|Lymphatic endothelial cell|Endothelial|Vessel|Lymph vessel",
    "mesenchymal": "Fibroblast or smooth muscle cell|Mesenchyme|Stromal / Fibroblast",
}
LINEAGE_BY_TYPE = {name: lineage for lineage, names in LINEAGES.items() for name in names.split("|")}


def label_with_starter_signatures(data_directory, name, output_directory, seed=0):
    """Return the published and predicted type of each cell of dataset `name` that has a known lineage."""
    metadata, path = (
        json.loads((data_directory / "datasets.json").read_text())[name],
        data_directory / f"{name}.parquet",
    )
    input_settings = {"markers": metadata["markers"], "sample_column": metadata["sample_column"]}
    if metadata["arcsinh_cofactor"]:
        input_settings |= {"transform": "arcsinh", "cofactor": metadata["arcsinh_cofactor"]}
    settings = Settings.build({"seed": seed, "input": input_settings})
    jobs.run_pipeline(
        [path], output_directory, settings, select_backend("cpu", None), "starter", write_reports=False
    )
    published, predicted = (
        pd.read_parquet(table_path)["cell_type"].astype(str)
        for table_path in (path, output_directory / "cells.parquet")
    )
    return pd.DataFrame({"published": published, "predicted": predicted})[published.isin(LINEAGE_BY_TYPE)]


def compute_lineage_accuracy(cells):
    """Return the fractions of `cells` whose predicted lineage is correct, unknown and incorrect."""
    correct_fraction = (
        cells["published"].map(LINEAGE_BY_TYPE) == cells["predicted"].map(LINEAGE_BY_TYPE)
    ).mean()
    unknown_fraction = (cells["predicted"] == "Unknown").mean()
    return {
        "correct": correct_fraction,
        "unknown": unknown_fraction,
        "wrong": 1 - correct_fraction - unknown_fraction,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    options, data_directory = parser.parse_args(), Path(os.environ["CONCLAVE_TEST_DATA"]) / "labelled"
    for name in options.names or json.loads((data_directory / "datasets.json").read_text()):
        with tempfile.TemporaryDirectory() as directory:
            runs = [
                label_with_starter_signatures(data_directory, name, Path(directory, f"{seed}"), seed)
                for seed in range(options.seeds)
            ]
        if not len(runs[0]):  # none of its types has a lineage
            continue
        table = pd.DataFrame(map(compute_lineage_accuracy, runs))
        means = ", ".join(f"{column} {value:.1%}" for column, value in table.mean().items())
        print(f"{name}: {means} of {len(runs[0]):,} cells; min correct {table['correct'].min():.1%}")


if __name__ == "__main__":
    main()
