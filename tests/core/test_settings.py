"""Every entry point applies the same rules to keys and values."""

import math
import pickle
import subprocess
import sys
from dataclasses import asdict, replace
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conclave_gpu import SOM, FlowSOM, InputError, PhenoGraph
from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.sweep import SweepSettings
from conclave_gpu.cli.settings_options import parse_common_options
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.imaging.settings import ImagingSettings, PixelSettings
from conclave_gpu.spatial.settings import (
    OutcomeSettings,
    SpatialSettings,
    apply_assignment,
    build_spatial_settings,
    read_outcome_overrides,
)

CELLS = np.random.default_rng(0).normal(size=(60, 3))
REJECTED = object()


def build_consensus(*assignments):
    return Settings.build(*parse_common_options(assignments=list(assignments)))


def build_method_parameters(method, **parameters):
    return Settings.build({"parameters": {method: parameters}}).parameters[method]


def build_outcomes(*assignments):
    return parse_setting(OutcomeSettings, read_outcome_overrides(None, assignments))


# Each function sets one integer, which allows 2 to 100 but not 0 or 10**7, and returns the stored value.
INTEGER_SETTERS = {
    "template_size": lambda value: Settings.build({"template_size": value}).template_size,
    "n_neighbours": lambda value: replace(Settings(), n_neighbours=value).n_neighbours,
    "phenograph.n_neighbors": lambda value: build_method_parameters("phenograph", n_neighbors=value)[
        "n_neighbors"
    ],
    "flowsom.rlen": lambda value: build_method_parameters("flowsom", rlen=value)["rlen"],
    "rlen": lambda value: SomSettings(rlen=value).rlen,
    "metaclustering.n_clusters": lambda value: MetaclusterSettings(value).n_clusters,
    "repeats": lambda value: SweepSettings(repeats=value).repeats,
    "passes": lambda value: PixelSettings(passes=value).passes,
    "pixels.passes": lambda value: (
        parse_setting(ImagingSettings, {"pixels": {"passes": value}}).pixels.passes
    ),
    "fibres.neighbours": lambda value: (
        parse_setting(SpatialSettings, {"fibres": {"neighbours": value}}).fibres.neighbours
    ),
}
INTEGER_ASSIGNERS = {
    "template_size": lambda text: build_consensus(f"template_size={text}").template_size,
    "flowsom.rlen": lambda text: build_consensus(f"flowsom.rlen={text}").parameters["flowsom"]["rlen"],
    "fibres.neighbours": lambda text: (
        build_spatial_settings(assignments=[f"fibres.neighbours={text}"]).fibres.neighbours
    ),
    "pixels.passes": lambda text: apply_assignment(SpatialSettings(), f"pixels.passes={text}").pixels.passes,
    "outcomes.top": lambda text: build_outcomes(f"top={text}").top,
}
# Each function sets one number, which allows 0.001 to 1 but not -1.
NUMBER_SETTERS = {
    "input.cofactor": lambda value: Settings.build({"input": {"cofactor": value}}).input.cofactor,
    "input.logicle_top": lambda value: InputSettings(transform="logicle", logicle_top=value).logicle_top,
    "svm.C": lambda value: build_method_parameters("svm", C=value)["C"],
    "pixels.blur": lambda value: parse_setting(ImagingSettings, {"pixels": {"blur": value}}).pixels.blur,
    "features.radius": lambda value: (
        parse_setting(SpatialSettings, {"features": {"radius": value}}).features.radius
    ),
}
INTEGER_CASES = [
    *((value, 10) for value in (10, 10.0, np.int8(10), np.uint64(10), np.float32(10), "10", "1e1")),
    *((value, REJECTED) for value in (True, np.True_, 2.5, 0, 10**7, math.nan, math.inf, "ten", "", [10])),
]


def assert_all_setters_agree(setters, value, expected):
    for setting_path, set_value in setters.items():
        if expected is REJECTED:
            with pytest.raises(
                InputError, match=rf"^{setting_path} must be (an integer|a number) .*\d.*; got "
            ):
                set_value(value)
        else:
            stored_value = set_value(value)
            assert (stored_value, type(stored_value)) == (expected, type(expected)), setting_path


@pytest.mark.parametrize(("value", "expected"), INTEGER_CASES)
def test_integer_settings_agree(value, expected):
    assert_all_setters_agree(INTEGER_SETTERS, value, expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, 0.5) for value in (0.5, np.float32(0.5), "5e-1")),
        *((value, REJECTED) for value in (True, np.True_, -1, math.nan, math.inf, 10**400, "half", [0.5])),
    ],
)
def test_number_settings_agree(value, expected):
    assert_all_setters_agree(NUMBER_SETTERS, value, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 100) for text in ("100", "100.0", "1e2", " 100 ")),
        *((text, REJECTED) for text in ("true", "2.5", "0", ".nan", "1,000", "[100]")),
    ],
)
def test_set_options_agree(text, expected):
    assert_all_setters_agree(INTEGER_ASSIGNERS, text, expected)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 99), st.sampled_from([int, float, np.int8, np.int64, np.float32, str]), st.booleans())
def test_only_integral_values_are_integers(integer, value_type, has_fraction):
    value = integer + 0.5 if has_fraction else value_type(integer)
    expected = REJECTED if has_fraction else integer
    assert_all_setters_agree(INTEGER_SETTERS, value, expected)
    assert_all_setters_agree(INTEGER_ASSIGNERS, str(value), expected)


@pytest.mark.parametrize(
    ("estimator", "parameter"),
    [(SOM((2, 2)), "rlen"), (FlowSOM(grid=(3, 3), rlen=1), "n_clusters"), (PhenoGraph(), "n_neighbors")],
)
def test_estimators_accept_integral_floats_and_reject_booleans(estimator, parameter):
    def fit_labels(value):
        return estimator.set_params(device="cpu", **{parameter: value}).fit(CELLS).labels_

    np.testing.assert_array_equal(fit_labels(5.0), fit_labels(5))
    with pytest.raises(InputError, match=f"{parameter} must be an integer from 1 to .*; got True"):
        fit_labels(True)


@pytest.mark.parametrize(
    "command",
    [
        "run cells.csv",
        "cluster cells.csv",
        "benchmark dummy6",
        "features cells.csv",
        "associate . --outcomes o.csv",
    ],
)
@pytest.mark.parametrize(
    ("assignment", "expected_message"),
    [
        ("SEED=true", "seed must be an integer from 0 to"),
        ("sede=1", "Did you mean 'seed'"),
        ("seed", "--set takes NAME=VALUE"),
        ("seed=[", "is not valid YAML"),
        ("seed={a: 1, a: 2}", "has 'a' twice"),
    ],
)
def test_commands_reject_the_same_assignments(
    conclave, tmp_path, monkeypatch, command, assignment, expected_message
):
    monkeypatch.chdir(tmp_path)
    output = conclave(*command.split(), "--out", "results", "--set", assignment, status=2).output
    assert expected_message in output


def test_keys_and_choices_ignore_case_and_hyphens():
    assert build_consensus(
        "Preset=Paper",
        "Sample-Size=99",
        "INPUT.Transform=ArcSinh",
        "FlowSOM.N-Maps=2",
        "flowsom.algorithm=Batch",
        "svm.c=2",
    ) == build_consensus(
        "preset=paper",
        "sample_size=99",
        "input.transform=arcsinh",
        "flowsom.n_maps=2",
        "flowsom.algorithm=batch",
        "svm.C=2",
    )
    assert build_spatial_settings(
        assignments=["Min-Cells=9", "Fibres.Tile-Summary=MAX"]
    ) == build_spatial_settings(assignments=["min_cells=9", "fibres.tile_summary=max"])
    assert SomSettings(algorithm="Online") == SomSettings(algorithm="online")


def test_later_layer_overrides_any_spelling():
    assert build_consensus("svm.C=1", "SVM.c=2", "svm.C=3").parameters["svm"] == {"C": 3}
    assert build_outcomes("min_patients=4", "Min-Patients=5", "min_patients=6").min_patients == 6
    with pytest.raises(InputError, match="sample_size is set twice"):
        Settings.build({"sample_size": 99, "Sample-Size": 98})


@pytest.mark.parametrize(
    ("settings_type", "setting_path", "suggestion"),
    [
        (Settings, "input.cofacter", "cofactor"),
        (ImagingSettings, "pixels.blurr", "blur"),
        (SpatialSettings, "matrix.pixels.blurr", "blur"),
    ],
)
def test_unknown_key_error_has_path_and_suggestion(settings_type, setting_path, suggestion):
    layer = reduce(lambda value, key: {key: value}, reversed(setting_path.split(".")), 1)
    with pytest.raises(InputError, match=f"Unknown setting '{setting_path}'. Did you mean '{suggestion}'"):
        parse_setting(settings_type, layer)


def test_user_defined_names_keep_case_and_dots():
    features = build_spatial_settings(assignments=["thresholds.HLA-DR=1", "thresholds.H3.3=2"]).features
    assert features.thresholds == {"HLA-DR": 1, "H3.3": 2}
    consensus = build_consensus("methods=b=sklearn.cluster.Birch", "sklearn.cluster.Birch.threshold=1e-3")
    assert consensus.parameters["b"] == {"threshold": 0.001}


def test_stored_numbers_keep_their_type():
    stored = build_consensus("phenograph.resolution=2", "svm.C=2.0", "input.cofactor=5").as_dict()
    parameters = stored["parameters"]
    assert repr([parameters["phenograph"]["resolution"], parameters["svm"]["C"]]) == "[2, 2.0]"
    assert repr(stored["input"]["cofactor"]) == "5.0"


def test_settings_survive_serialization():
    consensus = build_consensus("flowsom.grid=[4, 5]", "input.markers=CD3,CD4")
    assert Settings.restore(consensus.as_dict()) == pickle.loads(pickle.dumps(consensus)) == consensus
    spatial = build_spatial_settings(preset="spacecat")
    assert parse_setting(SpatialSettings, asdict(spatial)) == pickle.loads(pickle.dumps(spatial)) == spatial


def test_help_does_not_import_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "conclave_gpu", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "conclave_gpu.core.settings" in import_log and "pydantic" not in import_log
