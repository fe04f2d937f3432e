"""Stability measures of a self-organizing map (Tao et al. 2024).

>>> table = contingency([0, 0, 1, 1], [1, 1, 1, 0])
>>> round(amji(table), 3), pmjiot(table, 0.5)
(0.583, 50.0)
"""

from conclave_gpu.api.stability import (
    PAPER_RLENS,
    amji,
    average_distance,
    best_jaccard,
    contingency,
    pmjiot,
    tune,
)

__all__ = ["PAPER_RLENS", "amji", "average_distance", "best_jaccard", "contingency", "pmjiot", "tune"]
