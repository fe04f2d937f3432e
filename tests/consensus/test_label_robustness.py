"""Realistic cohorts on which the published pipeline gives incorrect labels with full confidence."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from conclave_gpu import Conclave, InputError
from tests.consensus.cohorts import (
    MIXED_TYPE_COUNTS,
    PANEL,
    fit_annotated_model,
    get_correct_mask,
    make_cohort_table,
    make_tissue_table,
)

parametrize_seeds = pytest.mark.parametrize("seed", range(3))


def get_flag_reasons(model):
    sample_qc = model.qc_["samples"]
    assert (sample_qc["flagged"] == (sample_qc["reason"] != "")).all()
    return dict(sample_qc[sample_qc["flagged"]][["sample", "reason"]].to_numpy())


def make_skewed_type_counts():
    return {
        "mixed": MIXED_TYPE_COUNTS,
        "pure tumour": {"Tumour": 600},
        "lymph node": {"B cell": 400, "CD4 T": 150, "CD8 T": 50},
        "stromal": {"Stroma": 450, "Macrophage": 100, "Tumour": 50},
        "inflamed": {"Tumour": 300, "CD8 T": 200, "Macrophage": 100},
    }


@parametrize_seeds
def test_normalization_is_robust_to_sample_composition(seed):
    table = make_cohort_table(make_skewed_type_counts(), seed, gain_sigma=0.15)
    is_correct = get_correct_mask(fit_annotated_model(table), table)
    assert is_correct.mean() >= 0.95
    assert is_correct.groupby(table["sample"]).mean().min() >= 0.85


@parametrize_seeds
def test_new_samples_are_aligned_to_stored_anchors(seed):
    model = fit_annotated_model(
        make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS}, seed, gain_sigma=0.15)
    )
    new_table = make_cohort_table(make_skewed_type_counts(), seed + 10, gain_sigma=0.15)
    cell_types = model.predict_table(new_table[PANEL], samples=new_table["sample"])["cell_type"].astype(str)
    is_correct = cell_types == new_table["truth"]
    assert is_correct.mean() >= 0.95
    assert is_correct.groupby(new_table["sample"]).mean().drop("pure tumour").min() >= 0.85
    # A sample of one class is not aligned, so its gains can make cells Unknown, but not another type.
    assert set(cell_types[new_table["sample"] == "pure tumour"]) <= {"Tumour", "Unknown"}


@pytest.mark.parametrize("factor", [0.1, 257])
def test_rescaled_batch_is_labeled_correctly(factor, tmp_path, caplog):
    table = make_cohort_table(
        {**dict.fromkeys("abcde", MIXED_TYPE_COUNTS), "pure tumour": {"Tumour": 600}}, gain_sigma=0.15
    )
    table.loc[table["sample"] > "c", PANEL] *= factor
    model = fit_annotated_model(table)
    assert get_correct_mask(model, table).groupby(table["sample"]).mean().min() >= 0.95
    assert "Rescaled" in caplog.text
    model.save(tmp_path)
    new_table = make_cohort_table(make_skewed_type_counts(), 1, gain_sigma=0.15)
    cells = Conclave.load(tmp_path, device="cpu").predict_table(
        new_table[PANEL] * 20, samples=new_table["sample"]
    )
    assert (cells["cell_type"].astype(str) == new_table["truth"]).mean() >= 0.95


def test_annotate_rejects_missing_samples_and_conflicting_names():
    table = make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS})
    model = fit_annotated_model(table)
    names = model.annotations_
    with pytest.raises(InputError, match="same X and samples as fit"):
        model.annotate(table[PANEL], names)
    with pytest.raises(InputError, match="agree on no cell"):
        conflicting_names = {method: [method] * len(cluster_names) for method, cluster_names in names.items()}
        model.annotate(table[PANEL], conflicting_names, samples=table["sample"])
    assert model.annotations_ == names


def test_alignment_recovers_injected_gain():
    table = make_cohort_table(dict.fromkeys("abcdef", MIXED_TYPE_COUNTS))
    table.loc[table["sample"] == "a", "CD8"] *= 1.6
    scales = fit_annotated_model(table).model_.normalizer.parameters[:, 1]
    relative_scales = scales[0] / np.median(scales[1:], axis=0)
    # The prior shrinks every correction by about 20% at this sample size.
    assert relative_scales[PANEL.index("CD8")] == pytest.approx(1.5, abs=0.15)
    assert np.delete(relative_scales, PANEL.index("CD8")) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("rare_fraction", [0.002, 0.008])
@parametrize_seeds
def test_rare_distinct_type_is_retained_by_vote(seed, rare_fraction):
    type_counts = {**dict.fromkeys(MIXED_TYPE_COUNTS, 1000), "NK": round(6000 * rare_fraction)}
    table = make_cohort_table(dict.fromkeys("abcde", type_counts), seed, gain_sigma=0.1)
    cell_types = fit_annotated_model(table).cells_["cell_type"]
    assert f1_score(table["truth"] == "NK", cell_types == "NK") >= 0.8


def test_type_detected_by_one_method_is_retained():
    table = make_cohort_table({"a": {**dict.fromkeys(MIXED_TYPE_COUNTS, 500), "NK": 24}})
    coarse_settings = {"parameters": {"kmeans": {"n_clusters": 5}, "flowsom": {"n_clusters": 5}}}
    model = fit_annotated_model(table, settings=coarse_settings)
    assert "NK" not in model.annotations_["kmeans"] + model.annotations_["flowsom"]
    assert f1_score(table["truth"] == "NK", model.cells_["cell_type"] == "NK") >= 0.8


def test_outvoted_name_is_reported_in_notes():
    table = make_cohort_table({"a": MIXED_TYPE_COUNTS})
    model = fit_annotated_model(
        table,
        rename=lambda method, names: names.replace("Stroma", "Pericyte") if method == "kmeans" else names,
    )
    assert "Pericyte" not in set(model.cells_["cell_type"])
    assert model.model_.notes == [
        "'Pericyte', named only under kmeans, was outvoted; its cells are mostly 'Stroma'."
    ]


def test_unannotated_population_is_unknown():
    table = make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS})
    cells = fit_annotated_model(table, rename=lambda _, names: names.replace("Macrophage", "")).cells_
    is_unnamed = table["truth"] == "Macrophage"
    assert (cells["cell_type"][is_unnamed] == "Unknown").mean() >= 0.98
    assert (cells["cell_type"][~is_unnamed] == table["truth"][~is_unnamed]).mean() >= 0.99
    assert set(cells["flag"][cells["cell_type"] == "Unknown"]) <= {"unnamed", "unlike_template"}


def test_mostly_unnamed_samples_are_flagged_even_if_all_samples_are():
    table = make_cohort_table({sample: {**MIXED_TYPE_COUNTS, "Tumour": 900} for sample in "ab"})
    model = fit_annotated_model(table, rename=lambda _, names: names.replace("Tumour", ""))
    assert get_flag_reasons(model) == dict.fromkeys("ab", "64% of cells belong to clusters without a name")


def test_cells_far_from_template_are_unknown():
    model = fit_annotated_model(make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS}))
    new_table = make_cohort_table({"c": {**MIXED_TYPE_COUNTS, "NK": 50}}, seed=1)
    cells, is_novel = (
        model.predict_table(new_table[PANEL], samples=new_table["sample"]),
        new_table["truth"] == "NK",
    )
    assert (cells["flag"][is_novel] == "unlike_template").mean() >= 0.9
    assert (cells["cell_type"][is_novel] == "Unknown").mean() >= 0.9
    assert (cells["cell_type"][~is_novel] == "Unknown").mean() <= 0.01


def test_names_differing_in_case_or_whitespace_are_one_type():
    table = make_cohort_table({"a": MIXED_TYPE_COUNTS})
    spelling_by_method = {"phenograph": "B cell", "kmeans": "b cell", "flowsom": "B  cell "}
    model = fit_annotated_model(
        table, rename=lambda method, names: names.replace("B cell", spelling_by_method[method])
    )
    assert get_correct_mask(model, table).mean() >= 0.99
    assert not model.model_.notes


def test_similar_type_names_are_reported_in_notes():
    model = fit_annotated_model(
        make_cohort_table({"a": MIXED_TYPE_COUNTS}),
        rename=lambda method, names: names.replace("B cell", "B cells") if method == "kmeans" else names,
    )
    assert "'B cell' and 'B cells' count as different types" in model.model_.notes[0]


@parametrize_seeds
def test_missing_marker_is_not_treated_as_zero(seed):
    table = make_cohort_table(dict.fromkeys("abcd", MIXED_TYPE_COUNTS), seed)
    is_missing = table["sample"] == "d"
    table.loc[is_missing, "CD8"] = np.nan
    model = fit_annotated_model(table)
    assert (
        get_correct_mask(model, table)[is_missing].mean() >= 0.97
    )  # CD3 without CD4 still identifies a CD8 T cell
    assert set(model.cells_["flag"][is_missing]) <= {"missing_markers", "unlike_template"}
    assert get_flag_reasons(model) == {"d": "CD8 is missing in 100% of cells"}


def test_all_zero_marker_is_missing_if_other_samples_have_background():
    table = make_cohort_table(dict.fromkeys("abcd", MIXED_TYPE_COUNTS))
    is_missing = table["sample"] == "d"
    table.loc[is_missing, "CD8"] = 0
    model = fit_annotated_model(table)
    assert get_correct_mask(model, table)[is_missing].mean() >= 0.97
    assert get_flag_reasons(model) == {"d": "zero throughout, and taken as missing: CD8"}
    new_table = make_cohort_table({"e": MIXED_TYPE_COUNTS}, 5).assign(CD8=0.0)
    cells = model.predict_table(new_table[PANEL], samples=new_table["sample"])
    assert (cells["cell_type"].astype(str) == new_table["truth"]).mean() >= 0.97
    assert set(cells["flag"]) <= {"missing_markers", "unlike_template"}


def test_all_zero_sample_is_unknown():
    table = make_cohort_table(dict.fromkeys("abc", MIXED_TYPE_COUNTS))
    is_zero = table["sample"] == "c"
    table.loc[is_zero, PANEL] = 0
    model = fit_annotated_model(table)
    assert get_correct_mask(model, table)[~is_zero].mean() >= 0.99
    assert get_flag_reasons(model) == {"c": "zero throughout, and taken as missing: every marker"}
    for cells in (
        model.cells_[is_zero],
        model.predict_table(table.loc[is_zero, PANEL][:60], samples=["new"] * 60),
    ):
        assert set(zip(cells["cell_type"], cells["flag"], strict=True)) == {("Unknown", "no_values")}


def test_zeros_are_valid_if_negative_cells_are_zero():
    table = make_cohort_table(
        {"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS, "pure tumour": {"Tumour": 600}}
    )
    table[PANEL] = table[PANEL].where(
        table.groupby("truth")[PANEL].transform("mean") > table[PANEL].mean(), 0
    )
    model = fit_annotated_model(table)
    assert (table.query("sample == 'pure tumour'")["CD8"] == 0).all()
    assert "missing_markers" not in set(model.cells_["flag"])
    assert get_correct_mask(model, table).mean() >= 0.99


def test_all_zero_sample_is_valid_if_other_samples_have_all_zero_cells():
    table, lymphoid_markers = (
        make_cohort_table({"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS, "pure tumour": {"Tumour": 600}}),
        PANEL[:5],
    )
    table[lymphoid_markers] = table[lymphoid_markers].where(table[lymphoid_markers] > 6, 0)
    table.loc[table["truth"].isin(["Tumour", "Stroma"]), "truth"] = "Other"
    is_pure_tumor = table["sample"] == "pure tumour"
    assert not table.loc[is_pure_tumor, lymphoid_markers].any(axis=None)
    assert get_correct_mask(fit_annotated_model(table, lymphoid_markers), table)[is_pure_tumor].all()


@parametrize_seeds
def test_confidence_decreases_only_for_types_defined_by_missing_markers(seed):
    table = make_cohort_table(dict.fromkeys("abcd", MIXED_TYPE_COUNTS), seed)
    is_missing = table["sample"] == "d"
    table.loc[is_missing, ["CD4", "CD8"]] = np.nan
    confidence = fit_annotated_model(table).cells_["confidence"][is_missing].groupby(table["truth"]).mean()
    assert confidence[["CD4 T", "CD8 T"]].max() < 0.7
    assert confidence.drop(["CD4 T", "CD8 T"]).min() > 0.85


def test_three_cell_sample_is_labeled_and_flagged():
    table = make_cohort_table(
        {"a": MIXED_TYPE_COUNTS, "b": MIXED_TYPE_COUNTS, "tiny": {"Tumour": 3}}, gain_sigma=0.15
    )
    model = fit_annotated_model(table)
    assert get_correct_mask(model, table)[table["sample"] == "tiny"].all()
    assert get_flag_reasons(model) == {"tiny": "only 3 cells"}


def test_confidence_ranks_errors():
    table, markers = make_tissue_table(6000, 3)
    table[markers] += (
        np.random.default_rng(0).normal(0, 0.7, (6000, len(markers))) * table[markers].std().to_numpy()
    )
    model = fit_annotated_model(table, markers)
    is_correct = get_correct_mask(model, table)
    assert 0.5 < is_correct.mean() < 0.97
    assert roc_auc_score(is_correct, model.cells_["confidence"]) >= 0.8


@parametrize_seeds
def test_identical_samples_are_not_flagged(seed):
    table, markers = make_tissue_table(8000, 1, seed)
    table["sample"] = np.random.default_rng(seed).integers(10, size=len(table))
    assert get_flag_reasons(fit_annotated_model(table, markers)) == {}


def shuffle_markers(values, rng):
    """Return `values` with each marker permuted independently, as after a failed image registration."""
    return rng.permuted(values.to_numpy(), axis=0)


@parametrize_seeds
def test_corrupted_sample_is_flagged(seed):
    table = make_cohort_table(dict.fromkeys("abcdefgh", MIXED_TYPE_COUNTS), seed, gain_sigma=0.1)
    is_corrupt = table["sample"] == "c"
    table.loc[is_corrupt, PANEL] = shuffle_markers(table.loc[is_corrupt, PANEL], np.random.default_rng(seed))
    assert list(get_flag_reasons(fit_annotated_model(table))) == ["c"]


@pytest.mark.parametrize("artifact", ["shuffled", "fold"])
@parametrize_seeds
def test_corrupted_region_is_flagged(seed, artifact):
    table = make_cohort_table(
        dict.fromkeys("abcd", dict.fromkeys(MIXED_TYPE_COUNTS, 400)), seed, gain_sigma=0.1
    )
    is_corrupt = (table["sample"] == "b") & table["x"].between(250, 550) & table["y"].between(250, 550)
    values = table.loc[is_corrupt, PANEL]
    table.loc[is_corrupt, PANEL] = (
        shuffle_markers(values, np.random.default_rng(seed)) if artifact == "shuffled" else values + 8
    )
    model = fit_annotated_model(table)
    assert list(get_flag_reasons(model)) == ["b"]
    regions = model.qc_["regions"]
    assert len(regions) and regions[["x", "y"]].stack().between(100, 550).all()


def test_duplicate_cells_and_constant_markers_are_labeled_correctly():
    table = make_cohort_table({"a": dict.fromkeys(MIXED_TYPE_COUNTS, 20)})
    table = pd.concat([table] * 40, ignore_index=True).assign(Ki67=np.float32(3))
    assert get_correct_mask(fit_annotated_model(table), table).all()
