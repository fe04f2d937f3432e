"""Analyse recurrence in the Keren cohort, with true and with permuted outcomes.

    python -m bench.spatial.outcomes [--shuffles 150]

Requires CONCLAVE_TEST_DATA. The channel roles and the type hierarchy are in keren.yaml.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.spatial.feature_directory import load_feature_table
from conclave_gpu.spatial.features.job import compute_features
from conclave_gpu.spatial.metadata_tables import MetadataTable
from conclave_gpu.spatial.outcomes.analysis import AssociationStudy
from conclave_gpu.spatial.outcomes.job import associate_outcome
from conclave_gpu.spatial.outcomes.patients import read_patients
from conclave_gpu.spatial.outcomes.report import format_conclusions
from conclave_gpu.spatial.settings import OutcomeSettings, build_spatial_settings


def analyze_permuted_outcomes(table, patients, settings, seed):
    patients = patients._replace(is_positive=np.random.default_rng(seed).permutation(patients.is_positive))
    outcome_settings = OutcomeSettings(permutations=0, seed=seed)
    study = AssociationStudy(
        table.features, table.values, table.n_cells, patients, [""], settings.features, outcome_settings
    )
    result = study.run(ThreadPool(1))
    p_values, performance = result.ranking.pval, result.get_performance("all")
    return {
        f"share of p under {threshold}": np.mean(p_values < threshold) for threshold in (0.05, 0.25, 0.5)
    } | {
        "any test passes the FDR": result.make_summary()["n_significant"] > 0,
        **{name: performance[name] for name in ("nested_auroc", "optimistic_auroc", "holdout_auroc")},
        "above the range of chance": performance["nested_auroc"] > 0.5 + performance["chance_margin"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffles", type=int, default=150)
    parser.add_argument("--out", type=Path, help="output directory for the features and the report")
    options = parser.parse_args()
    cells_path = Path(os.environ["CONCLAVE_TEST_DATA"]) / "labelled" / "keren_tnbc_mibi.parquet"
    settings = build_spatial_settings(Path(__file__).with_name("keren.yaml"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory, outcomes_path = (
            options.out or Path(temporary_directory) / "keren",
            Path(temporary_directory) / "recurrence.csv",
        )
        pd.read_parquet(cells_path).groupby("patient").recurrence.first().to_csv(outcomes_path)
        print(compute_features([cells_path], output_directory, settings))
        summary = associate_outcome(output_directory, outcomes_path)
        print(format_conclusions(summary), summary, sep="\n")
        table = load_feature_table(output_directory)[0]
        patients = read_patients(MetadataTable(outcomes_path), table.fields, None, None)
    runs = pd.DataFrame(
        analyze_permuted_outcomes(table, patients, settings, seed) for seed in range(options.shuffles)
    )
    print(runs.astype(float).agg(["mean", "std"]).T.round(3))


if __name__ == "__main__":
    main()
