"""Optional dependencies and their install commands."""

import shlex
import sys
from importlib.util import find_spec

from conclave_gpu.core.errors import InputError

EXTRAS = {
    "anndata": ("anndata>=0.14", "zarr>=3.5"),
    "cloud": ("fsspec>=2026.9", "s3fs>=2026.9"),
    "cupy12": ("cupy-cuda12x[ctk]>=14.3",),
    "cupy13": ("cupy-cuda13x[ctk]>=14.3",),
    "dask": ("cryptography>=51", "distributed>=2026.7"),
    "imaging": ("imagecodecs>=2027.1", "scikit-image>=0.26", "tifffile>=2027.1"),
    "pacmap": ("pacmap>=0.9",),
}
"""Mirrors pyproject.toml. Messages list these requirements because conclave-gpu is in no package index."""


def get_install_command(extra: str) -> str:
    """Return the pip command that installs `extra` for this interpreter, which may differ from PATH's."""
    return shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise `InputError` naming `purpose` unless all `modules` of `extra` can be imported."""
    if not all(map(find_spec, modules)):
        raise InputError(f"{purpose} needs the extra {extra}. Run:\n  {get_install_command(extra)}")
