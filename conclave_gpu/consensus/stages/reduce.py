"""Dimensionality reduction before clustering. Later stages use the markers, so no reduction is stored."""

from typing import Annotated

import numpy as np

from conclave_gpu.algorithms.graph.umap import fit_umap
from conclave_gpu.algorithms.principal_axes import compute_principal_axes
from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.backends.protocol import MAX_MARKERS, MAX_NEIGHBORS, Array, Backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.external_methods import wrap_library_call
from conclave_gpu.core.methods import Method, get_method
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key
from conclave_gpu.core.settings import Bounds

DimensionCount = Annotated[int, Bounds(2, MAX_MARKERS)]
NeighborCount = Annotated[int, Bounds(2, MAX_NEIGHBORS)]
EpochCount = Annotated[int, Bounds(1, 10_000)]


def _skip_reduction(backend: Backend, cells: Array, seed: int) -> Array:
    return cells


def _run_pca(backend: Backend, cells: Array, seed: int, *, n_components: DimensionCount = 15) -> Array:
    n_components = min(n_components, *cells.shape)
    if offload := select_offloads(backend, len(cells)).compute_pca:
        return offload(cells, n_components)
    values = backend.to_host(cells)
    mean, axes, _ = compute_principal_axes(values, n_components)
    return backend.asarray(np.einsum("cm,am->ca", values - mean, axes), np.float32)


def _run_umap(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_components: DimensionCount = 15,
    n_neighbors: NeighborCount = 15,
    n_epochs: EpochCount = 200,
) -> Array:
    n_components = min(n_components, cells.shape[1])
    return fit_umap(
        backend, cells, seed, n_components=n_components, n_neighbors=n_neighbors, n_epochs=n_epochs
    )


def _run_pacmap(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_components: DimensionCount = 15,
    n_neighbors: NeighborCount = 10,
) -> Array:
    from pacmap import PaCMAP

    values = backend.to_host(cells).copy()
    random_state = derive_library_seed(derive_rng_key(seed, "pacmap"))
    with wrap_library_call("pacmap"):
        model = PaCMAP(min(n_components, cells.shape[1]), n_neighbors, random_state=random_state)
        embedding = model.fit_transform(values)
    backend.implementations["pacmap"] = "pacmap"
    return backend.asarray(embedding, np.float32)


def _run_tsne(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_components: Annotated[int, Bounds(2, 3)] = 3,
    perplexity: Annotated[float, Bounds(1, 300)] = 30,
    max_iter: Annotated[int, Bounds(250, 10_000)] = 1000,
) -> Array:
    n_components, perplexity = min(n_components, cells.shape[1]), min(perplexity, (len(cells) - 1) / 3)
    random_state = derive_library_seed(derive_rng_key(seed, "tsne"))
    if n_components == 2 and (offload := select_offloads(backend, len(cells)).compute_tsne):
        return offload(cells, perplexity, max_iter, random_state)
    from sklearn.manifold import TSNE

    values = backend.to_host(cells)
    with wrap_library_call("tsne"):
        model = TSNE(n_components, perplexity=perplexity, max_iter=max_iter, random_state=random_state)
        embedding = model.fit_transform(values)
    backend.implementations["tsne"] = "sklearn"
    return backend.asarray(embedding, np.float32)


REDUCTIONS: dict[str, Method] = {
    "none": Method(_skip_reduction),
    "pca": Method(_run_pca),
    "umap": Method(_run_umap, max_cells=2_000_000),
    "pacmap": Method(_run_pacmap, max_cells=2_000_000, extra="pacmap"),
    "tsne": Method(_run_tsne, max_cells=100_000),
}


def reduce_cells(backend: Backend, cells: Array, settings: Settings) -> Array:
    """Return float32 (cells, dimensions) by `settings.reduce`, with at most one dimension per marker."""
    method = get_method("reduce", settings.reduce, REDUCTIONS)
    return method.run(backend, cells, settings.seed, **settings.get_method_parameters(settings.reduce))
