"""Styles and layout helpers for Matplotlib figures."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from conclave_gpu.core.arithmetic import ceil_div

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties for user-supplied strings, in which dollar signs and underscores are not markup."""
GRAY = "#c4c4c4"
ACCENT_COLOR = "#c2410c"
BLUE = "#1d63a8"

_MAX_LABEL_LENGTH = 32


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of `width` by `height` inches."""
    return Figure((width, height), dpi=150, layout="constrained", facecolor="white")


def create_panels(
    panel_count: int, max_columns: int, width: float, height: float, **subplot_options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure and its `panel_count` axes, each `width` by `height` inches, in row-major order."""
    n_columns = min(panel_count, max_columns)
    n_rows = ceil_div(panel_count, n_columns)
    figure = create_figure(width * n_columns + 1, height * n_rows + 0.6)
    panels = list(figure.subplots(n_rows, n_columns, squeeze=False, **subplot_options).ravel())
    for unused_panel in panels[panel_count:]:
        unused_panel.remove()
    return figure, panels[:panel_count]


def set_tick_names(axis: Any, names: Any, max_ticks: int, **style: Any) -> None:
    """Label `axis` with at most `max_ticks` evenly spaced entries of the user-supplied `names`."""
    indices = range(0, len(names), ceil_div(len(names), max_ticks) or 1)
    axis.set_ticks(indices, [truncate_label(str(names[index])) for index in indices], **style, **LITERAL_TEXT)


def get_categorical_colors(color_count: int) -> np.ndarray:
    """Return `color_count` categorical RGBA colours, saturated ones first. They repeat after 60."""
    tab20 = colormaps["tab20"](np.arange(20))
    extensions = [colormaps[name](np.arange(20).reshape(5, 4).T.ravel()) for name in ("tab20b", "tab20c")]
    return np.concatenate([tab20[::2], tab20[1::2], *extensions])[np.arange(color_count) % 60]


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage, with enough digits for a rare population."""
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{100 * fraction:.2g}%"


def truncate_label(label: str) -> str:
    """Truncate a long `label` in the middle, since either end may distinguish it from other labels."""
    half_length = _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half_length]}…{label[1 - half_length :]}"
