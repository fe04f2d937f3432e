"""The implementation of `conclave_gpu.pl`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.annotation.cohort_estimates import has_unequal_weights
from conclave_gpu.annotation.method_titles import get_method_title
from conclave_gpu.api.result_view import UMAP_COLUMNS, ResultView, create_result_view
from conclave_gpu.consensus.report import plots
from conclave_gpu.core.cell_types import EXCLUDED, UNKNOWN
from conclave_gpu.core.coordinates import TILE_SIDE
from conclave_gpu.core.errors import InputError, format_suggestions, require_choice
from conclave_gpu.flowsom.plots import maps
from conclave_gpu.plotting.heatmaps import compute_heatmap_order, scale_marker_medians

__all__ = [
    *("agreement", "composition", "confidence", "confidence_tiles", "disagreement", "embedding"),
    *("flowsom", "heatmap", "jsd", "overlaps", "tissue"),
]

_MAX_COMBINATIONS = 16


def composition(result: Any, *, key: str = "conclave") -> Figure:
    """Plot the proportion of each cell type in each sample.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A stacked bar for each sample.
    """
    view = create_result_view(result, key)
    return plots.plot_stacked_fractions(_pivot_by_type(view, "proportion"), view.colors)


def heatmap(result: Any, *, key: str = "conclave") -> Figure:
    """Plot the marker medians of each cell type, scaled per marker.

    For an AnnData, they are the medians of its values, without normalization.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A heatmap of cell types by markers.
    """
    view = create_result_view(result, key)
    medians = view.get_marker_medians().pivot(index="cell_type", columns="marker", values="median")
    row_order, column_order = compute_heatmap_order(medians.to_numpy(float))
    scaled_medians = pd.DataFrame(
        scale_marker_medians(medians.to_numpy(float)), medians.index, medians.columns
    )
    return plots.plot_table_heatmap(
        scaled_medians.iloc[row_order, column_order], "Median, scaled per marker", "Blues"
    )


def embedding(result: Any, *, key: str = "conclave") -> Figure:
    """Plot the UMAP of the subsampled cells or, for an AnnData, its `obsm["X_umap"]`.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A scatter plot coloured by cell type.
    """
    view = create_result_view(result, key)
    table = view.get_embedding()
    labels = table[["cell_type"]].set_axis(["Consensus"], axis=1)
    figure = plots.plot_cell_maps(
        table[UMAP_COLUMNS].to_numpy(), labels, view.colors, "UMAP", is_tissue=False
    )
    if "weight" in table and has_unequal_weights(table["weight"].to_numpy()):
        plots.add_sampling_caption(figure)
    return figure


def tissue(result: Any, sample: Any = None, *, by_method: bool = False, key: str = "conclave") -> Figure:
    """Plot the cells of one sample at their positions.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    sample : str, optional
        The sample to plot; required if there are several.
    by_method : bool
        Whether to add a panel with the labels of each method.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        Scatter plots coloured by cell type.
    """
    view = create_result_view(result, key)
    sample = _resolve_sample(view, sample)
    titles = {"cell_type": "Consensus"}
    titles |= {f"{method}_type": get_method_title(method) for method in view.methods if by_method}
    cells = view.get_cells(["x", "y", *titles], sample)
    labels = cells[list(titles)].rename(columns=titles)
    return plots.plot_cell_maps(cells[["x", "y"]].to_numpy(), labels, view.colors, sample, is_tissue=True)


def confidence_tiles(result: Any, sample: Any = None, *, key: str = "conclave") -> Figure:
    """Plot the mean confidence of one sample in tiles of 50×50 pixels.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    sample : str, optional
        The sample to plot; required if there are several.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A map of the occupied tiles.
    """
    view = create_result_view(result, key)
    sample = _resolve_sample(view, sample)
    tiles = view.get_tiles(sample)
    return plots.plot_tile_map(
        tiles[["x", "y"]].to_numpy(), tiles["mean_confidence"].to_numpy(), TILE_SIDE, sample
    )


def confidence(result: Any, *, key: str = "conclave") -> Figure:
    """Plot the mean confidence of each cell type in each sample.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A dot plot.
    """
    view = create_result_view(result, key)
    return plots.plot_confidence_dots(
        _pivot_by_type(view, "mean_confidence"), _pivot_by_type(view, "n_cells")
    )


def disagreement(result: Any, *, key: str = "conclave") -> Figure:
    """Plot each sample's percentage of cells to which all methods assign different types.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A bar chart that marks the flagged samples.
    """
    samples = create_result_view(result, key).qc["samples"].set_index("sample")
    values = samples["disagreement_pct"].sort_values(ascending=False)
    return plots.plot_sample_bars(values, samples.index[samples["flagged"]], "Disagreement (% of cells)")


def jsd(result: Any, *, key: str = "conclave") -> Figure:
    """Plot each cell type's contribution to each sample's Jensen–Shannon divergence between labellings.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A heatmap of cell types by samples, in bits.
    """
    return plots.plot_table_heatmap(
        _pivot_by_type(create_result_view(result, key), "jsd"), "JSD (bits)", "Oranges"
    )


def agreement(result: Any, *, key: str = "conclave") -> Figure:
    """Plot the percentage of named cells for each set of methods that agrees with the consensus type.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A bar chart of the 16 most frequent sets.
    """
    view = create_result_view(result, key)
    if "agreement" in view.qc:
        columns = [f"{method}_agrees" for method in view.methods]
        counts = view.qc["agreement"].set_index(columns)["n_cells"]
    else:
        cells = view.get_cells(["cell_type", *(f"{method}_type" for method in view.methods)]).astype(str)
        cells = cells[~cells["cell_type"].isin([UNKNOWN, EXCLUDED])]
        counts = cells.iloc[:, 1:].eq(cells["cell_type"], axis=0).value_counts()
    titles = np.array([get_method_title(method) for method in view.methods])
    names = [" + ".join(titles[np.atleast_1d(is_agreeing)]) or "None" for is_agreeing in counts.index]
    return plots.plot_fraction_bars(
        (counts / counts.sum()).set_axis(names)[:_MAX_COMBINATIONS], "Named cells (%)"
    )


def overlaps(result: Any, first: str, second: str, *, key: str = "conclave") -> Figure:
    """Plot the fraction of each cluster of `first` that is in each cluster of `second`.

    Under balanced sampling, the fractions are weighted to describe all cells.

    Parameters
    ----------
    result : path, Conclave or AnnData
        A labelled run directory, a fitted estimator, or an AnnData on which `tl.conclave` ran.
    first, second : str
        The names of two clustering methods.
    key : str
        For an AnnData, the `key_added` of `tl.conclave`.

    Returns
    -------
    matplotlib.figure.Figure
        A heatmap with a row for each cluster of `first`.
    """
    view = create_result_view(result, key)
    for method in first, second:
        require_choice("method", method, view.methods)
    clusters = view.get_clusters()
    weights = view.get_weights()
    fractions = pd.crosstab(
        clusters[first].to_numpy(),
        clusters[second].to_numpy(),
        np.ones(len(clusters)) if weights is None else weights,
        aggfunc="sum",
        normalize="index",
    )
    # Order the columns so that the largest fractions are near the diagonal.
    column_order = np.argsort(fractions.to_numpy().argmax(axis=0), kind="stable")
    figure = plots.plot_table_heatmap(fractions.iloc[:, column_order], "Share of the row's cells", "Blues")
    figure.axes[0].set(
        ylabel=f"{get_method_title(first)} cluster", xlabel=f"{get_method_title(second)} cluster"
    )
    return figure


def flowsom(
    result: Any, kind: str = "star_tree", *, markers: Sequence[str] | None = None, key: str = "flowsom"
) -> Figure:
    """Plot a FlowSOM map, as `FlowSOM.plot` does.

    Parameters
    ----------
    result : FlowSOM or AnnData
        A fitted estimator, or an AnnData on which `tl.flowsom` ran.
    kind : {"star_tree", "star_grid", "metaclusters", "heatmap"}
        The type of figure. The heatmap has a row per node.
    markers : list of str, optional
        The markers to show as the wedges of the stars.
    key : str
        For an AnnData, the `key_added` of `tl.flowsom`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure selected by `kind`.
    """
    from conclave_gpu.api.flowsom import FlowSOM

    if isinstance(result, FlowSOM):
        return result.plot(kind, markers)
    uns_entry = getattr(result, "uns", {}).get(key, ())
    if "node_medians" not in uns_entry:
        raise InputError(
            f"result must be a fitted FlowSOM, or an AnnData with tl.flowsom's result in uns[{key!r}]; "
            f"got {type(result).__name__}."
        )
    # The figures read only these attributes of the model.
    som: Any = SimpleNamespace(
        codes=uns_entry["codes"],
        settings=SomSettings(tuple(uns_entry["grid"].tolist())),
        scale=bool(uns_entry["params"].get("scale")),
    )
    node_arrays = (uns_entry[name] for name in ("metaclusters", "node_counts", "node_medians"))
    return maps.plot_map(maps.MapView(list(uns_entry["markers"]), som, *node_arrays), kind, markers)


def _pivot_by_type(view: ResultView, column: str) -> pd.DataFrame:
    """Return `column` of the types table as cell types, in order of decreasing count, by samples."""
    table = view.qc["types"].astype({"sample": str, "cell_type": str})
    type_counts = table.groupby("cell_type")["n_cells"].sum().sort_values(ascending=False)
    pivot_table = table.pivot(index="cell_type", columns="sample", values=column)
    return pivot_table.reindex(index=type_counts.index[type_counts > 0], columns=table["sample"].unique())


def _resolve_sample(view: ResultView, sample: Any) -> str:
    """Return the name of the sample to plot spatially: `sample`, or the only one if that is None."""
    sample_names = view.qc["samples"]["sample"].astype(str).tolist()
    if not view.has_positions:
        raise InputError("result has no positions, which a spatial plot requires.")
    if sample is None and len(sample_names) == 1:
        return sample_names[0]
    if str(sample) not in sample_names:
        raise InputError(
            f"sample must be one of the {len(sample_names)} samples, such as {sample_names[0]!r}; "
            f"got {sample!r}.{format_suggestions(str(sample), sample_names)}"
        )
    return str(sample)
