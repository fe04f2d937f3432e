"""The release's commands still write the same keys and, where the random streams match, the same values.

Settings, hierarchies, tuning curves and many table columns are stored under their attribute names.
These tests fail if such an attribute is renamed.
"""

import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.consensus.storage import array_keys
from conclave_gpu.consensus.storage.serialization import load_model
from tests.formats.commands import COMMANDS, run_commands, save_estimators
from tests.formats.contents import list_files, read_entries

pytestmark = pytest.mark.usefixtures("working_copy")

# Consensus phenotyping has changed since the release, so only its keys are compared.
CONSENSUS_DIRECTORIES = ["clustered", "run", "applied", "paper", "forest", "study"]
UNCHANGED_DIRECTORIES = [directory for directory in COMMANDS if directory not in CONSENSUS_DIRECTORIES]
COMPENSATION_KEYS = {"compensation/files", "compensation/n_files"}
APPLIED_STEP_KEYS = {
    f"applied_steps/{step}"
    for step in (
        *("intensity_rescaling", "alignment", "batch_alignment", "failed_stain_masking"),
        *("marker_weights", "pattern_scaling", "missing_marker_vote"),
    )
}
# Only some normalizations and samplings write these.
OPTIONAL_KEYS = {
    "estimated_cells",
    "estimated_pct",
    "normalizer.class_deviations",
    "normalizer.class_means",
    "normalizer.class_origins",
    "normalizer.gain_spreads",
    "normalizer.large_gains",
    "normalizer.large_shifts",
    "normalizer.marker_background",
    "normalizer.no_signal",
    "normalizer.scale_factors",
    "normalizer.shift_spreads",
    "normalizer.marker_weights",
    "settings/parameters/phenograph/resolution",
    "parameters/phenograph/resolution",
    "weight",
    "weights",
}
NETWORK_KEYS = {
    "network.origin",
    "network.hidden_weights",
    "network.hidden_bias",
    "network.output_weights",
    "network.output_bias",
    "network.type_codes",
    "network.centers",
    "network.misfit_weights",
    "network.prototypes",
    "network.max_squared_distances",
}


def read_keys(path):
    """Return the keys in `path`, excluding the names of types, samples and markers, which are data."""
    data_prefixes = "summary/types/", "summary/flagged/", "marker_weights/"
    return {key for key in read_entries(path) if not key.startswith(data_prefixes)}


def make_series(values):
    """Return `values` as a Series. JSON lists may be ragged, so they are not converted to arrays."""
    return pd.Series(values if isinstance(values, list) else np.ravel(values))


def assert_equal_values(actual, expected, description):
    actual, expected = make_series(actual), make_series(expected)
    # BLAS and NumPy's vectorized functions round differently on other CPUs. Integers and strings are exact.
    pd.testing.assert_series_equal(actual, expected, rtol=1e-5, atol=1e-7, obj=description)


@pytest.mark.parametrize("directory", CONSENSUS_DIRECTORIES)
def test_keys_equal_those_of_the_release(conclave, release_directory, directory):
    shutil.rmtree(directory)
    run_commands(conclave, directory)
    for name in list_files(release_directory / directory):
        expected = read_keys(release_directory / directory / name)
        if name.name == "run.json":
            expected |= COMPENSATION_KEYS | (APPLIED_STEP_KEYS if "qc_files" in expected else set())
        if name.name == "arrays.npz":
            expected.add("template.type_order")
        if name.name == "arrays.npz" and directory == "run":
            expected |= NETWORK_KEYS
        assert read_keys(directory / name) - OPTIONAL_KEYS == expected, name


@pytest.mark.parametrize("directory", UNCHANGED_DIRECTORIES)
def test_values_equal_those_of_the_release(conclave, release_directory, directory):
    """This includes `format_version`. Commands that can replace their results run in the stored directory."""
    if directory in ("simulated", "quantified"):
        shutil.rmtree(directory)
    if directory == "features":  # the release had only the published rule for thresholds
        conclave(*COMMANDS[directory][0].split(), "--set", "threshold_rule=median_sd")
    else:
        run_commands(conclave, directory)
    assert list_files(Path(directory)) == list_files(release_directory / directory)
    for name in list_files(Path(directory)):
        path = directory / name
        assert path.stat().st_mtime > 0, f"{path} was not written again"
        entries, expected = read_entries(path), read_entries(release_directory / path)
        entries.pop("settings/features/threshold_rule", None)
        assert entries.keys() == expected.keys(), path
        for key, values in entries.items():
            assert_equal_values(values, expected[key], f"{key} in {path}")


def test_estimators_save_the_keys_of_the_release(release_directory):
    shutil.rmtree("estimators")
    save_estimators()
    for name in "conclave/model.json", "flowsom.json", "cells.h5ad":
        path = Path("estimators", name)
        assert read_keys(release_directory / path) <= read_keys(path), name
    path = Path("estimators/flowsom.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(path), pd.read_parquet(release_directory / path))


def test_paper_preset_reproduces_the_clusters_of_the_release(conclave):
    conclave("cluster", "inputs/cells.csv", "--config", "paper/settings.yaml", "--out", "output")
    columns = ["row", "phenograph", "kmeans", "flowsom"]
    clusters = pd.read_parquet("output/clusters.parquet", columns=columns)
    pd.testing.assert_frame_equal(clusters, pd.read_parquet("paper/clusters.parquet", columns=columns))


def test_study_manifest_has_format_2(conclave):
    shutil.rmtree("study")
    run_commands(conclave, "study")
    assert read_entries(Path("study/study.json"))["format_version"] == 2


def test_every_attribute_of_a_model_has_a_key():
    model = load_model(Path("run/model"))
    # The release's model has neither `class_reference` nor `findings`, which have a key per array.
    assert len(array_keys.pack_normalizer(model.normalizer)) == len(fields(model.normalizer)) - 2
    assert len(array_keys.pack_template(model.template)) == len(fields(model.template))
