"""Cell type colours, consistent across HTML pages, figures and AnnData objects."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from conclave_gpu.core.cell_types import EXCLUDED, UNKNOWN, make_label_key

_RESERVED_COLORS = {make_label_key(UNKNOWN): "#a8a8a8", make_label_key(EXCLUDED): "#dedede"}
# Okabe and Ito's colour-blind-safe palette, with a darker yellow for white backgrounds.
_BASE_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#e3d926")
_PALETTE_SIZE = 96


def assign_type_colors(names: Iterable[str]) -> list[str]:
    """Return a hex colour for each of `names`, by alphabetical rank. Unknown and Excluded are grey."""
    keys = [make_label_key(str(name)) for name in names]
    sorted_keys = sorted(set(keys) - _RESERVED_COLORS.keys())
    colors = {
        key: get_palette()[rank % _PALETTE_SIZE] for rank, key in enumerate(sorted_keys)
    } | _RESERVED_COLORS
    return [colors[key] for key in keys]


@cache
def get_palette() -> tuple[str, ...]:
    """Return the base colours, extended by farthest-point sampling in the Oklab colour space."""
    candidates = 17 * np.indices((16, 16, 16)).reshape(3, -1).T
    oklab = _convert_to_oklab(candidates)
    lightness, a, b = oklab.T
    chroma = np.hypot(a, b)
    is_valid = (lightness > 0.36) & (lightness < 0.86) & (chroma > 0.06) & (chroma < 0.24)
    candidates, oklab = candidates[is_valid], oklab[is_valid]
    used_rgb = [list(bytes.fromhex(color[1:])) for color in (*_BASE_COLORS, *_RESERVED_COLORS.values())]
    used_oklab = _convert_to_oklab(np.array(used_rgb))
    squared_distances = np.square(oklab[:, None] - used_oklab).sum(axis=2).min(axis=1)
    colors = list(_BASE_COLORS)
    while len(colors) < _PALETTE_SIZE:
        index = squared_distances.argmax()
        colors.append(f"#{bytes(candidates[index].tolist()).hex()}")
        squared_distances = np.minimum(squared_distances, np.square(oklab - oklab[index]).sum(axis=1))
    return tuple(colors)


def _convert_to_oklab(rgb: np.ndarray) -> np.ndarray:
    """Convert 8-bit `rgb` rows to Ottosson's Oklab, in which distance approximates perceived difference."""
    linear_rgb = np.where(rgb > 10, ((rgb / 255 + 0.055) / 1.055) ** 2.4, rgb / 255 / 12.92)
    rgb_to_lms = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
    lms_to_lab = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
    return np.cbrt(linear_rgb @ rgb_to_lms.T) @ lms_to_lab.T
