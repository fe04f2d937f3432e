"""NumPy arrays in .npz files, without pickling."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.io.writers.atomic import write_atomically

CORRUPTION_ERRORS = BadZipFile, ValueError, EOFError


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` to an .npz file atomically. Keys whose value is None are omitted."""
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **{key: value for key, value in arrays.items() if value is not None})


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return all arrays of an .npz file; raise `InputError` if it is corrupt."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except CORRUPTION_ERRORS as error:
        raise InputError(f"{path} is corrupt. Copy it again, or rerun in a new directory.") from error
