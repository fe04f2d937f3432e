import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    """The extracted results of the release. Tests must not modify this directory."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("4f12bf8.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def working_copy(release_directory, tmp_path, monkeypatch):
    """Make a copy of the release's results the working directory, in which their relative paths resolve."""
    shutil.copytree(release_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # Rendering is slow, and the archive's plots are empty too.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **options: Path(path).touch())
