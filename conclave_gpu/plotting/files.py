"""Writing figures to files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from conclave_gpu.io.writers.atomic import write_atomically

PLOT_FORMATS = ("png", "pdf", "svg", "none")


def remove_plots(directory: Path, names: tuple[str, ...]) -> None:
    """Delete the plots `names` from `directory` in all formats; old plots would not match new tables."""
    for name in names:
        for file_format in PLOT_FORMATS:
            (directory / f"{name}.{file_format}").unlink(missing_ok=True)


def save_plots(directory: Path, figure_factories: dict[str, Callable[[], Any]], file_format: str) -> None:
    """Create the figures of `figure_factories` one at a time and write them to `directory`."""
    for name, create_plot in figure_factories.items():
        with write_atomically(directory / f"{name}.{file_format}") as temporary_path:
            if file_format == "png":
                _save_png(create_plot(), temporary_path)
            else:
                create_plot().savefig(temporary_path)


def _save_png(figure: Any, path: Path) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    FigureCanvasAgg(figure)  # the layout and the drawing then share one renderer and its text metrics
    # With a layout engine, `savefig` would draw the figure twice.
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(path, pil_kwargs={"compress_level": 2})
