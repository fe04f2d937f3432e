"""One search of a template that includes the disputed cells approximates a template per method."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import jensenshannon
from sklearn.neighbors import KNeighborsClassifier

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.stages.template import sample_per_class
from tests.consensus.cohorts import fit_annotated_model, make_tissue_table


def compute_shared_and_separate_scores(table, markers, **options):
    """Return each sample's disagreement and JSD from the shared template, and from a template per method."""
    model, cpu = fit_annotated_model(table, markers, classify="neighbours", **options), select_backend("cpu")
    fitted_model, clustering = model.model_, model.clustering_
    samples, normalizer = pd.factorize(table["sample"])[0], fitted_model.normalizer
    cells = normalizer.compute_features(
        cpu, normalizer.standardize(cpu, table[markers].to_numpy("f4"), samples)
    )
    clustered_cells = normalizer.compute_features(cpu, clustering.values)
    labels = [fitted_model.vocabulary.encode(model.cells_["cell_type"])]
    for method, clusters in clustering.clusters.items():
        method_labels = fitted_model.vocabulary.encode(model.annotations_[method])[clusters]
        rows = sample_per_class(method_labels, fitted_model.settings, method)
        labels.append(KNeighborsClassifier(25).fit(clustered_cells[rows], method_labels[rows]).predict(cells))
    separate_scores = []
    for _, sample_labels in pd.DataFrame(np.transpose(labels)).groupby(samples):
        counts = [
            np.bincount(sample_labels[column], minlength=len(fitted_model.vocabulary.types))
            for column in sample_labels
        ]
        jsd = [jensenshannon(p, q, 2) ** 2 for index, p in enumerate(counts) for q in counts[:index]]
        is_disputed = (
            (sample_labels[1] != sample_labels[2])
            & (sample_labels[2] != sample_labels[3])
            & (sample_labels[1] != sample_labels[3])
        )
        separate_scores.append((100 * is_disputed.mean(), np.mean(jsd)))
    shared_scores = model.qc_["samples"][["disagreement_pct", "jsd"]]
    return shared_scores, pd.DataFrame(separate_scores, columns=shared_scores.columns)


def assert_scores_close(shared_scores, separate_scores):
    """Assert small differences and return the correlations. Print the table in docs/alternatives.md."""
    differences, correlations = (
        (shared_scores - separate_scores).abs().mean(),
        shared_scores.corrwith(separate_scores),
    )
    print(
        pd.DataFrame(
            {
                "shared": shared_scores.mean(),
                "separate": separate_scores.mean(),
                "difference": differences,
                "r": correlations,
            }
        )
    )
    assert differences["disagreement_pct"] < 1.5
    assert differences["jsd"] < 0.01
    return correlations


def test_shared_template_matches_separate_on_simulated_tissue():
    table, markers = make_tissue_table(6000, 6)
    noise_stds = 0.4 + 0.16 * pd.factorize(table["sample"])[0][:, None]
    table[markers] *= np.random.default_rng(0).lognormal(0, noise_stds, (len(table), len(markers)))
    shared_scores, separate_scores = compute_shared_and_separate_scores(
        table, markers, sample_size=4000, settings={"template_size": 200}
    )
    assert separate_scores["disagreement_pct"].max() > 0.5
    # Few cells per sample are disputed here, so the correlation of disagreement would be counting noise.
    assert assert_scores_close(shared_scores, separate_scores)["jsd"] > 0.95


@pytest.mark.parametrize("name", ["upmc_hnscc_codex", "keren_tnbc_mibi"])
def test_shared_template_matches_separate_on_public_tissue(public_data, name):
    markers = json.loads((public_data / "labelled" / "datasets.json").read_text())[name]["markers"]
    table = pd.read_parquet(public_data / "labelled" / f"{name}.parquet")
    table = table.sample(min(len(table), 40_000), random_state=0).sort_index()
    table = table.assign(x=0.0, y=0.0, truth=table["cell_type"])
    assert assert_scores_close(*compute_shared_and_separate_scores(table, markers)).min() > 0.8
