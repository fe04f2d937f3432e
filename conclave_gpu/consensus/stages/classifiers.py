"""Classifiers that transfer a template's labels to other cells. Register a new one in CLASSIFIERS.

The network is stored as arrays. Every other classifier is retrained from the template and the seed wherever
it is used, so a model needs no pickle.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any

import numpy as np

from conclave_gpu.algorithms.graph.umap import fit_umap, transform_umap
from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.external_methods import wrap_library_call
from conclave_gpu.consensus.stages.network import NETWORK, train_network
from conclave_gpu.consensus.stages.reduce import EpochCount, NeighborCount
from conclave_gpu.core.methods import Method, get_method
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key
from conclave_gpu.core.settings import Bounds

Predictor = Callable[[Array], np.ndarray]
"""Maps cells on the device to their labels on the host."""
_UMAP_BLOCK_ROWS = 1 << 16
_PREDICT_BLOCK_ROWS = 1 << 14
_SVM_BLOCK_ROWS = 256
"""Small, so that the kernel matrix of a block stays in the CPU cache."""


class IdentityEmbedding:
    """The coordinates in which neighbours are searched: the features, unless a subclass transforms them."""

    def __init__(self, backend: Backend, template: Array, seed: int) -> None:
        self.template_coordinates = template

    def transform(self, cells: Array) -> Array:
        return cells


class UmapEmbedding(IdentityEmbedding):
    """A UMAP of the template, into which other cells are projected."""

    def __init__(
        self,
        backend: Backend,
        template: Array,
        seed: int,
        *,
        n_components: Annotated[int, Bounds(2, 32)] = 3,
        n_neighbors: NeighborCount = 15,
        n_epochs: EpochCount = 200,
    ) -> None:
        self._backend, self._training_cells, self._seed = backend, template, seed
        if len(template) <= n_components + 1:
            self.template_coordinates = template
        else:
            options = {"n_components": n_components, "n_neighbors": n_neighbors, "n_epochs": n_epochs}
            self.template_coordinates = fit_umap(backend, template, seed, **options)

    def transform(self, cells: Array) -> Array:
        if self.template_coordinates is self._training_cells:
            return cells
        blocks = (cells[start : start + _UMAP_BLOCK_ROWS] for start in range(0, len(cells), _UMAP_BLOCK_ROWS))
        coordinates = [
            transform_umap(self._backend, block, self._training_cells, self.template_coordinates, self._seed)
            for block in blocks
        ]
        return self._backend.xp.concatenate(coordinates)


def _train_forest(
    backend: Backend,
    cells: Array,
    labels: np.ndarray,
    seed: int,
    *,
    n_estimators: Annotated[int, Bounds(1, 5000)] = 100,
    max_depth: Annotated[int, Bounds(1, 1000)] = 64,
) -> Predictor:
    random_state = derive_library_seed(derive_rng_key(seed, "forest"))
    if offload := select_offloads(backend, len(cells)).train_forest:
        return _train_offloaded(backend, offload, cells, labels, n_estimators, max_depth, random_state)
    from sklearn.ensemble import RandomForestClassifier

    model = RandomForestClassifier(n_estimators, max_depth=max_depth, random_state=random_state)
    _fit_sklearn_model(backend, "forest", model.set_params(n_jobs=backend.threads.count), cells, labels)
    # Each tree has its own seed, but the trees' votes must be summed in a fixed order.
    return _make_block_predictor(backend, "forest", model.set_params(n_jobs=1).predict, _PREDICT_BLOCK_ROWS)


def _train_svm(
    backend: Backend,
    cells: Array,
    labels: np.ndarray,
    seed: int,
    *,
    C: Annotated[float, Bounds(1e-6, 1_000_000)] = 1.0,
    gamma: Annotated[float | None, Bounds(1e-12, 1_000_000)] = None,
) -> Predictor:
    gamma = gamma or 1 / (cells.shape[1] * float(backend.to_host(cells).var(dtype=np.float64)) or 1)
    if offload := select_offloads(backend, len(cells)).train_svm:
        return _train_offloaded(backend, offload, cells, labels, C, gamma)
    from sklearn.svm import SVC

    model = _fit_sklearn_model(backend, "svm", SVC(C=C, gamma=gamma), cells, labels)
    return _make_block_predictor(backend, "svm", _make_svm_predictor(model), _SVM_BLOCK_ROWS)


def _make_svm_predictor(model: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Return an equivalent of `model.predict` for an RBF `SVC`, about 8 times faster.

    libsvm evaluates the kernel one pair of cells at a time, whereas `rbf_kernel` uses a matrix product. The
    one-vs-one decision values follow the layout of `dual_coef_` in scikit-learn's user guide (SVM,
    "Multi-class classification").
    """
    from sklearn.metrics.pairwise import rbf_kernel

    # Centering limits the cancellation in the squared distances that `rbf_kernel` computes.
    center, class_count = model.support_vectors_.mean(axis=0), len(model.classes_)
    support_vectors = model.support_vectors_ - center
    class_slices = [slice(*bounds) for bounds in pairwise(np.append(0, np.cumsum(model.n_support_)))]
    sign = -1 if class_count == 2 else 1  # scikit-learn negates the coefficients of a binary model
    i, j = np.triu_indices(class_count, 1)

    def predict(cells: np.ndarray) -> np.ndarray:
        kernel = rbf_kernel(support_vectors, cells - center, gamma=model.gamma)
        class_sums = np.stack([model.dual_coef_[:, rows] @ kernel[rows] for rows in class_slices])
        decision_values = sign * (class_sums[i, j - 1] + class_sums[j, i] + model.intercept_[:, None])
        winners = np.where(decision_values > 0, i[:, None], j[:, None])
        flat_indices = winners + class_count * np.arange(len(cells))
        votes = np.bincount(flat_indices.ravel(), minlength=class_count * len(cells))
        return model.classes_[votes.reshape(-1, class_count).argmax(axis=1)]

    return predict


def _train_lda(
    backend: Backend,
    cells: Array,
    labels: np.ndarray,
    seed: int,
    *,
    shrinkage: Annotated[float | None, Bounds(0, 1)] = None,
) -> Predictor:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    model = LinearDiscriminantAnalysis("svd" if shrinkage is None else "lsqr", shrinkage)
    _fit_sklearn_model(backend, "lda", model, cells, labels)
    return _make_block_predictor(backend, "lda", model.predict, _PREDICT_BLOCK_ROWS)


def _train_offloaded(
    backend: Backend, offload: Callable[..., Any], cells: Array, labels: np.ndarray, *options: Any
) -> Predictor:
    classes, class_indices = np.unique(labels, return_inverse=True)
    predict = offload(cells, backend.asarray(class_indices, np.int32), *options)
    return lambda new_cells: classes[backend.to_host(predict(new_cells))]


def _fit_sklearn_model(backend: Backend, name: str, model: Any, cells: Array, labels: np.ndarray) -> Any:
    values = backend.to_host(cells).astype(np.float64)
    with wrap_library_call(name):
        return model.fit(values, labels)


def _make_block_predictor(
    backend: Backend, name: str, predict_block: Callable[[np.ndarray], np.ndarray], block_rows: int
) -> Predictor:
    """Return a predictor that calls `predict_block` on blocks of `block_rows` cells, in parallel."""

    def predict(cells: Array) -> np.ndarray:
        values = backend.to_host(cells)
        blocks = [values[start : start + block_rows] for start in range(0, len(values), block_rows)]
        backend.implementations[name] = "sklearn"
        with wrap_library_call(name):
            return np.concatenate(backend.threads.map(predict_block, blocks))

    return predict


VOTING_EMBEDDINGS: dict[str, Method] = {
    "neighbours": Method(IdentityEmbedding),
    "umap_vote": Method(UmapEmbedding, max_cells=2_000_000),
}
"""Classifiers that vote among the nearest template cells. They are also the choices for `relabel`."""
CLASSIFIERS: dict[str, Method] = {
    NETWORK: Method(train_network),
    **VOTING_EMBEDDINGS,
    "forest": Method(_train_forest),
    "svm": Method(_train_svm, max_cells=50_000),
    "lda": Method(_train_lda),
}


def fit_voting_embedding(
    backend: Backend, name: str, template: Array, settings: Settings
) -> IdentityEmbedding:
    """Return the embedding of the classifier `name`; the identity if it is not a neighbour vote."""
    if name not in VOTING_EMBEDDINGS:
        return IdentityEmbedding(backend, template, settings.seed)
    return VOTING_EMBEDDINGS[name].run(
        backend, template, settings.seed, **settings.get_method_parameters(name)
    )


def train_predictor(
    backend: Backend, template: Array, labels: np.ndarray, settings: Settings
) -> Predictor | None:
    """Return a predictor of every column of `labels`; None for a neighbour vote and the stored network."""
    name = settings.classify
    method = get_method("classify", name, CLASSIFIERS)
    if name in VOTING_EMBEDDINGS or name == NETWORK:
        return None

    def train_column(column: np.ndarray) -> Predictor:
        if column.min() == column.max():
            return lambda cells: np.full(len(cells), column[0])
        return method.run(backend, template, column, settings.seed, **settings.get_method_parameters(name))

    unique_columns, column_indices = np.unique(labels, axis=1, return_inverse=True)
    predictors = [train_column(np.ascontiguousarray(column)) for column in unique_columns.T]
    return lambda cells: np.stack([predict(cells) for predict in predictors], axis=1)[
        :, column_indices.ravel()
    ]
