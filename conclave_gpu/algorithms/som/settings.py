"""The settings of a self-organizing map, named as in R's FlowSOM."""

from dataclasses import dataclass
from typing import Annotated

from conclave_gpu.backends.protocol import MAX_CODES, Metric
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import Bounds, OneOf, ValidatedSettings

ALGORITHMS = ("batch", "online")
INITS = ("pca", "random", "spread")
DISTANCES = tuple(metric.name.lower() for metric in Metric)
MAX_RLEN = 1_000_000
MAX_STAGES = 100
MAX_MAPS = 64

GridShape = Annotated[tuple[int, int], Bounds(1, MAX_CODES)]
LearningRates = Annotated[tuple[float, float], Bounds(0, 1)]
Rlen = Annotated[int, Bounds(1, MAX_RLEN)]
MapCount = Annotated[int, Bounds(1, MAX_MAPS)]
SomAlgorithm = Annotated[str, OneOf(ALGORITHMS)]

_STEPS_PER_NODE = 5_000
"""Per map, when several are merged. A single map gets twice as many."""
_MIN_DEFAULT_MAPS, _MAX_DEFAULT_MAPS = 4, 32
_MAX_MERGED_NODES = 3200
"""Time grows with the square of a map's node count, so larger grids get fewer maps."""
_MAX_DEFAULT_RLEN = 1000


@dataclass(frozen=True)
class SomSettings(ValidatedSettings):
    """See `SOM` for the fields. None selects a default that depends on the algorithm or the cell count."""

    grid: GridShape = (10, 10)
    rlen: Rlen | None = None
    algorithm: SomAlgorithm = "batch"
    alpha: LearningRates = (0.05, 0.01)
    radius: Annotated[tuple[float, float], Bounds(0, MAX_CODES)] | None = None
    mst: Annotated[int, Bounds(1, MAX_STAGES)] = 1
    init: Annotated[str, OneOf(INITS)] | None = None
    distance: Annotated[str, OneOf(DISTANCES)] = "euclidean"
    n_maps: MapCount | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_nodes > MAX_CODES:
            raise InputError(f"grid can have up to {MAX_CODES} nodes; got {self.grid[0]}×{self.grid[1]}.")
        if not any(self.alpha):
            raise InputError(
                f"alpha must include a rate above 0, or nothing is learned; got {self.alpha}. "
                "The default is 0.05, 0.01."
            )

    @property
    def n_nodes(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def metric(self) -> Metric:
        return Metric[self.distance.upper()]

    def get_rlen(self, n_cells: int) -> int:
        """Return the number of passes. Stability depends on steps per node, so fewer cells need more."""
        step_count = _STEPS_PER_NODE * self.n_nodes * max(2, self.get_map_count(n_cells))
        return self.rlen or min(ceil_div(step_count, n_cells), _MAX_DEFAULT_RLEN)

    def get_map_count(self, n_cells: int) -> int:
        """Return the number of maps that divide the training steps and are then merged."""
        if self.n_maps or self.rlen or self.algorithm != "batch":
            return min(self.n_maps or 1, n_cells)
        max_total_nodes = min(_MAX_MERGED_NODES, _MAX_DEFAULT_RLEN * n_cells // _STEPS_PER_NODE)
        map_count = min(_MAX_DEFAULT_MAPS, max_total_nodes // self.n_nodes)
        return map_count if map_count >= _MIN_DEFAULT_MAPS else 1
