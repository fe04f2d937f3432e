"""UMAP's layout by edge sampling (McInnes et al. 2018).

Repulsion is five sixths of the work. Each repulsion step pairs every point with the negative sample at one
random index shift. This is as unbiased as sampling per point, and the loop vectorizes.
"""

import numpy as np

from conclave_gpu.backends.cpu.codes import sample_row_index
from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.protocol import Graph
from conclave_gpu.core.rng import generate_permutation

_CURVE_A, _CURVE_B = np.float32(1.577), np.float32(0.895)
"""UMAP's curve 1 / (1 + a d^2b) for its default minimum distance of 0.1."""
_NEGATIVE_SAMPLE_RATE = 5
_MAX_GRADIENT = np.float32(4)
_ONE = np.float32(1)
_SOURCE, _TARGET = range(2)


def optimize_layout(
    graph: Graph, initial_points: np.ndarray, n_fixed: int, n_epochs: int, rng_key: np.uint64
) -> np.ndarray:
    """Return the optimized coordinates. The weights of `graph` are sampling probabilities per epoch."""
    n_movable = len(initial_points) - n_fixed
    n_negatives = n_fixed or n_movable
    # Shuffled, so that successive attractions rarely have a data dependency.
    edges = np.flatnonzero(graph.sources >= n_fixed)
    edges = edges[generate_permutation(rng_key, len(edges))]
    endpoints = np.stack([graph.sources[edges], graph.targets[edges]], axis=1).astype(np.uint32)
    weights = graph.weights[edges].astype(np.float32)
    # A round has about one attraction per point. Repulsion is proportional to a point's weighted degree.
    degrees = np.bincount(endpoints[:, _SOURCE], weights, len(initial_points))[n_fixed:]
    n_rounds = max(1, round(degrees.sum() / max(n_movable, 1)))
    points = initial_points.T.copy()
    negatives = points.take(np.arange(n_negatives + n_movable) % n_negatives, axis=1)
    repulsion_weights = (degrees / n_rounds).astype(np.float32)
    _run_epochs(
        endpoints, weights, points, negatives, repulsion_weights, n_fixed, n_epochs, n_rounds, rng_key
    )
    return points.T.copy()


@jit_inline
def _approximate_power(value: np.float32) -> np.float32:
    """Return `value**_CURVE_B` within 3%, by scaling the exponent bits: `pow` would dominate the run time."""
    bias = np.int32(0x3F7A3BEA)  # approximately the bits of 1.0
    scaled_bits = np.int32(_CURVE_B * np.float32(np.int32(np.float32(value).view(np.int32) - bias)))
    return np.int32(bias + scaled_bits).view(np.float32)


@jit_inline
def _clip_gradient(gradient: np.float32) -> np.float32:
    return max(-_MAX_GRADIENT, min(_MAX_GRADIENT, gradient))


@jit_inline
def _apply_attraction(
    points: np.ndarray,
    endpoints: np.ndarray,
    edges: np.ndarray,
    learning_rate: np.float32,
    is_symmetric: bool,
) -> None:
    n_axes = np.uint64(len(points))
    for edge in edges:
        source, target = endpoints[edge, _SOURCE], endpoints[edge, _TARGET]
        squared_distance = np.float32(1e-20)
        for axis in range(n_axes):
            squared_distance += (points[axis, source] - points[axis, target]) ** 2
        power = _approximate_power(squared_distance)
        force = np.float32(-2) * _CURVE_A * _CURVE_B * power / (squared_distance * (_CURVE_A * power + _ONE))
        for axis in range(n_axes):
            step = learning_rate * _clip_gradient(force * (points[axis, source] - points[axis, target]))
            points[axis, source] += step
            if is_symmetric:
                points[axis, target] -= step


@jit_inline
def _apply_repulsion(
    points: np.ndarray,
    n_fixed: int,
    negatives: np.ndarray,
    shift: int,
    learning_rate: np.float32,
    repulsion_weights: np.ndarray,
    forces: np.ndarray,
) -> None:
    forces[:] = 0
    for axis in range(len(points)):
        movable_points, shifted = points[axis][n_fixed:], negatives[axis][shift:]
        for node in range(len(forces)):
            forces[node] += (movable_points[node] - shifted[node]) * (movable_points[node] - shifted[node])
    for node in range(len(forces)):
        squared_distance = forces[node] + np.float32(1e-3)
        power = _approximate_power(squared_distance)
        forces[node] = np.float32(2) * _CURVE_B / (squared_distance * (_CURVE_A * power + _ONE))
    for axis in range(len(points)):
        movable_points, shifted = points[axis][n_fixed:], negatives[axis][shift:]
        for node in range(len(forces)):
            gradient = _clip_gradient(forces[node] * (movable_points[node] - shifted[node]))
            movable_points[node] += learning_rate * repulsion_weights[node] * gradient


@jit_cached
def _run_epochs(
    endpoints: np.ndarray,
    weights: np.ndarray,
    points: np.ndarray,
    negatives: np.ndarray,
    repulsion_weights: np.ndarray,
    n_fixed: int,
    n_epochs: int,
    n_rounds: int,
    rng_key: np.uint64,
) -> None:
    """Update `points` (axes, nodes). `negatives` repeats cyclically, so that every shift is in bounds."""
    n_movable = len(repulsion_weights)
    sampled_edges, forces = np.empty(len(weights) + 1, np.uint32), np.empty(n_movable, np.float32)
    for epoch in range(n_epochs):
        learning_rate, n_sampled = np.float32((1 - epoch / n_epochs) * (0.25 if n_fixed else 1)), 0
        epoch_start, epoch_end = np.float32(epoch), np.float32(epoch + 1)
        for edge in range(len(weights)):
            sampled_edges[np.uint64(n_sampled)] = edge
            n_sampled += int(epoch_end * weights[edge]) != int(epoch_start * weights[edge])
        for round_index in range(n_rounds):
            start, stop = n_sampled * round_index // n_rounds, n_sampled * (round_index + 1) // n_rounds
            _apply_attraction(points, endpoints, sampled_edges[start:stop], learning_rate, not n_fixed)
            for axis in range(0 if n_fixed else len(points)):
                coordinates, first_copy, second_copy = (
                    points[axis],
                    negatives[axis],
                    negatives[axis][n_movable:],
                )
                for node in range(n_movable):
                    first_copy[node] = second_copy[node] = coordinates[node]
            for repetition in range(_NEGATIVE_SAMPLE_RATE):
                step = (epoch * n_rounds + round_index) * _NEGATIVE_SAMPLE_RATE + repetition
                shift = sample_row_index(rng_key, step, n_fixed or n_movable)
                if shift or n_fixed:  # otherwise each point would be its own negative sample
                    _apply_repulsion(
                        points, n_fixed, negatives, shift, learning_rate, repulsion_weights, forces
                    )
