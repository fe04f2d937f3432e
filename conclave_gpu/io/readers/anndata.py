"""AnnData, as h5ad or Zarr: the matrix is streamed, and `obs` is read a column at a time."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.extras import require_extra
from conclave_gpu.io.arrays import combine_chunks, from_numpy
from conclave_gpu.io.readers.table import Columns, Table

_MAX_BATCH_VALUES = 1 << 23


def require_anndata() -> Any:
    """Import and return the optional anndata package."""
    require_extra("anndata", "An AnnData file", "anndata")
    import anndata

    return anndata


class AnnDataTable(Table):
    """An AnnData store. Columns are the variables, `obs_names`, `obs` and `obsm["spatial"]` (x, y)."""

    file_format = "AnnData"

    def __init__(self, path: Path, layer: str) -> None:
        self.path = path
        with self._open_store() as root:
            self._row_count = _count_rows(root["obs"][root["obs"].attrs["_index"]])
            matrix_keys = {"X": "X", "raw": "raw/X"} | {
                name: f"layers/{name}" for name in root.get("layers", ())
            }
            matrix_keys = {name: key for name, key in matrix_keys.items() if _has_element(root, key)}
            if layer not in matrix_keys:
                raise InputError(
                    f"{path} has no layer {layer!r}. --layer must be one of: {', '.join(matrix_keys)}."
                )
            self._matrix_key = matrix_keys[layer]
            var = root["raw/var" if self._matrix_key == "raw/X" else "var"]
            variables = [str(name) for name in _read_element(var[var.attrs["_index"]])]
            self._obs_names = [root["obs"].attrs["_index"], *map(str, root["obs"].attrs["column-order"])]
            self._spatial_key = next(
                (f"obsm/{key}" for key in ("spatial", "X_spatial") if _has_element(root, f"obsm/{key}")), None
            )
        spatial_columns = ["spatial_x", "spatial_y"] if self._spatial_key else []
        super().__init__(path, [*variables, "obs_names", *self._obs_names[1:], *spatial_columns])
        self.measurement_columns = range(len(variables))
        self.notes = [] if layer == "X" else [f"layer {layer!r}"]

    def estimate_row_count(self) -> int:
        return self._row_count

    @contextmanager
    def _open_store(self) -> Iterator[Any]:
        require_anndata()
        try:
            with ExitStack() as stack:
                if self.path.is_dir():
                    require_extra("anndata", "A Zarr store", "zarr")
                    import zarr

                    yield zarr.open_group(self.path, mode="r")
                else:
                    import h5py

                    yield stack.enter_context(h5py.File(self.path, "r"))
        except (OSError, KeyError, RuntimeError) as error:
            raise InputError(f"{self.path} is truncated, or not AnnData 0.7 or later. ({error})") from None

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        n_variables = len(self.measurement_columns or ())
        variables = [index for index in columns if index < n_variables]
        with self._open_store() as root:
            annotations = {
                index: self._read_annotation(root, index - n_variables)
                for index in columns
                if index >= n_variables
            }
            matrix = root[self._matrix_key]
            if not hasattr(matrix, "shape"):
                matrix = require_anndata().io.sparse_dataset(matrix)
                if matrix.format == "csc" and variables:  # stored by column, so rows cannot be streamed
                    matrix, variables = matrix[:, variables].tocsr(), list(range(len(variables)))
            block_rows = max(1, min(batch_rows, _MAX_BATCH_VALUES // max(1, matrix.shape[1])))
            for start in range(0, matrix.shape[0], block_rows):
                # Copy, because pickling a slice for a worker would include the entire column.
                batch = {
                    index: pa.concat_arrays([combine_chunks(column.slice(start, block_rows))])
                    for index, column in annotations.items()
                }
                if variables:
                    block = matrix[start : min(start + block_rows, matrix.shape[0])][:, variables]
                    block = block.toarray() if hasattr(block, "toarray") else block
                    variable_values = np.ascontiguousarray(block.T, np.result_type(block.dtype, np.float32))
                    batch |= zip(
                        (index for index in columns if index < n_variables),
                        map(from_numpy, variable_values),
                        strict=True,
                    )
                yield batch

    def _read_annotation(self, root: Any, annotation_index: int) -> pa.Array:
        if annotation_index >= len(self._obs_names):
            return pa.array(
                np.asarray(_read_element(root[self._spatial_key]))[:, annotation_index - len(self._obs_names)]
            )
        stored = root["obs"][self._obs_names[annotation_index]]
        values = _read_element(stored)
        if "categories" in stored.attrs:  # before anndata 0.8, categories are stored apart from the codes
            categories = pa.array(_read_element(root["obs/__categories"][self._obs_names[annotation_index]]))
            return categories.take(pa.array(values, mask=values < 0))
        column = pa.array(values, from_pandas=True)
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _count_rows(column: Any) -> int:
    """Return the length of a stored column: an array, or a group with its values or codes."""
    if not hasattr(column, "shape"):
        column = column["values" if "values" in column else "codes"]
    return int(column.shape[0])


def _has_element(root: Any, key: str) -> bool:
    return key in root and root[key].attrs.get("encoding-type") != "null"


def _read_element(element: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about old versions of the format
        return require_anndata().io.read_elem(element)
