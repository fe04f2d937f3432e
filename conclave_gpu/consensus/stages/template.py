"""The labelled cells against which every other cell is compared."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.algorithms.stratified_sampling import sample_from_groups
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.vote import UNDECIDED, count_agreeing_methods
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import derive_rng_key

DISTANCE_WEIGHT = 0.1
"""Confidence is divided by 1 + this weight * a cell's relative squared distance to its type's center."""
_MAX_REPEATS = 3
_MAX_QUERY_CELLS = 4000


@dataclass(frozen=True)
class Template:
    """The labelled reference cells, as host arrays."""

    values: np.ndarray
    """float32 (cells, markers), standardized."""
    labels: np.ndarray
    """int32 (cells, 1 + methods): the consensus, then each method's `predict_method_labels`."""
    max_squared_distance: float
    """Cells whose squared distance to every template cell is greater than this are Unknown."""
    incomplete_max_squared_distance: float
    """The same limit for cells with a missing marker, which are compared by their standardized values."""
    method_labels: np.ndarray | None = None
    """int32 (cells, methods): each method's label for the cell's cluster, if the confidence uses it."""
    type_order: np.ndarray | None = None
    """int32 (types,): the vocabulary's indices in canonical order, in which the first wins a tie. None means
    the vocabulary's order."""

    @property
    def vote_columns(self) -> np.ndarray:
        """All label columns that a neighbour search counts."""
        return (
            self.labels if self.method_labels is None else np.column_stack([self.labels, self.method_labels])
        )

    def get_type_order(self, type_count: int) -> np.ndarray:
        return np.arange(type_count, dtype=np.int32) if self.type_order is None else self.type_order

    def recode(self, codes: np.ndarray) -> Self:
        """Return a copy in which every label t is replaced by `codes[t]`."""
        recoded_labels = None if self.method_labels is None else codes[self.method_labels]
        return replace(self, labels=codes[self.labels], method_labels=recoded_labels)


def sample_per_class(labels: np.ndarray, settings: Settings, stage: str) -> np.ndarray:
    """Return the rows of up to `settings.template_size` cells per label, excluding UNDECIDED cells."""
    groups = group_indices_by_label(labels + 1, labels.max() + 2)[1:]
    if not groups:
        raise InputError(
            "The methods agree on no cell. Give the same cell type the same name in every annotation file."
        )
    rows = sample_from_groups(
        groups, np.full(len(groups), settings.template_size), derive_rng_key(settings.seed, stage)
    )
    if not settings.safeguards:
        return rows
    # A type with fewer cells than half the neighbours could never win a vote, so its rows are repeated.
    type_sizes = np.bincount(labels[rows])[labels[rows]]
    return np.repeat(rows, np.minimum(ceil_div(settings.n_neighbours, type_sizes), _MAX_REPEATS))


def relabel_cells(
    backend: Backend, cells: Array, method_labels: np.ndarray, majority_labels: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return a label for each of `cells`, from its neighbours among the cells on which the methods agree."""
    reference_labels = majority_labels
    if settings.safeguards:
        is_unanimous = count_agreeing_methods(method_labels)[:, 0] == method_labels.shape[1]
        is_unanimous &= majority_labels == method_labels[:, 0]
        unanimous_counts = np.bincount(majority_labels[is_unanimous], minlength=majority_labels.max() + 1)
        # The appended entry is that of UNDECIDED (-1).
        has_enough_unanimous = np.append(unanimous_counts >= 4 * settings.n_neighbours, True)
        reference_labels = np.where(
            is_unanimous | ~has_enough_unanimous[majority_labels], majority_labels, UNDECIDED
        )
    reference_rows = sample_per_class(reference_labels, settings, "relabel")
    query_rows = (
        np.flatnonzero(reference_labels == UNDECIDED) if settings.safeguards else np.arange(len(cells))
    )
    labels, k = reference_labels.copy(), min(settings.n_neighbours, len(reference_rows))
    if len(query_rows):
        queries, references = (cells[backend.asarray(rows)] for rows in (query_rows, reference_rows))
        vote = backend.count_neighbor_votes(
            queries, references, backend.asarray(reference_labels[reference_rows, None]), k
        )
        labels[query_rows] = backend.to_host(vote.majority_labels)[:, 0]
    return labels


def predict_method_labels(
    backend: Backend, cells: Array, labels: np.ndarray, query_rows: np.ndarray, settings: Settings
) -> np.ndarray:
    """Predict the labels of `cells[query_rows]` with a template built from one method's `labels`.

    With the result, one search of the consensus template replaces a search of each method's template.
    """
    reference_rows = sample_per_class(labels, settings, "method")
    queries, references = (cells[backend.asarray(rows)] for rows in (query_rows, reference_rows))
    k = min(settings.n_neighbours, len(reference_rows))
    vote = backend.count_neighbor_votes(
        queries, references, backend.asarray(labels[reference_rows, None], np.int32), k
    )
    return backend.to_host(vote.majority_labels)[:, 0]


def estimate_max_squared_distance(backend: Backend, cells: Array, template_rows: np.ndarray) -> float:
    """Return a squared distance to `cells[template_rows]` that is well above that of nearly all `cells`."""
    queries = cells[:: ceil_div(len(cells), _MAX_QUERY_CELLS)]
    references = cells[backend.asarray(np.unique(template_rows))]
    # Use the second nearest neighbour, since a query may itself be in the template.
    k = min(2, len(references))
    squared_distances = backend.to_host(backend.find_neighbors(backend.asarray(queries), references, k)[1])
    total_variance = float(backend.to_host(queries).var(axis=0, dtype=np.float64).sum())
    # The lower bound applies to data with duplicate cells.
    return max(1.5 * float(np.quantile(squared_distances[:, -1], 0.995)), 0.05 * total_variance)


def compute_type_statistics(
    features: np.ndarray, labels: np.ndarray, type_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each type's center (the median) and dispersion (the median squared distance to the center)."""
    centers, dispersions = np.zeros((type_count, features.shape[1]), np.float32), np.ones(type_count)
    for label, rows in enumerate(group_indices_by_label(labels, type_count)):
        if len(rows):
            centers[label] = np.median(features[rows], axis=0)
            squared_distances = ((features[rows] - centers[label]) ** 2).sum(axis=1, dtype=np.float64)
            dispersions[label] = np.median(squared_distances)
    return centers, np.maximum(dispersions, 0.01 * features.var(axis=0, dtype=np.float64).sum() + 1e-30)
