"""A common interface to phenotyping results: a run directory, a fitted `Conclave` or an AnnData."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from conclave_gpu.consensus.qc.agreement_tables import make_marker_table
from conclave_gpu.consensus.storage.result_files import read_quality_tables
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.cell_types import EXCLUDED, UNKNOWN, Vocabulary
from conclave_gpu.core.errors import InputError
from conclave_gpu.plotting.colors import assign_type_colors

UMAP_COLUMNS = ["umap_1", "umap_2"]
_MAX_MEDIAN_CELLS = 200_000


class ResultView(ABC):
    """The tables of a result, with the same columns as the files of a run directory."""

    def __init__(self, cell_types: list[str], methods: list[str], qc: dict[str, Any]) -> None:
        type_names = [*cell_types, UNKNOWN, EXCLUDED]
        self.colors = dict(zip(type_names, assign_type_colors(type_names), strict=True))
        self.methods = methods
        self.qc = qc

    @abstractmethod
    def get_cells(self, columns: list[str], sample: str | None = None) -> pd.DataFrame:
        """Return `columns` for the cells of `sample`, or for all cells."""

    @abstractmethod
    def get_clusters(self) -> pd.DataFrame:
        """Return the cluster ids of the subsampled cells, with a column per method."""

    @abstractmethod
    def get_weights(self) -> np.ndarray | None:
        """Return how many cells each row of `get_clusters` represents, or None without balanced sampling."""

    @abstractmethod
    def get_embedding(self) -> pd.DataFrame:
        """Return `UMAP_COLUMNS`, `cell_type` and, for a balanced subsample, `weight` per embedded cell."""

    @abstractmethod
    def get_marker_medians(self) -> pd.DataFrame:
        """Return a table with the columns `cell_type`, `marker` and `median`."""

    def get_tiles(self, sample: str) -> pd.DataFrame:
        return _filter_by_sample(self.qc["tiles"], sample)

    @property
    def has_positions(self) -> bool:
        return "regions" in self.qc


def create_result_view(result: Any, key: str) -> ResultView:
    """Return the view for the type of `result`. `key` selects the entry of an AnnData's `uns`."""
    if isinstance(result, str | os.PathLike):
        return _RunDirectoryView(RunDirectory.open(Path(result)))
    if hasattr(result, "qc_"):
        return _EstimatorView(result)
    if "annotations" in getattr(result, "uns", {}).get(key, ()):
        return _AnnDataView(result, key)
    raise InputError(
        "result must be a run directory, a fitted Conclave, or an AnnData with tl.conclave's result in "
        f"uns[{key!r}]; got {type(result).__name__}."
    )


class _RunDirectoryView(ResultView):
    def __init__(self, run: RunDirectory) -> None:
        qc = {name: pd.DataFrame(columns) for name, columns in read_quality_tables(run).items()}
        super().__init__(list(run.manifest["summary"]["types"]), list(run.settings.methods), qc)
        self._run = run

    def get_cells(self, columns: list[str], sample: str | None = None) -> pd.DataFrame:
        return self._read_parquet("cells.parquet", sample, columns=columns)

    def get_tiles(self, sample: str) -> pd.DataFrame:
        return self._read_parquet("qc/tiles.parquet", sample)

    def get_clusters(self) -> pd.DataFrame:
        return pd.DataFrame(self._run.clustering.clusters)

    def get_weights(self) -> np.ndarray | None:
        return self._run.clustering.weights

    def get_embedding(self) -> pd.DataFrame:
        if not self._run.has_clusters:
            raise InputError(
                f"{self._run.path} was not clustered, so it has no embedding. Pass the model's run directory."
            )
        return self._read_parquet("qc/embedding.parquet")

    def get_marker_medians(self) -> pd.DataFrame:
        return self.qc["markers"]

    def _read_parquet(self, relative_path: str, sample: str | None = None, **options: Any) -> pd.DataFrame:
        filters = None if sample is None else [("sample", "==", sample)]
        return pd.read_parquet(self._run.path / relative_path, filters=filters, **options)


class _EstimatorView(ResultView):
    def __init__(self, estimator: Any) -> None:
        super().__init__(list(estimator.types_), list(estimator.annotations_), estimator.qc_)
        self._estimator = estimator

    def get_cells(self, columns: list[str], sample: str | None = None) -> pd.DataFrame:
        return _filter_by_sample(self._estimator.cells_, sample)[columns]

    def get_clusters(self) -> pd.DataFrame:
        return self._estimator.clusters_

    def get_weights(self) -> np.ndarray | None:
        return self._estimator.clustering_.weights

    def get_embedding(self) -> pd.DataFrame:
        clusters = self.get_clusters()
        cell_types = self._estimator.cells_["cell_type"].to_numpy()[clusters["row"]]
        table, weights = clusters[UMAP_COLUMNS].assign(cell_type=cell_types), self.get_weights()
        return table if weights is None else table.assign(weight=weights)

    def get_marker_medians(self) -> pd.DataFrame:
        clustering = self._estimator.clustering_
        return _compute_type_medians(
            clustering.values, self.get_embedding()["cell_type"], clustering.markers, clustering.weights
        )


class _AnnDataView(ResultView):
    def __init__(self, adata: Any, key: str) -> None:
        uns_entry = adata.uns[key]
        annotations = uns_entry["annotations"]
        cluster_names = (str(name) for method_names in annotations.values() for name in method_names)
        super().__init__(Vocabulary.from_names(cluster_names).types, list(annotations), uns_entry)
        self._adata, self._key = adata, key
        self._params, self._cell_types = uns_entry["params"], adata.obs[key]
        # The user may have renamed or recoloured the types after tl.conclave.
        for column in key, *(f"{key}_{method}" for method in self.methods):
            categories, colors = adata.obs[column].cat.categories, adata.uns.get(f"{column}_colors", ())
            self.colors |= {
                name: color
                for name, color in zip(categories, colors, strict=False)
                if column == key or name not in self.colors
            }

    def get_cells(self, columns: list[str], sample: str | None = None) -> pd.DataFrame:
        obs, table = self._adata.obs, pd.DataFrame({"cell_type": self._cell_types})
        for method in self.methods:
            table[f"{method}_type"] = obs[f"{self._key}_{method}"].to_numpy()
        if "x" in columns:
            table[["x", "y"]] = np.asarray(self._adata.obsm[self._params["spatial_key"]])[:, :2]
        sample_key = self._params["sample_key"]
        table["sample"] = obs[sample_key].to_numpy() if sample_key else sample
        return _filter_by_sample(table[self._cell_types.notna().to_numpy()], sample)[columns]

    def get_clusters(self) -> pd.DataFrame:
        cluster_ids = {
            method: self._adata.obs[f"{self._key}_{method}_cluster"].to_numpy() for method in self.methods
        }
        return pd.DataFrame(cluster_ids).dropna().astype(int)

    def get_weights(self) -> np.ndarray | None:
        weights = self._adata.obs.get(f"{self._key}_weight")
        is_written = f"{self._key}_weight" in self.qc["columns"]
        return weights.dropna().to_numpy() if is_written and weights is not None else None

    def get_embedding(self) -> pd.DataFrame:
        if "X_umap" not in self._adata.obsm:
            raise InputError("adata has no obsm['X_umap']. Compute it, for example with scanpy.tl.umap.")
        table = pd.DataFrame(np.asarray(self._adata.obsm["X_umap"])[:, :2], columns=UMAP_COLUMNS)
        return table.assign(cell_type=self._cell_types.to_numpy()).dropna()

    def get_marker_medians(self) -> pd.DataFrame:
        row_indices, markers = np.flatnonzero(self._cell_types.notna()), list(self.qc["markers"])
        row_indices = row_indices[:: ceil_div(len(row_indices), _MAX_MEDIAN_CELLS)]
        if self._params["use_rep"] not in ("", "X"):
            values = np.asarray(self._adata.obsm[self._params["use_rep"]])[row_indices]
        else:
            values = self._adata[row_indices, markers].to_df(self._params["layer"] or None).to_numpy()
        return _compute_type_medians(values, self._cell_types.iloc[row_indices], markers)


def _filter_by_sample(table: pd.DataFrame, sample: str | None) -> pd.DataFrame:
    return table if sample is None else table[table["sample"].astype(str) == sample]


def _compute_type_medians(
    values: np.ndarray, cell_types: pd.Series, markers: list[str], weights: np.ndarray | None = None
) -> pd.DataFrame:
    type_codes, type_names = pd.factorize(cell_types.to_numpy())
    return pd.DataFrame(make_marker_table(values, type_codes, list(type_names), markers, weights))
