"""Small problems with known answers, one for each primitive and offload."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from conclave_gpu.algorithms.labels import relabel_by_size
from conclave_gpu.backends.cpu.pixels import get_blur_radius
from conclave_gpu.backends.protocol import (
    Backend,
    BatchUpdate,
    CsvLines,
    Graph,
    MapBatch,
    Metric,
    OnlineSchedule,
    StepRanges,
)
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.evaluation.doctor.labeler_checks import (
    check_labeler_against_cpu,
    check_labeler_against_numpy,
)

_RNG_KEY = derive_rng_key(0, "doctor")
_N_CELLS, _N_MARKERS, _N_NODES, _N_NEIGHBORS = 600, 39, 100, 25
_FIRST_STEP, _N_STEPS = 2**33, 1000
_POPULATIONS = np.arange(_N_CELLS, dtype=np.int32) % 4
_NOISE = generate_uniform(_RNG_KEY, _N_CELLS * _N_MARKERS).reshape(_N_CELLS, _N_MARKERS)
_CELLS = (5 * _NOISE + 8 * (np.arange(_N_MARKERS) % 4 == _POPULATIONS[:, None])).astype(np.float32)
_INTEGER_CELLS = np.floor(_CELLS)
"""float32 sums of these are exact, so the NumPy reference must agree, including on ties."""
_METHOD_NAMES = {
    "nearest_code": "find_nearest_codes",
    "code_sums": "compute_code_sums",
    "move_codes": "update_codes",
    "online_som": "train_online_som",
    "neighbours": "find_neighbors",
    "neighbour_graph": "build_neighbor_graph",
    "neighbour_vote": "count_neighbor_votes",
    "shared_neighbours": "count_shared_neighbors",
    "communities": "detect_communities",
    "layout": "optimize_layout",
    "kmeans": "fit_kmeans",
    "umap": "compute_umap",
    "pca": "compute_pca",
    "tsne": "compute_tsne",
    "forest": "train_forest",
    "svm": "train_svm",
    "probed_graph": "build_ivf_graph",
}
"""Operation key -> member of `Backend` or `Offloads`, where they differ."""


def iter_checks(backend: Backend, cpu: Backend) -> Iterator[tuple[str, str, Callable[[], bool]]]:
    """Yield each check's operation name, its reference, and a function that returns whether it passes."""
    if backend is cpu:
        for operation, arguments in _make_arguments(_INTEGER_CELLS).items():
            yield operation, "NumPy", partial(_check_against_numpy, cpu, operation, arguments)
        yield "labeller", "NumPy", partial(check_labeler_against_numpy, cpu)
    else:
        for operation, arguments in _make_arguments(_CELLS).items():
            yield operation, "CPU", partial(_check_against_cpu, backend, cpu, operation, arguments)
        yield "labeller", "CPU", partial(check_labeler_against_cpu, backend, cpu)
    for operation, check in {"communities": _check_communities, "layout": _check_layout}.items():
        yield operation, "known groups", partial(check, backend)
    yield "list_search", "NumPy", partial(_check_list_search, backend)
    yield "blur", "known values", partial(_check_pixel_primitives, backend)
    for operation, reference, offload_check in (
        ("neighbour_graph", "NumPy", _check_graph_offload),
        ("communities", "known groups", _check_communities),
        ("kmeans", "known groups", _check_kmeans),
        ("umap", "known groups", partial(_check_embedding, (15, 2, 0))),
        ("pca", "known groups", partial(_check_embedding, (3,))),
        ("tsne", "known groups", partial(_check_embedding, (30.0, 500, 0))),
        ("forest", "known groups", partial(_check_classifier, (20, 16, 0))),
        ("svm", "known groups", partial(_check_classifier, (1.0, 0.001))),
        ("probed_graph", "NumPy", _check_probed_graph),
        ("read_parquet", "known values", _check_parquet_reader),
        ("read_csv", "known values", _check_csv_reader),
    ):
        if offload := getattr(backend.offloads, _METHOD_NAMES.get(operation, operation)):
            yield operation, reference, partial(offload_check, backend, offload)


def _make_arguments(cells: np.ndarray) -> dict[str, tuple[Any, ...]]:
    """Return the arguments of each primitive, by name."""
    codes, scale, metric = cells[:_N_NODES], np.full(_N_MARKERS, 2.0**24, np.float32), Metric.EUCLIDEAN
    maps = MapBatch(codes[None], np.array([_N_NODES], np.int32))
    step_ranges = StepRanges(
        np.array([_RNG_KEY]), np.array([_FIRST_STEP]), np.array([_FIRST_STEP + _N_STEPS])
    )
    node_distances = np.abs(np.subtract.outer(*[np.arange(_N_NODES, dtype=np.int32)] * 2))[None]
    schedule = OnlineSchedule(
        2 * step_ranges.starts, np.array([[0.15, 0.05]]), np.array([[3.0, 0.0]]), node_distances
    )
    totals = [array[None] for array in _compute_reference("code_sums", cells, maps, cells[0], scale)]
    update = BatchUpdate(np.array([[0.1, 1.5, 0]]), node_distances, np.zeros((1, _N_NODES), np.int64))
    queries = cells[:200].copy()
    queries[150:, 3] = np.nan
    labels = np.column_stack([_POPULATIONS, np.arange(_N_CELLS, dtype=np.int32) % 7])
    return {
        "nearest_code": (cells, codes, cells[0], metric),
        "code_sums": (cells, maps, cells[0], scale, metric, step_ranges),
        "move_codes": (maps, *totals, cells[0], scale, update),
        "online_som": (cells, maps, schedule, metric, step_ranges),
        "neighbours": (queries, cells, _N_NEIGHBORS),
        "neighbour_graph": (cells, _N_NEIGHBORS),
        "neighbour_vote": (queries, cells, labels, _N_NEIGHBORS),
        "shared_neighbours": (
            _find_reference_neighbors(cells, cells, _N_NEIGHBORS + 1)[0][:, 1:].astype(np.int32),
        ),
    }


def _to_device(backend: Backend, value: Any) -> Any:
    if isinstance(value, MapBatch | StepRanges | BatchUpdate | OnlineSchedule | Graph):
        return type(value)(*(_to_device(backend, member) for member in value))
    return backend.asarray(value.copy()) if isinstance(value, np.ndarray) else value


def _call_primitive(backend: Backend, operation: str, arguments: tuple[Any, ...]) -> list[np.ndarray]:
    device_arguments = [_to_device(backend, argument) for argument in arguments]
    results = getattr(backend, _METHOD_NAMES.get(operation, operation))(*device_arguments)
    if results is None:  # the primitive updates the codes in place
        results = [argument.codes for argument in device_arguments if isinstance(argument, MapBatch)]
    elif operation == "layout":
        results = [results]
    return [backend.to_host(result) for result in results]


def _check_against_cpu(backend: Backend, cpu: Backend, operation: str, arguments: tuple[Any, ...]) -> bool:
    actual, expected = (
        _call_primitive(backend, operation, arguments),
        _call_primitive(cpu, operation, arguments),
    )
    return all(map(np.array_equal, actual, expected))


def _check_against_numpy(cpu: Backend, operation: str, arguments: tuple[Any, ...]) -> bool:
    pairs = zip(
        _call_primitive(cpu, operation, arguments), _compute_reference(operation, *arguments), strict=True
    )
    return all(
        np.allclose(actual, expected, 0, 1e-4) for actual, expected in pairs
    )  # float32 against float64


def _find_reference_neighbors(
    queries: np.ndarray, references: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    squared_distances = np.array(
        [np.nansum((references - query) ** 2, axis=1) for query in queries.astype(np.float64)]
    )
    return np.argsort(squared_distances, kind="stable")[:, :k], np.sort(squared_distances)[:, :k]


def _compute_reference(operation: str, cells: Any, *arguments: Any) -> Any:
    """Return the NumPy reference result of `operation`, given the primitive's arguments."""
    rows = (generate_uniform(_RNG_KEY, _N_STEPS, _FIRST_STEP) * _N_CELLS).astype(int)
    match operation:
        case "nearest_code":
            nodes, squared_distances = _find_reference_neighbors(cells, arguments[0], 1)
            return nodes[:, 0], np.sqrt(squared_distances[:, 0])
        case "code_sums":
            maps, center, scale = arguments[:3]
            is_nearest = _find_reference_neighbors(cells[rows], maps.codes[0], 1)[0] == np.arange(_N_NODES)
            return is_nearest.T @ ((cells[rows] - center) * scale).astype(np.int64), is_nearest.sum(axis=0)
        case "move_codes":
            codes, (sums, counts, center, scale, update) = cells.codes[0], arguments
            kernel = np.clip(2.5 - update.node_distances[0], 0, 1)
            weight = kernel @ counts.T
            residual_sums = kernel @ sums[0] / scale + weight * (center - codes)
            return [codes + 0.1 * residual_sums / (0.9 + 0.1 * weight)]
        case "online_som":  # halfway through its schedule, the rate is 0.1 and the radius 1.5
            codes = arguments[0].codes[0].astype(np.float64)
            for cell in cells[rows]:
                is_in_radius = (
                    arguments[1].node_distances[0, ((codes - cell) ** 2).sum(axis=1).argmin()] <= 1.5
                )
                codes[is_in_radius] += 0.1 * (cell - codes[is_in_radius])
            return [codes]
        case "neighbours":
            return _find_reference_neighbors(cells, *arguments)
        case "neighbour_graph":
            return [array[:, 1:] for array in _find_reference_neighbors(cells, cells, _N_NEIGHBORS + 1)]
        case "neighbour_vote":
            references, labels, k = arguments
            nearest, squared_distances = _find_reference_neighbors(cells, references, k)
            counts = (labels[nearest][..., None] == np.arange(labels.max() + 1)).sum(axis=1)
            agreement_counts = counts[np.arange(len(cells)), :, counts[:, 0].argmax(axis=1)]
            return (
                counts.argmax(axis=2),
                counts.max(axis=2),
                agreement_counts,
                squared_distances[:, 0],
                squared_distances[:, -1],
            )
        case _:
            neighbors, second_neighbors = cells[:, None, None, :], cells[cells]
            shared_counts = (second_neighbors[..., None] == neighbors).sum(axis=(2, 3))
            is_mutual = (np.arange(_N_CELLS) == second_neighbors.T).any(axis=0).T
            return shared_counts, is_mutual


def _make_clique_graph() -> Graph:
    is_adjacent = (_POPULATIONS[:, None] == _POPULATIONS) & ~np.eye(_N_CELLS, dtype=bool)
    sources, targets = np.argwhere(is_adjacent).T.astype(np.int32)
    return Graph(_N_CELLS, sources, targets, np.full(len(sources), 0.2))


def _matches_populations(labels: np.ndarray) -> bool:
    return np.array_equal(relabel_by_size(labels), _POPULATIONS)


def _separates_populations(points: np.ndarray) -> bool:
    nearest = _find_reference_neighbors(points, points, 2)[0][:, 1]
    return bool(np.isfinite(points).all() and (_POPULATIONS[nearest] == _POPULATIONS).mean() > 0.95)


def _check_communities(backend: Backend, communities: Callable[..., Any] | None = None) -> bool:
    graph, find_communities = (
        _to_device(backend, _make_clique_graph()),
        communities or backend.detect_communities,
    )
    runs = (find_communities(graph, leiden, 1.0, [_RNG_KEY]) for leiden in (False, True))
    return all(_matches_populations(backend.to_host(run[0])) for run in runs)


def _check_layout(backend: Backend) -> bool:
    initial_points = (10 * _NOISE[:, :2]).astype(np.float32)
    return _separates_populations(
        _call_primitive(backend, "layout", (_make_clique_graph(), initial_points, 0, 100, _RNG_KEY))[0]
    )


def _check_list_search(backend: Backend) -> bool:
    """Probe every list, so that the result must be exact."""
    search = backend.create_list_search(backend.asarray(_INTEGER_CELLS), np.array([0, 5, 200, _N_CELLS]))
    rows, probes = backend.asarray(np.arange(_N_CELLS)), backend.asarray([[2, 0, 1]] * _N_CELLS, np.int32)
    expected = _compute_reference("neighbour_graph", _INTEGER_CELLS)[0]
    return np.array_equal(backend.to_host(search(rows, probes, _N_NEIGHBORS)), expected)


def _check_graph_offload(backend: Backend, neighbor_graph: Callable[..., Any]) -> bool:
    """Allow a few differences: cuML uses float32 norms, which may reorder nearly equal distances."""
    indices, squared_distances = map(backend.to_host, neighbor_graph(backend.asarray(_CELLS), _N_NEIGHBORS))
    expected_indices, expected_squared_distances = _compute_reference("neighbour_graph", _CELLS)
    return (indices == expected_indices).mean() > 0.99 and np.allclose(
        squared_distances, expected_squared_distances, rtol=1e-3
    )


def _check_probed_graph(backend: Backend, probed_graph: Callable[..., Any]) -> bool:
    actual = backend.to_host(probed_graph(backend.asarray(_CELLS), _N_NEIGHBORS, 4, 4))
    return (actual == _compute_reference("neighbour_graph", _CELLS)[0]).mean() > 0.99


def _check_kmeans(backend: Backend, kmeans: Callable[..., Any]) -> bool:
    """Use twice as many centres as populations, so that a poor initialization leaves no cluster mixed."""
    centers = backend.to_host(kmeans(backend.asarray(_CELLS), 8, 0))
    nearest = _find_reference_neighbors(_CELLS, centers, 1)[0][:, 0]
    return len(set(zip(nearest, _POPULATIONS, strict=True))) == len(set(nearest))


def _check_embedding(options: tuple[Any, ...], backend: Backend, embed: Callable[..., Any]) -> bool:
    return _separates_populations(backend.to_host(embed(backend.asarray(_CELLS), *options)))


def _check_classifier(options: tuple[Any, ...], backend: Backend, train: Callable[..., Any]) -> bool:
    predict = train(backend.asarray(_CELLS[:400]), backend.asarray(_POPULATIONS[:400]), *options)
    return np.array_equal(backend.to_host(predict(backend.asarray(_CELLS[400:]))), _POPULATIONS[400:])


def _check_parquet_reader(backend: Backend, read: Callable[..., Any]) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with TemporaryDirectory() as directory:
        path = str(Path(directory, "cells.parquet"))
        pq.write_table(pa.table({"a": [1, 2, None, 4], "b": [0.1, 0.2, 0.3, None]}), path, row_group_size=2)
        actual = backend.to_host(read(path, ["b", "a"], [1]))
    return np.array_equal(actual, np.array([[0.3, np.nan], [np.nan, 4]], np.float32), equal_nan=True)


def _check_csv_reader(backend: Backend, read: Callable[..., Any]) -> bool:
    def parse_csv(text: bytes) -> Any:
        return read(CsvLines(text, 3, ";", ",", ("", "NA")), [2, 1], [0])

    if any(
        parse_csv(invalid_csv) is not None for invalid_csv in (b"a;1;2x\n", b"a;1;2\nb;1\n", b"a;1;True\n")
    ):
        return False
    numbers, strings = parse_csv(b'007;1,23457;-4e2\r\n"a;b";NA;\r\nNA;"5";0,1')
    expected = np.array([[-400, 1.23457], [np.nan, np.nan], [0.1, 5]], np.float32)
    has_equal_numbers = np.array_equal(backend.to_host(numbers), expected, equal_nan=True)
    return has_equal_numbers and strings.column(0).to_pylist() == ["007", "a;b", "NA"]


def _check_pixel_primitives(backend: Backend) -> bool:
    """Run all pixel primitives on linear gradients, which a blur preserves."""
    sigma, side, factors = 1.0, 20, np.array([1, 3], np.float32)
    radius = get_blur_radius(sigma)
    gradient = np.add.outer(*[np.arange(side + 2 * radius, dtype=np.float32)] * 2)
    expected = gradient[radius:-radius, radius:-radius].reshape(-1, 1) * factors
    stack = backend.blur_channels(lambda _: gradient, (side, side), factors, sigma).reshape(len(factors), -1)
    indices = backend.asarray(np.arange(side * side))
    rows = backend.gather_pixels(stack, indices, backend.sum_channels(stack), factors)
    expected *= expected.sum(axis=1, keepdims=True) * factors
    sums = backend.sum_pixels_by_node(rows, backend.xp.zeros(len(rows), np.int32), 1, factors)
    expected_sums = (backend.to_host(rows) * factors).astype(np.int64).sum(axis=0)
    return np.allclose(backend.to_host(rows), expected) and sums.tolist() == [[*expected_sums, len(rows)]]
