"""Steps common to Pixie's two phases: SOM training and Ward metaclustering of the node means."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings, compute_metaclusters
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan, train_maps
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.progress import log
from conclave_gpu.imaging.settings import MapSettings

N_EXAMPLES = 20_000


class ClusterExamples(NamedTuple):
    """A subsample of the pixels or cells, displayed on the annotation page."""

    nodes: np.ndarray  # 0-based
    values: np.ndarray  # float32 (examples, channels)
    field_indices: np.ndarray
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class SomClusters:
    """SOM nodes and their metaclusters. In files and images both are 1-based, and 0 means dropped."""

    features: list[str]
    codes: np.ndarray  # float32 (nodes, features)
    counts: np.ndarray  # int64 (nodes,)
    means: np.ndarray  # float64 (nodes, features); the code for an empty node
    metaclusters: np.ndarray  # int32 (nodes,), 1-based; 0 for an empty node

    @property
    def n_metaclusters(self) -> int:
        return int(self.metaclusters.max())

    @property
    def lookup(self) -> np.ndarray:
        """The lookup table from 1-based node to metacluster."""
        return make_metacluster_lookup(self.metaclusters)

    def aggregate_metaclusters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the count and feature means of each metacluster; index 0 is metacluster 1."""
        weights = (self.metaclusters == np.arange(1, self.n_metaclusters + 1)[:, None]) * self.counts
        counts = weights.sum(axis=1)
        return counts, weights @ self.means / np.maximum(counts, 1)[:, None]


def make_metacluster_lookup(metaclusters: np.ndarray) -> np.ndarray:
    """Return `metaclusters` with a leading 0 for dropped pixels, in the smallest sufficient dtype."""
    return np.concatenate([[0], metaclusters]).astype(np.min_scalar_type(int(metaclusters.max())))


def convert_to_som_settings(settings: MapSettings, grid: tuple[int, int] | None = None) -> SomSettings:
    """Validate `settings` and convert them to `SomSettings`; `grid` overrides `settings.grid`."""
    result = SomSettings(grid=grid or settings.grid, rlen=settings.passes, algorithm=settings.algorithm)
    if grid is None:
        MetaclusterSettings(settings.metaclusters, "ward").validate_node_count(result.n_nodes)
    return result


def train_codes(backend: Backend, rows: Array, settings: MapSettings, seed: int) -> np.ndarray:
    """Train a SOM on `rows` and return its codes. The grid is reduced if there are fewer rows than nodes."""
    training_settings = convert_to_som_settings(settings)
    if len(rows) < training_settings.n_nodes:
        side = int(len(rows) ** 0.5)
        training_settings = convert_to_som_settings(settings, grid=(len(rows) // side, side))
        log.warning(
            "There are only %d rows to cluster, so the grid is %d×%d.", len(rows), *training_settings.grid
        )
    return train_maps(backend, rows, [MapPlan(training_settings, seed)])[0].codes


def _compute_z_scores(means: np.ndarray, z_limit: float) -> np.ndarray:
    """Return column-wise z-scores (ddof=0) of `means`, clipped to ±`z_limit`; 0 for a constant column."""
    std = means.std(axis=0)
    is_variable = std > 1e-9 * np.abs(means).max(axis=0)
    return np.clip((means - means.mean(axis=0)) / np.where(is_variable, std, np.inf), -z_limit, z_limit)


def group_nodes(
    features: list[str], codes: np.ndarray, counts: np.ndarray, sums: np.ndarray, settings: MapSettings
) -> SomClusters:
    """Group the non-empty nodes into metaclusters by cutting an unweighted Ward tree."""
    is_occupied = counts > 0
    means = np.where(is_occupied[:, None], sums / np.maximum(counts, 1)[:, None], codes)
    if (n_metaclusters := min(settings.metaclusters, int(is_occupied.sum()))) < settings.metaclusters:
        log.warning("Only %d nodes are non-empty, so each is a separate metacluster.", n_metaclusters)
    metaclusters = np.zeros(len(codes), np.int32)
    z_scores = _compute_z_scores(means[is_occupied], settings.z_limit)
    metaclusters[is_occupied] = 1 + compute_metaclusters(
        z_scores, MetaclusterSettings(n_metaclusters, "ward"), 0
    )
    return SomClusters(features, codes, counts, means, metaclusters)
