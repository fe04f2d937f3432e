"""The implementation of `conclave_gpu.tl`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from conclave_gpu.api.anndata_access import AnnDataSelection, get_adata_entry
from conclave_gpu.api.base import move_to_host
from conclave_gpu.api.conclave import Annotations, Conclave
from conclave_gpu.api.flowsom import FlowSOM
from conclave_gpu.api.phenograph import PhenoGraph
from conclave_gpu.plotting.colors import assign_type_colors

if TYPE_CHECKING:
    from anndata import AnnData

__all__ = ["conclave", "flowsom", "phenograph"]


def conclave(
    adata: "AnnData",
    *,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    annotations: Annotations | None = None,
    markers: Sequence[str] | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    mask_obs: Any = None,
    key_added: str = "conclave",
    rng: Any = 0,
    copy: bool = False,
    **options: Any,
) -> "AnnData | None":
    """Label the cells by CONCLAVE consensus phenotyping (Nazari et al. 2025).

    Parameters
    ----------
    adata : AnnData
        The cells. The marker values may be dense, sparse or on a GPU, and are never modified.
    sample_key : str, optional
        The column of `adata.obs` with each cell's sample. By default, all cells are one sample.
    spatial_key : str
        The key of `adata.obsm` with the cells' coordinates. The default key may be absent.
    annotations : dict, optional
        For each method, the cluster names by id; see `Conclave.annotate`. By default, clusters are named
        after their high markers. Pass it in a second call with otherwise identical arguments.
    markers : list of str, optional
        The names in `adata.var_names` to use; by default, all.
    layer : str, optional
        The layer to read instead of `adata.X`.
    use_rep : str, optional
        The key of `adata.obsm` to read instead of `adata.X`. It excludes `layer` and `markers`.
    mask_obs : bool array of shape (n_obs,) or str, optional
        The cells to use, or the name of such a column of `adata.obs`. Other cells get missing values.
    key_added : str
        The key of the results in `obs` and `uns`. A column that this tool did not write, or in which you
        have entered other names, is never overwritten.
    rng : int or numpy.random.Generator
        The random seed. A `random_state` in `options` takes precedence.
    copy : bool
        Whether to return a modified copy instead of modifying `adata`.
    **options
        Parameters of `Conclave`, such as `methods` and `device`.

    Returns
    -------
    AnnData or None
        The copy if `copy`, and otherwise None. These fields are set, where `key` is `key_added`:

        - `obs[key]`, `obs[key + "_<method>"]`: the consensus cell type, and that of each method.
        - `obs[key + "_confidence"]`, `obs[key + "_neighbour_share"]`, `obs[key + "_flag"]`: its quality.
        - `obs[key + "_<method>_cluster"]`: the cluster ids of the subsampled cells.
        - `obs[key + "_weight"]`: under balanced sampling, how many cells each subsampled cell represents.
        - `uns[key]`: `params`, `markers`, `annotations`, the tables of `Conclave.qc_`, and `cofactor` if the
          values were transformed by arcsinh.
        - `uns[key + "_colors"]`, `uns[key + "_<method>_colors"]`: the colours of the cell types.
    """
    selection = AnnDataSelection(
        adata, markers=markers, layer=layer, use_rep=use_rep, mask_obs=mask_obs, key=key_added
    )
    cell_metadata = {}
    if sample_key is not None:
        samples = get_adata_entry(adata.obs, sample_key, "obs").to_numpy()
        cell_metadata["samples"] = samples[selection.row_indices]
    if spatial_key in adata.obsm or spatial_key != "spatial":
        positions = np.asarray(move_to_host(get_adata_entry(adata.obsm, spatial_key, "obsm")))
        cell_metadata["positions"] = positions[selection.row_indices, :2]
    estimator = Conclave(**_add_random_state(rng, options)).fit(selection.values, **cell_metadata)
    columns_by_suffix = {
        f"_{method}_cluster": _to_categorical(cluster_ids, index=estimator.clustering_.rows)
        for method, cluster_ids in estimator.clustering_.clusters.items()
    }
    if annotations is not None:
        selection.check_clusters_unchanged(columns_by_suffix)
        estimator.annotate(selection.values, annotations, **cell_metadata)

    cells = estimator.cells_.reset_index(drop=True)
    type_names = pd.Index([*estimator.types_, "Unknown"])
    type_columns = {"": "cell_type", **{f"_{method}": f"{method}_type" for method in estimator.annotations_}}
    for suffix, name in type_columns.items():
        columns_by_suffix[suffix] = cells[name].cat.set_categories(type_names).cat.remove_unused_categories()
    columns_by_suffix |= {f"_{name}": cells[name] for name in ("confidence", "neighbour_share", "flag")}
    if estimator.weights_ is not None:
        columns_by_suffix["_weight"] = pd.Series(estimator.weights_, index=estimator.clustering_.rows)
    uns_entries = {**estimator.qc_, "annotations": estimator.annotations_}
    if estimator.cofactor_ is not None:
        uns_entries["cofactor"] = estimator.cofactor_
    result = selection.write_results(columns_by_suffix, estimator, uns_entries, copy=copy)

    color_by_type = dict(zip(type_names, assign_type_colors(list(type_names)), strict=True))
    for suffix in type_columns:
        categories = columns_by_suffix[suffix].cat.categories
        result.uns[f"{key_added}{suffix}_colors"] = [color_by_type[name] for name in categories]
    result.uns[key_added]["params"] |= {"sample_key": sample_key or "", "spatial_key": spatial_key}
    return result if copy else None


def flowsom(
    adata: "AnnData",
    *,
    markers: Sequence[str] | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    mask_obs: Any = None,
    key_added: str = "flowsom",
    rng: Any = 0,
    copy: bool = False,
    **options: Any,
) -> "AnnData | None":
    """Cluster the cells with FlowSOM (Van Gassen et al. 2015).

    Parameters
    ----------
    adata : AnnData
        The cells. The marker values may be dense, sparse or on a GPU, and are never modified.
    markers : list of str, optional
        The names in `adata.var_names` to use; by default, all.
    layer : str, optional
        The layer to read instead of `adata.X`.
    use_rep : str, optional
        The key of `adata.obsm` to read instead of `adata.X`. It excludes `layer` and `markers`.
    mask_obs : bool array of shape (n_obs,) or str, optional
        The cells to use, or the name of such a column of `adata.obs`. Other cells get missing values.
    key_added : str
        The key of the results in `obs` and `uns`. A column that this tool did not write, or in which you
        have entered other names, is never overwritten.
    rng : int or numpy.random.Generator
        The random seed. A `random_state` in `options` takes precedence.
    copy : bool
        Whether to return a modified copy instead of modifying `adata`.
    **options
        Parameters of `FlowSOM`, such as `n_clusters` and `grid`.

    Returns
    -------
    AnnData or None
        The copy if `copy`, and otherwise None. These fields are set, where `key` is `key_added`:

        - `obs[key]`, `obs[key + "_node"]`: each cell's metacluster and node, as categories.
        - `uns[key]`: `params`, `markers`, `grid` and, per node, `codes`, `metaclusters`, `node_counts` and
          `node_medians`.
    """
    selection = AnnDataSelection(
        adata, markers=markers, layer=layer, use_rep=use_rep, mask_obs=mask_obs, key=key_added
    )
    estimator = FlowSOM(**_add_random_state(rng, options)).fit(selection.values)
    uns_entries = {
        name: move_to_host(getattr(estimator, f"{name}_"))
        for name in ("codes", "metaclusters", "node_counts", "node_medians")
    }
    uns_entries["grid"] = np.array(estimator.grid)
    columns_by_suffix = {"": _to_categorical(estimator.labels_), "_node": _to_categorical(estimator.nodes_)}
    result = selection.write_results(columns_by_suffix, estimator, uns_entries, copy=copy)
    return result if copy else None


def phenograph(
    adata: "AnnData",
    *,
    markers: Sequence[str] | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    mask_obs: Any = None,
    key_added: str = "phenograph",
    rng: Any = 0,
    copy: bool = False,
    **options: Any,
) -> "AnnData | None":
    """Cluster the cells with PhenoGraph (Levine et al. 2015).

    Parameters
    ----------
    adata : AnnData
        The cells. The marker values may be dense, sparse or on a GPU, and are never modified.
    markers : list of str, optional
        The names in `adata.var_names` to use; by default, all.
    layer : str, optional
        The layer to read instead of `adata.X`.
    use_rep : str, optional
        The key of `adata.obsm` to read instead of `adata.X`. It excludes `layer` and `markers`.
    mask_obs : bool array of shape (n_obs,) or str, optional
        The cells to use, or the name of such a column of `adata.obs`. Other cells get missing values.
    key_added : str
        The key of the results in `obs` and `uns`. A column that this tool did not write, or in which you
        have entered other names, is never overwritten.
    rng : int or numpy.random.Generator
        The random seed. A `random_state` in `options` takes precedence.
    copy : bool
        Whether to return a modified copy instead of modifying `adata`.
    **options
        Parameters of `PhenoGraph`, such as `n_neighbors`.

    Returns
    -------
    AnnData or None
        The copy if `copy`, and otherwise None. These fields are set, where `key` is `key_added`:

        - `obs[key]`: each cell's community, as a category; "-1" for sizes up to `min_cluster_size`.
        - `uns[key]`: `params`, `markers` and `modularity`.
    """
    selection = AnnDataSelection(
        adata, markers=markers, layer=layer, use_rep=use_rep, mask_obs=mask_obs, key=key_added
    )
    estimator = PhenoGraph(**_add_random_state(rng, options)).fit(selection.values)
    columns_by_suffix = {"": _to_categorical(estimator.labels_)}
    uns_entries = {"modularity": estimator.modularity_}
    result = selection.write_results(columns_by_suffix, estimator, uns_entries, copy=copy)
    return result if copy else None


def _add_random_state(rng: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with a `random_state` derived from `rng`, unless they already have one."""
    seed = rng if isinstance(rng, int | np.integer) else np.random.default_rng(rng).integers(2**31)
    return {"random_state": int(seed), **options}


def _to_categorical(labels: Any, index: Any = None) -> pd.Series:
    """Return integer `labels` with the categories "0", "1", ... in numerical order, as scanpy does."""
    return pd.Series(pd.Categorical(move_to_host(labels)).rename_categories(str), index=index)
