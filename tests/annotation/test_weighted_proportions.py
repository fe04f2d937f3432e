"""Proportions from a balanced subsample must describe the cohort, in which one type has 0.5% of the cells."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

from conclave_gpu import Conclave, pl, tl
from conclave_gpu.algorithms.weighted_medians import compute_weighted_medians
from conclave_gpu.annotation import page as annotation_page
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import jobs, known_labels
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from tests.consensus.cohorts import PANEL, get_majority_types, make_cohort_table

RARE_TYPE = "NK"
TYPE_COUNTS = {
    "large": {"Tumour": 66_000, "Stroma": 12_000, "CD4 T": 8_000, "B cell": 3_650, RARE_TYPE: 350},
    "medium": {"Tumour": 2_000, "Stroma": 2_000, "CD4 T": 3_500, "B cell": 1_410, RARE_TYPE: 90},
    "small": {"Tumour": 100, "Stroma": 200, "CD4 T": 240, "B cell": 400, RARE_TYPE: 60},
}
OPTIONS = {"sample_size": 6_000, "normalize": "none"}
# The rare type has over 60 subsampled cells, so even a simple count would have a standard error below 13%.
RELATIVE_TOLERANCE = 0.15
CAPTION = "Rare populations are over-represented"


@pytest.fixture(scope="module")
def cohort():
    return make_cohort_table(TYPE_COUNTS)


def run_pipeline(cells, directory, **options):
    cells.to_parquet(directory / "cells.parquet")
    settings = Settings.build({"input": {"markers": PANEL}, **OPTIONS, **options})
    backend = select_backend("cpu", None)
    return jobs.run_pipeline([directory / "cells.parquet"], directory / "run", settings, backend).path


@pytest.fixture(scope="module")
def weighted_run(cohort, tmp_path_factory):
    return run_pipeline(cohort, tmp_path_factory.mktemp("weighted"))


@pytest.fixture(scope="module")
def clusters(weighted_run):
    return pd.read_parquet(weighted_run / "clusters.parquet")


@pytest.fixture(scope="module")
def weights(weighted_run):
    return np.load(weighted_run / "clustering.npz")["weights"].astype(float)


@pytest.fixture(scope="module")
def cluster_types(clusters, cohort):
    return get_majority_types(clusters, cohort["truth"])


def assert_true_percentages(percentages, types, cohort):
    """Check the sum of the clusters' `percentages` for each of their `types`."""
    expected = 100 * cohort["truth"].value_counts(normalize=True)
    actual = pd.Series(np.asarray(percentages)).groupby(np.asarray(types)).sum()
    assert actual.to_dict() == pytest.approx(expected.to_dict(), rel=RELATIVE_TOLERANCE)


def compute_overlap_fractions(clusters, weights, first, second):
    return pd.crosstab(clusters[first], clusters[second], weights, aggfunc="sum", normalize="index")


def parse_percentage(text):
    return float(re.search(r"([\d.]+)%", text)[1])


@pytest.mark.parametrize("row_count", [1, 2, 7, 50])
def test_weighted_medians_equal_medians_of_repeated_rows(row_count):
    rng = np.random.default_rng(row_count)
    values, repeats = rng.normal(size=(row_count, 30)).round(1).astype("f4"), rng.integers(1, 4, row_count)
    values[1:][rng.random((row_count - 1, 30)) < 0.3] = np.nan
    expected = np.nanmedian(np.repeat(values, repeats, axis=0), axis=0)
    np.testing.assert_array_equal(compute_weighted_medians(values, repeats), expected)
    assert np.isnan(compute_weighted_medians(values * np.nan, repeats)).all()


def test_tables_have_cohort_percentages_and_subsample_counts(weighted_run, cohort, clusters, cluster_types):
    assert (cohort["truth"] == RARE_TYPE).mean() == 0.005
    assert (cohort["truth"][clusters["row"]] == RARE_TYPE).mean() > 0.01
    for method, types in cluster_types.items():
        for table in (
            pd.read_csv(weighted_run / f"annotations/annotation_template_{method}.csv"),
            pd.read_csv(weighted_run / f"annotations/cluster_medians_{method}.csv"),
            pd.read_csv(weighted_run / "qc/clusters.csv").query("method == @method"),
        ):
            assert table["n_cells"].tolist() == np.bincount(clusters[method]).tolist()
            assert_true_percentages(table["estimated_pct"], types, cohort)
    for (first, _), table in pd.read_csv(weighted_run / "qc/overlaps.csv").groupby(["first", "second"]):
        types = table["first_cluster"].map(cluster_types[first])
        assert_true_percentages(100 * table["estimated_cells"] / len(cohort), types, cohort)
    embedding = pd.read_parquet(weighted_run / "qc/embedding.parquet")
    assert_true_percentages(
        100 * embedding["weight"] / len(cohort), cohort["truth"][embedding["row"]], cohort
    )


def test_medians_are_weighted(weighted_run, weights, clusters):
    values = pd.DataFrame(np.load(weighted_run / "clustering.npz")["values"], columns=PANEL)
    types = pd.read_parquet(weighted_run / "qc/embedding.parquet")["cell_type"]
    type_medians = pd.read_csv(weighted_run / "qc/markers.csv").set_index(["cell_type", "marker"])["median"]
    cluster_medians = pd.read_csv(weighted_run / "annotations/cluster_medians_kmeans.csv")
    for labels, medians in (types, type_medians.unstack()), (clusters["kmeans"], cluster_medians):
        for label, group in values.groupby(labels):
            expected = compute_weighted_medians(group.to_numpy(), weights[group.index])
            np.testing.assert_allclose(medians.loc[label, PANEL], expected, atol=6e-4)  # three decimals


def test_annotate_from_column_uses_cohort_sizes(conclave, weighted_run, cohort, cluster_types, tmp_path):
    run = shutil.copytree(weighted_run, tmp_path / "run")
    output = conclave("annotate", run, "--from-column", "truth").output
    assert "(100% of cells)" in output
    table = pd.read_csv(run / "annotations/annotation_template_kmeans.csv")
    assert_true_percentages(table["estimated_pct"], table["annotation"], cohort)
    table.loc[cluster_types["kmeans"] == "Tumour", ["annotation", "automatic"]] = "", "Tumour"
    table.to_csv(run / "annotations/annotation_template_kmeans.csv", index=False)
    output = conclave("annotate", run, "--from-column", "truth").output
    named_percentage = parse_percentage(re.search(r"kmeans: .*", output)[0])
    assert named_percentage == pytest.approx(100 * (cohort["truth"] != "Tumour").mean(), abs=2)


def test_label_densities_are_relative_to_cohort_sizes(weighted_run, cohort, cluster_types, monkeypatch):
    monkeypatch.setattr(known_labels, "match_labels", lambda cluster_ids, sizes, *_: sizes)
    run, backend = RunDirectory.open(weighted_run), select_backend("cpu", None)
    for method, sizes in known_labels.match_label_column(run, "truth", backend).items():
        assert_true_percentages(100 * sizes / len(cohort), cluster_types[method], cohort)


def test_python_api_exposes_and_applies_weights(cohort, weighted_run):
    anndata = pytest.importorskip("anndata")
    model = Conclave(device="cpu", **OPTIONS).fit(cohort[PANEL], samples=cohort["sample"])
    assert_true_percentages(
        100 * model.weights_ / len(cohort), cohort["truth"][model.clusters_["row"]], cohort
    )
    adata = anndata.AnnData(cohort[PANEL].rename(index=str), obs=cohort[["sample"]].rename(index=str))
    tl.conclave(adata, sample_key="sample", device="cpu", **OPTIONS)
    assert_true_percentages(100 * adata.obs["conclave_weight"] / len(cohort), cohort["truth"], cohort)
    expected = compute_overlap_fractions(model.clusters_, model.weights_, "kmeans", "flowsom")
    for result in model, adata, weighted_run:
        fractions = pl.overlaps(result, "kmeans", "flowsom").axes[0].images[0].get_array()
        np.testing.assert_allclose(np.sort(fractions), np.sort(expected), atol=1e-5)
    for result in model, weighted_run:
        assert CAPTION in pl.embedding(result).get_supxlabel()
    heatmaps = [pl.heatmap(result).axes[0].images[0].get_array() for result in (model, weighted_run)]
    np.testing.assert_allclose(*heatmaps, atol=1e-4)


@pytest.mark.parametrize("max_cells", [100_000, 4_000])
def test_annotation_page_shows_cohort_percentages(
    conclave, weighted_run, cohort, clusters, cluster_types, page_loader, tmp_path, monkeypatch, max_cells
):
    monkeypatch.setattr(annotation_page, "_MAX_CELLS", max_cells)
    run = shutil.copytree(weighted_run, tmp_path / "run")
    conclave("annotate", run, "--from-column", "truth")
    page = page_loader(run / "annotate.html")
    types = cluster_types["phenograph"]
    labels = page.locator("#table .row:not(.header-row) > .number").all_inner_texts()
    displayed_types = types[[*map(int, labels[::3])]]
    assert_true_percentages([*map(parse_percentage, labels[1::3])], displayed_types, cohort)
    page.get_by_label(f"Name of PhenoGraph {types.index[types == RARE_TYPE].item()}", exact=True).click()
    assert parse_percentage(page.inner_text("#details > h3")) == pytest.approx(0.5, rel=RELATIVE_TOLERANCE)
    assert CAPTION in page.inner_text("#details")
    subsample_counts = cohort.loc[clusters["row"]].value_counts(["sample", "truth"])
    for name in "Tumour", RARE_TYPE:
        page.locator("#vocabulary").get_by_role("button", name=name).click()
        rows = page.locator("#sample-fractions .bar-row").all_inner_texts()
        expected = 100 * (cohort["truth"] == name).groupby(cohort["sample"]).mean()
        actual = {row.split()[0]: parse_percentage(row) for row in rows}
        assert actual.keys() == TYPE_COUNTS.keys()
        for sample, percentage in actual.items():
            # Three standard errors of a count, since the smallest sample has few displayed cells of a type.
            cell_count = subsample_counts[sample, name] * min(1, max_cells / len(clusters))
            assert percentage == pytest.approx(expected[sample], rel=3 / np.sqrt(cell_count))
    # The cells outside the rare type are mostly tumour cells, so the high mode of PanCK is the taller one.
    outline = page.locator(".ridges > div", has_text="PanCK").locator("polygon").first.get_attribute("points")
    heights = 1 - np.array([point.split(",")[1] for point in outline.split()[1:-1]], float)
    assert heights[22:].sum() / heights.sum() == pytest.approx(0.684, abs=0.03)
    page.locator("#vocabulary").get_by_role("button", name="Tumour").click()
    page.keyboard.press("Delete")
    expected_coverage = 100 * (cohort["truth"] != "Tumour").mean()
    assert parse_percentage(page.inner_text("#coverage")) == pytest.approx(expected_coverage, abs=3)


def test_report_shows_weighted_overlaps_and_caption(weighted_run, clusters, weights, page_loader):
    page = page_loader(weighted_run / "report.html")
    assert CAPTION in page.inner_text("#clustering")
    expected = compute_overlap_fractions(clusters, weights, "phenograph", "kmeans")
    tooltips = page.locator("#overlaps rect").evaluate_all(
        "(cells) => cells.filter(({ tooltip }) => tooltip).map(({ tooltip }) => tooltip())"
    )
    assert len(tooltips) == (expected > 0.01).sum(axis=None)
    for tooltip in tooltips:
        row, column = map(int, re.findall(r"· (\d+)", tooltip))
        assert parse_percentage(tooltip) == pytest.approx(100 * expected.loc[row, column], abs=0.06)


def test_outputs_without_weights_have_no_estimates(cohort, tmp_path, page_loader):
    run = run_pipeline(cohort[::20], tmp_path, sampling="random", sample_size=2_000)
    for path in (*run.glob("annotations/*.csv"), *run.glob("qc/*.csv")):
        assert "estimated" not in path.read_text()
    assert "weight" not in pd.read_parquet(run / "qc/embedding.parquet")
    assert not pl.embedding(run).get_supxlabel()
    assert CAPTION not in page_loader(run / "report.html").inner_text("main")
    details = page_loader(run / "annotate.html").inner_text("#details")
    assert "of those clustered" in details and CAPTION not in details
