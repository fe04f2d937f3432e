"""An existing file or directory whose name has glob characters is never expanded."""

import pytest

from conclave_gpu.io.paths import find_files


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("suffix", ["", "/*.csv", "/**", "/core[2].csv"])
def test_brackets_in_existing_names_are_literal(tmp_path, scheme, suffix):
    for directory in "run[1]", "run1":
        (tmp_path / directory).mkdir()
    for name in "run[1]/core[2].csv", "run1/core2.csv":
        (tmp_path / name).write_text(name)
    paths = find_files([f"{scheme}{tmp_path}/run[1]{suffix}"])
    assert [path.read_text() for path in paths] == ["run[1]/core[2].csv"]


def test_brackets_are_a_pattern_if_no_such_directory_exists(tmp_path):
    for number in 1, 2, 3:
        (tmp_path / f"run{number}").mkdir()
        (tmp_path / f"run{number}" / "cells.csv").touch()
    assert [path.parent.name for path in find_files([tmp_path / "run[12]" / "*.csv"])] == ["run1", "run2"]
