"""Subsampling of the cells to cluster, stratified so that every region of a 2-D UMAP is represented."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.graph.umap import fit_umap, transform_umap
from conclave_gpu.algorithms.labels import allocate_even_quotas, group_indices_by_label
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key

SAMPLINGS = ("balanced", "stratified_proportional", "stratified_equal", "random", "none")
_N_STRATA = 16


class LandmarkEmbedding(NamedTuple):
    """A 2-D UMAP of the landmarks, a random subset of the cells."""

    rows: np.ndarray
    landmarks: Array
    coordinates: Array

    def get_nearest_coordinates(self, backend: Backend, cells: Array) -> np.ndarray:
        """Return the nearest landmark's coordinates for each of `cells`, the array that `rows` indexes."""
        landmark_coordinates = backend.to_host(self.coordinates)
        if len(self.rows) == len(cells):
            return landmark_coordinates
        return landmark_coordinates[
            backend.to_host(backend.find_neighbors(cells, self.landmarks, 1)[0])[:, 0]
        ]

    def transform(self, backend: Backend, cells: Array, rows: np.ndarray, seed: int) -> np.ndarray:
        """Return the coordinates of `cells[rows]`, precise enough for plotting."""
        if len(self.rows) == len(cells):
            return backend.to_host(self.coordinates)[rows]
        selected_cells = cells[backend.asarray(rows)]
        return backend.to_host(
            transform_umap(backend, selected_cells, self.landmarks, self.coordinates, seed, n_epochs=10)
        )


def embed_landmarks(backend: Backend, cells: Array, n_landmarks: int | None, seed: int) -> LandmarkEmbedding:
    """Embed `n_landmarks` random rows of `cells`, or all rows if it is None."""
    rows = choose_random_indices(derive_rng_key(seed, "landmarks"), len(cells), n_landmarks or len(cells))
    landmarks = cells[backend.asarray(rows)]
    return LandmarkEmbedding(rows, landmarks, fit_umap(backend, landmarks, seed))


def select_subsample_rows(
    backend: Backend, cells: Array, embedding: LandmarkEmbedding, method: str, size: int, seed: int
) -> np.ndarray:
    """Return the sorted rows of `size` cells. Strata are the quartiles of the two axes of `embedding`."""
    if method == "none" or size >= len(cells):
        return np.arange(len(cells))
    if method == "random":
        return choose_random_indices(derive_rng_key(seed, "sample"), len(cells), size)
    x_quartiles, y_quartiles = (
        np.searchsorted(np.quantile(axis, [0.25, 0.5, 0.75]), axis)
        for axis in embedding.get_nearest_coordinates(backend, cells).T
    )
    strata = group_indices_by_label(np.asarray(4 * x_quartiles + y_quartiles), _N_STRATA)
    stratum_sizes = np.array([len(group_rows) for group_rows in strata])
    if method == "stratified_equal":
        quotas = allocate_even_quotas(stratum_sizes, size)
    else:
        quotas = np.diff(np.cumsum(stratum_sizes) * size // len(cells), prepend=0)
    return sample_from_groups(strata, quotas, derive_rng_key(seed, "sample"))


def sample_from_groups(groups: list[np.ndarray], quotas: np.ndarray, key: np.uint64) -> np.ndarray:
    """Sample up to `quotas[i]` rows of each `groups[i]` without replacement, and return them sorted."""
    sampled_rows = [
        group_rows[choose_random_indices(derive_rng_key(int(key), index), len(group_rows), quota)]
        for index, (group_rows, quota) in enumerate(zip(groups, quotas, strict=True))
    ]
    return np.sort(np.concatenate(sampled_rows))
