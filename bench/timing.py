"""Timing of function calls and subprocesses."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class CommandCost(NamedTuple):
    seconds: float
    megabytes: float


def measure_command(*arguments, environment=None):
    """Return the wall time and peak resident memory of `python ARGUMENTS` in a new process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env={**os.environ, **(environment or {})},
    )
    stderr = process.stderr.read()
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(stderr.decode()[-3000:])
    return CommandCost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def measure_best_time(repeat_count, function):
    """Return the minimum seconds of `repeat_count` calls of `function`, and the last result."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result
