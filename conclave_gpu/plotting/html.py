"""Rendering a page's markup, styles, scripts and data into a single HTML file."""

from base64 import b64encode
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu import __version__

MAX_UINT16 = 65_535
_ASSET_DIRECTORY = Path(__file__).with_name("assets")


def render_html_page(template_path: Path, title: str, data: dict[str, Any], **context: Any) -> str:
    """Render the Jinja template at `template_path`, with `context` as additional variables.

    Scripts access `data` as the constant DATA, in which NumPy arrays are typed arrays.
    """
    import jinja2

    loader = jinja2.FileSystemLoader([template_path.parent, _ASSET_DIRECTORY])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {
        "default": _encode_array,
        "allow_nan": False,
        "separators": (",", ":"),
    }

    def read_asset(name: str) -> str:
        source, _, _ = loader.get_source(environment, name)
        return source

    template = environment.get_template(template_path.name)
    return template.render(title=title, data=data, version=__version__, asset=read_asset, **context)


def _encode_array(values: np.ndarray) -> dict[str, str]:
    """Encode `values` in base64: integers in [0, 2**32) in the smallest unsigned type, others as float32."""
    dtype = np.dtype(np.float32)
    if values.dtype.kind in "biu" and values.min(initial=0) >= 0 and values.max(initial=0) < 2**32:
        dtype = np.min_scalar_type(int(values.max(initial=0)))
    content = values.astype(dtype.newbyteorder("<")).tobytes()
    return {"typed": dtype.name, "base64": b64encode(content).decode()}


def quantize_values(values: np.ndarray, lower: Any, upper: Any, max_level: int) -> np.ndarray:
    """Map `values` linearly from [`lower`, `upper`] to integers in [0, `max_level`], with clipping."""
    value_range = np.where(upper > lower, upper - lower, 1)
    dtype = np.min_scalar_type(max_level)
    return np.rint(np.clip((values - lower) / value_range, 0, 1) * max_level).astype(dtype)


def quantize_embedding(points: np.ndarray) -> dict[str, np.ndarray]:
    """Return the 2D `points` as uint16 screen coordinates `x` and `y`, with `y` increasing downward."""
    x, y = quantize_values(points, points.min(axis=0), points.max(axis=0), max_level=MAX_UINT16).T
    return {"x": x, "y": MAX_UINT16 - y}
