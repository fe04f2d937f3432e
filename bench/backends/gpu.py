"""Compare each kernel's throughput with the GPU's limit, and batch SOM training with PyTorch.

    python -m bench.backends.gpu [--cells 5000000]

Limits are those of bench/backends/kernels.py, at this GPU's clock rate and measured copy bandwidth.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import chain

import numpy as np

from bench.algorithms.som_data import simulate_mixture
from bench.backends.kernels import (
    CLASSIFIER_SHAPE,
    KERNEL_WORKLOADS,
    LIST_SIZE,
    N_GRAPH_CELLS,
    N_GRAPH_NEIGHBORS,
    N_MARKERS,
    N_NODES,
    N_PROBES,
    N_SEARCH_MARKERS,
    N_TEMPLATE_CELLS,
    N_VOTE_NEIGHBORS,
)
from conclave_gpu import Conclave
from conclave_gpu.algorithms.fixed_point import fit_fixed_point_scaling
from conclave_gpu.algorithms.som.initialization import compute_grid_distances
from conclave_gpu.algorithms.som.trainers import TrainingStage, compute_batch_bounds, train_batch
from conclave_gpu.backends import select_backend
from conclave_gpu.backends.labeler_examples import create_example_batch, create_example_parameters
from conclave_gpu.backends.protocol import BatchUpdate, MapBatch, Metric, OnlineSchedule, StepRanges
from conclave_gpu.core.rng import derive_rng_key

BATCH_CELLS = 65_536
GRID_DISTANCES = compute_grid_distances((10, 10))


def measure_device_time(function, synchronize):
    """Return the minimum seconds of three calls of `function`, after a warm-up call that compiles."""
    durations = []
    for _ in range(4):
        synchronize()
        start = time.perf_counter()
        function()
        synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations[1:])


def create_maps(gpu, cells, n_maps):
    return MapBatch(gpu.xp.stack([cells[:N_NODES]] * n_maps), gpu.asarray([N_NODES] * n_maps, np.int32))


def create_random_streams(gpu, n_maps, n_steps):
    keys = np.array([derive_rng_key(seed) for seed in range(n_maps)], np.uint64)
    return StepRanges(
        *map(gpu.asarray, (keys, np.zeros(n_maps, np.int64), np.full(n_maps, n_steps, np.int64)))
    )


def generate_labeler_jobs(gpu, cell_count):
    """Yield jobs like `generate_som_jobs`. A `label` call includes its sums, transfers and host work."""
    labeler = gpu.create_labeler(create_example_parameters(CLASSIFIER_SHAPE))
    batch = create_example_batch(CLASSIFIER_SHAPE, min(cell_count, BATCH_CELLS))
    device_values, batch_count = gpu.upload(batch.values), max(1, cell_count // BATCH_CELLS)
    cells = gpu.xp.concatenate([device_values] * batch_count)
    yield "predict_cells", "", len(cells), partial(labeler.predict, cells, None)

    def label_batches(pool, values):
        for _ in pool.map(labeler.label_batch, [batch._replace(values=values)] * batch_count):
            pass

    for thread_count in sorted({1, min(4, gpu.threads.count), gpu.threads.count}):
        with ThreadPoolExecutor(thread_count) as pool:
            for source, values in ("host", batch.values), ("device", device_values):
                case = f"{source}, threads: {thread_count}"
                yield "label_cells", case, len(cells), partial(label_batches, pool, values)


def generate_som_jobs(gpu, cells):
    """Yield each job's kernel name, case description, unit count and function."""
    n_cells, scaling, metric = len(cells), fit_fixed_point_scaling(gpu, cells), Metric.EUCLIDEAN
    single_map = create_maps(gpu, cells, 1)
    yield (
        "find_nearest_codes",
        "",
        n_cells,
        partial(gpu.find_nearest_codes, cells, single_map.codes[0], scaling.center, metric),
    )
    yield (
        "compute_code_sums",
        "in order",
        n_cells,
        partial(gpu.compute_code_sums, cells, single_map, *scaling, metric, None),
    )
    for n_maps in 1, 16:
        maps = create_maps(gpu, cells, n_maps)
        compute_sums = partial(
            gpu.compute_code_sums, cells, maps, *scaling, metric, create_random_streams(gpu, n_maps, n_cells)
        )
        yield "compute_code_sums", f"drawn, maps: {n_maps}", n_maps * n_cells, compute_sums
        sums, counts = compute_sums()
        rates, node_distances = (
            gpu.asarray([value] * n_maps) for value in ((0.05, 1.5, 0.0), GRID_DISTANCES)
        )
        update_codes = partial(
            gpu.update_codes, maps, sums, counts, *scaling, BatchUpdate(rates, node_distances, 0 * counts)
        )
        yield "update_codes", f"maps: {n_maps}", n_maps * N_NODES, update_codes

    n_steps = max(1, n_cells // 50)
    for n_maps in 1, 8 * gpu.device.multiprocessor_count:
        rates = n_steps, (0.05, 0.01), (6.0, 0.0), GRID_DISTANCES
        schedule = OnlineSchedule(*(gpu.asarray([value] * n_maps) for value in rates))
        arguments = (
            cells,
            create_maps(gpu, cells, n_maps),
            schedule,
            metric,
            create_random_streams(gpu, n_maps, n_steps),
        )
        yield (
            "train_online_som",
            f"maps: {n_maps}",
            n_maps * n_steps,
            partial(gpu.train_online_som, *arguments),
        )


def generate_search_jobs(gpu, cells):
    """Yield jobs like `generate_som_jobs`. All but `search_lists` include packing the references."""
    queries = gpu.asarray(cells[:, :N_SEARCH_MARKERS])
    template, graph_cells = queries[:N_TEMPLATE_CELLS], queries[:N_GRAPH_CELLS]
    labels = gpu.asarray(template[:, :4] > 1, np.int32)
    yield (
        "count_neighbor_votes",
        "",
        len(queries),
        partial(gpu.count_neighbor_votes, queries, template, labels, N_VOTE_NEIGHBORS),
    )
    # The limit assumes N_GRAPH_CELLS references, and the work is proportional to the reference count.
    yield (
        "find_neighbors",
        "",
        len(graph_cells) ** 2 / N_GRAPH_CELLS,
        partial(gpu.build_neighbor_graph, graph_cells, N_GRAPH_NEIGHBORS),
    )
    yield (
        "count_shared_neighbors",
        "",
        len(graph_cells),
        partial(gpu.count_shared_neighbors, gpu.build_neighbor_graph(graph_cells, N_GRAPH_NEIGHBORS)[0]),
    )
    rows, starts = np.arange(len(graph_cells)), np.arange(0, len(graph_cells) + 1, LIST_SIZE)
    probes = gpu.asarray((rows[:, None] // LIST_SIZE + np.arange(N_PROBES)) % (len(starts) - 1), np.int32)
    yield "pack_lists", "", len(graph_cells), partial(gpu.create_list_search, graph_cells, starts)
    yield (
        "search_lists",
        "",
        len(graph_cells),
        partial(gpu.create_list_search(graph_cells, starts), gpu.asarray(rows), probes, N_GRAPH_NEIGHBORS),
    )


def train_torch_batch_som(cells, n_steps):
    """Train with the batch sizes of `train_batch`; each update is a gather, matmul, argmin and scatter."""
    import torch

    codes, node_distances = cells[:N_NODES].clone(), torch.as_tensor(GRID_DISTANCES, device=cells.device)
    batch_sizes = np.diff(compute_batch_bounds(n_steps)).tolist()
    for update, batch_size in enumerate(batch_sizes):
        batch = cells[torch.randint(len(cells), (batch_size,), device=cells.device)]
        nearest_nodes = torch.addmm(codes.square().sum(dim=1), batch, codes.T, alpha=-2).argmin(dim=1)
        sums = torch.zeros_like(codes).index_add_(0, nearest_nodes, batch)
        counts = torch.zeros_like(codes[:, :1]).index_add_(0, nearest_nodes, torch.ones_like(batch[:, :1]))
        neighborhood = (node_distances <= 6 * max(0, 1 - update / (0.7 * len(batch_sizes))) ** 2).float()
        weight = neighborhood @ counts
        codes += (neighborhood @ sums - weight * codes) * (0.05 / (0.95 + 0.05 * weight))
    return codes


def compare_training(gpu, cells, synchronize):
    scaling = fit_fixed_point_scaling(gpu, cells)
    for rlen in 10, 100:
        n_steps = rlen * len(cells)
        stages = [TrainingStage(derive_rng_key(0), n_steps, (0.05, 0.01), (6.0, 0.0), GRID_DISTANCES)]
        seconds = measure_device_time(
            lambda stages=stages: train_batch(
                gpu, cells, create_maps(gpu, cells, 1), stages, Metric.EUCLIDEAN, scaling
            ),
            synchronize,
        )
        comparison = "PyTorch is not installed"
        if find_spec("torch"):
            import torch

            device = "cuda" if torch.cuda.is_available() else "cpu"
            tensor = torch.as_tensor(gpu.to_host(cells), device=device)
            baseline_seconds = measure_device_time(
                lambda tensor=tensor, n_steps=n_steps: train_torch_batch_som(tensor, n_steps).sum().item(),
                synchronize,
            )
            comparison = f"{baseline_seconds / seconds:.2f}x PyTorch on {device}"
        print(f"{f'batch SOM, rlen {rlen}':<37}{n_steps / seconds:>10.3g} cells/s  {comparison}")


def measure_prediction(gpu, cells, synchronize):
    """Print the throughput of `Conclave.predict` on a device array, including input validation."""
    model = Conclave(device="cuda").fit(cells[:20_000])
    repeated_cells = gpu.xp.concatenate([cells] * 10)
    throughput = len(repeated_cells) / measure_device_time(
        partial(model.predict, repeated_cells), synchronize
    )
    print(
        f"Conclave.predict, {len(repeated_cells):,} cells, {len(model.types_)} types: "
        f"{throughput:.3g} cells/s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cells", type=int, default=5_000_000)
    n_cells = parser.parse_args().cells
    os.environ["CONCLAVE_RAPIDS"] = "0"
    gpu = select_backend("cuda")
    synchronize, cells = (
        gpu.xp.cuda.get_current_stream().synchronize,
        gpu.asarray(simulate_mixture(n_cells, N_MARKERS)),
    )

    lanes = 64 if gpu.device.architecture <= 80 else 128
    instructions_per_second = (
        gpu.device.multiprocessor_count * lanes * gpu.xp.cuda.Device().attributes["ClockRate"] * 1e3
    )
    bytes_per_second = 2 * cells.nbytes / measure_device_time(cells.copy, synchronize)
    print(
        f"{gpu.description}: {instructions_per_second:.3g} float32 instructions/s, "
        f"{bytes_per_second:.3g} bytes/s."
    )
    jobs = chain(
        generate_labeler_jobs(gpu, n_cells), generate_som_jobs(gpu, cells), generate_search_jobs(gpu, cells)
    )
    for kernel, case, unit_count, function in jobs:
        throughput, workload = (
            unit_count / measure_device_time(function, synchronize),
            KERNEL_WORKLOADS[kernel],
        )
        max_throughput, bottleneck = workload.compute_max_throughput(
            instructions_per_second, bytes_per_second
        )
        print(
            f"{kernel:<18}{case:<21}{throughput:>8.3g} {workload.unit}/s  "
            f"{throughput / max_throughput:.0%} of the {bottleneck} limit",
            flush=True,
        )
    measure_prediction(gpu, cells, synchronize)
    compare_training(gpu, cells, synchronize)


if __name__ == "__main__":
    main()
