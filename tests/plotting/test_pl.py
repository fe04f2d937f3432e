"""Tests of the plotting functions in `conclave_gpu.pl`."""

import io

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

from conclave_gpu import Conclave, FlowSOM, InputError, pl, tl
from conclave_gpu.plotting.colors import assign_type_colors
from tests.consensus.cohorts import PANEL

EXTRA_ARGUMENTS = {"tissue": ["c"], "confidence_tiles": ["c"], "overlaps": ["kmeans", "flowsom"]}


@pytest.fixture(scope="module")
def adata(table, tmp_path_factory):
    coordinates = table[["x", "y"]].to_numpy()
    cells = anndata.AnnData(
        table[PANEL].rename(index=str), obsm={"spatial": coordinates, "X_umap": coordinates}
    )
    cells.obs["core"] = table["sample"].to_numpy()
    tl.conclave(cells, sample_key="core", device="cpu")
    tl.flowsom(cells, n_clusters=6, grid=(4, 3), device="cpu")
    cells.write_h5ad(path := tmp_path_factory.mktemp("pl") / "cells.h5ad")
    return anndata.read_h5ad(path)


@pytest.fixture(scope="module")
def results(finished_run, table, adata):
    model = Conclave(device="cpu").fit(table[PANEL], samples=table["sample"], positions=table[["x", "y"]])
    return {"directory": str(finished_run), "model": model, "adata": adata}


@pytest.mark.parametrize("name", sorted(set(pl.__all__) - {"flowsom"}))
def test_every_plot_accepts_every_result_type(results, name):
    figures = [getattr(pl, name)(result, *EXTRA_ARGUMENTS.get(name, ())) for result in results.values()]
    assert all(figure.axes[0].has_data() for figure in figures)
    figures[0].savefig(io.BytesIO(), dpi=30)


@pytest.mark.parametrize("result_type", ["directory", "model", "adata"])
def test_plots_match_cell_data_and_report_colors(results, finished_run, table, result_type):
    result = results[result_type]
    types = {
        "directory": lambda: pd.read_parquet(finished_run / "cells.parquet")["cell_type"],
        "model": lambda: result.cells_["cell_type"],
        "adata": lambda: result.obs["conclave"],
    }[result_type]().to_numpy(str)
    figure, is_in_sample = pl.tissue(result, "b", by_method=True), (table["sample"] == "b").to_numpy()
    assert [axes.get_title() for axes in figure.axes][:1] == ["Consensus"]
    assert len(figure.axes) == 4
    dots = figure.axes[0].collections[0]
    np.testing.assert_allclose(dots.get_offsets(), table.loc[is_in_sample, ["x", "y"]])
    expected_colors = np.array(assign_type_colors(types))[is_in_sample].tolist()
    assert [to_hex(color) for color in dots.get_facecolors()] == expected_colors
    most_frequent_type = pd.Series(types).value_counts().index[0]
    height = pl.composition(result).axes[0].containers[0][1].get_height()
    assert height == pytest.approx(100 * (types[is_in_sample] == most_frequent_type).mean())


@pytest.mark.parametrize("plot_type", ["star_tree", "star_grid", "metaclusters", "heatmap"])
def test_flowsom_plot_is_identical_for_stored_and_fitted_model(adata, table, plot_type):
    model = FlowSOM(6, grid=(4, 3), random_state=0, device="cpu").fit(table[PANEL])
    images = [io.BytesIO(), io.BytesIO()]
    for result, image in zip((model, adata), images, strict=True):
        pl.flowsom(result, plot_type).savefig(image, format="raw", dpi=25)
    assert images[0].getvalue() == images[1].getvalue()


def test_invalid_plot_arguments_raise_input_error(finished_run, adata):
    with pytest.raises(InputError, match="one of the 3 samples"):
        pl.tissue(finished_run)
    with pytest.raises(InputError, match="uns\\['other'\\]"):
        pl.composition(adata, key="other")
    with pytest.raises(InputError, match="fitted FlowSOM"):
        pl.flowsom(finished_run)
