import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import tifffile
import yaml
from scipy.spatial.distance import cdist

from conclave_gpu.backends import select_backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.imaging.discovery import find_fields
from conclave_gpu.imaging.pixie import cleanup
from conclave_gpu.imaging.pixie.job import run_pixie
from conclave_gpu.imaging.settings import AuditSettings, ImagingSettings, RelabelRule, TypeRoles
from conclave_gpu.results.lock import lock_output_directory
from tests.annotation.conftest import browser, page_loader  # noqa: F401
from tests.imaging.tissue import (
    CHANNELS,
    SMALL_SOM_SETTINGS,
    SyntheticField,
    snapshot_files,
    write_cohort,
    write_mask,
)

SETTINGS = {"pixels": SMALL_SOM_SETTINGS, "cells": SMALL_SOM_SETTINGS | {"metaclusters": 4, "passes": 50}}
CELL_TYPES = ["T", "B", "Macrophage", "Tumour"]


class PixieCohort(NamedTuple):
    root: Path
    fields: dict[str, SyntheticField]


def run_pixie_on_cohort(root, output_directory, backend, write_reports=False, tile_side=None):
    fields = find_fields(root / "images", root / "masks", tile_side=tile_side)
    run_pixie(
        fields,
        output_directory,
        parse_setting(ImagingSettings, SETTINGS),
        backend,
        write_reports=write_reports,
    )
    return pd.read_parquet(output_directory / "cells.parquet")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("cohort")
    synthetic_fields = write_cohort(root)
    input_files = snapshot_files(root)
    run_pixie_on_cohort(root, root / "run", select_backend("cpu"), write_reports=True)
    assert input_files.items() <= snapshot_files(root).items()
    return PixieCohort(root, synthetic_fields)


@pytest.fixture
def run_directory(cohort, tmp_path, monkeypatch):
    """A copy of the finished run, with SOM training disabled."""
    monkeypatch.setattr("conclave_gpu.imaging.pixie.clusters.train_maps", None)
    return shutil.copytree(cohort.root / "run", tmp_path / "run")


@pytest.fixture
def remap(conclave, run_directory):
    return lambda *options, status=0: (
        conclave("remap", run_directory, "--no-report", *options, status=status).output
    )


def read_cells_with_truth(run_directory, cohort):
    cells = pd.read_parquet(run_directory / "cells.parquet")
    return cells.assign(
        truth=[
            cohort.fields[fov].channel_by_label[label]
            for fov, label in zip(cells.fov, cells.label, strict=True)
        ]
    )


def set_csv_columns(path, **columns):
    pd.read_csv(path).assign(**columns).to_csv(path, index=False)


def get_true_cluster_names(run_directory, cohort):
    truth_by_cluster = read_cells_with_truth(run_directory, cohort).groupby("cell_meta_cluster").truth.first()
    return [CELL_TYPES[truth_by_cluster[f"cluster_{index}"]] for index in range(4)]


def assert_outputs_consistent(run_directory, cohort):
    """Assert that the masks, pixel counts and cell table in `run_directory` agree."""
    cells, counts = (
        read_cells_with_truth(run_directory, cohort),
        pd.read_parquet(run_directory / "cell_pixel_counts.parquet"),
    )
    legend = pd.read_csv(run_directory / "cell_masks" / "cell_types.csv").set_index("value").cell_type
    mapping = pd.read_csv(run_directory / "pixel_meta_cluster_mapping.csv")
    metacluster_names = mapping.groupby("pixel_meta_cluster").pixel_meta_cluster_rename.first()
    for fov, (_, mask, _) in cohort.fields.items():
        pixel_mask, cell_type_mask = (
            tifffile.imread(run_directory / f"{level}_masks" / f"{fov}_{level}_mask.tiff")
            for level in ("pixel", "cell")
        )
        np.testing.assert_array_equal(cell_type_mask > 0, mask > 0)
        for row_index, cell in cells[cells.fov == fov].iterrows():
            assert set(legend[cell_type_mask[mask == cell.label]]) == {cell.cell_type}
            for metacluster, name in metacluster_names.items():
                assert (
                    counts.loc[row_index, f"pixel_meta_cluster_rename_{name}"]
                    == (pixel_mask[mask == cell.label] == metacluster).sum()
                )


def test_metaclusters_match_true_cell_types(run_directory, cohort):
    cells = read_cells_with_truth(run_directory, cohort)
    assert len(cells) == sum(len(channel_by_label) for _, _, channel_by_label in cohort.fields.values())
    assert cells.cell_meta_cluster.nunique() == len(cells.groupby(["truth", "cell_meta_cluster"])) == 4
    assert_outputs_consistent(run_directory, cohort)
    assert all(
        (run_directory / name).exists() for name in ("report.html", "annotate.html", "annotate_pixels.html")
    )


def test_tiled_cuda_run_equals_cpu_run(cohort, tmp_path, cuda):
    cells = run_pixie_on_cohort(cohort.root, tmp_path, cuda, tile_side=40)
    pd.testing.assert_frame_equal(
        cells, pd.read_parquet(cohort.root / "run" / "cells.parquet"), check_exact=True
    )
    assert_outputs_consistent(tmp_path, cohort)


def test_cell_without_clustered_pixels_is_unassigned(tmp_path, cpu):
    stack, mask, _ = write_cohort(tmp_path, shapes=[(70, 90)])["fov1"]
    stack[:, 40:, 60:], mask[60:63, 80:83] = 0, 70_000
    for channel, image in zip(CHANNELS, stack, strict=True):
        tifffile.imwrite(tmp_path / "images" / "fov1" / f"{channel}.tiff", image)
    write_mask(tmp_path, "fov1_whole_cell", mask)
    cell = run_pixie_on_cohort(tmp_path, tmp_path / "run", cpu).iloc[-1]
    assert (cell.label, cell.cell_som_cluster, cell.cell_meta_cluster) == (70_000, 0, "Unassigned")


def test_annotations_merge_clusters_and_are_never_overwritten(run_directory, cohort, remap, conclave):
    names = ["Lymphocyte" if name in "TB" else name for name in get_true_cluster_names(run_directory, cohort)]
    set_csv_columns(run_directory / "annotations" / "annotation_template_cell.csv", annotation=names)
    set_csv_columns(
        run_directory / "annotations" / "annotation_template_pixel.csv", annotation=["a", "A", "", "b", "a"]
    )
    for _ in range(2):
        remap()
        cells = read_cells_with_truth(run_directory, cohort)
        assert list(cells.cell_meta_cluster) == [
            ["Lymphocyte", "Lymphocyte", *CELL_TYPES[2:]][index] for index in cells.truth
        ]
    assert_outputs_consistent(run_directory, cohort)
    averages = pd.read_csv(run_directory / "pixel_channel_avg_meta_cluster.csv")
    assert list(averages.pixel_meta_cluster_rename) == ["a", "cluster_2", "b"]
    files_before = snapshot_files(run_directory)
    result = conclave(
        "pixie", cohort.root / "images", "--masks", cohort.root / "masks", "--out", run_directory, status=2
    )
    assert "contains manual annotations" in result.output and snapshot_files(run_directory) == files_before


def test_downloaded_annotations_apply_only_to_matching_clustering(run_directory, cohort, remap, tmp_path):
    annotation_table = pd.read_csv(run_directory / "annotations" / "annotation_template_cell.csv")
    annotation_table = annotation_table.assign(
        method="cell", annotation=get_true_cluster_names(run_directory, cohort)
    )
    annotation_table.assign(clustering="other").to_csv(tmp_path / "names.csv", index=False)
    assert "another clustering" in remap("--annotations", tmp_path / "names.csv", status=2)
    annotation_table.to_csv(tmp_path / "names.csv", index=False)
    remap("--annotations", tmp_path / "names.csv")
    cells = read_cells_with_truth(run_directory, cohort)
    assert list(cells.cell_type) == [CELL_TYPES[index] for index in cells.truth]


def test_annotations_entered_in_browser_appear_in_report(run_directory, conclave, page_loader, tmp_path):  # noqa: F811
    page, name = page_loader(run_directory / "annotate_pixels.html"), "<b>Stroma</b>"
    for cluster in 1, 3:
        page.get_by_label(f"Name of pixel {cluster}", exact=True).fill(name)
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "names.csv")
    assert "conclave remap RUN --annotations" in page.inner_text("#message")
    conclave("remap", run_directory, "--annotations", tmp_path / "names.csv")
    page = page_loader(run_directory / "report.html")
    assert sorted(page.inner_text("#pixel-picture").split("cluster_")) == ["0", "2", "4", name]
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True, True]


@pytest.mark.parametrize("is_in_place", [True, False])
def test_ark_mapping_regroups_nodes(run_directory, cohort, remap, tmp_path, is_in_place):
    table = pd.read_csv(path := run_directory / "cell_meta_cluster_mapping.csv")
    table.cell_meta_cluster = np.where(table.cell_som_cluster % 2, 30, 7)
    table.cell_meta_cluster_rename = np.where(table.cell_som_cluster % 2, "Odd", "Even")
    if is_in_place:
        table.to_csv(path, index=False)
    else:
        legacy_table = table.set_axis(["Cluster", "metacluster", "mc_name"], axis=1)
        legacy_table[::-1].to_csv(tmp_path / "m.csv", index=False, sep=";")
    for options in [] if is_in_place else ["--cell-mapping", tmp_path / "m.csv"], []:
        remap(*options)
        cells = read_cells_with_truth(run_directory, cohort)
        assert list(cells.cell_meta_cluster) == list(np.where(cells.cell_som_cluster % 2, "Odd", "Even"))
    assert len(list(run_directory.glob("annotations/replaced_*"))) == is_in_place


def test_invalid_remap_input_modifies_no_file(run_directory, cohort, remap, tmp_path):
    table = pd.read_csv(run_directory / "pixel_meta_cluster_mapping.csv")
    files_before = snapshot_files(run_directory)
    for invalid_table, expected_message in (
        (table[1:], "no row for node"),
        (table.assign(pixel_meta_cluster=1), "calls metacluster 1 both"),
        (table.assign(pixel_som_cluster=99), "outside 1 to 16"),
        (pd.read_csv(run_directory / "cell_meta_cluster_mapping.csv"), "pixel_som_cluster"),
    ):
        invalid_table.to_csv(tmp_path / "m.csv", index=False)
        assert expected_message in remap("--pixel-mapping", tmp_path / "m.csv", status=2)
    for fov, (_, mask, _) in cohort.fields.items():
        write_mask(tmp_path, fov, mask + (mask > 0))
    assert "differs from the mask that this run used" in remap("--masks", tmp_path / "masks", status=2)
    assert snapshot_files(run_directory) == files_before
    set_csv_columns(run_directory / "pixel_meta_cluster_mapping.csv", pixel_meta_cluster_rename="All")
    set_csv_columns(run_directory / "annotations" / "annotation_template_pixel.csv", annotation="Other")
    assert "Both" in remap(status=2)


def test_reclustering_backs_up_annotations(run_directory, cohort, remap, monkeypatch):
    set_csv_columns(run_directory / "annotations" / "annotation_template_cell.csv", annotation=list("wxyz"))
    remap("--cell-metaclusters", 2, "--pixel-metaclusters", 7)
    assert read_cells_with_truth(run_directory, cohort).cell_type.nunique() == 2
    assert len(pd.read_csv(run_directory / "pixel_channel_avg_meta_cluster.csv")) == 7
    (backup_path,) = run_directory.glob("annotations/replaced_*")
    assert list(pd.read_csv(backup_path).annotation) == list("wxyz")
    monkeypatch.undo()
    remap("--recluster-cells", "--cell-metaclusters", 4)
    assert len(read_cells_with_truth(run_directory, cohort).groupby(["truth", "cell_type"])) == 4


def test_rules_hierarchy_and_audit_are_applied_to_cell_table(run_directory, cohort, remap, tmp_path):
    settings = {
        "rules": [{"clusters": "T", "marker": "CD3", "above": 8, "name": "T bright"}],
        "hierarchy": {
            "cell_cluster": {"T": ["T", "T bright"], "B": [], "Macrophage": [], "Tumour": []},
            "cell_cluster_broad": {"Immune": ["T", "B", "Macrophage"], "Cancer": "Tumour"},
        },
        "cell_types": {"cancer": "Cancer"},
        "audit": {"radius": 14, "cancer_percent": 40},
    }
    (path := tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    assert "is deferred until" in remap("--settings", path)
    set_csv_columns(
        run_directory / "annotations" / "annotation_template_cell.csv",
        annotation=get_true_cluster_names(cohort.root / "run", cohort),
    )
    remap()
    cells = read_cells_with_truth(run_directory, cohort)
    is_bright = cells.cell_type == "T bright"
    assert 0 < is_bright.sum() < (cells.truth == 0).sum()
    assert is_bright.equals((cells.truth == 0) & (cells.CD3 > 8))
    assert list(cells.cell_cluster) == [CELL_TYPES[index] for index in cells.truth]
    assert (cells.cell_cluster_broad == "Cancer").equals(cells.truth == 3)
    assert cells.audit_flag.equals(cells.cancer_neighbour_share > 0.4)
    assert pd.read_csv(run_directory / "qc" / "audit.csv").n_flagged.sum() == cells.audit_flag.sum() > 0
    assert_outputs_consistent(run_directory, cohort)
    path.write_text(path.read_text().replace("Cancer: Tumour", "Cancer: Tumor"))
    assert "no group for Tumour" in remap("--settings", path, status=2)


def test_rules_use_strict_inequalities_and_apply_in_order():
    initial_labels = cleanup.CategoricalLabels(["CD3", "Other"], np.array([0, 0, 0, 0, 1]))
    markers = {"CD4": np.array([0.001, 0.002, 0.002, 0, 1], np.float32), "FOXP3": np.array([1, 0, 1, 1, 1])}
    rules = [
        RelabelRule(("CD3",), "CD4T", "CD4", above=0.001),
        RelabelRule(("cd4t",), "Treg", "foxp3", above=0),
        RelabelRule(("CD3",), "CD8T", "CD4", below=0.001),
        RelabelRule(("CD3", "Other"), "other"),
    ]
    labels, relabeled_counts = cleanup.apply_rules(initial_labels, rules, markers)
    assert [labels.names[code] for code in labels.codes] == ["Other", "CD4T", "Treg", "CD8T", "Other"]
    assert relabeled_counts == [2, 1, 1, 2]
    with pytest.raises(InputError, match="Rule 1 names 'cd4t'"):
        cleanup.apply_rules(initial_labels, rules[1:], markers)


def test_audit_equals_brute_force():
    rng = np.random.default_rng(0)
    points, fovs = rng.integers(0, 300, (600, 2)).astype(float), rng.integers(0, 3, 600)
    types = cleanup.CategoricalLabels(
        ["Cancer", "Fibroblast", "T", "Other"], rng.choice(4, 600, p=[0.6, 0.2, 0.1, 0.1])
    )
    roles = TypeRoles(cancer=("Cancer",), ambiguous=("Fibroblast", "Other"))
    fractions, flags = cleanup.audit_cancer_neighbors([types], fovs, points, roles, AuditSettings())
    is_neighbor = (
        (cdist(points, points) <= 50) & (fovs == fovs[:, None]) & (types.codes != types.codes[:, None])
    )
    expected = is_neighbor[:, types.codes == 0].sum(axis=1) / np.where(
        types.codes % 2, is_neighbor.sum(axis=1), np.nan
    )
    np.testing.assert_allclose(fractions, expected)
    np.testing.assert_array_equal(flags, expected > 0.7)


def test_inputs_and_unrelated_files_are_not_overwritten(cohort, conclave):
    root, files_before = cohort.root, snapshot_files(cohort.root)
    for output_directory in root, root / "images", root / "masks":
        conclave("pixie", root / "images", "--masks", root / "masks", "--out", output_directory, status=2)
    assert snapshot_files(root) == files_before


def test_remap_rejects_options_that_would_corrupt_run_or_discard_annotations(run_directory, remap, tmp_path):
    annotation_table = pd.read_csv(run_directory / "annotations" / "annotation_template_cell.csv")
    files_before = snapshot_files(run_directory)
    annotation_table.assign(method="cell", annotation=CELL_TYPES).to_csv(tmp_path / "names.csv", index=False)
    assert "cells.metaclusters" in remap("--cell-metaclusters", 100_000, status=2)
    assert "16" in remap("--cell-metaclusters", 17, status=2)
    for option in ["--cell-metaclusters", 2], ["--recluster-cells"]:
        assert "would replace" in remap("--annotations", tmp_path / "names.csv", *option, status=2)
    assert snapshot_files(run_directory) == files_before


def test_unclustered_channel_is_measured_despite_spelling_variants(tmp_path, cpu):
    write_cohort(tmp_path)
    (tmp_path / "images" / "fov2" / "CD68.tiff").rename(tmp_path / "images" / "fov2" / "cd-68.tiff")
    settings = parse_setting(ImagingSettings, SETTINGS | {"channels": {"lineage": "CD3,CD20"}})
    fields = find_fields(tmp_path / "images", tmp_path / "masks")
    assert (
        run_pixie(fields, tmp_path / "run", settings, cpu, write_reports=False).manifest["markers"]
        == CHANNELS
    )


def test_failed_rerun_leaves_no_stale_results(run_directory, tmp_path, cpu):
    write_cohort(tmp_path)
    tifffile.imwrite(tmp_path / "images" / "fov2" / "CD3.tiff", np.full((64, 57), np.nan))
    with pytest.raises(InputError, match="NaN"):
        run_pixie_on_cohort(tmp_path, run_directory, cpu)
    remaining_entries = {path.relative_to(run_directory).parts[0] for path in snapshot_files(run_directory)}
    assert remaining_entries == {"run.json", "annotations", "model"}


def test_inputs_and_outputs_accept_urls(tmp_path, conclave):
    pytest.importorskip("fsspec")
    write_cohort(tmp_path)
    shutil.move(tmp_path / "masks", tmp_path / "images")
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(SETTINGS))
    url, files_before = tmp_path.as_uri(), snapshot_files(tmp_path)
    inputs = f"{url}/images", "--masks", f"{url}/images", "--settings", f"{url}/s.yaml"
    conclave("quantify", *inputs, "--out", f"{url}/cells.csv")
    conclave("pixie", *inputs, "--out", f"{url}/run", "--no-report")
    conclave("remap", f"{url}/run", "--cell-metaclusters", 2, "--no-report")
    cells = pd.read_parquet(tmp_path / "run" / "cells.parquet")
    assert len(cells) == len(pd.read_csv(tmp_path / "cells.csv")) and cells.cell_type.nunique() == 2
    assert json.loads((tmp_path / "run" / "run.json").read_text())["mask_files"][0].startswith(url)
    assert files_before.items() <= snapshot_files(tmp_path).items()


def test_locked_run_directory_is_rejected(run_directory, cohort, remap, conclave):
    command = "pixie", cohort.root / "images", "--masks", cohort.root / "masks", "--out", run_directory
    with lock_output_directory(run_directory, "run.json"):
        assert "Another" in remap(status=2) and "Another" in conclave(*command, status=2).output


def test_consensus_commands_reject_pixie_run(run_directory, cohort, conclave, tmp_path):
    table_path = cohort.root / "run" / "cell_table.parquet"
    output_directory = tmp_path / "other"
    files_before = snapshot_files(run_directory)
    for command in (
        ("cluster", table_path, "--out", run_directory),
        ("run", table_path, "--out", run_directory),
        ("label", run_directory),
        ("annotate", run_directory),
        ("annotate", run_directory, "--from-column", "fov"),
        ("report", run_directory),
        ("subcluster", run_directory, "--type", "cluster_0"),
        ("export", run_directory, "--out", output_directory / "cells.csv"),
        ("apply", run_directory, table_path, "--out", output_directory),
    ):
        assert "contains a Pixie run" in conclave(*command, status=2).output, command
    assert snapshot_files(run_directory) == files_before


def test_pixie_commands_reject_consensus_run(cohort, conclave, tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1, "state": "labelled"}')
    (tmp_path / "cells.parquet").write_text("labels")
    files_before = snapshot_files(tmp_path)
    conclave("pixie", cohort.root / "images", "--masks", cohort.root / "masks", "--out", tmp_path, status=2)
    conclave("remap", tmp_path, status=2)
    assert snapshot_files(tmp_path) == files_before


@pytest.mark.parametrize(("dataset_name", "n_cells"), [("imc_pancreas", 362), ("mibi_fov8", 272)])
def test_pixie_clusters_real_images(public_data, conclave, tmp_path, dataset_name, n_cells):
    directory, metacluster_options = (
        public_data / "images" / dataset_name,
        ("--pixel-metaclusters", 12, "--cell-metaclusters", 6),
    )
    conclave("pixie", directory, "--masks", directory, "--out", tmp_path, *metacluster_options, "--no-report")
    cells = pd.read_parquet(tmp_path / "cells.parquet")
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert len(cells.groupby(["fov", "label"])) == len(cells) == n_cells
    assert len(set(cells.cell_meta_cluster) - {"Unassigned"}) == 6
    assert sum(manifest["pixels"]["kept_per_field"]) / sum(manifest["pixels"]["per_field"]) == pytest.approx(
        0.95, abs=0.01
    )
