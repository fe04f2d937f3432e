"""Alignment removes staining, retains biology, and flags large shifts and failed stains."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from conclave_gpu import Conclave
from conclave_gpu.consensus.calibration import fit_normalizer, plan_pool_subsample, transfer_normalizer
from conclave_gpu.consensus.qc.flags import describe_staining_flags
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.class_profiles import assign_leave_one_out
from conclave_gpu.consensus.stages.normalize import OFFSET, SCALE
from conclave_gpu.consensus.storage.array_keys import pack_normalizer, unpack_normalizer
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.array_source import ArraySource
from conclave_gpu.io.file_source import open_files
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_sample_fingerprints

MARKERS = ["CD45", "CD3", "CD4", "CD8", "CD20", "CD14", "CD56", "CD16", "HLADR", "CD38"]
TYPES = {
    "CD4 T": "CD45 CD3 CD4",
    "CD8 T": "CD45 CD3 CD8",
    "B": "CD45 CD20 HLADR",
    "Monocyte": "CD45 CD14 HLADR",
    "NK": "CD45 CD56 CD16",
}
NOISE = 0.4
SETTINGS = Settings.build({})


def simulate_table(samples, seed=0, types=TYPES, cells_per_sample=500):
    rng = np.random.default_rng(seed)
    means = np.array([np.where(np.isin(MARKERS, markers.split()), 3.5, 0.5) for markers in types.values()])
    indices = rng.integers(len(types), size=len(samples) * cells_per_sample)
    table = pd.DataFrame(rng.normal(means[indices], NOISE).astype("f4"), columns=MARKERS)
    return table.assign(sample=np.repeat(list(samples), cells_per_sample), truth=np.array([*types])[indices])


def shift_marker(table, samples, marker, shift):
    table.loc[table["sample"].isin(list(samples)), marker] += np.float32(shift)


def replace_with_background(table, sample, marker):
    is_selected = table["sample"] == sample
    background = np.random.default_rng(1).normal(0.5, NOISE, is_selected.sum())
    table.loc[is_selected, marker] = background.astype("f4")


def make_cohort(backend, table, markers=MARKERS):
    values = np.ascontiguousarray(table[markers], np.float32)
    return Cohort(ArraySource(values, markers, InputSettings(), table["sample"]), backend)


def fit_cohort(cohort):
    pool = cohort.subsample_cells(plan_pool_subsample(SETTINGS))
    return fit_normalizer(cohort.backend, pool, len(cohort.sample_names), SETTINGS, cohort.design)


def transfer_to_cohort(backend, new_cohort):
    cohort = make_cohort(backend, simulate_table("abcd", seed=9))
    keys = get_sample_fingerprints(cohort)
    return transfer_normalizer(fit_cohort(cohort), keys, new_cohort, SETTINGS)


def transfer_to_table(backend, new_table):
    return transfer_to_cohort(backend, make_cohort(backend, new_table))


def get_reasons(normalizer, samples):
    reasons = describe_staining_flags(normalizer.findings, normalizer.is_failed_stain, MARKERS)
    return {sample: "; ".join(texts) for sample, texts in zip(samples, reasons, strict=True) if texts}


def compute_corrected_means(backend, normalizer, table, marker):
    """Return the corrected mean of `marker` per sample and type, in the units of `table`."""
    sample_ids, index = pd.factorize(table["sample"])[0].astype("i4"), MARKERS.index(marker)
    standardized = normalizer.standardize(backend, table[MARKERS].to_numpy(), sample_ids)[:, index]
    offset, scale = normalizer.pooled_parameters[[OFFSET, SCALE], index]
    return (
        pd.Series(offset + scale * standardized).groupby([table["sample"], table["truth"]]).mean().unstack()
    )


def test_leave_one_out_assignment_matches_brute_force():
    rng = np.random.default_rng(0)
    features, centers = rng.normal(size=(300, 5)).astype("f4"), rng.normal(size=(7, 5)).astype("f4")
    features[::9, 2] = np.nan
    squares = np.nan_to_num((features[:, None] - centers) ** 2)
    expected = (squares.sum(axis=2, keepdims=True) - squares).argmin(axis=1)
    np.testing.assert_array_equal(assign_leave_one_out(features, centers), expected)


@pytest.mark.parametrize("treated", ["h", "gh", "efgh"])
@pytest.mark.parametrize(("marker", "shift"), [("CD38", 3), ("CD38", 1.8), ("CD16", 3)])
def test_large_shift_is_retained_and_flagged(cpu, treated, marker, shift):
    table = simulate_table("abcdefgh")
    shift_marker(table, treated, marker, shift)
    normalizer = fit_cohort(make_cohort(cpu, table))
    means = compute_corrected_means(cpu, normalizer, table, marker)["B"]
    assert means["h"] - means["a"] == pytest.approx(shift, abs=NOISE)
    reasons = get_reasons(normalizer, "abcdefgh")
    assert reasons.keys() == set(treated)
    assert all(reason.startswith(f"{marker} is shifted by +") for reason in reasons.values())


def test_effect_in_some_types_does_not_move_the_others(cpu):
    table = simulate_table("abcdef")
    table.loc[(table["sample"] == "f") & table["truth"].isin(["CD4 T", "CD8 T"]), "CD38"] += 2
    means = compute_corrected_means(cpu, fit_cohort(make_cohort(cpu, table)), table, "CD38")
    assert (means.loc["f"] - means.loc["a"])[["CD4 T", "B"]].tolist() == pytest.approx([2, 0], abs=0.3)


def test_gains_and_small_offsets_are_corrected_without_a_flag(cpu):
    table = simulate_table("abcdef")
    table.loc[table["sample"] == "e", "CD3"] *= np.float32(1.5)
    shift_marker(table, "f", "CD3", 0.6)
    normalizer = fit_cohort(make_cohort(cpu, table))
    assert np.ptp(compute_corrected_means(cpu, normalizer, table, "CD3"), axis=0).max() < 0.3
    assert not get_reasons(normalizer, "abcdef")


@pytest.mark.parametrize("markers", ["CD45 CD20 HLADR", "CD45 CD14 CD16 HLADR", "CD45 CD3"])
def test_pure_sample_is_neither_corrected_nor_flagged_for_staining(cpu, markers):
    normalizer = transfer_to_table(cpu, simulate_table("x", types={"sorted": markers}))
    np.testing.assert_array_equal(normalizer.parameters[0], normalizer.pooled_parameters)
    assert not get_reasons(normalizer, "x")


def test_samples_that_differ_in_composition_are_not_flagged(cpu):
    subsets = {"e": ["B"], "f": ["CD4 T", "CD8 T"], "g": ["B", "Monocyte", "NK"]}
    tables = [
        simulate_table(sample, seed, {name: TYPES[name] for name in names})
        for seed, (sample, names) in enumerate(subsets.items(), 1)
    ]
    normalizer = fit_cohort(make_cohort(cpu, pd.concat([simulate_table("abcd"), *tables])))
    assert not get_reasons(normalizer, "abcdefg")


def test_state_marker_of_one_type_is_not_aligned(cpu):
    table = simulate_table("abcd", types={"B": TYPES["B"]})
    table.loc[(table["sample"] > "b") & (table.index % 4 > 0), "CD38"] += 2
    normalizer = fit_cohort(make_cohort(cpu, table, ["CD38"]))
    assert (normalizer.parameters == normalizer.pooled_parameters).all()


@pytest.mark.parametrize("marker", ["CD3", "CD8", "CD20", "HLADR"])
def test_background_stain_is_flagged_and_treated_as_missing(cpu, marker):
    table = simulate_table("abcdef")
    replace_with_background(table, "c", marker)
    expected = {"c": f"background throughout, and taken as missing: {marker}"}
    assert get_reasons(fit_cohort(make_cohort(cpu, table)), "abcdef") == expected
    assert get_reasons(transfer_to_table(cpu, table), "abcdef") == expected


def test_new_sample_with_large_shift_is_flagged_and_logged(cpu, caplog):
    table = simulate_table("xy")
    shift_marker(table, "y", "CD38", 3)
    normalizer = transfer_to_table(cpu, table)
    assert list(get_reasons(normalizer, "xy")) == ["y"]
    assert "'y': CD38 is shifted by +" in caplog.text
    assert compute_corrected_means(cpu, normalizer, table, "CD38").loc["y"].min() > 3.2


def make_cohort_with_design(backend, directory, table, columns, *, use_sheet):
    design = pd.DataFrame(
        {"sample": table["sample"].unique()} | {key: [*text] for key, text in columns.items()}
    )
    design.to_csv(directory / "sheet.csv", index=False)
    cells = table.drop(columns="truth")
    (cells if use_sheet else cells.merge(design)).to_parquet(directory / "cells.parquet")
    settings = InputSettings(sample_sheet=str(directory / "sheet.csv") if use_sheet else None)
    source = open_files([directory / "cells.parquet"], replace(settings, markers=tuple(MARKERS)), backend)
    return Cohort(source, backend)


def fit_with_design(backend, directory, table, columns, *, use_sheet):
    return fit_cohort(make_cohort_with_design(backend, directory, table, columns, use_sheet=use_sheet))


@pytest.mark.parametrize("use_sheet", [True, False])
def test_batch_is_corrected_and_condition_is_retained(cpu, tmp_path, use_sheet):
    table = simulate_table("abcdefgh")
    shift_marker(table, "efgh", "CD38", 3)
    shift_marker(table, "dfgh", "CD38", 0.6)
    columns = {"Batch": "11112222", "condition": "uuututtt"}
    normalizer = fit_with_design(cpu, tmp_path, table, columns, use_sheet=use_sheet)
    means = compute_corrected_means(cpu, normalizer, table, "CD38").mean(axis=1)
    assert (means - means["a"]).tolist() == pytest.approx([0, 0, 0, 0.6, 0, 0.6, 0.6, 0.6], abs=0.2)
    assert (normalizer.parameters[4:] == normalizer.parameters[4]).all()
    assert get_reasons(normalizer, "abcdefgh").keys() == set("efgh")


@pytest.mark.parametrize("columns", [{"treatment": "uuuttt"}, {"treatment": "uuuttt", "batch": "111222"}])
def test_small_difference_between_conditions_is_retained(cpu, tmp_path, columns):
    table = simulate_table("abcdef")
    shift_marker(table, "def", "CD38", 0.5)
    normalizer = fit_with_design(cpu, tmp_path, table, columns, use_sheet=True)
    means = compute_corrected_means(cpu, normalizer, table, "CD38").mean(axis=1)
    assert means[3:].mean() - means[:3].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("conditions", "expected_samples"), [("uutttttt", []), ("tttttuuu", [0, 1])])
def test_signal_that_a_whole_condition_lacks_is_not_masked(cpu, tmp_path, conditions, expected_samples):
    table = simulate_table("abcdefgh")
    table.loc[(table["sample"] > "b") & table["truth"].isin(["B", "Monocyte"]), "CD38"] += 3
    normalizer = fit_with_design(cpu, tmp_path, table, {"condition": conditions}, use_sheet=True)
    assert np.flatnonzero(normalizer.is_failed_stain.any(axis=1)).tolist() == expected_samples
    assert list(get_reasons(normalizer, "abcdefgh")) == ["a", "b"]


@pytest.mark.parametrize("use_sheet", [True, False])
@pytest.mark.parametrize(
    ("columns", "shift", "expected_shift"),
    [
        ({"batch": "1122", "condition": "ssss"}, 3, 3),
        ({"batch": "1122", "condition": "stst"}, 3, 3),
        ({"batch": "1122", "condition": "ssss"}, 0.6, 0),
        ({"batch": "1122"}, 3, 0),
    ],
)
def test_large_shift_of_new_batches_is_removed_only_without_conditions(
    cpu, tmp_path, columns, shift, expected_shift, use_sheet
):
    table = simulate_table("wxyz")
    shift_marker(table, "wxyz", "CD38", shift)
    cohort = make_cohort_with_design(cpu, tmp_path, table, columns, use_sheet=use_sheet)
    means = compute_corrected_means(cpu, transfer_to_cohort(cpu, cohort), table, "CD38").mean(axis=1)
    assert means.tolist() == pytest.approx([0.5 + expected_shift] * 4, abs=0.2)


@pytest.mark.parametrize(("samples", "expected_samples"), [("xy", []), ("x", [0])])
def test_signal_that_a_whole_new_condition_lacks_is_not_masked(cpu, tmp_path, samples, expected_samples):
    table = simulate_table("xy")
    for sample in samples:
        replace_with_background(table, sample, "HLADR")
    cohort = make_cohort_with_design(cpu, tmp_path, table, {"genotype": "kk"}, use_sheet=True)
    normalizer = transfer_to_cohort(cpu, cohort)
    assert np.flatnonzero(normalizer.is_failed_stain.any(axis=1)).tolist() == expected_samples
    assert list(get_reasons(normalizer, "xy")) == list(samples)


def test_column_that_varies_within_samples_is_ignored(cpu, tmp_path):
    table = simulate_table("abc").drop(columns="truth")
    table.assign(batch=table.index % 2, group=table.index % 3).to_parquet(tmp_path / "cells.parquet")
    design = Cohort(open_files([tmp_path / "cells.parquet"], InputSettings(), cpu), cpu).design
    assert (design.batch_ids.tolist(), design.condition_ids.tolist()) == ([0, 1, 2], [0, 0, 0])
    assert not design.has_conditions


def test_estimator_flags_samples_and_labels_cells_without_the_failed_marker():
    table = simulate_table("abcdef", cells_per_sample=300)
    replace_with_background(table, "b", "CD3")
    shift_marker(table, "f", "CD38", 3)
    model = Conclave(device="cpu").fit(table[MARKERS], samples=table["sample"])
    reasons = model.qc_["samples"].query("flagged").set_index("sample")["reason"]
    assert reasons.index.tolist() == ["b", "f"]
    assert "missing: CD3" in reasons["b"]
    assert "CD38 is shifted" in reasons["f"]
    is_t_cell = (table["sample"] == "b") & table["truth"].str.endswith("T")
    assert model.cells_["cell_type"][is_t_cell].str.contains("CD3+", regex=False).mean() > 0.9
    arrays = {key: np.asarray(value) for key, value in pack_normalizer(model.model_.normalizer).items()}
    restored = unpack_normalizer(arrays)
    np.testing.assert_equal(restored.findings, model.model_.normalizer.findings)
    np.testing.assert_equal(restored.class_reference, model.model_.normalizer.class_reference)
