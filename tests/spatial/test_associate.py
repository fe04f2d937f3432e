"""End-to-end tests of `conclave associate`, from the cell table to the report."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from conclave_gpu.results.lock import lock_output_directory
from conclave_gpu.spatial.features.job import compute_features
from conclave_gpu.spatial.settings import build_spatial_settings
from tests.spatial.tissues import make_spatial_cohort, read_raw_values

FAST_OPTIONS = "--set", "repeats=0", "--set", "permutations=0"
FIELD_INDICES = np.arange(56)
OUTCOME_TABLE = pd.DataFrame(
    {
        "fov": [f"fov{index + 1}" for index in FIELD_INDICES],
        "Tissue_ID": [f"t{index // 2}" for index in FIELD_INDICES],
        "Patient_ID": [f"P{index // 4}" for index in FIELD_INDICES],
        "Timepoint": np.where(FIELD_INDICES // 2 % 2, "post", "pre"),
        "Clinical_benefit": np.where(FIELD_INDICES // 4 % 2, "Yes", "No"),
    }
)


@pytest.fixture(scope="module")
def features_directory(tmp_path_factory):
    """Features of 14 patients. The post-treatment B cells of responders are PD1-positive."""
    root = tmp_path_factory.mktemp("cohort")
    cells = make_spatial_cohort(len(OUTCOME_TABLE), cells_per_field=120, field_width=300).drop(
        columns=["compartment", "cell_cluster"]
    )
    cells = cells.rename(columns={"cell_cluster_broad": "cell_type"}).replace("B", "</script>B")
    responder_fovs = OUTCOME_TABLE.query("Timepoint == 'post' and Clinical_benefit == 'Yes'").fov
    cells.loc[cells.fov.isin(responder_fovs) & (cells.cell_type == "</script>B"), "PD1"] += 2.5
    cells.drop(index=range(40)).to_parquet(root / "cells.parquet")
    compute_features(
        [root / "cells.parquet"], root / "f", build_spatial_settings(assignments=["few_cells=100"])
    )
    return root / "f"


@pytest.fixture
def associate(conclave, features_directory, tmp_path, monkeypatch):
    def run_associate(outcome_table, *options, status=0, write_plots=False):
        if not write_plots:
            monkeypatch.setattr("conclave_gpu.spatial.outcomes.job._write_plots", lambda *_: None)
        (tmp_path / "outcomes.csv").write_text(
            outcome_table if isinstance(outcome_table, str) else outcome_table.to_csv(index=False)
        )
        arguments = "--outcomes", tmp_path / "outcomes.csv", "--out", tmp_path / "out"
        run_associate.output = conclave(
            "associate", features_directory, *arguments, *options, status=status
        ).output
        return run_associate.output if status else pd.read_csv(tmp_path / "out" / "feature_ranking.csv")

    return run_associate


def test_timepoints_and_changes_are_tested_by_patient(associate, features_directory, tmp_path):
    ranking = associate(OUTCOME_TABLE, "--set", "repeats=2", write_plots=True)
    name = "PD1+__</script>B"
    assert ranking.feature_name_unique[0] == name and ranking.signed_importance_score[0] > 0.99
    rows = ranking[ranking.feature_name_unique == name].set_index("comparison")
    raw_values = read_raw_values(features_directory).loc[name]
    fields = OUTCOME_TABLE.assign(
        z=((raw_values - raw_values.mean()) / raw_values.std())[OUTCOME_TABLE.fov].to_numpy()
    )
    for column, included_fields in ("pval", fields), ("pval_without_few_cells", fields[1:]):
        means = included_fields.pivot_table("z", ["Clinical_benefit", "Patient_ID"], "Timepoint")
        means["post_minus_pre"] = means["post"] - means["pre"]
        for comparison, values in means.items():
            assert rows.loc[comparison, column] == pytest.approx(
                stats.ttest_ind(values["Yes"], values["No"]).pvalue
            )
            if column == "pval":
                assert rows.loc[comparison, "med_diff"] == pytest.approx(
                    values["Yes"].median() - values["No"].median()
                )
    performance = pd.read_csv(tmp_path / "out" / "lasso_performance.csv", index_col=0)
    assert performance.nested_auroc["post"] > 0.8 and performance.n_held_out.tolist() == [4, 4, 4]
    assert (tmp_path / "out" / "report.html").read_text().count("</script>") == 2
    assert "learnt from all patients" in (tmp_path / "out" / "report.html").read_text()
    assert "Clinical_benefit is 'Yes' in 7 patients and 'No' in 7." in associate.output
    assert (tmp_path / "out" / "volcano.pdf").read_bytes().startswith(b"%PDF")


def test_outcome_table_formatting_does_not_affect_ranking(associate):
    expected = associate(OUTCOME_TABLE, *FAST_OPTIONS)
    reformatted = OUTCOME_TABLE.assign(fov=OUTCOME_TABLE.fov.str.upper()).rename(
        columns={"Patient_ID": "patient id"}
    )
    reformatted.loc[1::4, ["patient id", "Clinical_benefit"]] = reformatted[
        ["patient id", "Clinical_benefit"]
    ][1::4].map(str.lower)
    reformatted.loc[2::4, "Clinical_benefit"] = "NA"
    actual = associate(
        "Trial outcomes\n\n" + reformatted[::-1].to_csv(sep=";", index=False) + "\n\n", *FAST_OPTIONS
    )
    pd.testing.assert_frame_equal(actual, expected)
    inverted_ranking = associate(OUTCOME_TABLE, *FAST_OPTIONS, "--positive", "no")
    np.testing.assert_allclose(inverted_ranking.med_diff, -expected.med_diff)


def test_unmatched_ids_and_small_groups_are_reported_in_notes(associate, tmp_path):
    outcome_table = OUTCOME_TABLE[8:].replace("fov56", "fov99")
    outcome_table = outcome_table[(outcome_table.Timepoint == "pre") | (outcome_table.index > 43)]
    assert set(associate(outcome_table, "--set", "folds=4", "--set", "permutations=0").comparison) == {"pre"}
    notes = " ".join(json.loads((tmp_path / "out" / "outcomes.json").read_text())["summary"]["notes"])
    for expected_fragment in (
        "ids without cells: fov99",
        "Fields left out",
        "Not tested",
        "No model: it needs 8",
    ):
        assert expected_fragment in notes


@pytest.mark.parametrize(
    ("outcome_table", "expected_message"),
    [
        (OUTCOME_TABLE[:16], "Too few patients"),
        (OUTCOME_TABLE.assign(fov="image" + OUTCOME_TABLE.fov), "No id in"),
        (OUTCOME_TABLE.assign(Clinical_benefit="Yes"), "needs two outcomes"),
        (OUTCOME_TABLE.assign(Clinical_benefit=np.where(FIELD_INDICES % 2, "Yes", "No")), "both outcomes"),
        (OUTCOME_TABLE.replace({"Yes": "CR", "No": "PD"}), "--positive"),
        (OUTCOME_TABLE.assign(sex=FIELD_INDICES // 8 % 2), "--outcome"),
        (OUTCOME_TABLE[["Clinical_benefit"]], "needs a column named"),
    ],
)
def test_invalid_outcome_table_is_rejected(associate, outcome_table, expected_message):
    assert expected_message in associate(outcome_table, *FAST_OPTIONS, status=2)


def test_inputs_and_outputs_accept_urls(conclave, features_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("conclave_gpu.spatial.outcomes.job._write_plots", lambda *_: None)
    OUTCOME_TABLE.to_csv("sheet.csv", index=False)
    cells_url, root_url = (features_directory.parent / "cells.parquet").as_uri(), tmp_path.as_uri()
    conclave("features", cells_url, "--metadata", f"{root_url}/sheet.csv", "--out", f"{root_url}/f")
    conclave(
        "associate",
        f"{root_url}/f",
        "--outcomes",
        f"{root_url}/sheet.csv",
        "--out",
        f"{root_url}/out",
        *FAST_OPTIONS,
    )
    assert {path.name for path in tmp_path.iterdir()} == {"sheet.csv", "f", "out"}
    assert json.loads((tmp_path / "f" / "features.json").read_text())["inputs"] == [cells_url]
    assert json.loads((tmp_path / "out" / "outcomes.json").read_text())["inputs"][0] == f"{root_url}/f"


def test_keren_recurrence_analysis_end_to_end(conclave, public_data, tmp_path):
    cells_path = public_data / "labelled" / "keren_tnbc_mibi.parquet"
    pd.read_parquet(cells_path).groupby("patient").recurrence.first().to_csv(tmp_path / "recurrence.csv")
    conclave("features", cells_path, "--out", tmp_path / "f")
    conclave("associate", tmp_path / "f", "--outcomes", tmp_path / "recurrence.csv", "--set", "repeats=1")
    assert sum(json.loads((tmp_path / "f" / "outcomes.json").read_text())["summary"]["n_patients"]) == 37
    names = read_raw_values(tmp_path / "f").index
    assert "diversity_cell_type__Macrophage" in names
    assert not names.str.contains("recurrence|survival|patient|Unassigned").any()


def test_locked_output_directory_is_rejected(conclave, associate, features_directory, tmp_path):
    with lock_output_directory(tmp_path / "out", "outcomes.json"):
        assert "Another conclave command" in associate(OUTCOME_TABLE, status=2)
    with lock_output_directory(features_directory, "features.json"):
        result = conclave(
            "features", features_directory.parent / "cells.parquet", "--out", features_directory, status=2
        )
    assert "Another conclave command" in result.output
