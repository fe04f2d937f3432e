"""Consensus cell phenotyping and FlowSOM for imaging and cytometry, on CPU and GPU."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line starts without NumPy, Numba or scikit-learn.
_MODULE_BY_CLASS = {
    "Conclave": "api.conclave",
    "FlowSOM": "api.flowsom",
    "InputError": "core.errors",
    "PhenoGraph": "api.phenograph",
    "SOM": "api.som",
}
_SUBMODULES = ("jobs", "pl", "stability", "tl")
__all__ = [*_MODULE_BY_CLASS, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _MODULE_BY_CLASS:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_CLASS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
