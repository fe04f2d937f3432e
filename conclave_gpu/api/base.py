"""The base class of the estimators: backend selection, and validation of host and device input."""

import math
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from conclave_gpu.backends import is_on_device, select_backend
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError


class DeviceEstimator(BaseEstimator):
    """An estimator that accepts NumPy, pandas, CuPy or cuDF input. Device input produces device output."""

    device: str
    n_features_in_: int
    n_jobs: int | None
    random_state: Any

    def _resolve_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _select_backend(self, device: str) -> Backend:
        return select_backend(device, None if self.n_jobs == -1 else self.n_jobs)

    def _get_marker_names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", make_default_marker_names(self.n_features_in_)))

    def _validate_cells(self, X: Any, *, reset: bool, allow_missing: bool = False) -> tuple[Backend, Array]:
        """Return the backend, and `X` as a float32 array on it.

        With `reset`, record the columns of `X`, as `fit` does; otherwise match them by name.
        """
        if hasattr(X, "obsm"):
            raise InputError("X cannot be an AnnData. Pass adata.to_df(), or use conclave_gpu.tl.")
        if not reset:
            check_is_fitted(self)
            marker_names = list(getattr(self, "feature_names_in_", ()))
            if marker_names and set(marker_names) <= set(getattr(X, "columns", ())):
                X = X[marker_names]
        if not is_on_device(X):
            finite_mode = "allow-nan" if allow_missing else True
            X = validate_data(
                self, X, reset=reset, dtype=np.float32, order="C", ensure_all_finite=finite_mode
            )
            backend = self._select_backend(self.device)
            return backend, backend.asarray(X)
        if self.device == "cpu":
            raise InputError('X is on a GPU, but device="cpu". Copy X to the host, or use device="auto".')
        if X.ndim != 2 or not X.size:
            raise InputError(f"X must be a non-empty 2-D array of cells by markers; got shape {X.shape}.")
        validate_data(self, X, reset=reset, skip_check_array=True)
        backend = self._select_backend("cuda")
        cells = backend.asarray(X, np.float32)
        # Fast path: a finite sum rules out both NaN and inf.
        if not math.isfinite(float(cells.sum())):
            is_invalid = backend.xp.isinf(cells) if allow_missing else ~backend.xp.isfinite(cells)
            if is_invalid.any():
                raise InputError("X contains NaN or inf. Remove or replace those values.")
        return backend, cells


def make_default_marker_names(marker_count: int) -> list[str]:
    """Return scikit-learn's names for unnamed columns: x0, x1, ..."""
    return [f"x{index}" for index in range(marker_count)]


def move_to_host(values: Any) -> Any:
    """Convert a cuDF object to pandas and a CuPy array to NumPy. Return other `values` unchanged."""
    if hasattr(values, "to_pandas"):
        return values.to_pandas()
    return select_backend("cuda").to_host(values) if is_on_device(values) else values


def move_to_input_device(backend: Backend, X: Any, result: Array) -> Array:
    """Return `result` on the device if `X` is a device array, and otherwise on the host."""
    if is_on_device(X):
        return backend.asarray(result)
    return result if isinstance(result, np.ndarray) else backend.to_host(result)
