"""The Numba cache that is compiled at installation, as in the Docker images."""

import os
import subprocess
import sys

import pytest

from conclave_gpu.backends.cpu.jit import get_portable_targets

MODULE_TEMPLATE = """
from conclave_gpu.backends.cpu.jit import jit_cached

@jit_cached
def add_offset(value):
    return value + {}
"""
CALL_SCRIPT = "from loops import add_offset; print(add_offset(1), sum(add_offset.stats.cache_hits.values()))"
# Root ignores file permissions, so patch Numba's directory writability check to fail.
READ_ONLY_PATCH = "import tempfile; tempfile.TemporaryFile = lambda dir: open(dir, 'w'); "


@pytest.mark.skipif(not get_portable_targets(), reason="this CPU is older than the images support")
def test_cache_is_loaded_on_another_cpu_from_a_read_only_directory(tmp_path):
    def run_script(prefix="", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
        environment |= {"XDG_CACHE_HOME": str(tmp_path / "home"), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-Bc", prefix + CALL_SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment | variables, text=True).split()

    (source_path := tmp_path / "loops.py").write_text(MODULE_TEMPLATE.format(1))
    assert run_script(NUMBA_CPU_NAME=get_portable_targets()[-1], NUMBA_CPU_FEATURES="") == ["2", "0"]
    os.utime(source_path, (0, 0))
    assert run_script(READ_ONLY_PATCH) == ["2", "1"]
    assert run_script(NUMBA_CACHE_DIR=str(tmp_path / "empty")) == ["2", "1"]
    source_path.write_text(MODULE_TEMPLATE.format(2))
    assert run_script(READ_ONLY_PATCH) == ["3", "0"]
