"""Tests of assigning single cells to signature types, and of the commands that use those types."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.annotation import cell_assignment
from conclave_gpu.annotation.signatures import STARTER_SIGNATURES_PATH, read_signatures
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs
from conclave_gpu.consensus.settings import Settings
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, POSITIVE_MARKERS_BY_TYPE, make_cohort_table

POPULATIONS = {
    "CD4 T": ("CD45 CD3 CD4", 1200),
    "Treg": ("CD45 CD3 CD4 FoxP3", 30),
    "CD8 T": ("CD45 CD3 CD8", 700),
    "B": ("CD45 CD20 HLA-DR", 500),
    "Monocyte": ("CD45 CD14 CD11b HLA-DR", 500),
    "NK": ("CD45 CD56 CD16 CD11b", 300),
    "Granulocyte": ("CD45 CD66b CD16 CD11b", 400),
}
MARKERS = ["CD45", "CD3", "CD4", "CD8", "FoxP3", "CD20", "HLA-DR", "CD14", "CD11b", "CD56", "CD16", "CD66b"]
SIGNATURE_CSV = """cell_type,CD45,CD3,CD4,CD8,FoxP3,CD20,CD14,CD56,CD66b
CD4 T,+,+,+,-,-,,,,
Treg,+,+,+,-,+,,,,
CD8 T,+,+,-,+,,,,,
B,+,-,,,,+,,,
Monocyte,+,-,,,,,+,,
NK,+,-,,,,,,+,
Granulocyte,+,-,,,,,,,+
"""
METHODS = ("kmeans", "flowsom")


def simulate_cells(populations=POPULATIONS, markers=MARKERS, *, is_sparse=False, seed=0):
    """Return values and true types: Gaussian as after arcsinh, or log-normal on a mostly zero background."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(list(populations), [count for _, count in populations.values()]))
    is_positive = np.array([np.isin(markers, populations[name][0].split()) for name in truth])
    values = rng.normal(0.5 + 3 * is_positive, 0.4)
    if is_sparse:
        background = rng.exponential(0.03, values.shape) * (rng.random(values.shape) < 0.3)
        values = (is_positive * rng.lognormal(0, 0.7, values.shape) + background) * rng.uniform(
            1, 50, len(markers)
        )
    return values.astype("f4"), truth


def assign_types(values, signatures, markers=MARKERS):
    standardized = (values - np.median(values, axis=0)) / np.maximum(values.std(axis=0), 1e-6)
    names, codes = cell_assignment.assign_cell_types(
        select_backend("cpu", 1), signatures, standardized, standardized, markers
    )
    return np.array([*names, "Unknown"])[codes]


def compute_min_recall(predicted, truth):
    return pd.Series(predicted == truth).groupby(truth).mean().min()


@pytest.fixture
def parse_signatures(tmp_path):
    def parse_csv(csv_text=SIGNATURE_CSV):
        (tmp_path / "signatures.csv").write_text(csv_text)
        return read_signatures(tmp_path / "signatures.csv", MARKERS)

    return parse_csv


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_every_listed_type_is_assigned(parse_signatures, is_sparse, seed):
    values, truth = simulate_cells(is_sparse=is_sparse, seed=seed)
    assert compute_min_recall(assign_types(values, parse_signatures()), truth) > 0.9


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("unlisted_type", ["CD8 T", "B", "NK"])
def test_unlisted_population_is_unknown(parse_signatures, unlisted_type, is_sparse):
    values, truth = simulate_cells(is_sparse=is_sparse)
    signatures = {name: rules for name, rules in parse_signatures().items() if name != unlisted_type}
    expected = np.where(truth == unlisted_type, "Unknown", truth)
    assert compute_min_recall(assign_types(values, signatures), expected) > 0.9


@pytest.mark.parametrize("absent_type", ["Treg", "NK"])
def test_absent_type_gets_no_cells(parse_signatures, absent_type):
    values, truth = simulate_cells({name: spec for name, spec in POPULATIONS.items() if name != absent_type})
    predicted = assign_types(values, parse_signatures())
    assert absent_type not in predicted
    assert compute_min_recall(predicted, truth) > 0.97


def test_debris_and_constant_marker_do_not_change_types(parse_signatures):
    values, truth = simulate_cells()
    values[:10], values[:, MARKERS.index("CD45")] = 3 * values.max(axis=0), 1
    predicted = assign_types(values, parse_signatures())
    assert compute_min_recall(predicted[10:], truth[10:]) > 0.9
    assert set(predicted[:10]) == {"Unknown"}


@pytest.mark.parametrize("artifact_count", [40, 110, 220])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_artifacts_do_not_make_noise_markers_positive(tmp_path, artifact_count, seed):
    table = make_cohort_table({"a": dict.fromkeys(MIXED_TYPE_COUNTS, 600)}, seed)
    values = table[PANEL].to_numpy(copy=True)
    values[:artifact_count] = np.random.default_rng(seed).uniform(0, 8, (artifact_count, len(PANEL)))
    signs = {
        name: np.where(np.isin(PANEL, POSITIVE_MARKERS_BY_TYPE[name]), "+", "-") for name in MIXED_TYPE_COUNTS
    }
    pd.DataFrame(signs, PANEL).T.to_csv(tmp_path / "signatures.csv")
    predicted = assign_types(values, read_signatures(tmp_path / "signatures.csv", PANEL), PANEL)
    assert (predicted == table["truth"])[artifact_count:].mean() > 0.99


def test_cells_beyond_fitted_subset_are_assigned(parse_signatures, monkeypatch):
    monkeypatch.setattr(cell_assignment, "_MAX_FITTED_CELLS", 2000)
    values, truth = simulate_cells()
    assert compute_min_recall(assign_types(values, parse_signatures()), truth) > 0.9


@pytest.mark.parametrize(
    ("omitted_markers", "expected_types"),
    [
        ([], {"Monocyte": "Monocyte or macrophage", "NK": "NK cell", "Granulocyte": "Neutrophil"}),
        (["CD11b", "CD66b", "HLA-DR"], {"Monocyte": "Myeloid cell", "Granulocyte": "Unknown"}),
    ],
)
def test_starter_names_myeloid_and_nk_cells(omitted_markers, expected_types):
    markers = [marker for marker in MARKERS if marker not in omitted_markers]
    values, truth = simulate_cells(markers=markers)
    predicted = assign_types(values, read_signatures(STARTER_SIGNATURES_PATH, markers), markers)
    for name, expected_type in expected_types.items():
        assert (predicted[truth == name] == expected_type).mean() > 0.95


def test_types_with_identical_rules_are_not_assigned(parse_signatures):
    values, truth = simulate_cells()
    predicted = assign_types(values, parse_signatures(SIGNATURE_CSV + "Other B,+,-,,,,+,,,\n"))
    assert set(predicted[truth == "B"]) == {"Unknown"}


def test_fractional_entry_selects_intermediate_cells(parse_signatures):
    values, truth = simulate_cells(POPULATIONS | {"Dim": ("CD45 CD11b HLA-DR", 200)})
    values[truth == "Dim", MARKERS.index("CD14")] += 1.5
    signatures = parse_signatures(
        "Populations,level,CD3,CD11b,HLA.DR,CD14\nMonocyte,Myeloid,-1,1,1,1\nDim,Myeloid,-1,1,1,-0.1\n"
        "B,Lymphoid,-1,NA,1,-1\n"
    )
    expected = np.where(np.isin(truth, list(signatures)), truth, "Unknown")
    assert compute_min_recall(assign_types(values, signatures), expected) > 0.9


@pytest.mark.parametrize(
    ("csv_text", "expected_levels"),
    [
        (",CD3,CD4,CD8\nT,1,0,0\nB,-1,0,\n", [1]),  # ACDC: 0 is either
        ("Population,CD3,CD4,CD8\nT,1,0,NA\nB,-1,,-0.5\n", [0.5, 1]),  # Scyan: 0 is intermediate
        ("type,frequency,CD3\nT,0.6,1\nB,0.1,-1\n", [1]),
    ],
)
def test_numeric_entries_follow_table_convention(parse_signatures, csv_text, expected_levels):
    assert sorted(rule.target_level for rule in parse_signatures(csv_text)["T"]) == expected_levels


@pytest.fixture(scope="module")
def signature_run(tmp_path_factory):
    """A finished run with fewer clusters than types, whose signature file no longer exists."""
    directory = tmp_path_factory.mktemp("signatures")
    pd.DataFrame(simulate_cells()[0], columns=MARKERS).to_parquet(directory / "cells.parquet")
    (signature_path := directory / "signatures.csv").write_text(SIGNATURE_CSV)
    settings = Settings.build(
        {"methods": METHODS, "parameters": {method: {"n_clusters": 5} for method in METHODS}}
    )
    jobs.run_pipeline(
        [directory / "cells.parquet"], directory / "run", settings, select_backend("cpu", 1), signature_path
    )
    signature_path.unlink()
    return directory / "run"


@pytest.fixture
def run(signature_run, tmp_path):
    return shutil.copytree(signature_run, tmp_path / "run")


def read_types(run):
    return pd.read_parquet(run / "cells.parquet")["cell_type"].astype(str).to_numpy()


def rename_clusters(run, method, old_name, new_name):
    """Rename the clusters of `method` that have `old_name`, and return their cells' rows."""
    path = run / f"annotations/annotation_template_{method}.csv"
    table, clusters = pd.read_csv(path, keep_default_na=False), pd.read_parquet(run / "clusters.parquet")
    is_renamed = table["annotation"] == old_name
    table.assign(annotation=table["annotation"].mask(is_renamed, new_name)).to_csv(path, index=False)
    return clusters["row"][clusters[method].isin(table["cluster_id"][is_renamed])].to_numpy()


def test_types_without_cluster_survive_label_and_apply(conclave, run, signature_run, tmp_path):
    expected = read_types(run)
    assert compute_min_recall(expected, simulate_cells()[1]) > 0.9
    assert "assigned individually" in (run / "report.html").read_text()
    conclave("label", run, "--no-report")
    conclave("apply", run, signature_run.parent / "cells.parquet", "--out", tmp_path / "new", "--no-report")
    assert read_types(run).tolist() == read_types(tmp_path / "new").tolist() == expected.tolist()


@pytest.mark.parametrize(("name", "expected_type"), [("Mine", "Mine"), ("", "Unknown")])
def test_manual_entry_under_one_method_wins(conclave, run, name, expected_type):
    rows = rename_clusters(run, "kmeans", "CD8 T", name)
    conclave("label", run, "--no-report")
    assert (read_types(run)[rows] == expected_type).mean() > 0.98
    assert "B" in read_types(run)


@pytest.mark.parametrize("name", ["Mine", "Unknown", "CD8 T"])
def test_name_in_emptied_column_changes_only_its_cluster(conclave, run, name):
    expected = read_types(run)
    rows = rename_clusters(run, "kmeans", "CD8 T", name)
    for other_name in POPULATIONS.keys() - {"CD8 T"}:
        rename_clusters(run, "kmeans", other_name, "")
    result = conclave("label", run, "--no-report")
    assert "are erased" in " ".join(result.output.split())
    assert (read_types(run)[rows] == name).mean() > 0.98
    assert np.delete(read_types(run) == expected, rows).mean() > 0.99


def test_type_without_cluster_can_be_merged_and_subclustered(conclave, run, tmp_path):
    expected = read_types(run) == "Treg"
    (tmp_path / "types.csv").write_text("cell_type,new_name\nTreg,Regulatory\n")
    conclave("merge", run, "--table", tmp_path / "types.csv", "--no-report")
    assert ((read_types(run) == "Regulatory") == expected).all()
    conclave("subcluster", run, "--type", "Regulatory", "--no-report")
    assert ((read_types(run) == "Regulatory") == expected).all()


def test_annotate_without_signatures_discards_cell_types(conclave, run):
    conclave("annotate", run, "--no-report")
    conclave("label", run)
    assert not set(read_types(run)) & set(POPULATIONS)
    assert "assigned individually" not in (run / "report.html").read_text()


def test_subtypes_follow_a_manual_name_that_is_merged_into_the_replaced_name(conclave, run, tmp_path):
    rename_clusters(run, "kmeans", "B", "Mine")
    rename_clusters(run, "flowsom", "B", "Mine")
    conclave("label", run, "--no-report")
    conclave("subcluster", run, "--type", "Mine", "--no-report")
    (tmp_path / "types.csv").write_text("cell_type,new_name\nMine,B\n")
    conclave("merge", run, "--table", tmp_path / "types.csv", "--no-report")
    assert list(json.loads((run / "run.json").read_text())["subtypes"]) == ["B"]
