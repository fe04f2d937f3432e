import sys

import pytest

from conclave_gpu.backends import select_backend
from conclave_gpu.core.errors import DeviceError


def test_unwritable_cupy_cache_is_reported(tmp_path, monkeypatch, caplog):
    (tmp_path / "cupy.py").write_text("raise OSError(30, 'Read-only file system', '/.cupy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(DeviceError, match="Set CUPY_CACHE_DIR"):
        select_backend("cuda")
    assert select_backend("auto").name == "cpu" and "Read-only" in caplog.text
