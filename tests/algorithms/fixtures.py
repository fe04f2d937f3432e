import numpy as np
import pytest


@pytest.fixture
def blobs():
    """A function that returns float32 cells in `n_types` well-separated clusters, and their labels."""

    def make_blobs(n_cells=600, n_markers=5, n_types=4, seed=0):
        rng = np.random.default_rng(seed)
        centers = rng.uniform(0, 1, (n_types, n_markers)) + 8 * np.eye(n_types, n_markers)
        labels = rng.integers(n_types, size=n_cells)
        return (centers[labels] + rng.normal(0, 0.4, (n_cells, n_markers))).astype(np.float32), labels

    return make_blobs
