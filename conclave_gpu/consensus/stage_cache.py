"""The interface through which phase 1 reuses the results of its stages."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from conclave_gpu.consensus.settings import Settings


class ClusteringStage(Enum):
    """The results of phase 1 that a cache may store, in the order in which they are computed."""

    CANDIDATES = auto()
    LANDMARKS = auto()
    SUBSAMPLE = auto()
    FEATURES = auto()
    CLUSTERS = auto()


class StageCache(Protocol):
    def get_or_compute[Result](
        self, stage: ClusteringStage, settings: Settings, compute: Callable[[], Result], method: str = ""
    ) -> Result:
        """Return the stored result of `stage` under `settings`, or else `compute()`, which it may store.

        `method` names the clustering method of the `CLUSTERS` stage.
        """


class NullStageCache:
    """A `StageCache` that stores nothing."""

    def get_or_compute[Result](
        self, stage: ClusteringStage, settings: Settings, compute: Callable[[], Result], method: str = ""
    ) -> Result:
        return compute()
