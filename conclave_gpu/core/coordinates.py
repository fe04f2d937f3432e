"""Conventions for cell coordinates in tissue."""

import numpy as np

TILE_SIDE = 50
_MAX_COORDINATE = 1e15


def has_valid_coordinates(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a mask of the cells whose `x` and `y` are not NaN and are below 1e15 in magnitude."""
    return (np.abs(x) < _MAX_COORDINATE) & (np.abs(y) < _MAX_COORDINATE)
