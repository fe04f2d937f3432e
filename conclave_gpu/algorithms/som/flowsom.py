"""FlowSOM (Van Gassen et al. 2015): a self-organizing map, and metaclusters of its nodes."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from conclave_gpu.algorithms.fixed_point import compute_value_range, find_nearest_codes
from conclave_gpu.algorithms.labels import relabel_by_size
from conclave_gpu.algorithms.som.metaclusters import (
    MetaclusterCount,
    MetaclusteringMethod,
    MetaclusterSettings,
    compute_metaclusters,
    get_max_metaclusters,
)
from conclave_gpu.algorithms.som.outliers import NodeProfile, compute_node_profile
from conclave_gpu.algorithms.som.scaling import MarkerScaling, fit_marker_scaling
from conclave_gpu.algorithms.som.settings import (
    MAX_RLEN,
    GridShape,
    MapCount,
    Rlen,
    SomAlgorithm,
    SomSettings,
)
from conclave_gpu.algorithms.som.training import MapPlan, train_maps
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.settings import Bounds

_VOTING_STEPS_PER_NODE = 400
"""Enough for metaclusters. Longer training amplifies rounding errors in the input into another partition."""


class NearestNodes(NamedTuple):
    """Each cell's nearest node (int32) and its distance to that node's code, on the device."""

    nodes: Array
    distances: Array


@dataclass(frozen=True)
class SomModel:
    """A trained map, on the host. `codes` are in the scaled space."""

    settings: SomSettings
    seed: int
    scale: bool
    importance: list[float] | None
    scaling: MarkerScaling
    codes: np.ndarray
    n_steps: int

    def assign_nodes(self, backend: Backend, cells: Array) -> NearestNodes:
        """Assign `cells` to nodes, with the scaling, marker weights and metric used in training."""
        scaled_cells = self.scaling.apply(backend, cells)
        compute_value_range(backend, scaled_cells)  # rejects non-finite values
        return NearestNodes(
            *find_nearest_codes(backend, scaled_cells, backend.asarray(self.codes), self.settings.metric)
        )


@dataclass(frozen=True)
class FlowSomModel:
    """A trained map with its metaclusters and the node statistics for outlier detection."""

    som: SomModel
    metacluster_settings: MetaclusterSettings
    metaclusters: np.ndarray  # int32 (nodes,)
    profile: NodeProfile

    @property
    def n_metaclusters(self) -> int:
        return int(self.metaclusters.max()) + 1

    def recompute_metaclusters(self, settings: MetaclusterSettings) -> Self:
        """Return a copy with the same map and with metaclusters recomputed under `settings`."""
        return replace(
            self,
            metacluster_settings=settings,
            metaclusters=compute_metaclusters(self.som.codes, settings, self.som.seed),
        )


def fit_som(
    backend: Backend, cells: Array, plan: MapPlan, scale: bool = False, importance: Any = None
) -> tuple[SomModel, NearestNodes]:
    """Train a map on `cells`, and assign them to its final codes."""
    scaling = fit_marker_scaling(backend, cells, scale, importance)
    scaled_cells = scaling.apply(backend, cells)
    codes, n_steps = train_maps(backend, scaled_cells, [plan])[0]
    assignment = NearestNodes(
        *find_nearest_codes(backend, scaled_cells, backend.asarray(codes), plan.settings.metric)
    )
    model = SomModel(
        settings=plan.settings,
        seed=plan.seed,
        scale=bool(scale),
        importance=None if importance is None else list(map(float, importance)),
        scaling=scaling,
        codes=codes,
        n_steps=n_steps,
    )
    return model, assignment


def fit_flowsom(
    backend: Backend,
    cells: Array,
    plan: MapPlan,
    metacluster_settings: MetaclusterSettings,
    scale: bool = False,
    importance: Any = None,
) -> tuple[FlowSomModel, NearestNodes]:
    """Run `fit_som`, then compute the metaclusters and the node profile."""
    metacluster_settings.validate_node_count(plan.settings.n_nodes)
    som, assignment = fit_som(backend, cells, plan, scale, importance)
    profile = compute_node_profile(backend, cells, assignment.nodes, assignment.distances, len(som.codes))
    metaclusters = compute_metaclusters(som.codes, metacluster_settings, plan.seed)
    return FlowSomModel(som, metacluster_settings, metaclusters, profile), assignment


def compute_flowsom_labels(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_clusters: Annotated[int, Bounds(1, math.inf)] | None,
    algorithm: SomAlgorithm = "batch",
    grid: GridShape = (10, 10),
    rlen: Rlen | None = None,
    n_maps: MapCount = 1,
    metaclustering: MetaclusteringMethod = "ward",
    max_clusters: MetaclusterCount = 50,
) -> np.ndarray:
    """Return each cell's metacluster, numbered from 0 by decreasing size.

    If `n_clusters` is None, the elbow rule selects it. `grid` is reduced if there are fewer cells than
    nodes, and `n_clusters` if it exceeds the maximum for the map.
    """
    settings = SomSettings(grid=grid, rlen=rlen, algorithm=algorithm, n_maps=n_maps)
    if rlen is None and algorithm == "batch":
        step_count = _VOTING_STEPS_PER_NODE * settings.n_nodes * n_maps
        settings = replace(settings, rlen=min(ceil_div(step_count, len(cells)), MAX_RLEN))
    if len(cells) < settings.n_nodes:
        grid_height = max(1, math.isqrt(len(cells)))
        settings = replace(settings, grid=(max(1, len(cells) // grid_height), grid_height))
    som, assignment = fit_som(backend, cells, MapPlan(settings, seed))
    nodes, codes = backend.to_host(assignment.nodes), som.codes
    # Empty nodes are dropped so that they cannot form a cluster. Consensus clustering keeps them, as in R.
    if metaclustering == "ward":
        nonempty_nodes, nodes = np.unique(nodes, return_inverse=True)
        codes = codes[nonempty_nodes]
    if n_clusters is not None:
        n_clusters = min(n_clusters, get_max_metaclusters(len(codes), metaclustering))
    return relabel_by_size(
        compute_metaclusters(codes, MetaclusterSettings(n_clusters, metaclustering, max_clusters), seed)[
            nodes
        ]
    )
