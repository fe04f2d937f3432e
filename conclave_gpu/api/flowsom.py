"""The FlowSOM estimator."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from conclave_gpu.algorithms.som.flowsom import FlowSomModel, fit_flowsom
from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings
from conclave_gpu.algorithms.som.outliers import (
    DEFAULT_MAX_MADS,
    find_distance_outliers,
    find_marker_outliers,
)
from conclave_gpu.algorithms.som.spanning_tree import SpanningTree, build_spanning_tree
from conclave_gpu.api.base import move_to_input_device
from conclave_gpu.api.som import SOM
from conclave_gpu.backends import is_on_device, select_backend
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.flowsom.model_file import StoredFlowSomModel, is_model_file, load_model, save_model


class FlowSOM(SOM):
    """A self-organizing map whose nodes are grouped into metaclusters (Van Gassen et al. 2015).

    Parameters
    ----------
    n_clusters : int or None
        The number of metaclusters. None selects it by R's elbow rule.
    metaclustering : {"consensus", "correlation", "ward"}
        "consensus" is R's method, and "correlation" is the same on one minus Pearson's correlation.
    max_clusters : int
        The largest number of metaclusters that the elbow rule considers.
    grid : (int, int)
        The number of nodes along x and y. The total can be at most 1,024, and at most the number of cells.
    rlen : int, optional
        Training takes rlen × n_cells steps, each on a random cell. None takes enough for a stable result.
    n_maps : int, optional
        The number of maps among which the steps are divided. They are then merged, which is far more stable
        than one map. None is up to 32 for "batch" without `rlen`, and otherwise 1.
    algorithm : {"batch", "online"}
        "batch" trains on mini-batches, and is faster and more stable. "online" is R's update rule.
    alpha : (float, float)
        The initial and final learning rate.
    radius : (float, float), optional
        The initial and final neighbourhood radius. None decreases to 0 from a quantile of the grid's
        distances: 0.33 for "batch", and R's 0.67 for "online".
    mst : int
        The number of stages, each of rlen × n_cells steps. After the first, neighbourhoods are defined on
        the minimum spanning tree.
    init : {"pca", "random", "spread"}, optional
        The initialization: principal components, random cells as in R, or R's init=TRUE. None is "pca" for
        "batch" and "random" for "online".
    distance : {"euclidean", "manhattan", "chebyshev", "cosine"}
        The metric of both training and mapping.
    scale : bool
        Whether to z-score each marker with the mean and standard deviation of the training cells.
    importance : array of shape (n_markers,) or dict, optional
        Weights that multiply the scaled values: one per marker, or by column name for some markers.
    codes : array of shape (n_nodes, n_markers), optional
        The initial code vectors, on the scale of `codes_`.
    random_state : int, RandomState or None
        The random seed.
    device : {"auto", "cpu", "cuda"}
        Where to compute. "auto" selects a GPU if one is usable.
    n_jobs : int, optional
        The number of CPU threads. None and -1 use all available.

    Attributes
    ----------
    labels_, nodes_ : int32 array of shape (n_cells,)
        Each training cell's metacluster and node, numbered from 0. Like `codes_`, they are on the same
        device as `X`; the other attributes are on the host.
    metaclusters_ : int32 array of shape (n_nodes,)
        Each node's metacluster.
    n_clusters_ : int
        The number of metaclusters.
    node_counts_ : int64 array of shape (n_nodes,)
        The number of training cells in each node.
    node_medians_ : float32 array of shape (n_nodes, n_markers)
        The medians of each node's training cells, before scaling; NaN for an empty node.
    codes_ : float32 array of shape (n_nodes, n_markers)
        The code vectors, after `scale` and `importance`. Nodes are numbered from 0, with x varying fastest.
    average_distance_ : float
        The mean distance from the training cells to their code vectors.
    n_steps_ : int
        The number of training steps: mst × rlen × n_cells.
    rlen_, n_maps_ : int
        The values of `rlen` and `n_maps` that were used.
    """

    _stored_model: StoredFlowSomModel

    def __init__(
        self,
        n_clusters: int | None = 10,
        *,
        metaclustering: str = "consensus",
        max_clusters: int = 50,
        grid: tuple[int, int] = (10, 10),
        rlen: int | None = None,
        n_maps: int | None = None,
        algorithm: str = "batch",
        alpha: tuple[float, float] = (0.05, 0.01),
        radius: tuple[float, float] | None = None,
        mst: int = 1,
        init: str | None = None,
        distance: str = "euclidean",
        scale: bool = False,
        importance: Any = None,
        codes: Any = None,
        random_state: Any = 0,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metaclustering = metaclustering
        self.max_clusters = max_clusters
        super().__init__(
            grid,
            rlen=rlen,
            n_maps=n_maps,
            algorithm=algorithm,
            alpha=alpha,
            radius=radius,
            mst=mst,
            init=init,
            distance=distance,
            scale=scale,
            importance=importance,
            codes=codes,
            random_state=random_state,
            device=device,
            n_jobs=n_jobs,
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train the map on `X`, and group its nodes into metaclusters.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values, as NumPy, pandas, CuPy or cuDF data.
        y : None
            Ignored; present for scikit-learn's API.

        Returns
        -------
        self
            The fitted estimator.
        """
        backend, cells = self._validate_cells(X, reset=True)
        meta_settings = MetaclusterSettings(self.n_clusters, self.metaclustering, self.max_clusters)
        model, assignment = fit_flowsom(
            backend,
            cells,
            self._make_map_plan(backend),
            meta_settings,
            self.scale,
            self._get_marker_weights(),
        )
        self._set_model(StoredFlowSomModel(model, list(getattr(self, "feature_names_in_", ())) or None, None))
        self.nodes_ = self._set_training_attributes(backend, X, assignment)
        self.labels_ = self._get_metaclusters(self.nodes_)
        return self

    def recluster(self, n_clusters: int | None, metaclustering: str | None = None) -> Self:
        """Group the nodes into new metaclusters, without retraining the map.

        Parameters
        ----------
        n_clusters : int or None
            The number of metaclusters. None selects it by R's elbow rule.
        metaclustering : {"consensus", "correlation", "ward"}, optional
            The method; by default, the current one.

        Returns
        -------
        self
            The estimator, with these parameters and new `metaclusters_`, `n_clusters_` and `labels_`.
        """
        meta_settings = MetaclusterSettings(
            n_clusters, metaclustering or self.metaclustering, self.max_clusters
        )
        model = self._get_model().recompute_metaclusters(meta_settings)
        self._stored_model = self._stored_model._replace(model=model)
        self.n_clusters, self.metaclustering = n_clusters, meta_settings.method
        self.metaclusters_, self.n_clusters_ = model.metaclusters, model.n_metaclusters
        if hasattr(self, "nodes_"):
            self.labels_ = self._get_metaclusters(self.nodes_)
        return self

    def predict(self, X: Any) -> Array:
        """Return each cell's metacluster.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.

        Returns
        -------
        int32 array of shape (n_cells,)
            The metacluster indices, on the same device as `X`.
        """
        return self._get_metaclusters(self.predict_nodes(X))

    def predict_nodes(self, X: Any) -> Array:
        """Return each cell's nearest node.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.

        Returns
        -------
        int32 array of shape (n_cells,)
            The node indices, on the same device as `X`.
        """
        return super().predict(X)

    def outliers(self, X: Any, mads: float = DEFAULT_MAX_MADS) -> Array:
        """Find the cells that are unusually far from their node's code vector.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.
        mads : float
            The threshold, in median absolute deviations (MADs) scaled by 1.4826.

        Returns
        -------
        bool array of shape (n_cells,)
            True if the distance exceeds the median for the node's training cells by more than `mads` MADs,
            or if the node has no training cells.
        """
        backend, _, assignment = self._map_cells(X)
        is_outlier = find_distance_outliers(backend, self._get_model().profile, *assignment, mads)
        return move_to_input_device(backend, X, is_outlier)

    def marker_outliers(self, X: Any, mads: float = DEFAULT_MAX_MADS) -> Array:
        """Find the marker values that are unusually far from their node's median.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.
        mads : float
            The threshold, in median absolute deviations (MADs) scaled by 1.4826.

        Returns
        -------
        int8 array of shape (n_cells, n_markers)
            -1 or +1 for a value more than `mads` MADs below or above the median, and otherwise 0.
        """
        backend, cells, assignment = self._map_cells(X)
        signs = find_marker_outliers(backend, self._get_model().profile, assignment.nodes, cells, mads)
        return move_to_input_device(backend, X, signs)

    def spanning_tree(self) -> SpanningTree:
        """Return the minimum spanning tree of the code vectors.

        Returns
        -------
        named tuple
            `edges`, of shape (n_nodes - 1, 2), contains pairs of nodes, and `lengths` their Euclidean
            distances.
        """
        return build_spanning_tree(self._get_model().som.codes)

    def summarize(self, X: Any, samples: Any = None) -> dict[str, Any]:
        """Compute counts, percentages and marker medians per sample.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.
        samples : array of shape (n_cells,), optional
            Each cell's sample. By default, all cells are in the sample "all".

        Returns
        -------
        dict of DataFrame
            Tables indexed by sample. "samples" has the numbers of cells and outliers. For the levels "node"
            and "metacluster", "<level>_counts" and "<level>_percentages" have a column per cluster, and
            "<level>_medians" has a row per sample and cluster with `n_cells` and `median_<marker>`.
        """
        import pandas as pd

        from conclave_gpu.flowsom.samples import MappingPass
        from conclave_gpu.io.array_source import ArraySource
        from conclave_gpu.streaming.cohort import Cohort

        backend, cells = self._preprocess_cells(X)
        cohort = Cohort(ArraySource(cells, self._get_marker_names(), InputSettings(), samples), backend)
        tally = MappingPass(cohort, self._get_model())
        tally.run()
        return {
            name: pd.DataFrame(columns).set_index("sample") for name, columns in tally.build_tables().items()
        }

    def plot(self, kind: str = "star_tree", markers: Sequence[str] | None = None) -> Any:
        """Plot the map and its training cells.

        Parameters
        ----------
        kind : {"star_tree", "star_grid", "metaclusters", "heatmap"}
            The type of figure. The heatmap has a row per node.
        markers : list of str, optional
            The markers to show as the wedges of the stars.

        Returns
        -------
        matplotlib.figure.Figure
            The figure, which is not displayed.
        """
        from conclave_gpu.flowsom.plots import maps

        som = self._get_model().som
        view = maps.MapView(
            self._get_marker_names(), som, self.metaclusters_, self.node_counts_, self.node_medians_
        )
        return maps.plot_map(view, kind, markers)

    def map_files(
        self,
        inputs: str | Path | Sequence[str | Path],
        out: str | Path,
        plots: str = "png",
        **input_settings: Any,
    ) -> dict[str, Any]:
        """Map the cells of files to this model, as `conclave flowsom --model` does.

        Writes flowsom.json, model.json, cells.parquet, nodes.csv, metaclusters.csv, codes.csv, tree.csv,
        per_sample/ and plots/.

        Parameters
        ----------
        inputs : path or list of paths
            The cell tables: files, directories, globs or URLs.
        out : path
            The output directory: new, empty or that of a previous FlowSOM result.
        plots : {"png", "pdf", "svg", "none"}
            The file format of the plots.
        **input_settings
            Entries of the settings section `input`, such as `sample_column`.

        Returns
        -------
        dict
            The content of flowsom.json.
        """
        from conclave_gpu.flowsom.job import map_files

        check_is_fitted(self)
        paths = [str(path) for path in ([inputs] if isinstance(inputs, str | Path) else inputs)]
        return map_files(
            self._select_backend(self.device), paths, Path(out), input_settings, self._stored_model, plots
        )

    def save(self, path: str | Path) -> None:
        """Write the model, without its training cells, as one JSON file.

        Parameters
        ----------
        path : path
            The file to write. An existing file is replaced only if it is a FlowSOM model.
        """
        check_is_fitted(self)
        if Path(path).is_dir() or (Path(path).exists() and not is_model_file(Path(path))):
            raise InputError(f"{path} exists and is not a FlowSOM model. Choose another file name.")
        save_model(Path(path), self._stored_model)

    @classmethod
    def load(cls, path: str | Path, device: str = "auto", n_jobs: int | None = None) -> Self:
        """Load a model that `save` or `conclave flowsom` wrote.

        Parameters
        ----------
        path : path
            A model file, or an output directory of `conclave flowsom`. The command's model expects the values
            of the input files after compensation, and applies its stored transform.
        device : {"auto", "cpu", "cuda"}
            Where to compute. "auto" selects a GPU if one is usable.
        n_jobs : int, optional
            The number of CPU threads. None and -1 use all available.

        Returns
        -------
        FlowSOM
            A fitted estimator without `labels_`, `nodes_` and `average_distance_`.
        """
        stored_model = load_model(Path(path))
        som, meta_settings = stored_model.model.som, stored_model.model.metacluster_settings
        estimator = cls(
            meta_settings.n_clusters,
            metaclustering=meta_settings.method,
            max_clusters=meta_settings.max_clusters,
            **asdict(som.settings),
            scale=som.scale,
            importance=som.importance,
            random_state=som.seed,
            device=device,
            n_jobs=n_jobs,
        )
        estimator._set_model(stored_model)
        estimator.n_features_in_ = som.codes.shape[1]
        if stored_model.markers:
            estimator.feature_names_in_ = np.array(stored_model.markers, object)
        return estimator

    def _set_model(self, stored_model: StoredFlowSomModel) -> None:
        self._stored_model = stored_model
        model = stored_model.model
        self._set_map_attributes(model.som, int(model.profile.counts.sum()))
        self.metaclusters_, self.n_clusters_ = model.metaclusters, model.n_metaclusters
        self.node_counts_, self.node_medians_ = model.profile.counts, model.profile.medians

    def _get_model(self) -> FlowSomModel:
        check_is_fitted(self)
        return self._stored_model.model

    def _preprocess_cells(self, X: Any) -> tuple[Backend, Array]:
        backend, cells = super()._preprocess_cells(X)
        return backend, self._stored_model.transform_cells(backend, cells)

    def _get_metaclusters(self, nodes: Array) -> Array:
        if is_on_device(nodes):
            return select_backend("cuda").asarray(self.metaclusters_)[nodes]
        return self.metaclusters_[nodes]
