"""Joining an outcome table to the fields."""

import pytest

from conclave_gpu.core.errors import InputError
from conclave_gpu.spatial.feature_directory import capture_warnings
from conclave_gpu.spatial.metadata import FieldInfo
from conclave_gpu.spatial.metadata_tables import MetadataTable
from conclave_gpu.spatial.outcomes.patients import read_patients


@pytest.fixture
def outcome_joiner(tmp_path):
    """A function that returns each patient's outcome in `csv_text`, with one field per patient name."""

    def join_outcomes(csv_text, patient_names):
        (tmp_path / "outcomes.csv").write_text(csv_text)
        fields = [FieldInfo(str(index), str(index), name) for index, name in enumerate(patient_names, 1)]
        with capture_warnings() as join_outcomes.warnings:
            patients = read_patients(MetadataTable(tmp_path / "outcomes.csv"), fields, None, None)
        return dict(zip(patients.names, patients.is_positive.tolist(), strict=True))

    return join_outcomes


@pytest.mark.parametrize("names", [["01", "02", "10"], ["1.0", "2.0", "10.0"], ["1", "2", "10"]])
def test_numeric_ids_match_despite_leading_or_trailing_zeros(outcome_joiner, names):
    outcomes = outcome_joiner("patient;relapse\n1;yes\n 002 ;no\n10;no\n", names)
    assert outcomes == dict(zip(names, [True, False, False], strict=True)) and not outcome_joiner.warnings


def test_ambiguous_id_matches_no_patient(outcome_joiner):
    assert outcome_joiner("patient,relapse\n1,yes\n2,no\n3,yes\n", ["01", "001", "2", "3"]) == {
        "2": False,
        "3": True,
    }
    assert "ids without cells: 1." in outcome_joiner.warnings[0]


def test_two_spellings_of_patient_id_are_merged(outcome_joiner):
    assert len(outcome_joiner("fov,patient,relapse\n1,01,yes\n2,1,yes\n3,2,no\n", [""] * 3)) == 2
    with pytest.raises(InputError, match="both outcomes"):
        outcome_joiner("patient,relapse\nP1,yes\np1,no\n", ["P1"])


def test_matching_patients_to_samples_logs_warning(outcome_joiner):
    outcome_joiner("patient,relapse\n1,yes\n2,no\n", ["", ""])
    assert "matched to sample names" in outcome_joiner.warnings[0]


@pytest.mark.parametrize("pair", ["1 0", "TRUE False", "Responder Non-responder", "R NR"])
def test_positive_outcome_is_inferred_from_known_pairs(outcome_joiner, pair):
    assert outcome_joiner("patient,end\na,{}\nb,{}\n".format(*pair.split()), "ab") == {"a": True, "b": False}


@pytest.mark.parametrize("pair", ["1 2", "R S"])
def test_ambiguous_outcome_pair_requires_positive_option(outcome_joiner, pair):
    with pytest.raises(InputError, match="--positive"):
        outcome_joiner("patient,end\na,{}\nb,{}\n".format(*pair.split()), "ab")


def test_typo_in_outcome_does_not_select_another_column(outcome_joiner):
    with pytest.raises(InputError, match="male, relapse"):
        outcome_joiner("patient,male,relapse\na,1,yes\nb,0,no\nc,1,yess\n", "abc")


@pytest.mark.parametrize("rows", ["2,P3,no", "2,P2,\n2,P3,no"])
def test_conflicting_patient_raises_input_error(outcome_joiner, rows):
    with pytest.raises(InputError, match="Field '2' has patient 'P2' in the cells, but 'P3' in"):
        outcome_joiner(f"fov,patient,relapse\n1,P1,yes\n{rows}\n", ["P1", "P2"])


def test_table_may_respell_omit_or_supply_patient_id(outcome_joiner):
    outcomes = outcome_joiner("fov,patient,relapse\n1,p1,yes\n2,,no\n3,P3,no\n", ["P1", "P2", ""])
    assert outcomes == {"p1": True, "P2": False, "P3": False}


def test_conflicting_timepoint_raises_unless_column_is_disabled(tmp_path):
    (path := tmp_path / "outcomes.csv").write_text("fov,timepoint,relapse\na,post,yes\n")
    field = FieldInfo("a", "a", "P1", "pre")
    with pytest.raises(InputError, match="timepoint 'pre' in the cells, but 'post'"):
        MetadataTable(path).update_field_info(field, [0])
    assert MetadataTable(path, {"timepoint": ""}).update_field_info(field, [0]) == field
