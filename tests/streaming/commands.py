"""Helpers that run the CLI in a subprocess with an injected failure, and compare result directories.

Usage: `python -m tests.streaming.commands INJECTED_FAILURE ARGUMENTS...`
"""

import itertools
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

_FAST_SETTINGS = "--set", "landmarks=300", "--set", "flowsom.rlen=20"
FAST_RUN_OPTIONS = "--device", "cpu", "--sample-size", "800", *_FAST_SETTINGS
CHUNK_COUNT = 12
PARTITION_COUNT = 6


def set_small_chunks(set_attribute):
    """Lower the chunk and partition sizes through `set_attribute`, which has the signature of `setattr`."""
    from conclave_gpu.io import file_source
    from conclave_gpu.io.readers import table

    set_attribute(file_source, "CHUNK_ROWS", 200)
    set_attribute(table, "PART_ROWS", 400)


def run_cli_with_failure(injected_failure, *arguments):
    command = [sys.executable, "-m", __name__, injected_failure, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=300)


def assert_same_results(actual_directory, expected_directory):
    """Assert equal file lists, including hidden files, and equal contents except for files with timings."""
    import pandas as pd  # slow to import, and not needed in the subprocess

    actual_paths, expected_paths = (
        sorted(path.relative_to(directory) for path in directory.rglob("*"))
        for directory in (actual_directory, expected_directory)
    )
    assert actual_paths == expected_paths
    for path in actual_paths:
        actual_file, expected_file = actual_directory / path, expected_directory / path
        if path.suffix == ".parquet":
            actual, expected = pd.read_parquet(actual_file), pd.read_parquet(expected_file)
            pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        elif path.suffix in (".csv", ".yaml") or path.name in ("model.json", "annotate.html"):
            assert actual_file.read_bytes() == expected_file.read_bytes(), path


def main(injected_failure, *arguments):
    """Run the CLI with `injected_failure`.

    `SIGKILL:n` and `SIGTERM:n` send the signal just before the n-th atomic file replacement.
    `RLIMIT_FSIZE:n` limits files to n bytes.
    """
    from conclave_gpu.cli.app import app
    from conclave_gpu.results import checkpoints

    failure_type, number = injected_failure.split(":")
    set_small_chunks(setattr)
    checkpoints.FLUSH_INTERVAL_SECONDS = 1e9 if failure_type == "SIGTERM" else 0
    if failure_type == "RLIMIT_FSIZE":
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(number),) * 2)
    else:
        original_replace, counter = Path.replace, itertools.count(1)

        def signal_and_replace(path, target):
            if next(counter) == int(number):
                os.kill(os.getpid(), getattr(signal, failure_type))
            return original_replace(path, target)

        Path.replace = signal_and_replace
    app(list(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
