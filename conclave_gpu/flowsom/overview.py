"""The tables and plots that summarize a trained map."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.algorithms.medians import LevelMedians, compute_group_medians, compute_level_medians
from conclave_gpu.algorithms.som.flowsom import FlowSomModel
from conclave_gpu.algorithms.som.initialization import compute_grid_coordinates
from conclave_gpu.algorithms.som.mixtures import find_mixtures, subsample_mixtures
from conclave_gpu.algorithms.som.spanning_tree import build_spanning_tree
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.flowsom.samples import MappingPass, compute_percentages, make_median_columns
from conclave_gpu.plotting.files import remove_plots, save_plots

type FigureFactories = dict[str, Callable[[], Any]]

PLOT_NAMES = ("star_tree", "star_grid", "metaclusters", "heatmap", "ridges", "biaxial")
_MAX_PLOTTED_MIXTURES = 4


class MapOverview:
    """Medians and mixtures come from `cells`, which may be a subsample, and counts from a `MappingPass`.

    No reference to `cells` is kept. Pass `training_nodes` if `cells` are the model's training cells.
    """

    def __init__(
        self,
        backend: Backend,
        model: FlowSomModel,
        markers: list[str],
        cells: Array,
        *,
        training_nodes: Array | None = None,
    ) -> None:
        self._model, self._markers = model, markers
        if training_nodes is None:
            nodes = model.som.assign_nodes(backend, cells).nodes
            self._medians = compute_level_medians(
                backend, cells, nodes, model.metaclusters, threads=backend.threads
            )
        else:
            nodes = training_nodes
            labels = backend.asarray(model.metaclusters)[nodes]
            metacluster_medians = compute_group_medians(backend, cells, labels, model.n_metaclusters)
            self._medians = LevelMedians(node=model.profile.medians, metacluster=metacluster_medians)
        host_cells, host_nodes = backend.to_host(cells), backend.to_host(nodes)
        self.mixtures = find_mixtures(host_cells, host_nodes, len(model.metaclusters))
        self._subsamples = subsample_mixtures(host_cells, host_nodes, self.mixtures[:_MAX_PLOTTED_MIXTURES])

    def build_tables(self, tally: MappingPass) -> dict[str, dict[str, Any]]:
        """Return the columns of each table, by its name."""
        counts, metacluster_counts = self._count_cells(tally)
        som, markers, node_indices = self._model.som, self._markers, range(len(counts))
        x, y = compute_grid_coordinates(som.settings.grid).T
        bimodal_mixtures = {mixture.cluster: mixture for mixture in self.mixtures if mixture.is_bimodal}
        tree = build_spanning_tree(som.codes)
        return {
            "nodes": {
                "node": node_indices,
                "x": x,
                "y": y,
                "metacluster": self._model.metaclusters,
                "n_cells": counts,
                "pct": compute_percentages(counts, counts.sum()),
                "n_outliers": tally.outliers.sum(axis=0),
                "mixed_marker": [
                    markers[bimodal_mixtures[node].marker] if node in bimodal_mixtures else None
                    for node in node_indices
                ],
                "mixed_pct": [
                    round(100 * bimodal_mixtures[node].minority_fraction, 1)
                    if node in bimodal_mixtures
                    else None
                    for node in node_indices
                ],
                **make_median_columns(markers, self._medians.node),
            },
            "metaclusters": {
                "metacluster": range(len(metacluster_counts)),
                "n_nodes": np.bincount(self._model.metaclusters),
                "n_cells": metacluster_counts,
                "pct": compute_percentages(metacluster_counts, counts.sum()),
                **make_median_columns(markers, self._medians.metacluster),
            },
            "codes": {
                "node": node_indices,
                **{f"code_{marker}": som.codes[:, index] for index, marker in enumerate(markers)},
            },
            "tree": {"from_node": tree.edges[:, 0], "to_node": tree.edges[:, 1], "length": tree.lengths},
        }

    def get_mixture_figures(self) -> FigureFactories:
        """Return the plots that need no counts. There are none unless a node has enough cells to test."""
        from conclave_gpu.flowsom.plots import mixtures

        plots = {"ridges": mixtures.plot_ridges, "biaxial": mixtures.plot_biaxial} if self.mixtures else {}
        return {name: partial(plot, self._subsamples, self._markers) for name, plot in plots.items()}

    def get_map_figures(self, tally: MappingPass) -> FigureFactories:
        """Return the remaining `PLOT_NAMES`, which need the counts of `tally`."""
        from conclave_gpu.flowsom.plots import maps

        som, markers = self._model.som, self._markers
        counts, metacluster_counts = self._count_cells(tally)
        view = maps.MapView(markers, som, self._model.metaclusters, counts, self._medians.node)
        return {
            "star_tree": partial(maps.plot_stars, view),
            "star_grid": partial(maps.plot_stars, view, use_tree_layout=False),
            "metaclusters": partial(maps.plot_metaclusters, view),
            "heatmap": partial(
                maps.plot_marker_heatmap,
                markers,
                self._medians.metacluster,
                metacluster_counts,
                cluster_label="Metacluster",
                scale_per_marker=som.scale,
            ),
        }

    def _count_cells(self, tally: MappingPass) -> tuple[np.ndarray, np.ndarray]:
        """Return the cohort's cell counts by node and by metacluster."""
        counts = tally.counts.sum(axis=0)
        return counts, np.bincount(self._model.metaclusters, counts).astype(np.int64)


@contextmanager
def start_plots(
    overview: MapOverview, directory: Path, plot_format: str, *, in_background: bool
) -> Iterator[Callable[[MappingPass], None]]:
    """Replace the plots in `directory`. Call the yielded function with the finished tally.

    With `in_background`, the plots that need no counts are drawn on another thread until then.
    """
    remove_plots(directory, PLOT_NAMES)
    if plot_format == "none":
        yield lambda _: None
        return

    def save_mixture_plots() -> None:
        save_plots(directory, overview.get_mixture_figures(), plot_format)

    with ThreadPoolExecutor(1, "conclave-plots") as executor:
        finish_mixture_plots = (
            executor.submit(save_mixture_plots).result if in_background else save_mixture_plots
        )

        def finish_plots(tally: MappingPass) -> None:
            finish_mixture_plots()  # first, because Matplotlib is not thread-safe
            save_plots(directory, overview.get_map_figures(tally), plot_format)

        yield finish_plots
