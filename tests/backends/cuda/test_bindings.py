"""Checks the package's calls and the fake CuPy against the real CuPy and RAPIDS wheels, without a GPU."""

import ast
import inspect
import os
import pkgutil
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import conclave_gpu
from conclave_gpu.backends import select_backend
from conclave_gpu.backends.cuda import plans
from conclave_gpu.backends.protocol import Metric
from conclave_gpu.core.errors import DeviceError
from conclave_gpu.evaluation.doctor.diagnosis import run_diagnostics
from tests.backends.cuda import mock_rapids
from tests.backends.cuda.emulator import arrays, streams, surface
from tests.backends.cuda.emulator.install import emulate_gpu
from tests.consensus.cohorts import make_tissue_table

LIBRARIES = "cupy", "cuml", "cugraph", "cudf", "pylibcudf", "rmm"
PACKAGE_DIRECTORY = Path(conclave_gpu.__file__).parent

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, LIBRARIES)), reason="needs the wheels of the extra cu13; .ci/rapids installs them"
)


def assert_call_binds(name, n_positional, keywords):
    """Raise `TypeError` unless the explicit signature of `name` accepts these arguments."""
    signature = surface.resolve_signature(name)
    try:
        signature.bind(*[None] * n_positional, **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{name}{signature}: {error}") from None


class BaseEstimator:
    def fit(self, *, verbose=False): ...


class DerivedEstimator(BaseEstimator):
    def fit(self, cells, **options): ...


@wraps(BaseEstimator.fit)
def call_wrapped_fit(*arguments, **options): ...


@pytest.mark.parametrize(
    ("name", "n_positional", "keyword"),
    [
        (f"{__name__}.call_wrapped_fit", 1, "verbose"),
        (f"{__name__}.DerivedEstimator.fit", 2, "verbose"),
        ("cudf.Series.any", 1, "skipna"),
        ("cupy.RawKernel.__call__", 4, "shared_mem"),
        ("cupy.RawModule", 0, "path"),
        ("cupy.einsum", 2, "optimize"),
        ("cupy.ndarray.max", 1, "axis"),
        ("cupy.sqrt", 1, "dtype"),
        ("pylibcudf.io.SourceInfo.__init__", 1, "sources"),
        ("rmm.mr.PoolMemoryResource", 1, "maximum_pool_size"),
    ],
)
def test_wrong_keyword_is_rejected_for_variadic_or_compiled_callable(name, n_positional, keyword):
    assert_call_binds(name, n_positional, [keyword])
    # The truncated keyword is a substring of the docstring, so a text search would accept it.
    for wrong_keyword in "no_such_keyword", keyword[:-1]:
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{wrong_keyword}'"):
            assert_call_binds(name, n_positional, [keyword, wrong_keyword])


@pytest.mark.parametrize("name", ["cupy.frombuffer", "cupy.meshgrid"])
def test_callable_without_explicit_signature_is_rejected(name):
    with pytest.raises(surface.UnresolvedSignatureError, match=name):
        assert_call_binds(name, 1, [])


def test_every_rapids_call_binds():
    mock_rapids.recorded_calls.clear()
    with emulate_gpu(mock_rapids.create_mock_modules()):
        assert run_diagnostics("cuda").is_healthy
    names = {name for name, *_ in mock_rapids.recorded_calls}
    assert {name.split(".")[0] for name in names} == set(LIBRARIES[1:])
    for name, n_positional, keywords in mock_rapids.recorded_calls:
        assert_call_binds(name, n_positional, keywords)
        if name.startswith("cuml") and name.endswith("__init__"):
            pkgutil.resolve_name(name.removesuffix(".__init__"))(**keywords)


def test_svc_returns_numpy_to_scikit_learn():
    """Its one-against-one code passes NumPy arrays to copies that inherit `output_type`."""
    from cuml.svm import SVC

    mock_rapids.recorded_calls.clear()
    with emulate_gpu(mock_rapids.create_mock_modules()):
        run_diagnostics("cuda")
    (keywords,) = (
        keywords for name, _, keywords in mock_rapids.recorded_calls if name == "cuml.svm.SVC.__init__"
    )
    assert SVC(**SVC(**keywords).get_params())._get_output_type(np.zeros((2, 2))) == "numpy"


def test_pylibcudf_accepts_reader_options(tmp_path, monkeypatch):
    """Everything before the read itself runs without a GPU."""
    from pylibcudf.io import parquet

    from conclave_gpu.backends.cuda import tables

    monkeypatch.setattr(parquet, "read_parquet", mock_read := mock.Mock(side_effect=InterruptedError))
    for name in "run[1].parquet", os.fsdecode(b"caf\xe9.parquet"):
        (tmp_path / name).touch()
        with pytest.raises(InterruptedError):
            tables.read_parquet(str(tmp_path / name), ["b", "a"], [0, 2])
        assert isinstance(mock_read.call_args.args[0], parquet.ParquetReaderOptions)


def test_every_referenced_gpu_library_name_exists_and_binds():
    """Scan the AST, to include rare branches and the algorithms' use of `xp`."""
    n_bound = 0
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in LIBRARIES:
                for member in node.names:
                    pkgutil.resolve_name(f"{node.module}:{member.name}")
            target = node.func if isinstance(node, ast.Call) else node
            parts = ast.unparse(target).split(".") if isinstance(target, ast.Attribute) else []
            parts = ["cupy", *parts[parts.index("xp") + 1 :]] if "xp" in parts[:-1] else parts
            if parts and parts[0] in LIBRARIES and all(map(str.isidentifier, parts)):
                pkgutil.resolve_name(name := ".".join(parts))
                if target is not node:
                    assert_call_binds(
                        name, len(node.args), [keyword.arg for keyword in node.keywords if keyword.arg]
                    )
                    n_bound += 1
    assert n_bound > 40


def test_fake_cupy_api_is_a_subset_of_cupy():
    import cupy

    real_surface = surface.describe_surface(cupy)
    for name, keywords in arrays.SURFACE.items():
        assert name in real_surface
        if keywords != ["*"]:  # the next test binds the calls to the "*" entries
            assert set(keywords) <= set(real_surface[name]), name
    assert {name for name in vars(arrays.ndarray) if name[0] != "_"} <= set(dir(cupy.ndarray))
    assert not hasattr(cupy.ndarray, "__index__")
    assert_call_binds("cupy.RawModule", 0, ["path"])
    assert_call_binds("cupy.RawKernel.__call__", 4, ["shared_mem"])
    assert hasattr(cupy.RawKernel, "max_dynamic_shared_size_bytes")
    assert hasattr(cupy.RawModule, "get_function")
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_calls_to_wildcard_entries_bind(conclave, tmp_path):
    """The fake CuPy accepts any keyword for these, and most are array methods, which the AST scan misses."""
    make_tissue_table(900, 2)[0].to_parquet(path := tmp_path / "cells.parquet")
    options = "--sample-size", 300, "--set", "landmarks=100", "--set", "flowsom.rlen=1", "--no-report"
    arrays.wildcard_calls.clear()
    with emulate_gpu(mock_rapids.create_mock_modules()):
        run_diagnostics("cuda")
    with emulate_gpu():
        conclave("run", path, "--out", tmp_path / "run", "--device", "cuda", *options)
    assert len(arrays.wildcard_calls) > 10
    for name, n_positional, keywords in arrays.wildcard_calls:
        assert_call_binds(f"cupy.{name}", n_positional, keywords)


def test_cupy_compiles_kernels_without_flushing_subnormals(tmp_path, monkeypatch):
    import cupy

    from conclave_gpu.backends.cuda.device import CudaDevice

    device_properties = {
        "name": b"H100",
        "major": 9,
        "minor": 0,
        "multiProcessorCount": 132,
        "totalGlobalMem": 1 << 36,
    }
    device_properties["sharedMemPerBlockOptin"] = 227 << 10
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda index: device_properties)
    monkeypatch.setattr(
        cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=compute_90", "ptx")
    )
    monkeypatch.setattr(cupy, "RawModule", mock.Mock())
    device = CudaDevice(0)
    device.launch_kernel(
        plans.plan_online_som(Metric.COSINE, 100, 39, device.max_shared_bytes), "train_online_som", 1
    )
    (ptx,) = (path.read_text() for path in tmp_path.iterdir())
    assert all(
        instruction in ptx for instruction in ("fma.rn.f32", "div.rn.f32", "sqrt.rn.f32", "mul.rn.f64")
    )
    assert not any(instruction in ptx for instruction in (".ftz", ".approx", "fma.rn.f64"))


def test_stream_and_worker_calls_bind():
    """These are method calls or use unpacked options, so the AST scan misses them."""
    import cupy
    from dask_cuda import LocalCUDACluster
    from distributed import LocalCluster, Nanny

    from conclave_gpu.backends.distributed.dask import build_cluster_options

    cluster_keywords = {
        name for cls in (LocalCUDACluster, LocalCluster) for name in inspect.signature(cls).parameters
    }
    assert set(build_cluster_options(2, "")) <= cluster_keywords | set(inspect.signature(Nanny).parameters)
    assert all(hasattr(cupy.cuda.Stream, name) for name in vars(streams.Stream) if name[0] != "_")
    assert all(hasattr(cls, "__enter__") for cls in (cupy.cuda.Stream, cupy.cuda.Device))
    assert hasattr(cupy.cuda.Event, "synchronize")
    assert_call_binds("cupy.ndarray.get", 1, ["out", "blocking"])
    assert_call_binds("cupy.ndarray.set", 2, ["stream"])
    assert_call_binds("cupy.cuda.MemoryPointer.memset_async", 3, ["stream"])
    assert_call_binds("cupy.cuda.Stream", 0, ["non_blocking"])
    assert_call_binds("cupy.cuda.MemoryPool.set_limit", 1, ["size"])


def test_real_cupy_without_a_gpu_falls_back_to_cpu():
    import cupy

    if cupy.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(DeviceError, match="No usable GPU"):
        select_backend("cuda")
    assert select_backend("auto").name == "cpu"
