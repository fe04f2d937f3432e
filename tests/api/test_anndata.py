import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from conclave_gpu import Conclave, FlowSOM, InputError, PhenoGraph, tl
from tests.consensus.cohorts import PANEL

parametrize_tools = pytest.mark.parametrize("tool", [tl.conclave, tl.flowsom, tl.phenograph])


@pytest.fixture
def adata(table):
    obs = table[["sample", "truth"]].set_axis([f"cell{row}" for row in table.index])
    spatial = {"spatial": table[["x", "y"]].to_numpy()}
    return anndata.AnnData(table[PANEL].to_numpy(), obs, pd.DataFrame(index=PANEL), obsm=spatial)


def test_tools_match_estimators(adata, table):
    for tool, estimator in (tl.flowsom, FlowSOM), (tl.phenograph, PhenoGraph):
        tool(adata, rng=4)
        assert (
            adata.obs[tool.__name__].astype(int).tolist()
            == estimator(random_state=4).fit_predict(adata.X).tolist()
        )
    tl.conclave(adata, sample_key="sample", rng=4)
    cells = Conclave(random_state=4).fit(table[PANEL], samples=table["sample"]).cells_
    assert adata.obs["conclave"].tolist() == cells["cell_type"].tolist()
    assert adata.obs["conclave_confidence"].tolist() == cells["confidence"].tolist()
    assert adata.uns["conclave"]["samples"]["sample"].tolist() == ["1", "2", "10"]


@parametrize_tools
def test_copy_preserves_original_and_x_is_never_modified(adata, tool):
    original_values, key = adata.X.copy(), tool.__name__
    adata_copy = tool(adata, copy=True, rng=np.random.default_rng(0))
    assert key not in adata.obs and key not in adata.uns
    assert adata_copy.obs[key].dtype == "category"
    assert tool(adata, rng=np.random.default_rng(0)) is None
    assert adata.obs[key].equals(adata_copy.obs[key])
    assert (original_values == adata.X).all()


@parametrize_tools
def test_layer_use_rep_markers_and_mask_obs_select_values(adata, tool):
    mask = (adata.obs["sample"] != 2).to_numpy()
    expected = tool(adata[mask, PANEL[:8]].copy(), copy=True).obs[tool.__name__]
    adata.layers["raw"] = sparse.csr_matrix(adata.X)
    adata.obsm["rep"] = adata.X[:, :8]
    adata.obs["selected"] = mask
    adata.X = np.zeros_like(adata.X)
    tool(adata, layer="raw", markers=PANEL[:8], mask_obs="selected", key_added="layered")
    tool(adata, use_rep="rep", mask_obs=mask, key_added="represented")
    assert adata.obs["layered"][mask].tolist() == expected.tolist()
    assert adjusted_rand_score(adata.obs["represented"][mask], expected) == 1
    assert adata.obs["layered"][~mask].isna().all()


@parametrize_tools
def test_user_columns_are_protected_and_results_are_overwritten(adata, tool):
    with pytest.raises(InputError, match="Choose another key_added"):
        tool(adata, key_added="truth")
    with pytest.raises(InputError, match=r"Did you mean .*'CD68'"):
        tool(adata, markers=["CD3", "CD86"])
    tool(adata)
    tool(adata, rng=1)
    assert adata.uns[tool.__name__]["params"]["random_state"] == 1


def test_edited_result_column_is_not_overwritten(adata):
    tl.flowsom(adata, markers="CD3", rlen=1)
    assert adata.uns["flowsom"]["markers"] == ["CD3"]
    adata.obs["flowsom"] = adata.obs["flowsom"].cat.rename_categories({"0": "T cell"})
    with pytest.raises(InputError, match="has been edited"):
        tl.flowsom(adata)
    assert "T cell" in adata.obs["flowsom"].tolist()
    adata.obs = adata.obs.rename(columns={"flowsom": "user_labels"})
    tl.flowsom(adata, rlen=1)
    assert "T cell" in adata.obs["user_labels"].tolist()


def test_second_call_applies_annotations(adata):
    tl.conclave(adata, sample_key="sample")
    majority_types = pd.crosstab(adata.obs["conclave_phenograph_cluster"], adata.obs["truth"]).idxmax(axis=1)
    annotations = {"phenograph": majority_types.to_dict()}
    with pytest.raises(InputError, match="produce different clusters"):
        tl.conclave(adata, sample_key="sample", annotations=annotations, sample_size=900)
    tl.conclave(adata, sample_key="sample", annotations=annotations)
    assert (adata.obs["conclave"].astype(str) == adata.obs["truth"]).mean() > 0.99


def test_results_round_trip_through_h5ad_and_work_in_scanpy_plots(adata, tmp_path):
    import scanpy

    tl.conclave(adata, sample_key="sample")
    tl.flowsom(adata)
    tl.phenograph(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    loaded_adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert loaded_adata.obs.equals(adata.obs)
    colors = list(loaded_adata.uns["conclave_colors"])
    for key in "conclave", "flowsom", "phenograph":
        assert scanpy.pl.embedding(loaded_adata, "spatial", color=key, show=False).collections
        assert (
            len(scanpy.pl.matrixplot(loaded_adata, PANEL, key, return_fig=True).values_df)
            == loaded_adata.obs[key].nunique()
        )
    assert list(loaded_adata.uns["conclave_colors"]) == colors
    tl.conclave(loaded_adata, sample_key="sample")


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_matrix])
def test_backed_input_with_random_state_matches_in_memory_input_with_rng(adata, matrix_type, tmp_path):
    adata.X = matrix_type(adata.X)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    tl.flowsom(adata, markers=PANEL[::-1], rng=3)
    tl.flowsom(backed, markers=PANEL[::-1], random_state=3)
    assert backed.obs["flowsom_node"].equals(adata.obs["flowsom_node"])


def test_invalid_arguments_raise_input_error(adata):
    with pytest.raises(InputError, match="Did you mean 'spatial'"):
        tl.conclave(adata, spatial_key="spatail")
    with pytest.raises(InputError, match=r"use conclave_gpu\.tl"):
        Conclave().fit(adata)
