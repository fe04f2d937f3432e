"""Compare PhenoGraph without subsampling with PARC and with faiss plus igraph, each in a separate process.

Modularity is measured on the same graph for all methods: the Jaccard graph of the exact neighbours. faiss
uses the smallest nprobe or efSearch that reaches a recall of 0.95; that tuning and its Jaccard weights are
not timed. Without --finish, PARC times out once it is slower than faiss.
"""

import argparse
import json
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.algorithms.som_data import load_labeled_datasets, simulate_mixture
from bench.timing import measure_command
from conclave_gpu.algorithms.graph.phenograph import build_jaccard_graph, compute_modularity, run_phenograph
from conclave_gpu.backends import select_backend

N_NEIGHBORS = 30


def read_clocks():
    """Return the wall and CPU clocks, in seconds."""
    return np.array([time.perf_counter(), time.process_time()])


def run_conclave(cells, _):
    backend = select_backend("cpu")
    run_phenograph(backend, cells[:2000], 0, search="approximate")  # triggers compilation
    start = read_clocks()
    result = run_phenograph(backend, cells, 0, min_cluster_size=0)
    return result.labels, read_clocks() - start, f"recall {result.recall:.3f}"


def run_faiss_igraph(cells, options):
    import faiss
    import igraph

    rows = np.random.default_rng(0).choice(len(cells), 1000, replace=False)
    exact_neighbors = faiss.knn(cells[rows], cells, N_NEIGHBORS + 1)[1]
    start = read_clocks()
    index = faiss.index_factory(cells.shape[1], options.index.format(lists=int(2 * len(cells) ** 0.5)))
    if is_ivf := "IVF" in options.index:
        index.cp.niter, index.cp.max_points_per_centroid = 10, 40
    index.train(cells)
    index.add(cells)
    search_seconds = read_clocks() - start
    for search_breadth in np.unique(np.geomspace(1, 1024, 61).round()):
        faiss.ParameterSpace().set_index_parameter(index, "nprobe" if is_ivf else "efSearch", search_breadth)
        neighbors = index.search(cells[rows], N_NEIGHBORS + 1)[1]
        if (
            recall := ((neighbors[:, :, None] == exact_neighbors[:, None]).sum() - len(rows))
            / (N_NEIGHBORS * len(rows))
        ) >= 0.95:
            break
    start = read_clocks()
    neighbors = index.search(cells, N_NEIGHBORS + 1)[1][:, 1:]
    search_seconds += read_clocks() - start
    graph = build_jaccard_graph(select_backend("cpu"), np.maximum(neighbors, 0).astype(np.int32))
    is_forward_edge = graph.sources < graph.targets
    edges, weights = (
        np.column_stack([graph.sources[is_forward_edge], graph.targets[is_forward_edge]]),
        graph.weights[is_forward_edge],
    )
    del graph, neighbors, index
    start = read_clocks()
    network = igraph.Graph(len(cells), edges)
    if options.igraph == "leiden":
        labels = network.community_leiden("modularity", weights, n_iterations=2).membership
    else:
        labels = network.community_multilevel(weights).membership
    seconds = search_seconds + read_clocks() - start
    return labels, seconds, f"recall {recall:.3f}, search {search_seconds[1]:.1f} CPU s"


def run_parc(cells, options):
    from parc import PARC

    signal.alarm(options.timeout_seconds)  # terminates the process, even inside compiled code
    start = read_clocks()
    model = PARC(cells, knn=N_NEIGHBORS)
    model.run_subPARC()  # run_PARC without its statistics table
    return model.labels, read_clocks() - start, "its defaults"


METHODS = {"ours": run_conclave, "faiss+igraph": run_faiss_igraph, "PARC": run_parc}


def compare_methods(options, directory):
    cells = (
        {name: cells for name, cells, _ in load_labeled_datasets()}[options.data] if options.data else None
    )
    cells = simulate_mixture(options.cells, 30) if cells is None else np.ascontiguousarray(cells)
    np.save(directory / "cells.npy", cells)
    results = {}
    for name in options.methods:
        baseline_result = results.get("faiss+igraph")
        timeout_seconds = 1 + int(baseline_result["seconds"]) if baseline_result and not options.finish else 0
        worker_arguments = "--index", options.index, "--igraph", options.igraph, "--timeout", timeout_seconds
        try:
            cost = measure_command(
                "-m", __spec__.name, "--worker", name, "--directory", directory, *worker_arguments
            )
        except SystemExit as error:
            if not timeout_seconds or "Traceback" in str(error):
                raise
            print(f"{name} did not finish within the {timeout_seconds} s of faiss+igraph.")
            continue
        results[name] = json.loads((directory / "result.json").read_text()) | {"megabytes": cost.megabytes}
    backend = select_backend("cpu")
    exact_graph = build_jaccard_graph(backend, backend.build_neighbor_graph(cells, N_NEIGHBORS)[0])
    print(f"{len(cells):,} cells × {cells.shape[1]}; {backend.description}")
    print(f"{'':14}{'seconds':>8}{'ratio':>7}{'CPU s':>8}{'MB':>7}{'clusters':>10}{'modularity':>12}")
    for name, result in results.items():
        labels = np.load(directory / f"{name}.npy")
        ratio = result["seconds"] / next(iter(results.values()))["seconds"]
        print(
            f"{name:14}{result['seconds']:8.1f}{ratio:7.1f}{result['cpu']:8.1f}{result['megabytes']:7.0f}"
            f"{labels.max() + 1:10}{compute_modularity(backend, exact_graph, labels):12.4f}  {result['note']}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--data", help="a public dataset, such as keren_tnbc_mibi; default: simulated cells")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--index", default="IVF{lists},Flat", help="faiss index type, such as HNSW32")
    parser.add_argument("--igraph", choices=("leiden", "louvain"), default="leiden")
    parser.add_argument("--finish", action="store_true")
    # Internal options, which `compare_methods` passes to its subprocesses.
    parser.add_argument("--worker", dest="worker_method", help=argparse.SUPPRESS)
    parser.add_argument("--directory", dest="directory", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--timeout", dest="timeout_seconds", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker_method:
        labels, seconds, note = METHODS[options.worker_method](
            np.load(options.directory / "cells.npy"), options
        )
        np.save(options.directory / f"{options.worker_method}.npy", np.ravel(labels))
        (options.directory / "result.json").write_text(
            json.dumps({"seconds": seconds[0], "cpu": seconds[1], "note": note})
        )
    else:
        with TemporaryDirectory() as directory:
            compare_methods(options, Path(directory))


if __name__ == "__main__":
    main()
