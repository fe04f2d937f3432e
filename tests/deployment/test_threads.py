import json
import os
import subprocess
import sys

import pytest

from conclave_gpu.backends import select_backend
from conclave_gpu.core import cpus

CGROUP_V1_QUOTA = "cpu/cpu.cfs_quota_us"
CGROUP_V1_PERIOD = "cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("files", "variables", "expected_count"),
    [
        ({}, {}, 16),
        ({"cpu.max": "max 100000\n"}, {}, 16),
        ({"cpu.max": "250000 100000\n"}, {}, 3),
        ({"cpu.max": "10000 100000\n"}, {}, 1),
        ({"cpu.max": "6400000 100000\n"}, {}, 16),
        ({CGROUP_V1_QUOTA: "400000\n", CGROUP_V1_PERIOD: "100000\n"}, {}, 4),
        ({CGROUP_V1_QUOTA: "-1\n", CGROUP_V1_PERIOD: "100000\n"}, {}, 16),
        ({}, {"SLURM_CPUS_PER_TASK": "5"}, 5),
        ({}, {"SLURM_CPUS_PER_TASK": "64"}, 16),
        ({}, {"SLURM_CPUS_PER_TASK": ""}, 16),
        ({"cpu.max": "200000 100000\n"}, {"SLURM_CPUS_PER_TASK": "5"}, 2),
    ],
)
def test_default_thread_count_is_the_minimum_cpu_limit(
    tmp_path, monkeypatch, files, variables, expected_count
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for name in cpus._CPU_LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert select_backend("cpu").threads.count == expected_count
    assert select_backend("cpu", 20).threads.count == 20


POOL_SIZES_SCRIPT = """
import json, sys
from conclave_gpu.cli.app import app
from conclave_gpu.cli.options import Threads

@app.command("pools")
def print_pool_sizes(threads: Threads = None):
    import pyarrow, sklearn.cluster, threadpoolctl
    sizes = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    print(json.dumps([pyarrow.cpu_count(), *sizes]))

app()
"""


@pytest.mark.parametrize(
    ("options", "variables"),
    [(["--threads", "1"], {"OPENBLAS_NUM_THREADS": "2"}), ([], {"SLURM_CPUS_PER_TASK": "1"})],
)
def test_thread_limit_applies_to_arrow_blas_and_openmp(options, variables):
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name} | variables
    command = [sys.executable, "-c", POOL_SIZES_SCRIPT, "pools", *options]
    pool_sizes = json.loads(subprocess.check_output(command, env=environment))
    assert len(pool_sizes) >= 2 and set(pool_sizes) == {1}


def test_command_restores_environment_variables(conclave, tmp_path):
    original_environment = dict(os.environ)
    conclave("label", tmp_path, "--threads", 1, "--device", "cpu", status=2)
    assert dict(os.environ) == original_environment
