"""Methods from other libraries, mainly scikit-learn-style clusterers given as import paths or objects."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np

from conclave_gpu.backends.protocol import MAX_CODES, Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.methods import require_known_parameters
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key

MAX_CELLS_BY_CLASS = {
    "AffinityPropagation": 10_000,
    "AgglomerativeClustering": 30_000,
    "Birch": 30_000,  # its last step agglomerates its leaves, which are single cells in high dimensions
    "DBSCAN": 50_000,
    "HDBSCAN": 100_000,
    "MeanShift": 20_000,
    "OPTICS": 50_000,
    "SpectralClustering": 10_000,
}
"""Limits for classes, and their subclasses, whose time or memory is quadratic in the cell count."""


@contextmanager
def wrap_library_call(name: str) -> Iterator[None]:
    """Limit a third-party call to one thread, and convert its exceptions to `InputError` naming `name`.

    With more threads, the order of floating-point sums would vary.
    """
    from threadpoolctl import threadpool_limits

    with _reraise_as_input_error(name), threadpool_limits(1):
        yield


@contextmanager
def _reraise_as_input_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{name} failed with {type(error).__name__}: {str(error).rstrip('.')}. "
            "Change its parameters, or choose another method."
        ) from error


@dataclass(frozen=True)
class LibraryClusterer:
    """A third-party clusterer with the interface of `Method`. Its class is imported on first use."""

    name: str
    source: Any
    """An import path, a class, or an object, which is copied and never modified."""

    @cached_property
    def estimator_class(self) -> type:
        target = self.source
        if isinstance(target, str):
            try:
                target = resolve_name(target)
            except (ImportError, AttributeError, ValueError) as error:
                raise InputError(
                    f"The method {self.source!r} cannot be imported ({error}). Specify a class as "
                    "package.module.Class, and install its package."
                ) from error
        estimator_class = target if isinstance(target, type) or isinstance(self.source, str) else type(target)
        if not (
            isinstance(estimator_class, type)
            and (hasattr(estimator_class, "fit_predict") or hasattr(estimator_class, "fit"))
        ):
            raise InputError(
                f"The method {self.source!r} is not a class with fit_predict, or fit and labels_."
            )
        return estimator_class

    @property
    def max_cells(self) -> int | None:
        class_names = (base.__name__ for base in self.estimator_class.__mro__)
        return next((MAX_CELLS_BY_CLASS[name] for name in class_names if name in MAX_CELLS_BY_CLASS), None)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The unset parameters. An object's parameter is set if it differs from its default."""
        if isinstance(self.source, str | type):
            return self._declared_parameters
        return {
            key: parameter
            for key, parameter in self._declared_parameters.items()
            if repr(getattr(self.source, key, parameter)) == repr(parameter.default)
        }

    @cached_property
    def _declared_parameters(self) -> Mapping[str, inspect.Parameter]:
        with _reraise_as_input_error(self.name):
            return inspect.signature(self.estimator_class).parameters

    def validate_parameters(self, name: str, overrides: Mapping[str, Any]) -> None:
        """Raise `InputError` if the estimator rejects a name or a value in `overrides`."""
        if not any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in self._declared_parameters.values()
        ):
            require_known_parameters(name, overrides, self._declared_parameters)
        placeholders = {"n_clusters": 2} if "n_clusters" in self.parameters else {}
        with _reraise_as_input_error(name):
            # scikit-learn would otherwise check values only in `fit`, after the other methods have run.
            model = self._make_estimator({**placeholders, **overrides})
            if hasattr(model, "_parameter_constraints"):
                model._validate_params()

    def run(self, backend: Backend, cells: Array, seed: int, **overrides: Any) -> np.ndarray:
        """Return the cluster of each of `cells`, negative for noise."""
        if "random_state" in self.parameters:
            overrides = {
                "random_state": derive_library_seed(derive_rng_key(seed, self.estimator_class.__name__)),
                **overrides,
            }
        values = backend.to_host(cells).copy()
        with wrap_library_call(self.name):
            model = self._make_estimator(overrides)
            if hasattr(model, "fit_predict"):
                labels = np.asarray(model.fit_predict(values))
            else:
                model.fit(values)
                labels = np.asarray(model.labels_)
        backend.implementations[self.name] = self.estimator_class.__module__.partition(".")[0]
        if labels.shape != (len(cells),) or labels.dtype.kind not in "iu":
            raise InputError(
                f"{self.name} must return an integer label for each of {len(cells):,} cells; got "
                f"{labels.dtype} of shape {labels.shape}."
            )
        if (cluster_count := len(np.unique(labels))) > MAX_CODES:
            raise InputError(
                f"{self.name} found {cluster_count:,} clusters, but only up to {MAX_CODES:,} are supported. "
                "Change its parameters."
            )
        return labels.astype(np.int64)

    def _make_estimator(self, overrides: Mapping[str, Any]) -> Any:
        if isinstance(self.source, str | type):
            return self.estimator_class(**overrides)
        model = deepcopy(self.source)
        for key, value in overrides.items():
            setattr(model, key, value)
        return model
