"""The report.html of a Pixie run."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.core.cell_types import UNKNOWN
from conclave_gpu.imaging.pixie.cleanup import UNASSIGNED
from conclave_gpu.plotting.colors import assign_type_colors
from conclave_gpu.plotting.heatmaps import compute_heatmap_order, scale_marker_medians
from conclave_gpu.plotting.html import render_html_page

_TEMPLATE_PATH = Path(__file__).parent / "assets" / "pixie.html"
_FRACTION_COLUMN_PREFIX = "pixel_meta_cluster_rename_"


def get_cluster_colors(names: Sequence[str]) -> list[str]:
    """Return a colour for each of `names`; Unassigned has the colour of Unknown."""
    return assign_type_colors(UNKNOWN if name == UNASSIGNED else name for name in names)


def render_pixie_report(
    title: str,
    manifest: Mapping[str, Any],
    tables: Mapping[str, Mapping[str, Any]],
    overlays: Mapping[str, Sequence[bytes]],
) -> str:
    """Return the HTML report. `tables` has the summary tables by name, `overlays` two PNGs by field name."""
    pixel_table, type_table = tables["pixel_channel_avg_meta_cluster"], tables["cell_type_channel_avg"]
    pixel_names, channels = pixel_table["pixel_meta_cluster_rename"], manifest["pixels"]["channels"]
    type_names, type_counts = type_table["cell_type"], type_table["count"]
    fractions = {name: tables["cell_type_count_avg"][_FRACTION_COLUMN_PREFIX + name] for name in pixel_names}
    pixel_means = {name: pixel_table[name] for name in channels}
    type_means = {name: type_table[name] for name in channels}
    data = {
        "pixels": _make_heatmap_data(pixel_names, pixel_table["count"], pixel_means),
        "types": _make_heatmap_data(type_names, type_counts, type_means),
        "shares": _make_heatmap_data(type_names, type_counts, fractions),
        "fields": {name: np.asarray(values).tolist() for name, values in tables["qc/fields"].items()},
        "audit": {
            name: np.nan_to_num(values).tolist() for name, values in tables.get("qc/audit", {}).items()
        },
        "overlays": [[name, *(b64encode(png).decode() for png in pngs)] for name, pngs in overlays.items()],
    }
    return render_html_page(_TEMPLATE_PATH, title, data, run=manifest)


def _make_heatmap_data(
    cluster_names: Sequence[str], counts: np.ndarray, columns: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Return the heatmap of the non-empty clusters, with rows and columns ordered by similarity."""
    cluster_indices = np.flatnonzero(counts)
    colors, column_names = get_cluster_colors(cluster_names), list(columns)
    values = np.column_stack(list(columns.values()))[cluster_indices]
    row_order, column_order = compute_heatmap_order(values)
    return {
        "rows": [
            {"name": cluster_names[index], "colour": colors[index], "count": int(counts[index])}
            for index in cluster_indices[row_order]
        ],
        "columns": [{"name": column_names[index]} for index in column_order],
        "values": values[row_order][:, column_order],
        "shades": scale_marker_medians(values)[row_order][:, column_order],
    }
