"""Coercion of settings values. An invalid value is returned unchanged, and the schema rejects it."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from conclave_gpu.core.strings import parse_number


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python one, whose integers cannot overflow."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def convert_to_number(value: Any) -> Any:
    value = unwrap_scalar(value)
    if not isinstance(value, str):
        return value
    # YAML 1.1 parses 1e-3 as a string.
    number = parse_number(value, ".")
    if number is None or not math.isfinite(number):
        return value
    return int(value) if value.strip().isdecimal() else number


def convert_to_integer(value: Any) -> Any:
    number = convert_to_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def convert_to_string(value: Any) -> Any:
    value = unwrap_scalar(value)
    is_convertible = isinstance(value, str | int | os.PathLike) and not isinstance(value, bool)
    return str(value).strip() if is_convertible else value


def convert_to_choice(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def convert_to_list(value: Any) -> list[Any]:
    value = unwrap_scalar(value)
    if isinstance(value, str):
        return [item for item in value.split(",") if item.strip()]
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return list(value)
    return [] if value is None else [value]
