"""The tables and plots that summarize a trained map."""

from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.collections import PathCollection
from matplotlib.image import imread

from conclave_gpu.algorithms.som.flowsom import fit_flowsom
from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings
from conclave_gpu.algorithms.som.mixtures import Mixture, subsample_mixtures
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan
from conclave_gpu.flowsom.overview import PLOT_NAMES, MapOverview, start_plots
from conclave_gpu.flowsom.plots.mixtures import plot_biaxial, plot_ridges
from conclave_gpu.plotting.files import save_plots

MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD45"]


def fit_model(backend, cells):
    plan = MapPlan(SomSettings(grid=(3, 2), rlen=2), seed=0)
    model, nearest_nodes = fit_flowsom(
        backend, backend.asarray(cells), plan, MetaclusterSettings(3), scale=True
    )
    counts = model.profile.counts[None]
    return model, nearest_nodes.nodes, SimpleNamespace(counts=counts, outliers=np.zeros_like(counts))


@pytest.fixture
def overview_and_tally(cpu, blobs):
    cells = blobs()[0]
    model, _, tally = fit_model(cpu, cells)
    return MapOverview(cpu, model, MARKERS, cells), tally


@pytest.mark.parametrize("reuse_nodes", [False, True])
def test_tables_have_the_medians_of_the_cells(backend, blobs, reuse_nodes):
    cells = blobs()[0]
    model, nodes, tally = fit_model(backend, cells)
    training_nodes = nodes if reuse_nodes else None
    overview = MapOverview(backend, model, MARKERS, backend.asarray(cells), training_nodes=training_nodes)
    tables, nodes = overview.build_tables(tally), backend.to_host(nodes)
    for name, labels in ("nodes", nodes), ("metaclusters", model.metaclusters[nodes]):
        actual = np.column_stack([tables[name][f"median_{marker}"] for marker in MARKERS])
        for label in np.unique(labels):
            np.testing.assert_array_equal(actual[label], np.median(cells[labels == label], axis=0))


def test_background_plots_equal_foreground_plots(overview_and_tally, tmp_path):
    overview, tally = overview_and_tally
    contents = []
    for in_background in False, True:
        with start_plots(overview, tmp_path, "png", in_background=in_background) as finish_plots:
            finish_plots(tally)
        contents.append({path.stem: path.read_bytes() for path in tmp_path.iterdir()})
    assert set(contents[0]) == set(PLOT_NAMES)
    assert contents[0] == contents[1]


def test_background_error_is_raised(overview_and_tally, tmp_path, monkeypatch):
    def raise_error(*_):
        raise OSError("No space left on device")

    overview, tally = overview_and_tally
    monkeypatch.setattr("conclave_gpu.flowsom.plots.mixtures.plot_ridges", raise_error)
    with (
        pytest.raises(OSError, match="No space"),
        start_plots(overview, tmp_path, "png", in_background=True) as finish_plots,
    ):
        finish_plots(tally)


def test_saved_png_has_the_pixels_of_savefig(overview_and_tally, tmp_path):
    overview, tally = overview_and_tally
    create_figure = overview.get_map_figures(tally)["heatmap"]
    save_plots(tmp_path, {"actual": create_figure}, "png")
    create_figure().savefig(tmp_path / "expected.png")
    np.testing.assert_array_equal(imread(tmp_path / "actual.png"), imread(tmp_path / "expected.png"))


@pytest.mark.parametrize("dpi", [72, 300])
def test_node_numbers_keep_their_font_size_at_any_dpi(overview_and_tally, dpi):
    overview, tally = overview_and_tally
    figure = overview.get_map_figures(tally)["metaclusters"]()
    figure.set_dpi(dpi)
    numbers = [artist for artist in figure.axes[1].collections if isinstance(artist, PathCollection)][-1]
    heights = [path.get_extents(numbers.get_transform()).height * 72 / dpi for path in numbers.get_paths()]
    assert len(heights) == 6
    np.testing.assert_allclose(heights, 0.74 * 7, rtol=0.05)  # digits of DejaVu Sans are about 0.74 em high


def test_mixture_plots_show_both_peaks():
    cells = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32)
    cells[:200, 1] += 20
    cells[:, 2] = 5
    mixture = Mixture(
        cluster=0, marker=1, contrast_marker=0, threshold=10, minority_fraction=0.2, score=1, is_bimodal=True
    )
    subsamples = subsample_mixtures(cells, np.repeat([0, 1], 1000), [mixture])

    ridges = plot_ridges(subsamples, MARKERS[:3]).axes[0]
    x, y = ridges.collections[0].get_paths()[3 + mixture.marker].vertices.T
    heights = y + mixture.marker
    assert "Node 0 (50.0% of cells)" in ridges.get_title()
    assert heights[x > 0.5].sum() / heights.sum() == pytest.approx(0.2, abs=0.01)
    assert heights[abs(x - 0.5) < 0.1].max() == 0

    background, majority, minority, _ = plot_biaxial(subsamples, MARKERS[:3]).axes[0].lines
    for line, rows in (background, slice(None)), (majority, slice(200, 1000)), (minority, slice(200)):
        np.testing.assert_array_equal(line.get_xydata(), cells[rows, [1, 0]])
