"""Read cells from an AnnData, and write results to it without overwriting the user's data."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from conclave_gpu.backends import is_on_device
from conclave_gpu.core.errors import InputError, format_suggestions

if TYPE_CHECKING:
    from anndata import AnnData


class AnnDataSelection:
    """The selected cells and markers of `adata`, and the writer of their results under `key`."""

    def __init__(
        self,
        adata: "AnnData",
        *,
        markers: Any,
        layer: str | None,
        use_rep: str | None,
        mask_obs: Any,
        key: str,
    ) -> None:
        self._adata: Any = adata
        self._key = key
        self._source_params = {"layer": layer or "", "use_rep": use_rep or ""}
        self._check_writable([""])
        if use_rep is not None and (layer is not None or markers is not None):
            raise InputError(f"use_rep={use_rep!r} cannot be combined with layer or markers.")
        if use_rep not in (None, "X"):
            values: Any = get_adata_entry(adata.obsm, use_rep, "obsm")
            self.markers = [str(name) for name in getattr(values, "columns", range(values.shape[1]))]
            values = getattr(values, "values", values)
        else:
            values = adata.X if layer is None else get_adata_entry(adata.layers, layer, "layers")
            if values is None:
                raise InputError("adata.X is None. Pass layer or use_rep.")
            values = values[:] if adata.isbacked else values
            markers = [markers] if isinstance(markers, str) else markers
            self.markers = list(adata.var_names if markers is None else markers)
            if markers is not None:
                index_by_name = {name: index for index, name in enumerate(adata.var_names)}
                values = values[:, [get_adata_entry(index_by_name, name, "var_names") for name in markers]]
        self.row_indices = np.arange(adata.n_obs)
        if mask_obs is not None:
            if isinstance(mask_obs, str):
                mask_obs = get_adata_entry(adata.obs, mask_obs, "obs")
            mask = np.asarray(mask_obs)
            if mask.dtype != bool or mask.shape != (adata.n_obs,):
                raise InputError(
                    f"mask_obs must be a boolean array of shape ({adata.n_obs},); "
                    f"got dtype {mask.dtype} and shape {mask.shape}."
                )
            self.row_indices = np.flatnonzero(mask)
            values = values[self.row_indices]
        values = values.toarray() if hasattr(values, "toarray") else values
        if not is_on_device(values):
            values = pd.DataFrame(np.asarray(values), columns=self.markers, copy=False)
        self.values = values

    def check_clusters_unchanged(self, columns_by_suffix: dict[str, pd.Series]) -> None:
        """Raise `InputError` if `obs` has other clusters, since annotations refer to the ids in `obs`."""
        for suffix, column in columns_by_suffix.items():
            existing_column = self._adata.obs.get(self._key + suffix)
            if existing_column is not None and not np.array_equal(
                existing_column.astype(str), pd.Series(self._align_to_obs(column)).astype(str)
            ):
                raise InputError(
                    f"annotations refers to the clusters in obs[{self._key + suffix!r}], but these cells "
                    "and options produce different clusters. Use the options and rng of the first call."
                )

    def write_results(
        self, columns_by_suffix: dict[str, pd.Series], estimator: Any, uns_entries: dict[str, Any], copy: bool
    ) -> "AnnData":
        """Replace any previous result in `obs` and `uns`, of a copy if `copy`, and return that AnnData."""
        self._check_writable(list(columns_by_suffix))
        adata = self._adata.copy() if copy else self._adata
        for name in self._get_previous_columns():
            adata.uns.pop(f"{name}_colors", None)
            if name in adata.obs:
                del adata.obs[name]
        for suffix, column in columns_by_suffix.items():
            adata.obs[self._key + suffix] = self._align_to_obs(column)
        params = {
            name: _to_h5ad_value(value)
            for name, value in estimator.get_params(deep=False).items()
            if value is not None
        }
        column_names = [self._key + suffix for suffix in columns_by_suffix]
        categories = {category for name in column_names for category in _get_categories(adata.obs[name])}
        adata.uns[self._key] = {
            "params": params | self._source_params,
            "markers": self.markers,
            "columns": column_names,
            "categories": sorted(categories),
            **uns_entries,
        }
        return adata

    def _align_to_obs(self, column: pd.Series) -> Any:
        """Expand `column`, which is indexed by selected cell, to all cells, with missing values elsewhere."""
        return column.set_axis(self.row_indices[column.index]).reindex(range(self._adata.n_obs)).values

    def _get_previous_columns(self) -> list[str]:
        previous_result = self._adata.uns.get(self._key)
        return list(previous_result.get("columns", ())) if isinstance(previous_result, dict) else []

    def _check_writable(self, suffixes: list[str]) -> None:
        """Raise `InputError` if writing the columns with `suffixes` would overwrite the user's data."""
        obs, uns = self._adata.obs, self._adata.uns
        previous_columns = self._get_previous_columns()
        for name in obs.columns.intersection(previous_columns):
            if _get_categories(obs[name]).difference(uns[self._key]["categories"]):
                raise InputError(
                    f"obs[{name!r}] has been edited, so it is not overwritten. Choose another key_added."
                )
        conflicts = [
            f"obs[{name!r}]"
            for suffix in suffixes
            if (name := self._key + suffix) in obs and name not in previous_columns
        ]
        if self._key in uns and not previous_columns:
            conflicts.append(f"uns[{self._key!r}]")
        if conflicts:
            raise InputError(
                f"{conflicts[0]} exists and was not written by conclave_gpu. Choose another key_added."
            )


def get_adata_entry(entries: Any, name: Any, attribute_name: str) -> Any:
    """Return `entries[name]`, or raise `InputError` naming `adata.<attribute_name>`."""
    if name not in entries:
        hint = format_suggestions(str(name), map(str, entries))
        raise InputError(f"adata.{attribute_name} has no entry {name!r}.{hint}")
    return entries[name]


def _get_categories(column: pd.Series) -> set[str]:
    return set() if column.dtype.kind == "f" else set(map(str, column.dropna().unique()))


def _to_h5ad_value(value: Any) -> Any:
    """Return `value` if an h5ad file can store it, and otherwise its JSON encoding."""
    return value if isinstance(value, str | int | float | np.ndarray) else json.dumps(value, default=repr)
