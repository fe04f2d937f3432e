"""The PhenoGraph estimator."""

from typing import Any, Self

from sklearn.base import ClusterMixin

from conclave_gpu.algorithms.graph.phenograph import run_phenograph
from conclave_gpu.api.base import DeviceEstimator, move_to_input_device
from conclave_gpu.core.methods import Method


class PhenoGraph(ClusterMixin, DeviceEstimator):
    """Community detection in a shared-nearest-neighbour graph (Levine et al. 2015). The input is not scaled.

    Parameters
    ----------
    n_neighbors : int
        The number of Euclidean nearest neighbours per cell, excluding the cell itself; at most 127.
    algorithm : {"louvain", "leiden"}
        The community detection algorithm.
    resolution : float
        Higher values produce more communities.
    min_cluster_size : int
        Communities of this size or smaller are labelled -1.
    n_restarts : int
        The number of seeded runs, of which the best is retained.
    search : {"auto", "exact", "approximate"}
        The neighbour search. "approximate" has a recall of at least 0.95. "auto" is exact for up to
        100,000 cells.
    random_state : int, RandomState or None
        The random seed.
    device : {"auto", "cpu", "cuda"}
        Where to compute. "auto" selects a GPU if one is usable.
    n_jobs : int, optional
        The number of CPU threads. None and -1 use all available.

    Attributes
    ----------
    labels_ : int32 array of shape (n_cells,)
        Each cell's community, numbered from 0 by decreasing size. It is on the same device as `X`.
    modularity_ : float
        The modularity of the partition.
    recall_ : float
        The fraction of the true neighbours that were found, measured on 2,000 cells; 1 for the exact search.
    """

    def __init__(
        self,
        n_neighbors: int = 30,
        *,
        algorithm: str = "louvain",
        resolution: float = 1.0,
        min_cluster_size: int = 10,
        n_restarts: int = 4,
        search: str = "auto",
        random_state: Any = 0,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.resolution = resolution
        self.min_cluster_size = min_cluster_size
        self.n_restarts = n_restarts
        self.search = search
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the cells of `X`.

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
        method = Method(run_phenograph)
        parameters = method.parse_parameters(
            "phenograph", {key: getattr(self, key) for key in method.parameters}
        )
        backend, cells = self._validate_cells(X, reset=True)
        result = run_phenograph(backend, cells, self._resolve_seed(), **parameters)
        self.labels_ = move_to_input_device(backend, X, result.labels)
        self.modularity_ = result.modularity
        self.recall_ = result.recall
        return self
