"""Interchangeable methods, selected by name, whose parameters are validated before any work is done."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from conclave_gpu.core.errors import InputError, require_choice
from conclave_gpu.core.extras import require_extra
from conclave_gpu.core.settings import make_unknown_key_error, parse_setting, resolve_keys


@dataclass(frozen=True)
class Method:
    """A function whose keyword-only arguments are the parameters that users may set."""

    run: Callable[..., Any]
    signature_source: Callable[..., Any] | None = None
    """The function that declares the parameters, if `run` only forwards them."""
    max_cells: int | None = None
    """The input limit of a method whose time or memory grows superlinearly."""
    extra: str | None = None
    """A required library, installed by the extra of the same name."""

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        signature = inspect.signature(self.signature_source or self.run)
        return {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }

    def parse_parameters(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, validated against the annotations, in the form in which runs store them."""
        parameters, parsed_values = self.parameters, {}
        for key, value in resolve_keys(values, parameters, name).items():
            parsed_value = parse_setting(parameters[key].annotation, value, f"{name}.{key}")
            if isinstance(parsed_value, tuple):
                parsed_value = list(parsed_value)
            elif isinstance(parsed_value, float) and isinstance(value, Integral):
                parsed_value = int(value)  # settings.yaml and the methods text show resolution=1 as 1
            parsed_values[key] = parsed_value
        return parsed_values

    def validate_parameters(self, name: str, values: Mapping[str, Any]) -> None:
        """Raise `InputError` for an unknown parameter, or a value that its annotation does not allow."""
        require_known_parameters(name, values, self.parameters)
        self.parse_parameters(name, values)

    def require_installed(self, name: str) -> None:
        """Raise `InputError` if the extra that the method `name` needs is not installed."""
        if self.extra:
            require_extra(self.extra, f"The method {name}", self.extra)


def get_method(option: str, name: str, methods: Mapping[str, Method]) -> Method:
    """Return the method `name`; raise `InputError`, naming `option`, if it is not in `methods`."""
    require_choice(option, name, methods)
    return methods[name]


def require_known_parameters(name: str, keys: Collection[str], valid_names: Collection[str]) -> None:
    """Raise `InputError` unless all `keys` are among the `valid_names` of the method `name`."""
    for key in keys:
        if key not in valid_names:
            raise make_unknown_key_error(key, valid_names, name)


def require_cell_limit(name: str, max_cells: int | None, n_cells: int, option: str = "--sample-size") -> None:
    """Raise `InputError` if `n_cells` exceeds the `max_cells` of the method `name`."""
    if max_cells and n_cells > max_cells:
        raise InputError(
            f"{name} takes up to {max_cells:,} cells, because its cost grows superlinearly; got {n_cells:,}. "
            f"Use fewer cells ({option}), or choose another method."
        )
