"""The RAPIDS implementations of `Offloads`, which `offload_policy` selects. Imports are lazy."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from conclave_gpu.backends.cuda import tables
from conclave_gpu.backends.cuda.device import translate_memory_errors
from conclave_gpu.backends.offload_policy import RAPIDS_VARIABLE
from conclave_gpu.backends.protocol import Array, Graph, Offloads
from conclave_gpu.core.errors import DeviceError, InputError
from conclave_gpu.core.rng import derive_library_seed

_INITIAL_POOL_BYTES = 256 << 20
_MAX_QUERY_VALUES = 1 << 26
"""Neighbours or marker values per cuML query. cuML's offsets overflow at 2**31."""
_MIN_PADDING_DISTANCE = 1e38
_MAX_EDGES = 2_147_483_100


def configure_memory_pool(limit_bytes: int | None = None) -> None:
    """Make CuPy and RAPIDS use one pool of at most `limit_bytes`; importing cuDF or cuML disables pooling.

    `rmm.reinitialize` is avoided, as it invalidates the caller's arrays. A memory resource set by the
    caller is not replaced.
    """
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    current_resource = rmm.mr.get_current_device_resource()
    if isinstance(current_resource, rmm.mr.CudaMemoryResource):
        cupy.get_default_memory_pool().free_all_blocks()
        pool = rmm.mr.PoolMemoryResource(
            current_resource,
            initial_pool_size=min(_INITIAL_POOL_BYTES, limit_bytes or _INITIAL_POOL_BYTES),
            maximum_pool_size=limit_bytes,
        )
        rmm.mr.set_current_device_resource(pool)
    cupy.cuda.set_allocator(rmm_cupy_allocator)


def start_gpu_cluster(options: dict[str, Any]) -> Any:
    """Start a Dask worker, with its own memory pool, on each of the first `options["n_workers"]` GPUs."""
    from dask_cuda import LocalCUDACluster

    if options["n_workers"] > (gpu_count := cupy.cuda.runtime.getDeviceCount()):
        raise InputError(
            f"--workers must be at most {gpu_count}, the number of visible GPUs; got {options['n_workers']}."
        )
    return LocalCUDACluster(**options)


def build_offloads(libraries: Sequence[str], implementations: dict[str, str]) -> Offloads:
    """Return the offloads that `libraries` provide.

    Each call that returns a result records its library in `implementations`, under the operation's name.
    """

    def wrap_offload(operation: str, library: str, function: Callable[..., Any]) -> Callable[..., Any] | None:
        def run_offload(*arguments: Any) -> Any:
            if (result := translate_memory_errors(function)(*arguments)) is not None:
                implementations[operation] = library
            return result

        return run_offload if library in libraries else None

    return Offloads(
        build_neighbor_graph=wrap_offload("neighbour_graph", "cuml", build_knn_graph),
        detect_communities=wrap_offload("communities", "cugraph", detect_communities),
        fit_kmeans=wrap_offload("kmeans", "cuml", fit_kmeans),
        compute_umap=wrap_offload("umap", "cuml", compute_umap),
        compute_pca=wrap_offload("pca", "cuml", compute_pca),
        compute_tsne=wrap_offload("tsne", "cuml", compute_tsne),
        train_forest=wrap_offload("forest", "cuml", train_forest),
        train_svm=wrap_offload("svm", "cuml", train_svm),
        build_ivf_graph=wrap_offload("probed_graph", "cuml", build_ivf_graph),
        read_parquet=wrap_offload("read_parquet", "cudf", tables.read_parquet),
        read_csv=wrap_offload("read_csv", "cudf", tables.read_csv),
    )


def _center_cells(cells: Array) -> tuple[Array, Array]:
    """Return `cells` minus their mean, and the mean.

    cuML computes distances from float32 norms, which loses precision far from the origin.
    """
    center = cells.mean(axis=0, dtype=np.float64).astype(np.float32)
    return cupy.ascontiguousarray(cells - center), center


def fit_kmeans(cells: Array, n_clusters: int, seed: int) -> Array:
    from cuml.cluster import KMeans

    centered_cells, center = _center_cells(cells)
    # cuML's tolerance also applies to the absolute centre shift, so small-scale data would stop it early.
    std = float(centered_cells.std(dtype=np.float64)) or 1.0
    model = KMeans(n_clusters=n_clusters, n_init=1, random_state=seed, output_type="cupy")
    cluster_centers = model.fit(centered_cells / std).cluster_centers_
    return cupy.ascontiguousarray(cluster_centers * std + center, np.float32)


def compute_umap(cells: Array, n_neighbors: int, n_components: int, seed: int) -> Array:
    from cuml.manifold import UMAP

    centered_cells, _ = _center_cells(cells)
    for initialization in "spectral", "random":  # spectral initialization can produce NaN
        model = UMAP(
            n_neighbors=n_neighbors,
            n_components=n_components,
            init=initialization,
            random_state=seed,
            force_serial_epochs=True,  # parallel epochs produce distant outliers
            output_type="cupy",
        )
        embedding = cupy.ascontiguousarray(model.fit_transform(centered_cells), np.float32)
        if cupy.isfinite(embedding).all():
            return embedding
    raise DeviceError(f"cuML's UMAP returned NaN or inf. Set {RAPIDS_VARIABLE}=0 to use the built-in UMAP.")


def compute_pca(cells: Array, n_components: int) -> Array:
    from cuml.decomposition import PCA

    model = PCA(n_components=n_components, output_type="cupy")
    return cupy.ascontiguousarray(model.fit_transform(_center_cells(cells)[0]), np.float32)


def compute_tsne(cells: Array, perplexity: float, n_iterations: int, seed: int) -> Array:
    from cuml.manifold import TSNE

    model = TSNE(
        perplexity=perplexity,
        max_iter=n_iterations,
        n_neighbors=min(len(cells) - 1, int(3 * perplexity + 1)),
        learning_rate=max(len(cells) / 12, 200.0),  # cell count / early exaggeration
        learning_rate_method="none",  # "adaptive" would override n_neighbors
        random_state=seed,
        output_type="cupy",
    )
    embedding = cupy.ascontiguousarray(model.fit_transform(_center_cells(cells)[0]), np.float32)
    if not cupy.isfinite(embedding).all():
        raise DeviceError(f"cuML's t-SNE returned NaN or inf. Set {RAPIDS_VARIABLE}=0 to use scikit-learn's.")
    return embedding


def train_forest(
    cells: Array, labels: Array, n_trees: int, max_depth: int, seed: int
) -> Callable[[Array], Array]:
    from cuml.ensemble import RandomForestClassifier

    model = RandomForestClassifier(
        n_estimators=n_trees, max_depth=max_depth, n_streams=1, random_state=seed, output_type="cupy"
    )
    return _train_classifier(model, cells, labels)


def train_svm(cells: Array, labels: Array, cost: float, gamma: float) -> Callable[[Array], Array]:
    from cuml.svm import SVC

    # With three or more classes, scikit-learn calls copies of this estimator with NumPy arrays, and cannot
    # use CuPy results. "input" returns NumPy arrays to those calls and CuPy arrays to this module.
    return _train_classifier(SVC(C=cost, gamma=gamma, output_type="input"), cells, labels)


def _train_classifier(model: Any, cells: Array, labels: Array) -> Callable[[Array], Array]:
    """Fit `model` to the centred `cells`, and return a function that predicts labels."""
    centered_cells, center = _center_cells(cells)
    model.fit(centered_cells, labels)

    @translate_memory_errors
    def predict_labels(queries: Array) -> Array:
        return cupy.ascontiguousarray(model.predict(cupy.ascontiguousarray(queries - center)), np.int32)

    return predict_labels


def build_ivf_graph(cells: Array, k: int, n_lists: int, n_probes: int) -> Array:
    search_options = {"algorithm": "ivfflat", "algo_params": {"nlist": n_lists, "nprobe": n_probes}}
    indices, squared_distances = build_knn_graph(cells, k, search_options)
    # If the probed lists have too few cells, cuML pads with the maximum distance and arbitrary indices.
    return cupy.where(squared_distances < _MIN_PADDING_DISTANCE, indices, np.int32(-1))


def build_knn_graph(
    cells: Array, k: int, search_options: dict[str, Any] | None = None
) -> tuple[Array, Array]:
    from cuml.neighbors import NearestNeighbors

    centered_cells, _ = _center_cells(cells)
    model = NearestNeighbors(
        n_neighbors=k + 1, output_type="cupy", **search_options or {"algorithm": "brute"}
    )
    model.fit(centered_cells)
    indices = cupy.empty((len(cells), k), np.int32)
    squared_distances = cupy.empty((len(cells), k), np.float32)
    batch_size = _MAX_QUERY_VALUES // max(k + 1, cells.shape[1])
    for start in range(0, len(cells), batch_size):
        batch_rows = slice(start, start + batch_size)
        distances, candidates = model.kneighbors(centered_cells[batch_rows])
        # Remove each cell from its own list, at any rank. If duplicates displaced it, drop the last entry.
        is_self = candidates == cupy.arange(start, start + len(candidates))[:, None]
        is_after_self = cupy.cumsum(is_self, axis=1)[:, :k] > 0
        indices[batch_rows] = cupy.where(is_after_self, candidates[:, 1:], candidates[:, :k])
        squared_distances[batch_rows] = cupy.where(is_after_self, distances[:, 1:], distances[:, :k]) ** 2
    return indices, squared_distances


def detect_communities(
    graph: Graph, use_leiden: bool, resolution: float, keys: Sequence[np.uint64]
) -> list[Array]:
    import cudf
    import cugraph

    if not len(graph.weights):
        return [cupy.arange(graph.n_nodes, dtype=np.int32)]
    if len(graph.weights) > _MAX_EDGES:
        raise DeviceError(
            f"cuGraph supports at most {_MAX_EDGES:,} edges; got {len(graph.weights):,}. Use fewer cells or "
            f"neighbours, or set {RAPIDS_VARIABLE}=0."
        )
    device_graph = cugraph.Graph(directed=False)
    device_graph.from_cudf_edgelist(
        # float64 weights minimize the variation between runs with the same seed
        cudf.DataFrame({"source": graph.sources, "target": graph.targets, "weight": graph.weights}),
        source="source",
        destination="target",
        edge_attr="weight",
        symmetrize=False,  # the edge list already has both directions
        vertices=cudf.Series(cupy.arange(graph.n_nodes, dtype=np.int32)),  # retains isolated nodes
    )
    if use_leiden:
        results = [
            cugraph.leiden(device_graph, resolution=resolution, random_state=derive_library_seed(key))
            for key in keys
        ]
    else:
        results = [cugraph.louvain(device_graph, resolution=resolution)]
    return [_extract_labels(partition, graph.n_nodes) for partition, _ in results]


def _extract_labels(partition: Any, n_nodes: int) -> Array:
    """Return consecutive labels in node order; `partition` is in cuGraph's internal vertex order."""
    labels = cupy.empty(n_nodes, np.int32)
    if len(partition) != n_nodes:
        raise DeviceError(
            f"cuGraph labelled {len(partition)} of {n_nodes} cells. Set {RAPIDS_VARIABLE}=0 "
            "to use the built-in community detection."
        )
    _, consecutive_labels = cupy.unique(partition["partition"].to_cupy(), return_inverse=True)
    labels[partition["vertex"].to_cupy()] = consecutive_labels
    return labels
