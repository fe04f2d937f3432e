"""A wrapper that calls primitives with NumPy arrays, and generators of their inputs."""

import numpy as np

from conclave_gpu.backends.protocol import BatchUpdate, MapBatch, OnlineSchedule, StepRanges


def call_primitive(backend, primitive, *arguments):
    def copy_to_device(value):
        if isinstance(value, tuple):
            return type(value)(*map(copy_to_device, value))
        return backend.asarray(value.copy()) if isinstance(value, np.ndarray) else value

    arguments = [copy_to_device(argument) for argument in arguments]
    results = getattr(backend, primitive)(*arguments)
    if primitive == "train_online_som":
        return backend.to_host(arguments[1].codes)
    if primitive == "update_codes":
        results = arguments[0].codes, arguments[-1].hit_counts
    if primitive == "optimize_layout":
        return backend.to_host(results)
    return [backend.to_host(result) for result in results]


def generate_blobs(n_cells, n_markers, seed=0):
    """Return cells of six populations, whose centres ignore `seed` so that codes compete for the cells."""
    rng = np.random.default_rng(seed)
    centers = np.random.default_rng(99).normal(2, 3, (6, n_markers))
    return (centers[rng.integers(6, size=n_cells)] + rng.normal(size=(n_cells, n_markers))).astype(np.float32)


def generate_lattice(n_cells, n_markers, seed=0):
    """Return small integers: their float32 sums are exact, with many duplicates, ties and zero rows."""
    return np.random.default_rng(seed).integers(-2, 3, (n_cells, n_markers)).astype(np.float32)


def create_maps(generate_cells, sizes, n_markers):
    """Return maps whose padding rows are ordinary cells, which would be matched if they were not ignored."""
    codes = generate_cells(len(sizes) * max(sizes), n_markers, seed=1).reshape(
        len(sizes), max(sizes), n_markers
    )
    return MapBatch(codes, np.array(sizes, np.int32))


def create_step_ranges(*ranges):
    rng_keys = np.arange(len(ranges), dtype=np.uint64) + np.uint64(0xFEDCBA9876543210)
    return StepRanges(rng_keys, *np.array(ranges, np.int64).T.copy())


def create_schedule(maps, total_steps, alpha=(0.5, 0.05), radius=(3.0, 0.0)):
    """Return a schedule for nodes on a line, whose padding nodes would move if they were not ignored."""
    n_maps, n_nodes, _ = maps.codes.shape
    grid_distances = np.abs(np.arange(n_nodes, dtype=np.int32)[:, None] - np.arange(n_nodes, dtype=np.int32))
    rates = (np.tile(np.array(endpoints, np.float64), (n_maps, 1)) for endpoints in (alpha, radius))
    return OnlineSchedule(
        np.full(n_maps, total_steps, np.int64), *rates, np.tile(grid_distances, (n_maps, 1, 1))
    )


def create_update_arguments(maps, *rates):
    """Return the arguments of `update_codes` for nodes on a line.

    Half of the nodes have no cells, and half of those have no recent hits. Padding nodes have ordinary sums,
    so they would change the result if they were not ignored.
    """
    rng, (n_maps, n_nodes, n_markers) = np.random.default_rng(2), maps.codes.shape
    counts = rng.integers(2, size=(n_maps, n_nodes)) * rng.choice([1, 2, 4000], (n_maps, n_nodes))
    sums = rng.integers(-(2**30), 2**30, maps.codes.shape) * counts[..., None] + (counts > 1)[..., None]
    scaling = generate_blobs(1, n_markers)[0], rng.uniform(2**26, 2**28, n_markers).astype(np.float32)
    grid_distances, hit_counts = (
        create_schedule(maps, 1).node_distances,
        rng.integers(2, size=counts.shape) << 32,
    )
    return maps, sums, counts, *scaling, BatchUpdate(np.array(rates, np.float64), grid_distances, hit_counts)
