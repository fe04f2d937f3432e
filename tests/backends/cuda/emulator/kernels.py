"""CuPy's compiler and raw kernels, implemented with g++ and ctypes."""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
from functools import cache
from hashlib import blake2b
from pathlib import Path

import numpy as np

from tests.backends.cuda.emulator.arrays import ndarray
from tests.backends.cuda.emulator.machine import lock, machine
from tests.backends.cuda.emulator.streams import get_current_stream, get_device

BUILD_DIRECTORY = Path(__file__).parents[4] / ".pytest_cache" / "emulator"
_COMPILER_FLAGS = ["-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-U_FORTIFY_SOURCE"]
_COMPILER_FLAGS += ["-fcf-protection=none", "-mavx2", "-mfma"] if platform.machine() == "x86_64" else []
_KERNEL_PATTERN = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\((.*?)\)\s+)?(\w+)\((.*?)\)\s*{', re.S
)
_PARAMETER_PATTERN = re.compile(r"(?:const )?(\w+)(\*?)(?: __restrict__)? (\w+)")
_DTYPE_BY_C_TYPE = {"float": "f4", "double": "f8", "int": "i4", "i64": "i8", "u64": "u8", "bool": "?"}
_DTYPE_BY_C_TYPE |= {"u8": "u1", "u16": "u2", "u32": "u4"}
_ERROR_MESSAGES = [
    None,
    "divergent barrier",
    "shared memory overrun",
    "misaligned vector",
    "too many threads",
]


class KernelError(RuntimeError):
    pass


def _parse_parameters(parameter_list):
    """Return the C type, pointer suffix ("*" or "") and name of each parameter in `parameter_list`."""
    return _PARAMETER_PATTERN.findall(" ".join(parameter_list.split()))


def _generate_launcher(launch_bounds, name, parameter_list):
    parameters = _parse_parameters(parameter_list)
    values = ", ".join(
        f"*({c_type}{pointer_suffix}*)kernel_arguments[{index}]"
        for index, (c_type, pointer_suffix, _) in enumerate(parameters)
    )
    return f"""
extern "C" int launch_{name}(
    void** arguments, unsigned blocks, int threads, int shared_bytes, int is_reversed) {{
    static void** kernel_arguments;
    kernel_arguments = arguments;
    if (threads > fibres::get_max_threads({launch_bounds})) return fibres::TOO_MANY_THREADS;
    fibres::kernel_body = [] {{ {name}({values}); }};
    return fibres::run_grid(blocks, threads, shared_bytes, is_reversed);
}}"""


def compile_using_nvrtc(source, options=()):
    """Return C++ source instead of a binary; `RawModule` compiles it."""
    assert "--fmad=false" in options, "the device would fuse operations that the host does not"
    definitions = [option[2:].replace("=", " ") for option in options if option.startswith("-D")]
    return "".join([*(f"#define {definition}\n" for definition in definitions), source]).encode(), None


@cache
def _build_library(source, architecture):
    header = Path(__file__).with_name("fibres.h").read_text()
    launchers = "".join(_generate_launcher(*kernel) for kernel in _KERNEL_PATTERN.findall(source))
    # Only kernels that depend on the architecture are built per architecture.
    definition = f"#define __CUDA_ARCH__ {architecture}0\n" if "__CUDA_ARCH__" in source else ""
    translation_unit = (
        definition + header + source.replace("#pragma unroll\n", "#pragma GCC unroll 16\n") + launchers
    )
    path = (
        BUILD_DIRECTORY
        / f"{blake2b(repr((translation_unit, _COMPILER_FLAGS)).encode(), digest_size=12).hexdigest()}.so"
    )
    if not path.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD_DIRECTORY) as temporary_directory:
            command = [
                os.environ.get("CXX", "g++"),
                "-std=c++17",
                "-shared",
                "-fPIC",
                "-Wl,-Bsymbolic",
                *_COMPILER_FLAGS,
            ]
            subprocess.run(
                [*command, "-xc++", "-", "-o", f"{temporary_directory}/out"],
                input=translation_unit.encode(),
                check=True,
            )
            Path(temporary_directory, "out").replace(path)
    return ctypes.CDLL(path)


class RawModule:
    def __init__(self, *, path):
        self._source = Path(path).read_text().removesuffix("\0")
        self._library = _build_library(self._source, machine.architecture)

    def get_function(self, name):
        (parameter_list,) = (
            parameter_list
            for _, kernel_name, parameter_list in _KERNEL_PATTERN.findall(self._source)
            if kernel_name == name
        )
        return RawKernel(name, getattr(self._library, f"launch_{name}"), _parse_parameters(parameter_list))


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, name, launch, parameters):
        self._name, self._launch, self._parameters = name, launch, parameters
        self._device_id = get_device()

    def __call__(self, grid, block, args, *, shared_mem=0):
        (n_blocks,), (n_threads,) = grid, block
        if not (0 < n_blocks < 2**31 and 0 < n_threads <= 1024 and n_threads % 32 == 0):
            raise KernelError(f"{self._name}: invalid launch with grid={grid}, block={block}")
        if not 0 <= shared_mem <= self.max_dynamic_shared_size_bytes <= machine.shared_limit:
            raise KernelError(f"{self._name}: shared_mem={shared_mem} or its opt-in limit is out of range")
        if self._device_id != get_device():
            raise KernelError(f"{self._name}: loaded on device {self._device_id}, launched on {get_device()}")
        values = [self._convert_argument(*pair) for pair in zip(args, self._parameters, strict=True)]
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        machine.counts.update(launches=1)
        with lock:
            get_current_stream()._start_kernel()
            error_code = self._launch(
                addresses, int(n_blocks), int(n_threads), int(shared_mem), machine.backwards
            )
        if error_code:
            raise KernelError(f"{self._name}: {_ERROR_MESSAGES[error_code]}")
        if not all(argument._has_intact_guards() for argument in args if isinstance(argument, ndarray)):
            raise KernelError(f"{self._name}: wrote outside an array")

    def _convert_argument(self, argument, parameter):
        """Check and convert `argument`. CuPy does not check: a wrong type or stride would corrupt data."""
        c_type, pointer_suffix, name = parameter
        dtype = np.dtype(_DTYPE_BY_C_TYPE[c_type])
        if not pointer_suffix and isinstance(argument, np.generic) and argument.dtype == dtype:
            return np.array(argument)
        if pointer_suffix and isinstance(argument, np.uint64) and argument == 0:
            return np.array(0, np.uint64)
        if (
            pointer_suffix
            and isinstance(argument, ndarray)
            and argument.dtype == dtype
            and argument.flags.c_contiguous
        ):
            return np.array(argument._host.ctypes.data, np.uint64)
        raise TypeError(
            f"{self._name}: {name} must be {c_type}{pointer_suffix}; got {type(argument)} {argument!r:.80}"
        )
