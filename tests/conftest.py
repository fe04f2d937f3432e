import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.algorithms.fixtures", "tests.backends.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets, which cannot be distributed with the project."""
    directory = os.environ.get("CONCLAVE_TEST_DATA")
    if not directory:
        pytest.skip("set CONCLAVE_TEST_DATA to the directory of public test data")
    return Path(directory)


@pytest.fixture
def conclave():
    """A function that runs the CLI in this process and asserts that its exit code equals `status`."""
    from typer.testing import CliRunner

    from conclave_gpu.cli.app import app

    def run_cli(*arguments, status=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_cli
