"""The self-organizing map estimator."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin

from conclave_gpu.algorithms.som.flowsom import NearestNodes, SomModel, fit_som
from conclave_gpu.algorithms.som.scaling import get_marker_weights
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan
from conclave_gpu.api.base import DeviceEstimator, move_to_input_device
from conclave_gpu.backends.protocol import Array, Backend


class SOM(ClusterMixin, DeviceEstimator):
    """A self-organizing map with the options of R's FlowSOM. Each cell is labelled by its nearest node.

    Parameters
    ----------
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
    labels_ : int32 array of shape (n_cells,)
        Each training cell's node. Like `codes_`, it is on the same device as `X`.
    codes_ : float32 array of shape (n_nodes, n_markers)
        The code vectors, after `scale` and `importance`. Nodes are numbered from 0, with x varying fastest.
    average_distance_ : float
        The mean distance from the training cells to their code vectors.
    n_steps_ : int
        The number of training steps: mst × rlen × n_cells.
    rlen_, n_maps_ : int
        The values of `rlen` and `n_maps` that were used.
    """

    def __init__(
        self,
        grid: tuple[int, int] = (10, 10),
        *,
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
        self.grid = grid
        self.rlen = rlen
        self.n_maps = n_maps
        self.algorithm = algorithm
        self.alpha = alpha
        self.radius = radius
        self.mst = mst
        self.init = init
        self.distance = distance
        self.scale = scale
        self.importance = importance
        self.codes = codes
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train the map on `X`, and assign each cell to a node.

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
        som, assignment = fit_som(
            backend, cells, self._make_map_plan(backend), self.scale, self._get_marker_weights()
        )
        self._set_map_attributes(som, len(cells))
        self.labels_ = self._set_training_attributes(backend, X, assignment)
        return self

    def predict(self, X: Any) -> Array:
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
        backend, _, assignment = self._map_cells(X)
        return move_to_input_device(backend, X, assignment.nodes)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the negative mean distance from the cells to their nearest code vectors.

        Parameters
        ----------
        X : array or DataFrame of shape (n_cells, n_markers)
            The marker values. A DataFrame's columns are matched to the fitted markers by name.
        y : None
            Ignored; present for scikit-learn's API.

        Returns
        -------
        float
            The score; higher is better.
        """
        _, _, assignment = self._map_cells(X)
        return -float(assignment.distances.mean(dtype=np.float64))

    def _map_cells(self, X: Any) -> tuple[Backend, Array, NearestNodes]:
        backend, cells = self._preprocess_cells(X)
        return backend, cells, self._som.assign_nodes(backend, cells)

    def _preprocess_cells(self, X: Any) -> tuple[Backend, Array]:
        return self._validate_cells(X, reset=False)

    def _make_map_plan(self, backend: Backend) -> MapPlan:
        settings = SomSettings(**{field.name: getattr(self, field.name) for field in fields(SomSettings)})
        codes = None if self.codes is None else backend.to_host(backend.asarray(self.codes, np.float32))
        return MapPlan(settings, self._resolve_seed(), codes)

    def _get_marker_weights(self) -> Any:
        if isinstance(self.importance, Mapping):
            return get_marker_weights(self.importance, list(getattr(self, "feature_names_in_", ())))
        return self.importance

    def _set_map_attributes(self, som: SomModel, n_cells: int) -> None:
        self._som, self.codes_ = som, som.codes.copy()
        self.n_steps_, self.rlen_ = som.n_steps, som.settings.get_rlen(n_cells)
        self.n_maps_ = som.settings.get_map_count(n_cells)

    def _set_training_attributes(self, backend: Backend, X: Any, assignment: NearestNodes) -> Array:
        """Move `codes_` to the device of `X`, set `average_distance_`, and return the nodes of `X`."""
        self.codes_ = move_to_input_device(backend, X, self.codes_)
        self.average_distance_ = float(assignment.distances.mean(dtype=np.float64))
        return move_to_input_device(backend, X, assignment.nodes)
