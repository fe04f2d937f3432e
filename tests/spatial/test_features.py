"""End-to-end tests of `conclave features`: output tables, input formats and input validation."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.spatial.feature_directory import OutcomeDirectory, load_feature_table
from tests.spatial.tissues import BROAD_TYPE_BY_CLUSTER, make_spatial_cohort, read_raw_values

CELLS = make_spatial_cohort(n_fields=3, cells_per_field=150)


def compute_spearman(raw_table, first_feature, second_feature):
    return raw_table.loc[first_feature].corr(raw_table.loc[second_feature], method="spearman", min_periods=3)


@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_filters_z_scores_and_sample_means_equal_pandas(features):
    cells = make_spatial_cohort(n_fields=14, cells_per_field=160)
    cells["sample"] = cells.fov.str[3:].astype(int) // 2
    cells.loc[cells.cell_cluster == "B", ["Ki67", "PD1"]] = 0
    cells.loc[(cells.fov == "fov1") & (cells.y < 200), "compartment"] = "rare"
    cells = cells[(cells.fov != "fov2") | (cells.y < 100)]
    settings = {"features": {"double_positives": True, "always_keep": {"PD1": ["B"]}, "few_cells": 100}}
    raw_table = features(cells, settings=settings)
    catalog = load_feature_table(features.output_directory)[0].features
    expected_combined, expected_filtered = set(), set()
    for feature in catalog:
        name, base_name = feature.feature_name_unique, feature.feature_name
        values = raw_table.loc[name]
        suffix = name.removeprefix(base_name)
        if feature.feature_type == "functional_marker":
            if not (raw_table.loc[base_name].mean() > 0.05 or base_name == "PD1+__B"):
                continue
            single_marker_names = [
                f"{marker}+__{feature.cell_pop}{suffix}" for marker in feature.marker.split("__")
            ]
            if len(single_marker_names) == 2 and any(
                compute_spearman(raw_table, name, single_name) > 0.7 + 1e-12
                for single_name in single_marker_names
            ):
                continue
        if feature.feature_type == "linear_distance":
            density_name = f"{base_name.split('__')[-1]}__cell_cluster_broad_density{suffix}"
            if abs(compute_spearman(raw_table, name, density_name)) >= 0.7 - 1e-12:
                continue
        expected_combined |= {name} if values.notna().any() else set()
        variant_values = raw_table.loc[
            [variant.feature_name_unique for variant in catalog if variant.feature_name == base_name]
        ]
        is_rare = (values.fillna(0) != 0).sum() < 0.15 * variant_values.notna().any().sum()
        if values.nunique() > 1 and not (
            suffix and (is_rare or compute_spearman(raw_table, name, base_name) > 0.8 + 1e-12)
        ):
            expected_filtered.add(name)

    def read_output(name):
        return pd.read_csv(features.output_directory / f"{name}.csv")

    assert set(read_output("combined_feature_data").feature_name_unique) == expected_combined
    long_table, excluded = read_output("combined_feature_data_filtered"), read_output("excluded_features")
    assert (
        ",".join(long_table) == "fov,raw_value,normalized_value,feature_name,feature_name_unique,"
        "compartment,cell_pop_level,feature_type"
    )
    assert (
        set(long_table.feature_name_unique)
        == set(read_output("feature_metadata").feature_name_unique)
        == expected_filtered
    )
    assert set(excluded.feature_name_unique) == set(raw_table.index) - expected_filtered
    assert excluded.reason.nunique() >= 5
    np.testing.assert_allclose(
        long_table.raw_value,
        [raw_table.at[row.feature_name_unique, row.fov] for row in long_table.itertuples()],
    )
    by_feature = long_table.groupby("feature_name_unique").raw_value
    z_scores = (long_table.raw_value - by_feature.transform("mean")) / by_feature.transform("std")
    np.testing.assert_allclose(long_table.normalized_value, z_scores, atol=1e-9)
    long_table["sample"] = long_table.fov.str[3:].astype(int) // 2
    expected_statistics = long_table.groupby(["sample", "feature_name_unique"])[
        ["raw_value", "normalized_value"]
    ].agg(["mean", "std"])
    actual = read_output("sample_feature_data").set_index(["sample", "feature_name_unique"]).sort_index()
    np.testing.assert_allclose(
        actual[["raw_mean", "raw_std", "normalized_mean", "normalized_std"]], expected_statistics, atol=1e-9
    )
    assert read_output("fields").query("few_cells").fov.tolist() == ["fov2"]
    effect = read_output("few_cells_effect").set_index("feature_name_unique").few_cells_mean.dropna()
    np.testing.assert_allclose(
        effect,
        long_table.query("fov == 'fov2'").set_index("feature_name_unique").normalized_value[effect.index],
    )


def test_features_are_independent_of_row_order_threads_spelling_and_format(
    features, conclave, tmp_path, monkeypatch
):
    expected = features(CELLS, "--threads", 1)
    monkeypatch.setattr("conclave_gpu.io.file_source.CHUNK_ROWS", 37)
    reformatted = CELLS.sample(frac=1, random_state=0).drop(columns="cell_cluster_broad")
    reformatted.loc[reformatted.index[::9], "cell_cluster"] = (
        " " + reformatted.cell_cluster.iloc[::9].str.lower()
    )
    (tmp_path / "cells.csv").write_text(
        "My cells\n\n" + reformatted.to_csv(sep=";", decimal=",", index=False), "utf-16"
    )
    (tmp_path / "levels.csv").write_text(
        "cell_cluster_broad;Type\n"
        + "".join(f"{broad_type};{cell_type}\n" for cell_type, broad_type in BROAD_TYPE_BY_CLUSTER.items())
    )
    conclave(
        "features",
        tmp_path / "cells.csv",
        "--out",
        tmp_path / "f",
        "--hierarchy",
        tmp_path / "levels.csv",
        "--threads",
        3,
    )
    pd.testing.assert_frame_equal(read_raw_values(tmp_path / "f"), expected)


def test_excluded_cells_are_dropped_and_unknown_is_not_a_cell_type(features):
    expected = features(CELLS)
    assert not expected.index.str.contains("Unknown").any()
    excluded_cells = [CELLS[:20].assign(cell_cluster="Excluded"), CELLS[:7].assign(x=np.nan)]
    pd.testing.assert_frame_equal(features(pd.concat([CELLS, *excluded_cells])), expected)
    fields = pd.read_csv(features.output_directory / "fields.csv")
    assert fields.n_left_out.tolist() == [27, 0, 0]
    assert fields.n_unknown.sum() == (CELLS.cell_cluster == "Unknown").sum()
    assert "7 cells have no position" in features.output


def test_empty_fields_and_absent_types_yield_nan_instead_of_zero(features, tmp_path):
    cells = CELLS[(CELLS.fov != "fov1") | (CELLS.cell_cluster_broad != "T")].copy()
    cells.loc[cells.fov == "fov2", "cell_cluster"] = "Unassigned"
    cells.loc[cells.fov == "fov3", "compartment"] = "cancer_core"
    (tmp_path / "fields.csv").write_text(
        "fov,Tissue_ID,Patient_ID\nfov1,s1,p\nfov2,s1,p\nfov3,s2,P\nfov4,s3,q\n"
    )
    actual = features(cells, "--metadata", tmp_path / "fields.csv", "--set", "ratios=[[CD8T, Mast]]")
    assert actual.fov4.isna().all()
    assert "Fields without cells" in features.output and "No cell has the type 'Mast'" in features.output
    assert actual.loc["CD8T__cell_cluster_density", "fov1"] == 0
    undefined_features = [
        "T_diversity",
        "CD8T__proportion_of__T",
        "Ki67+__T",
        "B__distance_to__T",
        "CD8T__CD4T__ratio",
    ]
    assert (
        actual.reindex(undefined_features).fov1.isna().all()
        and actual.loc[undefined_features[:-1], "fov3"].notna().all()
    )
    assert actual.fov2.filter(regex="cluster(_broad)?_density|__ratio|diversity").isna().all()
    assert actual.fov3.filter(regex="__stroma_core$").isna().all()
    assert pd.read_csv(features.output_directory / "fields.csv").patient.tolist() == ["p", "p", "p", "q"]


def test_clinical_columns_are_never_features(features):
    field_number = CELLS.fov.str[3:].astype(int)
    cells = CELLS.assign(age=40 + field_number, PSA=field_number * 1.5, recurrence=field_number % 2)
    for options in [], ["--markers", "Ki67,PSA,recurrence"]:
        assert not features(cells, *options).index.str.contains("age|PSA|recurrence").any()
    assert "the same for all cells of each field: PSA, recurrence" in features.output


def test_same_field_name_in_different_samples_is_not_merged(features):
    cells = CELLS.assign(
        sample=CELLS.fov.map({"fov1": "a", "fov2": "a", "fov3": "b"}), fov=CELLS.fov.replace("fov3", "fov1")
    )
    actual = features(cells, "--set", "neighbourhoods=0")
    assert list(actual) == ["a/fov1", "a/fov2", "b/fov1"]
    np.testing.assert_allclose(actual, features(CELLS, "--set", "neighbourhoods=0"))


def test_area_precedence_is_compartment_area_then_cell_area_then_coordinates(features):
    cells = pd.DataFrame({"x": [0, 100, 200], "y": 0, "cell_type": "=A1", "compartment": [*"aab"]})
    density_name = "all__total_density"
    assert features(cells).loc[density_name].item() == pytest.approx(1000 / (np.pi * 25**2))
    assert features(cells.assign(area=10)).loc[density_name].item() == pytest.approx(100)
    assert features(cells.assign(area=10, compartment_area=[400, 400, 200])).loc[
        density_name
    ].item() == pytest.approx(5)
    assert ",'=A1__cell_type_density" in (features.output_directory / "combined_feature_data.csv").read_text()


def test_run_directory_provides_labels_and_unclustered_markers(conclave, tmp_path, features):
    cells = make_spatial_cohort(n_fields=2, cells_per_field=400).drop(
        columns=["cell_cluster", "cell_cluster_broad"]
    )
    is_t_cell = np.arange(len(cells)) % 2
    cells = cells.assign(CD3=5 * is_t_cell + cells.eccentricity, CD20=5 - 5 * is_t_cell + cells.area / 400)
    cells.to_csv(tmp_path / "cells.csv", index=False)
    (tmp_path / "signatures.csv").write_text("cell_type,CD3,CD20\nT,+,-\nB,-,+\n")
    options = (
        "--markers",
        "CD3,CD20",
        "--signatures",
        tmp_path / "signatures.csv",
        "--gate",
        "PD1>0",
        "--methods",
        "kmeans",
    )
    conclave(
        "run",
        tmp_path / "cells.csv",
        "--out",
        tmp_path / "run",
        "--device",
        "cpu",
        "--sampling",
        "random",
        *options,
    )
    conclave("features", tmp_path / "run", "--out", tmp_path / "f")
    labels = pd.read_parquet(tmp_path / "run" / "cells.parquet").cell_type
    actual = read_raw_values(tmp_path / "f")
    assert {"Ki67+__T", "diversity_cell_type__B__cancer_core"} <= set(actual.index)
    pd.testing.assert_frame_equal(actual, features(cells.assign(cell_type=labels)))
    conclave("features", (tmp_path / "run").as_uri(), "--out", tmp_path / "remote")
    pd.testing.assert_frame_equal(read_raw_values(tmp_path / "remote"), actual)


def test_vary_option_compares_each_value_with_baseline(features):
    cells = make_spatial_cohort(n_fields=6, cells_per_field=150)
    large_radius_values = features(cells, "--set", "radius=80")
    baseline_values = features(cells, "--vary", "radius=50,80")
    robustness = pd.read_csv(features.output_directory / "robustness.csv").set_index(
        ["value", "feature_name_unique"]
    )
    name = "diversity_cell_cluster__CD4T"
    assert robustness.loc[(80, name), "mean"] == pytest.approx(large_radius_values.loc[name].mean())
    assert robustness.loc[(80, name), "spearman"] == pytest.approx(
        baseline_values.loc[name].corr(large_radius_values.loc[name], method="spearman")
    )
    np.testing.assert_allclose(robustness.loc[50].spearman.dropna(), 1)
    assert (
        len(
            pd.read_csv(features.output_directory / "robustness_summary.csv").query(
                "feature_type == 'density'"
            )
        )
        == 2
    )


@pytest.mark.parametrize(
    ("cells", "options", "expected_message"),
    [
        (CELLS.drop(columns=["x", "y"]), [], "has no coordinate columns"),
        (CELLS[["x", "y", "Ki67"]], [], "--type-column"),
        (CELLS, ["--type-column", "cell_clustr"], "Did you mean 'cell_cluster'"),
        (CELLS.assign(cell_cluster=""), [], "No cell has a type"),
        (CELLS[:0], [], "no cells"),
        (CELLS.assign(patient=CELLS.fov.where(CELLS.index > 0, "")), [], "have patient '' and 'fov1'"),
        (CELLS.assign(fov=CELLS.fov.where(CELLS.index > 0, "FOV1")), [], "'FOV1' and 'fov1'"),
        (CELLS, ["--type-column", "cell_cluster,compartment"], "needs one parent"),
        (CELLS, ["--markers", "Ki68"], "Ki67"),
        (CELLS, ["--set", "radus=3"], "Did you mean 'radius'"),
        (CELLS, ["--vary", "thresholds.Ki68=1"], "Ki67"),
        (CELLS, ["--vary", "radius=a"], "--vary takes"),
        (CELLS, ["--set", "hierarchy={top: {T: [CD4T]}}"], "has no group for B"),
        (CELLS.assign(area=CELLS.area.where(CELLS.index > 0)), [], "--area-column"),
        (
            make_spatial_cohort(n_fields=1, cells_per_field=3000).assign(x=lambda cells: cells.x / 1e3, y=0),
            [],
            "units of x and y",
        ),
    ],
)
def test_invalid_input_is_rejected(features, cells, options, expected_message):
    assert expected_message in features(cells, *options, status=2)


def test_user_files_are_not_overwritten(features, conclave, tmp_path):
    features(CELLS)
    command = "features", tmp_path / "cells.parquet", "--out"
    assert "already contains" in conclave(*command, tmp_path, status=2).output
    assert (
        "would be replaced"
        in conclave(
            *command,
            features.output_directory,
            "--metadata",
            features.output_directory / "fields.csv",
            status=2,
        ).output
    )


@pytest.mark.parametrize("is_associate_output", [False, True])
def test_rerun_removes_only_associate_outputs(features, conclave, tmp_path, is_associate_output):
    features(CELLS)
    (features.output_directory / "patients.csv").write_text("patient,relapse\n")
    if is_associate_output:
        OutcomeDirectory(features.output_directory).update_manifest({"state": "finished"})
    conclave("features", tmp_path / "cells.parquet", "--out", features.output_directory)
    assert (features.output_directory / "patients.csv").exists() != is_associate_output


def test_table_jobs_import_without_imaging_packages():
    modules = "conclave_gpu.spatial.features.job, conclave_gpu.spatial.outcomes.job"
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.modules.update(tifffile=None, skimage=None); import {modules}",
        ],
        check=True,
    )
