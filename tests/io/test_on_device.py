"""Reading through the CUDA backend's cuDF path: with fakes, or on a GPU under --hardware."""

import numpy as np
import pytest

from conclave_gpu.backends import is_on_device
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.file_source import open_files
from tests.backends.cuda.test_rapids import mock_backend, rapids  # noqa: F401 (fixtures)
from tests.io.helpers import make_cell_table, read_inputs


@pytest.mark.parametrize("transform", ["arcsinh", "logicle"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_device_and_host_read_identical_values(suffix, transform, rapids, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("conclave_gpu.io.readers.table.OFFLOAD_BYTES", 0)
    frame, path = make_cell_table(), tmp_path / f"a.{suffix}"
    frame.loc[3, "CD3"] = np.nan
    getattr(frame, f"to_{suffix}")(path, index=False)
    (chunk,) = open_files([path], InputSettings(transform=transform), rapids).iter_chunks()
    expected = read_inputs(path, transform=transform)
    assert is_on_device(chunk.values) and chunk.metadata.to_pydict() == expected.details
    np.testing.assert_array_equal(rapids.to_host(chunk.values), expected.values)
    frame.loc[5, "CD3"] = np.inf
    getattr(frame, f"to_{suffix}")(path, index=False)
    with pytest.raises(InputError, match="'CD3', data row 6"):
        list(open_files([path], InputSettings(), rapids).iter_chunks())
