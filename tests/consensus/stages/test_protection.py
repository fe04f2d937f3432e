import numpy as np

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.stages.vote import compute_majority_labels, restore_separated_clusters


def get_protected_mask(cells, is_in_cluster):
    """Return a mask of the cells that keep the label that one of three methods gave `is_in_cluster`."""
    clusterings = [is_in_cluster.astype("i4"), *2 * [np.zeros(len(cells), "i4")]]
    method_labels = np.stack(clusterings, axis=1)
    return (
        restore_separated_clusters(
            select_backend("cpu"),
            cells,
            clusterings,
            method_labels,
            compute_majority_labels(method_labels, 2),
        )
        == 1
    )


def test_rare_type_keeps_its_label_despite_a_few_outliers():
    cells, rows = np.random.default_rng(0).normal(size=(1000, 6)).astype("f4"), np.arange(1000)
    cells[:12] += 10
    assert (get_protected_mask(cells, rows < 16) == (rows < 12)).all()


def test_cluster_without_separation_is_outvoted():
    cells = np.random.default_rng(0).normal(size=(1000, 6)).astype("f4")
    assert not get_protected_mask(cells, cells[:, 0] > 1).any()
