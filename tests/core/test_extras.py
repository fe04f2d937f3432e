"""The error for a missing extra ends with a command that installs it."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from conclave_gpu.core.extras import EXTRAS

DECLARED_EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]


def test_extras_match_pyproject():
    assert {extra: list(libraries) for extra, libraries in EXTRAS.items()} == {
        extra: DECLARED_EXTRAS[extra] for extra in EXTRAS
    }


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("anndata", "anndata", "inspect cells.h5ad"),
        ("fsspec", "cloud", "inspect memory://cells.csv"),
        ("cupy", "cupy13", "doctor --device cuda"),
    ],
)
def test_missing_extra_error_ends_with_install_command(
    conclave, tmp_path, monkeypatch, module, extra, arguments
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    Path("cells.h5ad").write_bytes(b"\x89HDF\r\n\x1a\n")
    message = conclave(*arguments.split(), status=2).output
    assert shlex.split(message.splitlines()[-1]) == [
        sys.executable,
        "-m",
        "pip",
        "install",
        *DECLARED_EXTRAS[extra],
    ]
