"""The logic of `.ci/hardware` and of its `smoke` step, without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path
from threading import Event

import pandas as pd
import pytest

from tests.hardware import smoke

ROOT = Path(__file__).parents[2]
ALL_STEPS = ["smoke", "doctor", "contracts", "bench", "cohort", "memcheck", "racecheck", "synccheck"]


@pytest.fixture
def run_script(tmp_path):
    """Run the script with stubs that print their arguments, and exit with 3 if those contain `FAILING`."""
    for name in "python", "compute-sanitizer":
        (tmp_path / name).write_text(
            '#!/bin/sh\n[ "$1" = -c ] && exit 0\necho "$@"\ncase "$*" in *"$FAILING"*) exit 3 ;; esac\n'
        )
        (tmp_path / name).chmod(0o755)

    def run(*steps, failing_argument="no such argument"):
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "PYTHON": str(tmp_path / "python"),
            "OUT": str(tmp_path / "logs"),
            "FAILING": failing_argument,
        }
        return subprocess.run(
            ["bash", ROOT / ".ci" / "hardware", *steps], env=environment, capture_output=True, text=True
        )

    return run


def parse_steps(process):
    return re.findall(r"^== (\w+)$", process.stdout, re.MULTILINE)


def test_all_steps_run_by_default(run_script):
    process = run_script()
    assert (process.returncode, parse_steps(process)) == (0, ALL_STEPS)
    assert process.stdout.count("--numprocesses=auto") == 4


def test_only_requested_steps_run(run_script, tmp_path):
    assert parse_steps(run_script("cohort", "smoke")) == ["cohort", "smoke"]
    expected = "-m bench.streaming.cohort --device cuda --cells 10000000 --markers 39 --files 60\n"
    assert (tmp_path / "logs" / "cohort.log").read_text() == expected


@pytest.mark.parametrize("step", ["smok", "smoke doctor", ""])
def test_unknown_step_lists_valid_steps_and_runs_none(run_script, step):
    process = run_script("smoke", step)
    assert (process.returncode, process.stdout) == (2, "")
    assert " ".join(ALL_STEPS) in process.stderr


def test_failed_step_is_reported_and_later_steps_run(run_script):
    process = run_script("bench", "cohort", failing_argument="bench.backends.gpu")
    assert (process.returncode, parse_steps(process)) == (1, ["bench", "cohort"])
    assert process.stdout.endswith(": bench (status 3)\n")


def test_smoke_passes_on_cpu():
    command = [sys.executable, "-m", "tests.hardware.smoke", "--device", "cpu", "--cells", "2000"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    passed_checks = re.findall(r" s  (.*?) +ok$", process.stdout, re.MULTILINE)
    assert sorted(passed_checks) == sorted(["conclave run", *smoke.list_checks()])


def test_check_fails_on_wrong_kernel_result(cuda, monkeypatch):
    smoke.run_check("neighbours", "cuda")
    original = type(cuda).find_neighbors
    monkeypatch.setattr(
        type(cuda), "find_neighbors", lambda *arguments: [array[:, ::-1] for array in original(*arguments)]
    )
    with pytest.raises(AssertionError, match="neighbours gave a wrong result"):
        smoke.run_check("neighbours", "cuda")


def test_statuses_are_printed_in_completion_order(capsys, monkeypatch):
    print_event = Event()
    monkeypatch.setattr(smoke, "print", lambda *text, **_: (print(*text), print_event.set()), raising=False)
    tasks = {"slow": lambda: "" if print_event.wait(30) else "timeout", "fast": lambda: "wrong result"}
    assert not smoke.run_concurrently(tasks, worker_count=2)
    assert re.search(r"fast +FAILED \(wrong result\)\n.*slow +ok\n1 of 2 passed", capsys.readouterr().out)


def test_failed_process_reports_status_and_output():
    assert smoke.run_python("-c", "raise SystemExit('no driver')") == "exit status 1\n    no driver"


def test_label_differences_are_counted(tmp_path):
    paths = tmp_path / "expected.parquet", tmp_path / "actual.parquet"
    for path, cell_types in zip(paths, ("ABB", "ABC"), strict=True):
        pd.DataFrame({"cell_type": list(cell_types), "flag": [None, "unnamed", None]}).astype(
            "category"
        ).to_parquet(path)
    assert smoke.compare_labels(paths[0], paths[0]) == ""
    assert smoke.compare_labels(*paths) == "cell_type differs in 1 of 3 cells"
