"""End-to-end tests of annotate.html and report.html in offline Chromium."""

import json

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.annotation import page as clusters
from conclave_gpu.consensus.stages.vote import compute_majority_labels
from conclave_gpu.plotting import tissue_maps
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    get_majority_types,
    make_cohort_table,
    write_true_annotations,
)

METHODS = ["phenograph", "kmeans", "flowsom"]
METHOD_TITLES = ["PhenoGraph", "k-means", "FlowSOM"]
SPECIAL_CHARACTER_NAMES = [
    "</script><b id=bold>x",
    "\"quoted\" & 'single', too",
    "T细胞 γδ",
    "=1+1",
    "{{ 7 * 7 }} $x$",
]


def get_name_input(page, title, cluster_id):
    return page.get_by_label(f"Name of {title} {cluster_id}", exact=True)


def get_displayed_names(page):
    return page.locator("#table input").evaluate_all("(inputs) => inputs.map(({ value }) => value)")


def download_annotations(page, path):
    with page.expect_download() as download_info:
        page.click("#download")
    download_info.value.save_as(path)
    return path


def test_demo_annotations_propagate_to_report(conclave, page_loader, tmp_path):
    conclave("demo", "--out", tmp_path / "demo")
    run = tmp_path / "demo/run"
    truth = pd.read_parquet(tmp_path / "demo/simulated_cohort.parquet")["cell_type"]
    expected_names = get_majority_types(pd.read_parquet(run / "clusters.parquet"), truth)["phenograph"]
    page = page_loader(run / "annotate.html")
    for cluster_id, name in expected_names.items():
        get_name_input(page, "PhenoGraph", cluster_id).fill(name)
    for title in METHOD_TITLES[1:]:
        page.get_by_role("tab", name=title).click()
        page.click("#accept")
    conclave("label", run, "--annotations", download_annotations(page, tmp_path / "names.csv"))
    assert (pd.read_parquet(run / "cells.parquet")["cell_type"] == truth).mean() > 0.95
    page = page_loader(run / "report.html")
    assert set(expected_names) <= set(page.locator("#totals td.clip").all_inner_texts())
    assert "by the analyst" in page.inner_text("#methods")
    assert set(get_displayed_names(page_loader(run / "annotate.html"))) == set(expected_names)


def test_keyboard_completion_multiselect_undo_and_suggestions(run, page_loader):
    page = page_loader(run / "annotate.html")
    initial_names = get_displayed_names(page)
    page.keyboard.type("Odd one\nod")
    page.keyboard.press("Tab")
    page.keyboard.press("Shift+ArrowDown")
    page.keyboard.type("Pair")
    assert get_displayed_names(page) == ["Odd one", "Odd one", "Pair", "Pair", *initial_names[4:]]
    assert "too few methods" in page.inner_text("#vocabulary")
    page.keyboard.press("Control+z")
    assert get_displayed_names(page) == ["Odd one", "Odd one", *initial_names[2:]]
    page.keyboard.press("Control+y")
    assert get_displayed_names(page)[2:4] == ["Pair", "Pair"]
    page.get_by_role("tab", name="k-means").click()
    suggestions = page.locator("#table .row .link").all_inner_texts()
    row_index = next(
        index for index, suggestion in enumerate(suggestions) if suggestion in ("Odd one", "Pair")
    )
    for _ in range(row_index):
        page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    assert get_displayed_names(page)[row_index] == suggestions[row_index]


def test_renaming_vocabulary_entry_updates_all_methods(run, page_loader, tmp_path):
    page = page_loader(run / "annotate.html")
    old_name = page.locator("#vocabulary button").first.inner_text()
    page.locator("#vocabulary button").first.click()
    page.keyboard.type("Renamed")
    names = pd.read_csv(download_annotations(page, tmp_path / "names.csv"))
    assert ((names["annotation"] == "Renamed") == (names["previous"] == old_name)).all()
    assert names.query("annotation == 'Renamed'")["method"].nunique() == 3


def test_coverage_matches_pipeline_majority_vote(run, page_loader, tmp_path):
    page = page_loader(run / "annotate.html")
    for method_index, title in enumerate(METHOD_TITLES[:2]):
        page.get_by_role("tab", name=title).click()
        for cluster_id, name in enumerate([f"only {method_index}", "", f"ONLY  {method_index}", "shared"]):
            get_name_input(page, title, cluster_id).fill(name)
    names = pd.read_csv(download_annotations(page, tmp_path / "names.csv"))
    names["code"] = pd.factorize(names["annotation"].str.lower().str.replace("  ", " "))[0]
    ids, codes = pd.read_parquet(run / "clusters.parquet"), names.set_index(["method", "cluster_id"])["code"]
    method_labels = np.column_stack([codes[method][ids[method]] for method in METHODS])
    expected_coverage = (compute_majority_labels(method_labels, 2) >= 0).mean()
    assert expected_coverage < 0.99
    assert page.inner_text("#coverage").startswith(f"{expected_coverage:.0%} of cells have a consensus")
    assert "only 0" in page.inner_text("#conflicts").lower()


def test_edits_persist_after_reload_and_round_trip_through_csv(run, page_loader, tmp_path):
    page = page_loader(run / "annotate.html")
    initial_names = get_displayed_names(page)
    for cluster_id, name in enumerate(SPECIAL_CHARACTER_NAMES):
        get_name_input(page, "PhenoGraph", cluster_id).fill(name)
    typed_names = get_displayed_names(page)
    csv_path = download_annotations(page, tmp_path / "names.csv")
    assert get_displayed_names(page_loader(run / "annotate.html")) == typed_names
    page.click("#undo")
    assert get_displayed_names(page) == initial_names
    mismatched_table = pd.read_csv(csv_path).assign(clustering="k0000000000")
    mismatched_table.to_csv(tmp_path / "other.csv", index=False)
    page.set_input_files("#file", tmp_path / "other.csv")
    page.get_by_text("another clustering").wait_for()
    assert get_displayed_names(page) == initial_names
    pd.read_csv(csv_path).to_csv(tmp_path / "resaved.csv", sep=";", index=False)
    page.set_input_files("#file", tmp_path / "resaved.csv")
    page.get_by_text("Loaded the names").wait_for()
    assert get_displayed_names(page) == typed_names


def test_edits_synchronize_between_tabs(run, page_loader, tmp_path):
    first_tab = page_loader(run / "annotate.html")
    second_tab = first_tab.context.new_page()
    second_tab.goto(first_tab.url)
    get_name_input(first_tab, "PhenoGraph", 0).fill("Undone")
    get_name_input(second_tab, "PhenoGraph", 1).fill("Second")
    first_tab.locator("#vocabulary").get_by_text("Second").wait_for()
    first_tab.click("#undo")
    get_name_input(first_tab, "PhenoGraph", 2).fill("First")
    second_tab.locator("#vocabulary").get_by_text("First").wait_for()
    edited_rows = pd.read_csv(download_annotations(second_tab, tmp_path / "names.csv")).query(
        "annotation != previous"
    )
    assert dict(zip(edited_rows["cluster_id"], edited_rows["annotation"], strict=True)) == {
        1: "Second",
        2: "First",
    }
    assert get_displayed_names(second_tab) == get_displayed_names(page_loader(run / "annotate.html"))


def test_markup_quotes_and_unicode_are_rendered_as_text(conclave, page_loader, tmp_path):
    markers = dict(zip(PANEL, SPECIAL_CHARACTER_NAMES, strict=False))
    make_cohort_table(dict.fromkeys(SPECIAL_CHARACTER_NAMES, MIXED_TYPE_COUNTS)).drop(columns="truth").rename(
        columns=markers
    ).to_parquet(tmp_path / "in.parquet")
    conclave(
        "cluster", tmp_path / "in.parquet", "--out", run := tmp_path / "<i>run", "--methods", "phenograph"
    )
    page = page_loader(run / "annotate.html")
    assert set(SPECIAL_CHARACTER_NAMES) <= set(page.locator(".ridges .clip").all_inner_texts())
    assert set(SPECIAL_CHARACTER_NAMES) == set(page.locator("#sample-fractions .clip").all_inner_texts())
    for cluster_id, name in enumerate(SPECIAL_CHARACTER_NAMES):
        get_name_input(page, "PhenoGraph", cluster_id).fill(name)
    assert page.locator("#bold").count() == 0
    conclave("label", run, "--annotations", download_annotations(page, tmp_path / "names.csv"))
    page = page_loader(run / "report.html")
    assert page.inner_text("h1") == "<i>run"
    assert set(SPECIAL_CHARACTER_NAMES) <= set(page.locator("#totals td.clip").all_inner_texts())
    assert set(SPECIAL_CHARACTER_NAMES) == {
        text.removesuffix(" (flagged)") for text in page.locator("#sample option").all_inner_texts()
    }
    assert all(name in page.inner_text("#methods") for name in SPECIAL_CHARACTER_NAMES)
    assert page.locator("#bold").count() == 0


def test_flagged_sample_links_to_its_regions(finished_run, page_loader):
    page = page_loader(finished_run / "report.html")
    summary = json.loads((finished_run / "run.json").read_text())["summary"]
    assert summary["flagged"]["c"] in page.inner_text("#flagged")
    page.locator("#flagged button").first.click()
    assert page.locator("#tissue canvas").count() == 5
    neighbors = pd.read_csv(finished_run / "qc/region_neighbours.csv").query("labelling == 'consensus'")
    assert neighbors.nlargest(1, "n_neighbours")["cell_type"].item() in page.inner_text("#regions")
    for button_name in "Zoom to it", "Whole sample", "Next sample":
        page.get_by_role("button", name=button_name).click()
    page.locator("#tissue-legend button").first.click()
    page.select_option("#method-pair", index=2)
    page.locator(".pager select").first.select_option(index=3)
    page.locator("#main-maps canvas").last.hover()
    assert "Confidence" in page.inner_text("#tooltip")


@pytest.mark.parametrize("has_coordinates", [True, False])
def test_pages_render_for_single_sample_and_applied_model(conclave, page_loader, tmp_path, has_coordinates):
    cells = make_cohort_table({"only": MIXED_TYPE_COUNTS}).drop(
        columns=["truth", "sample", *([] if has_coordinates else ["x", "y"])]
    )
    cells.loc[:5, PANEL] = np.nan
    cells.to_parquet(path := tmp_path / "in.parquet")
    conclave("run", path, "--out", tmp_path / "run", "--methods", "kmeans,flowsom")
    conclave("apply", tmp_path / "run", path, "--out", tmp_path / "new")
    assert page_loader(tmp_path / "run/annotate.html").locator("canvas").count() == 1 + has_coordinates
    assert not (tmp_path / "new/annotate.html").exists()
    page = page_loader(tmp_path / "new/report.html")
    assert page.locator("#tissue").count() == has_coordinates
    assert page.locator("#markers rect").count() > 6 * len(PANEL)
    assert "earlier run" in page.inner_text("#methods")


def test_pages_report_downsampling(conclave, run, page_loader, monkeypatch):
    monkeypatch.setattr(tissue_maps, "MAX_CELL_MAP_BYTES", 9 * 600)
    monkeypatch.setattr(tissue_maps, "MAX_TILES", 90)
    monkeypatch.setattr(clusters, "_MAX_CELLS", 500)
    conclave("report", run)
    text = page_loader(run / "report.html").inner_text("#tissue")
    assert "of 1,200 cells; the rest are thinned" in text
    assert "merged for display" in text
    assert "500 of the 3,600 clustered cells" in page_loader(run / "annotate.html").inner_text("#details")


@pytest.mark.parametrize("samples_without_coordinates", [["a"], ["a", "b"]])
def test_pages_render_with_gated_cells_and_missing_coordinates(
    conclave, page_loader, tmp_path, samples_without_coordinates
):
    cells = make_cohort_table(dict.fromkeys("abc", MIXED_TYPE_COUNTS)).drop(columns="truth")
    cells.loc[cells["sample"].isin([*samples_without_coordinates, "c"]), ["x", "y"]] = np.nan
    cells["DNA"] = np.where((cells["sample"] == "c") | (cells.index % 10 == 0), 0, 9)
    cells.to_parquet(path := tmp_path / "in.parquet")
    options = ["--markers", ",".join(PANEL), "--gate", "DNA>1", "--x-column", "x", "--y-column", "y"]
    conclave("run", path, "--out", tmp_path / "run", *options)
    assert get_displayed_names(page_loader(tmp_path / "run/annotate.html"))
    page = page_loader(tmp_path / "run/report.html")
    assert "without values): 720 cells" in page.inner_text("#totals")
    assert "Only cells with DNA>1" in page.inner_text("#methods")
    for _ in range(3):
        page.click("#later")


def test_edit_after_download_persists_after_labeling(conclave, run, page_loader, tmp_path):
    page = page_loader(run / "annotate.html")
    get_name_input(page, "PhenoGraph", 0).fill("First")
    csv_path = download_annotations(page, tmp_path / "names.csv")
    get_name_input(page, "PhenoGraph", 0).fill("Second")
    conclave("label", run, "--annotations", csv_path)
    for _ in range(2):
        assert get_name_input(page_loader(run / "annotate.html"), "PhenoGraph", 0).input_value() == "Second"


def test_csv_import_preserves_manual_names(run, page_loader, tmp_path):
    page = page_loader(run / "annotate.html")
    get_name_input(page, "PhenoGraph", 0).fill("Hers")
    csv_path = download_annotations(page, tmp_path / "hers.csv")
    page.click("#undo")
    get_name_input(page, "PhenoGraph", 1).fill("His")
    page.set_input_files("#file", csv_path)
    page.get_by_text("Loaded the names").wait_for()
    assert [get_name_input(page, "PhenoGraph", cluster_id).input_value() for cluster_id in (0, 1)] == [
        "Hers",
        "His",
    ]


def test_pages_show_merged_types(conclave, run, page_loader, tmp_path):
    unmerged_type, first_type, second_type, *_ = (
        pd.read_parquet(run / "cells.parquet")["cell_type"].value_counts().index
    )
    (merge_table_path := tmp_path / "types.csv").write_text(
        f"cell_type,new_name\n{first_type},Both\n{second_type},Both\n"
    )
    conclave("merge", run, "--table", merge_table_path)
    page = page_loader(run / "report.html")
    assert "merged by a table" in page.inner_text("#methods")
    expected_style = (
        page.locator("#totals td.clip", has_text="Both").locator(".swatch").get_attribute("style")
    )
    page = page_loader(run / "annotate.html")
    merged_swatches = page.locator("#vocabulary button", has_text="→ Both").locator(".swatch").all()
    assert [swatch.get_attribute("style") for swatch in merged_swatches] == [expected_style] * 2
    assert f"{unmerged_type} →" not in page.inner_text("#vocabulary")


def test_subtypes_are_annotated_in_subrun_page(conclave, run, page_loader, tmp_path):
    cell_type = pd.read_parquet(run / "cells.parquet")["cell_type"].mode()[0]
    conclave("subcluster", run, "--type", cell_type)
    (subrun,) = (run / "subclusters").iterdir()
    page = page_loader(subrun / "annotate.html")
    assert page.inner_text("h1") == f"run, {cell_type} subtypes"
    page.locator("#vocabulary button").first.click()
    page.keyboard.type("Finer")
    csv_path = download_annotations(page, tmp_path / "names.csv")
    run_directory = page.inner_text("#message code").split()[2].replace("RUN", str(run))
    conclave("label", run_directory, "--annotations", csv_path)
    assert "Finer" in set(pd.read_parquet(run / "cells.parquet")["cell_subtype"])
    assert f"cells of the type {cell_type} were" in page_loader(subrun / "report.html").inner_text("#methods")


def test_long_labels_fit_and_unknown_cells_trigger_warning(conclave, run, table, page_loader):
    write_true_annotations(
        run, table["truth"].map({"Tumour": "CD11c+ CD14+ HLADR+ MMMM+ WWWW+"}).fillna("Unknown")
    )
    conclave("label", run)
    page = page_loader(run / "report.html")
    assert "Most cells are Unknown in 3 samples" in page.inner_text("#flagged")
    assert page.locator("#confidence text", has_text="WWWW").evaluate("(text) => text.getBBox().x") >= 0
