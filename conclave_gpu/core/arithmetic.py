"""Integer arithmetic that the standard library lacks."""

from typing import Any


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """Return `numerator / denominator` rounded up, exactly, for integers or integer arrays."""
    return -(-numerator // denominator)
