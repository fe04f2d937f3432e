"""Mocks of RAPIDS with its documented pitfalls. Calls are recorded, to be bound to the real signatures."""

import csv
import glob
import io
import os
from functools import wraps
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tests.backends.cuda.emulator.arrays import ndarray
from tests.backends.cuda.emulator.install import create_module
from tests.backends.cuda.emulator.machine import machine

recorded_calls = []
"""(dotted name of the real callable, number of positional arguments, keywords)."""


def record_calls(name):
    """Return a decorator that records each call under `name`, the real callable's dotted name."""

    def decorate_function(function):
        @wraps(function)
        def record_and_call(*arguments, **options):
            recorded_calls.append((name, len(arguments), options))
            return function(*arguments, **options)

        return record_and_call

    return decorate_function


def get_host_matrix(cells):
    assert isinstance(cells, ndarray) and cells.dtype == np.float32 and cells.flags.c_contiguous
    return cells._host


class Table:
    """A cuDF table, column or string accessor over pandas. Masked values represent nulls."""

    def __init__(self, host):
        self._host = host
        type_name = type(host).__name__
        self._name = (
            "cudf.core.accessors.string.StringMethods"
            if type_name == "StringMethods"
            else f"cudf.{type_name}"
        )

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._host, name)
        if not callable(value):
            return Table(value) if name == "str" else value

        def record_and_call(*arguments, **options):
            recorded_calls.append((f"{self._name}.{name}", 1 + len(arguments), options))
            result = value(*(getattr(argument, "_host", argument) for argument in arguments), **options)
            return Table(result) if isinstance(result, pd.Series | pd.DataFrame) else result

        return record_and_call

    def __getitem__(self, key):
        return Table(self._host[key])

    def __len__(self):
        return len(self._host)

    def __invert__(self):
        return Table(~self._host)

    def __and__(self, other):
        return Table(self._host & other._host)

    def __or__(self, other):
        return Table(self._host | other._host)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed.")

    @record_calls("cudf.DataFrame.to_cupy")
    def to_cupy(self, dtype=None, na_value=None):
        for _, column in pd.DataFrame(self._host).items():
            if column.isna().any() and (na_value is None or column.dtype.kind != "f"):
                raise TypeError(f"Cannot fill nulls of dtype {column.dtype} with na_value={na_value!r}.")
        return ndarray(np.asfortranarray(self._host.to_numpy(dtype)))

    @record_calls("cudf.Series.to_arrow")
    def to_arrow(self):
        return pa.array(self._host.tolist(), pa.large_string())


class Series(Table):
    @record_calls("cudf.Series.__init__")
    def __init__(self, values):
        super().__init__(pd.Series(values._host))


class DataFrame(Table):
    @record_calls("cudf.DataFrame.__init__")
    def __init__(self, columns):
        super().__init__(pd.DataFrame({name: values._host for name, values in columns.items()}))

    @staticmethod
    @record_calls("cudf.DataFrame.from_pylibcudf")
    def from_pylibcudf(table):
        return Table(convert_to_pandas(table))


def read_row_groups(path, columns, row_groups):
    """Return `columns` of `row_groups`, in the file's column order."""
    with pa.OSFile(path.encode()) as file:  # as in pylibcudf, a path that is not UTF-8 raises
        table = pq.ParquetFile(file).read_row_groups(row_groups)
    return table.select([name for name in table.column_names if name in columns])


def convert_to_pandas(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get, ignore_metadata=True)


@record_calls("cudf.read_parquet")
def read_parquet(path, columns, row_groups, use_pandas_metadata):
    """Expand `path` as a glob, and rebuild a stored pandas index regardless of `use_pandas_metadata`."""
    if not (matches := glob.glob(path)):  # noqa: PTH207
        raise FileNotFoundError(f"{path} could not be resolved to any files")
    table = read_row_groups(matches[0], columns, row_groups)
    frame, index_columns = convert_to_pandas(table), (table.schema.pandas_metadata or {}).get("index_columns")
    if index_columns and all(name in table.column_names for name in index_columns):
        frame = frame.set_index(index_columns)
    return Table(frame)


class SourceInfo:
    @record_calls("pylibcudf.io.SourceInfo.__init__")
    def __init__(self, sources):
        (self.path,) = sources
        assert os.path.isfile(self.path)  # noqa: PTH113


class ParquetReaderOptions:
    """Also mocks pylibcudf's `ParquetReaderOptionsBuilder`."""

    @staticmethod
    @record_calls("pylibcudf.io.parquet.ParquetReaderOptions.builder")
    def builder(source):
        options = ParquetReaderOptions()
        options.path = source.path
        return options

    @record_calls("pylibcudf.io.parquet.ParquetReaderOptionsBuilder.use_pandas_metadata")
    def use_pandas_metadata(self, value):
        assert value is False
        return self

    @record_calls("pylibcudf.io.parquet.ParquetReaderOptionsBuilder.build")
    def build(self):
        return self

    @record_calls("pylibcudf.io.parquet.ParquetReaderOptions.set_column_names")
    def set_column_names(self, columns):
        self.columns = columns

    @record_calls("pylibcudf.io.parquet.ParquetReaderOptions.set_row_groups")
    def set_row_groups(self, row_groups):
        (self.row_groups,) = row_groups  # one list for each source


@record_calls("pylibcudf.io.parquet.read_parquet")
def read_parquet_with_options(options):
    return read_row_groups(options.path, options.columns, options.row_groups)


@record_calls("cudf.read_csv")
def read_csv(buffer, sep, header, names, usecols, dtype, na_filter, compression):
    """Parse `buffer`, silently padding short rows, truncating long rows and dropping blank rows."""
    assert header is None and not na_filter and set(dtype.values()) == {"str"}
    rows = [row for row in csv.reader(io.StringIO(buffer.read().decode(), ""), delimiter=sep) if row]
    rows = [(row + [None] * len(names))[: len(names)] for row in rows]
    return Table(pd.DataFrame(rows, columns=names)[[name for name in names if name in usecols]])


def compute_squared_distances(queries, references):
    """Return squared distances from the norm expansion in float32, as cuML computes them."""
    return np.maximum(
        (queries**2).sum(axis=1)[:, None] + (references**2).sum(axis=1) - 2 * queries @ references.T, 0
    )


class KMeans:
    @record_calls("cuml.cluster.KMeans.__init__")
    def __init__(self, *, n_clusters, n_init, random_state, output_type):
        assert 0 <= random_state < 2**32 and output_type == "cupy"
        self.n_clusters, self.seed = n_clusters, random_state

    @record_calls("cuml.cluster.KMeans.fit")
    def fit(self, cells):
        """Iterate until the centres move by less than an absolute tolerance."""
        from sklearn.cluster import kmeans_plusplus

        cells = get_host_matrix(cells)
        centers, previous_centers = kmeans_plusplus(cells, self.n_clusters, random_state=self.seed)[0], np.inf
        while ((centers - previous_centers) ** 2).sum() > 1e-4:
            labels, previous_centers = (
                compute_squared_distances(cells, centers).argmin(axis=1),
                centers.copy(),
            )
            for label in set(labels):
                centers[label] = cells[labels == label].mean(axis=0)
        self.cluster_centers_ = ndarray(np.asfortranarray(centers))
        return self


class NearestNeighbors:
    @record_calls("cuml.neighbors.NearestNeighbors.__init__")
    def __init__(self, *, n_neighbors, algorithm, output_type, algo_params=None):
        assert (algorithm, output_type) == ("ivfflat" if algo_params else "brute", "cupy")
        self.k, self.ivf_params = n_neighbors, algo_params

    @record_calls("cuml.neighbors.NearestNeighbors.fit")
    def fit(self, cells):
        self.references = get_host_matrix(cells)
        assert self.k <= len(cells)
        return self

    @record_calls("cuml.neighbors.NearestNeighbors.kneighbors")
    def kneighbors(self, queries):
        """Return unsquared distances and int64 indices. Among ties, the query need not come first."""
        squared_distances = compute_squared_distances(get_host_matrix(queries), self.references)
        shuffled_indices = np.random.default_rng(0).permutation(len(self.references))
        if self.ivf_params:  # untrained centres, so this needs more probes than the built-in search
            centers = self.references[shuffled_indices[: self.ivf_params["nlist"]]]
            ranks = (
                compute_squared_distances(get_host_matrix(queries), centers).argsort(axis=1).argsort(axis=1)
            )
            partition_indices = compute_squared_distances(self.references, centers).argmin(axis=1)
            squared_distances[ranks[:, partition_indices] >= self.ivf_params["nprobe"]] = np.finfo(
                np.float32
            ).max
        indices = shuffled_indices[
            np.argsort(squared_distances[:, shuffled_indices], axis=1, kind="stable")[:, : self.k]
        ]
        return ndarray(np.sqrt(np.take_along_axis(squared_distances, indices, axis=1))), ndarray(indices)


class UMAP:
    failing_inits = ("spectral",)

    @record_calls("cuml.manifold.UMAP.__init__")
    def __init__(self, *, n_neighbors, n_components, init, random_state, force_serial_epochs, output_type):
        assert 0 <= random_state < 2**32 and output_type == "cupy"
        self.n_components, self.init = n_components, init

    @record_calls("cuml.manifold.UMAP.fit_transform")
    def fit_transform(self, cells):
        points = np.asfortranarray(
            np.linalg.svd(get_host_matrix(cells), full_matrices=False)[0][:, : self.n_components]
        )
        return ndarray(points * np.float32(np.nan if self.init in self.failing_inits else 1))


class PCA:
    @record_calls("cuml.decomposition.PCA.__init__")
    def __init__(self, *, n_components, output_type):
        assert output_type == "cupy"
        self.n_components = n_components

    @record_calls("cuml.decomposition.PCA.fit_transform")
    def fit_transform(self, cells):
        """Return float32 scores in Fortran order."""
        cells = get_host_matrix(cells)
        mean = cells.mean(axis=0)
        axes = np.linalg.eigh(cells.T @ cells / len(cells) - np.outer(mean, mean))[1][:, ::-1]
        return ndarray(np.asfortranarray((cells - mean) @ axes[:, : self.n_components]))


class TSNE:
    output_scale = 1

    @record_calls("cuml.manifold.TSNE.__init__")
    def __init__(
        self,
        *,
        perplexity,
        max_iter,
        n_neighbors,
        learning_rate,
        learning_rate_method,
        random_state,
        output_type,
    ):
        assert 0 <= random_state < 2**32 and (learning_rate_method, output_type) == ("none", "cupy")
        assert 3 * perplexity <= n_neighbors <= 1023
        self.n_neighbors = n_neighbors

    @record_calls("cuml.manifold.TSNE.fit_transform")
    def fit_transform(self, cells):
        assert self.n_neighbors < len(cells)
        points = np.linalg.svd(get_host_matrix(cells), full_matrices=False)[0][:, :2]
        return ndarray(np.asfortranarray(points * np.float32(self.output_scale)))


class NearestMeanClassifier:
    """Base of both classifiers. Labels must be consecutive from 0, and are predicted as floats."""

    def fit_class_means(self, cells, labels):
        assert isinstance(labels, ndarray) and labels.dtype == np.int32
        classes = np.unique(labels._host)
        assert len(classes) == classes[-1] + 1
        self.means = np.stack(
            [get_host_matrix(cells)[labels._host == label].mean(axis=0) for label in classes]
        )
        return self

    def predict_nearest_class(self, cells):
        return ndarray(
            compute_squared_distances(get_host_matrix(cells), self.means).argmin(axis=1).astype(np.float32)
        )


class RandomForestClassifier(NearestMeanClassifier):
    @record_calls("cuml.ensemble.RandomForestClassifier.__init__")
    def __init__(self, *, n_estimators, max_depth, n_streams, random_state, output_type):
        assert 0 <= random_state < 2**32 and output_type == "cupy"

    fit = record_calls("cuml.ensemble.RandomForestClassifier.fit")(NearestMeanClassifier.fit_class_means)
    predict = record_calls("cuml.ensemble.RandomForestClassifier.predict")(
        NearestMeanClassifier.predict_nearest_class
    )


class SVC(NearestMeanClassifier):
    @record_calls("cuml.svm.SVC.__init__")
    def __init__(self, *, C, gamma, output_type):
        assert output_type in ("cupy", "input")
        self.output_type = output_type

    fit = record_calls("cuml.svm.SVC.fit")(NearestMeanClassifier.fit_class_means)

    @record_calls("cuml.svm.SVC.predict")
    def predict(self, cells):
        labels = self.predict_nearest_class(cells)
        if len(self.means) > 2:
            # scikit-learn's one-against-one code converts the outputs of binary copies, given NumPy input.
            np.asarray(labels if self.output_type == "cupy" else labels._host)
        return labels


class Graph:
    @record_calls("cugraph.Graph.__init__")
    def __init__(self, directed):
        assert not directed

    @record_calls("cugraph.Graph.from_cudf_edgelist")
    def from_cudf_edgelist(self, edges, source, destination, edge_attr, symmetrize, vertices=None):
        """Build the graph, dropping isolated vertices unless they are in `vertices`."""
        import networkx as nx

        edges = edges._host
        if edges.memory_usage().sum() > machine.memory:  # cuGraph's C API turns every exception into a code
            raise RuntimeError(
                "non-success value returned from cugraph_graph_create_sg(): CUGRAPH_UNKNOWN_ERROR "
                "std::bad_alloc: out_of_memory: Maximum pool size exceeded"
            )
        assert not symmetrize and edges[edge_attr].dtype == np.float64
        directed = nx.from_pandas_edgelist(edges, source, destination, edge_attr, nx.DiGraph)
        assert all(directed[b][a] == directed[a][b] for a, b in directed.edges)
        self.network = directed.to_undirected()
        if vertices is not None:
            assert vertices.dtype == edges[source].dtype == np.int32
            self.network.add_nodes_from(vertices._host)

    def detect_communities(self, resolution, seed):
        """Return a table with shuffled rows and non-consecutive community IDs, and the modularity."""
        import networkx as nx

        communities = nx.community.louvain_communities(self.network, resolution=resolution, seed=seed)
        rows = [
            (vertex, 1000 * community_index)
            for community_index, vertices in enumerate(communities)
            for vertex in vertices
        ]
        frame = pd.DataFrame(rows, columns=["vertex", "partition"], dtype=np.int32)
        return Table(frame.sample(frac=1, random_state=0)), 0.5


@record_calls("cugraph.louvain")
def louvain(graph, resolution):
    return graph.detect_communities(resolution, 0)


@record_calls("cugraph.leiden")
def leiden(graph, resolution, random_state):
    assert type(random_state) is int and 0 <= random_state < 2**32
    return graph.detect_communities(resolution, random_state)


def create_cuda_cluster(**options):
    """Like `LocalCUDACluster`, append a module to the workers' `preload` argument."""
    from distributed import LocalCluster

    return LocalCluster(**options | {"preload": [*options.get("preload", []), "json"]})


def create_mock_modules():
    """Return new mock modules for `emulate_gpu`, keyed by module name."""
    resource_module = SimpleNamespace(CudaMemoryResource=type("CudaMemoryResource", (), {}))
    resource_module.resources = [resource_module.CudaMemoryResource()]
    for name, function in {
        "get_current_device_resource": lambda: resource_module.resources[-1],
        "set_current_device_resource": resource_module.resources.append,
        "PoolMemoryResource": lambda upstream, initial_pool_size, maximum_pool_size: ("pool", upstream),
    }.items():
        setattr(resource_module, name, record_calls(f"rmm.mr.{name}")(function))
    module_members = {
        "cudf": {
            "read_csv": read_csv,
            "read_parquet": read_parquet,
            "Series": Series,
            "DataFrame": DataFrame,
            "Index": type("Index", (), {}),
        },
        "cugraph": {"Graph": Graph, "louvain": louvain, "leiden": leiden},
        "cuml": {},
        "cuml.cluster": {"KMeans": KMeans},
        "cuml.decomposition": {"PCA": PCA},
        "cuml.ensemble": {"RandomForestClassifier": RandomForestClassifier},
        "cuml.manifold": {"TSNE": TSNE, "UMAP": UMAP},
        "cuml.neighbors": {"NearestNeighbors": NearestNeighbors},
        "cuml.svm": {"SVC": SVC},
        "dask_cuda": {"LocalCUDACluster": create_cuda_cluster},
        "pylibcudf": {},
        "pylibcudf.io": {
            "SourceInfo": SourceInfo,
            "parquet": SimpleNamespace(
                ParquetReaderOptions=ParquetReaderOptions, read_parquet=read_parquet_with_options
            ),
        },
        "rmm": {"mr": resource_module},
        "rmm.allocators": {},
        "rmm.allocators.cupy": {"rmm_cupy_allocator": object()},
    }
    return {
        name: create_module(name, __version__="26.10.0", **members)
        for name, members in module_members.items()
    }
