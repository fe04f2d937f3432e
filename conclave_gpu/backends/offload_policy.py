"""Decides when RAPIDS replaces the built-in algorithms. No GPU library is imported here."""

import os
from importlib.util import find_spec

from conclave_gpu.backends.protocol import Backend, Offloads
from conclave_gpu.core.errors import InputError

RAPIDS_VARIABLE = "CONCLAVE_RAPIDS"
"""Environment variable: 0 disables RAPIDS, 1 forces it, and if unset, it runs large problems."""
RAPIDS_LIBRARIES = ("cuml", "cugraph", "cudf", "rmm")
MIN_OFFLOAD_CELLS = 100_000
"""Smaller problems use the seeded built-in code, which is fast enough and reproducible on every device."""


def find_rapids_libraries() -> tuple[str, ...]:
    """Return the installed RAPIDS libraries that `CONCLAVE_RAPIDS` allows.

    Raises `InputError` if the variable is invalid, or if it is 1 and a library is missing.
    """
    value = os.environ.get(RAPIDS_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise InputError(f"{RAPIDS_VARIABLE} must be 0, 1 or unset; got {value!r}.")
    if value == "0":
        return ()
    installed = tuple(filter(find_spec, RAPIDS_LIBRARIES))
    if value == "1" and (missing := [name for name in RAPIDS_LIBRARIES if name not in installed]):
        raise InputError(
            f"{RAPIDS_VARIABLE}=1 requires RAPIDS, but these libraries are not installed: "
            f"{', '.join(missing)}. Unset the variable, or run in a clone: pip install '.[cu13]' (or cu12)."
        )
    return installed


def select_offloads(backend: Backend, cell_count: int, *, prefer_seeded: bool = False) -> Offloads:
    """Return the library algorithms to use for a problem of `cell_count` cells.

    `prefer_seeded` marks a step of every default run, which RAPIDS runs only if it is forced. File readers
    return the same values as the host's, so they come from `backend.offloads` directly.
    """
    is_forced = os.environ.get(RAPIDS_VARIABLE) == "1"
    is_large = cell_count >= MIN_OFFLOAD_CELLS and not prefer_seeded
    return backend.offloads if is_forced or is_large else Offloads()
