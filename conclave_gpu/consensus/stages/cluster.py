"""The consensus's clustering methods. Register a new one in CLUSTERERS, as a function or an import path."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conclave_gpu.algorithms.depeche import run_depeche
from conclave_gpu.algorithms.graph.phenograph import run_phenograph
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.algorithms.labels import relabel_by_size
from conclave_gpu.algorithms.som.flowsom import compute_flowsom_labels
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.external_methods import LibraryClusterer
from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.methods import Method


def _compute_phenograph_labels(backend: Backend, cells: Array, seed: int, **parameters: Any) -> np.ndarray:
    return run_phenograph(backend, cells, seed, **parameters).labels


def _compute_kmeans_labels(backend: Backend, cells: Array, seed: int, *, n_clusters: int) -> np.ndarray:
    return backend.to_host(fit_kmeans(backend, cells, n_clusters, seed)[1])


def _compute_depeche_labels(backend: Backend, cells: Array, seed: int, **parameters: Any) -> np.ndarray:
    return run_depeche(backend, cells, seed, **parameters).labels


CLUSTERERS: dict[str, Method | str] = {
    "phenograph": Method(_compute_phenograph_labels, signature_source=run_phenograph, max_cells=20_000_000),
    "kmeans": Method(_compute_kmeans_labels),
    "flowsom": Method(compute_flowsom_labels),
    "depeche": Method(_compute_depeche_labels, signature_source=run_depeche),
    "meanshift": "sklearn.cluster.MeanShift",
    "minibatch_kmeans": "sklearn.cluster.MiniBatchKMeans",
    "agglomerative": "sklearn.cluster.AgglomerativeClustering",
    "birch": "sklearn.cluster.Birch",
    "spectral": "sklearn.cluster.SpectralClustering",
    "dbscan": "sklearn.cluster.DBSCAN",
    "affinity_propagation": "sklearn.cluster.AffinityPropagation",
}


def get_clusterer(name: str, settings: Settings) -> Method | LibraryClusterer:
    """Return the built-in or user-supplied clustering method `name`."""
    registry = {**CLUSTERERS, **settings.clusterers}
    if name not in registry:
        raise InputError(
            f"Unknown method {name!r}.{format_suggestions(name, registry)} --methods accepts "
            f"{', '.join(registry)}, or an import path such as sklearn.cluster.HDBSCAN."
        )
    entry = registry[name]
    return entry if isinstance(entry, Method) else LibraryClusterer(name, entry)


def uses_phenograph_cluster_count(name: str, settings: Settings) -> bool:
    """Return whether the method `name` has an unset `n_clusters`, which PhenoGraph then provides."""
    return (
        "n_clusters"
        in get_clusterer(name, settings).parameters.keys() - settings.get_method_parameters(name).keys()
    )


@dataclass
class Clusterings:
    """Each method's clusters of the same cells, computed on first access and cached."""

    backend: Backend
    cells: Array
    settings: Settings
    _cached_labels: dict[str, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, name: str) -> np.ndarray:
        """Return every cell's int32 cluster under the method `name`, numbered from 0 by decreasing size."""
        if name not in self._cached_labels:
            method, parameters = get_clusterer(name, self.settings), self.settings.get_method_parameters(name)
            if uses_phenograph_cluster_count(name, self.settings):
                parameters = {**parameters, "n_clusters": int(self["phenograph"].max()) + 1}
            labels = method.run(self.backend, self.cells, self.settings.seed, **parameters)
            self._cached_labels[name] = relabel_by_size(self._assign_noise_points(name, labels))
        return self._cached_labels[name]

    def _assign_noise_points(self, name: str, labels: np.ndarray) -> np.ndarray:
        """Assign each cell with a negative label to the cluster of the nearest clustered cell, in place."""
        backend = self.backend
        noise_rows, clustered_rows = np.flatnonzero(labels < 0), np.flatnonzero(labels >= 0)
        if not len(clustered_rows):
            raise InputError(f"{name} found no cluster among {len(labels)} cells. Change its parameters.")
        if len(noise_rows):
            queries, references = (self.cells[backend.asarray(rows)] for rows in (noise_rows, clustered_rows))
            neighbor_indices, _ = backend.find_neighbors(queries, references, 1)
            labels[noise_rows] = labels[clustered_rows[backend.to_host(neighbor_indices)[:, 0]]]
        return labels
