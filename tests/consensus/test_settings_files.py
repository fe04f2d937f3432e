"""Hand-written settings files."""

import pytest

from conclave_gpu import InputError
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.core.settings_layers import read_settings_file


def load_settings(tmp_path, yaml_text):
    (tmp_path / "settings.yaml").write_text(yaml_text)
    return Settings.build(read_settings_file(tmp_path / "settings.yaml"))


def test_scientific_notation_and_yaml_merge_keys_are_parsed(tmp_path):
    yaml_text = "input: {cofactor: 1e3}\nparameters:\n  a: &both {p: 1, q: 2}\n  b: {<<: *both, q: 3}\n"
    settings = load_settings(tmp_path, yaml_text)
    assert settings.input.cofactor == 1000 and settings.parameters["b"] == {"p": 1, "q": 3}


@pytest.mark.parametrize(
    ("yaml_text", "expected_message"),
    [
        ("input: {cofactor: 5}\nseed: 1\ninput: {layer: raw}", r"'input' twice \(lines 1 and 3\)"),
        ("input: {cofactor: 5, cofactor: 150}", "'cofactor' twice"),
        ("sample_size: 20,000", "digits alone"),
    ],
)
def test_invalid_settings_file_raises_input_error(tmp_path, yaml_text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_settings(tmp_path, yaml_text)
