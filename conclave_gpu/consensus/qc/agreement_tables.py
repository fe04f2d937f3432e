"""The tables of qc that explain the labels: agreement, marker profiles, overlaps and flagged regions."""

from itertools import combinations

import numpy as np

from conclave_gpu.algorithms.labels import compute_contingency_table, group_indices_by_label
from conclave_gpu.algorithms.weighted_medians import compute_weighted_medians
from conclave_gpu.annotation.cohort_estimates import PERCENTAGE_COLUMN, compute_percentages
from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.labeling import MAX_PROFILED_CELLS, LabelingPass
from conclave_gpu.consensus.labeling_task import LabeledChunk
from conclave_gpu.consensus.qc.flags import find_low_confidence_regions
from conclave_gpu.consensus.qc.summary_tables import Columns
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.core.cell_types import EXCLUDED, ClusterNames
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.streaming.subsampling import SubsamplePlan


def plan_profile_subsample(settings: Settings) -> SubsamplePlan:
    """Plan the cells that give the marker profiles of a run without clusters."""
    return SubsamplePlan(derive_rng_key(settings.seed, "profiles"), MAX_PROFILED_CELLS)


class AgreementTableBuilder:
    """Builds the tables that explain a labelling: call `add` for each chunk, then `make_tables`."""

    def __init__(self, labeling: LabelingPass, clustering: Clustering | None) -> None:
        self._labeling, self._clustering = labeling, clustering
        self._methods, self._types = labeling.model.settings.methods, labeling.model.vocabulary.types
        if clustering:
            self._rows, self._values = clustering.rows, clustering.values
        else:
            cohort = labeling.cohort
            cells = cohort.subsample_cells(plan_profile_subsample(labeling.model.settings))
            standardized = labeling.normalizer.standardize(cohort.backend, cells.values, cells.samples)
            self._rows, self._values = cells.rows, cohort.backend.to_host(standardized)
        self._labels = np.zeros(len(self._rows), np.int32)

    def add(self, chunk: LabeledChunk) -> None:
        """Record the consensus types of the subsampled cells in `chunk`."""
        chunk_slice = slice(*np.searchsorted(self._rows, [chunk.rows.start, chunk.rows.stop]))
        self._labels[chunk_slice] = chunk.labels.types[0, self._rows[chunk_slice] - chunk.rows.start]

    def make_tables(self, regions: Columns | None, names: ClusterNames) -> dict[str, Columns]:
        """Return the tables by name, given the table of flagged `regions` and the clusters' `names`."""
        markers = self._labeling.model.markers
        weights = self._clustering.weights if self._clustering else None
        tables = {
            "agreement": self._make_agreement_table(),
            "markers": make_marker_table(self._values, self._labels, self._types, markers, weights),
        }
        if regions and len(regions["sample"]):
            tables["region_neighbours"] = self._make_neighbor_table(regions)
        if self._clustering:
            tables |= _make_cluster_tables(self._clustering, names)
            x, y = self._clustering.embedding.T
            # A subrun excludes a subsampled cell whose type changed when its parent was labelled again.
            types = np.array([*self._types, EXCLUDED], object)[self._labels]
            tables["embedding"] = {"row": self._rows, "umap_1": x, "umap_2": y, "cell_type": types}
            if weights is not None:
                tables["embedding"]["weight"] = weights
        return tables

    def _make_agreement_table(self) -> Columns:
        counts = self._labeling.scores.agreement_counts
        bit_sets = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        columns = {
            f"{method}_agrees": ((bit_sets >> bit) & 1 == 1).tolist()
            for bit, method in enumerate(self._methods)
        }
        return {**columns, "n_cells": counts[bit_sets]}

    def _make_neighbor_table(self, regions: Columns) -> Columns:
        labeling = self._labeling
        assert labeling.regions is not None
        counts = labeling.region_candidates.count_neighbor_types(
            find_low_confidence_regions(labeling.regions),
            labeling.cohort,
            labeling.model,
            labeling.normalizer,
        )
        return {
            **{name: regions[name][counts["region_index"]] for name in ("sample", "x", "y")},
            "labelling": np.array(["consensus", *self._methods], object)[counts["label_column"]],
            "cell_type": np.array(self._types, object)[counts["type_code"]],
            "n_neighbours": counts["count"],
        }


def make_marker_table(
    values: np.ndarray,
    labels: np.ndarray,
    types: list[str],
    markers: list[str],
    weights: np.ndarray | None = None,
) -> Columns:
    """Return the median of each marker in each type, ignoring NaN `values`. `labels` index `types`."""
    rows = []
    for type_name, cell_indices in zip(types, group_indices_by_label(labels, len(types)), strict=False):
        if not len(cell_indices):
            continue
        type_values = values[cell_indices]
        type_weights = np.ones(len(cell_indices)) if weights is None else weights[cell_indices]
        valid_counts = np.count_nonzero(~np.isnan(type_values), axis=0).tolist()
        medians = compute_weighted_medians(type_values, type_weights)
        rows += [(type_name, *fields) for fields in zip(markers, valid_counts, medians, strict=True)]
    return _transpose_rows(("cell_type", "marker", "n_cells", "median"), rows)


def _make_cluster_tables(clustering: Clustering, names: ClusterNames) -> dict[str, Columns]:
    cluster_rows = [
        (method, cluster_id, cell_count, names[method][cluster_id])
        for method in clustering.clusters
        for cluster_id, cell_count in enumerate(clustering.get_cluster_sizes(method))
    ]
    overlap_rows, estimated_overlaps = [], []
    for first_method, second_method in combinations(clustering.clusters, 2):
        first_ids, second_ids = clustering.clusters[first_method], clustering.clusters[second_method]
        counts = compute_contingency_table(first_ids, second_ids)
        overlap_rows += [
            (first_method, first_id, second_method, second_id, counts[first_id, second_id])
            for first_id, second_id in np.argwhere(counts)
        ]
        if clustering.weights is not None:
            pair_indices = np.ravel_multi_index((first_ids, second_ids), counts.shape)
            estimated_overlaps += np.bincount(pair_indices, clustering.weights)[
                np.flatnonzero(counts)
            ].tolist()
    overlap_header = "first", "first_cluster", "second", "second_cluster", "n_cells"
    clusters = _transpose_rows(("method", "cluster_id", "n_cells", "annotation"), cluster_rows)
    overlaps = _transpose_rows(overlap_header, overlap_rows)
    if clustering.weights is not None:
        sizes = [clustering.estimate_cohort_sizes(method) for method in clustering.clusters]
        clusters["estimated_cells"] = np.concatenate(sizes).round(2)
        clusters[PERCENTAGE_COLUMN] = np.concatenate([*map(compute_percentages, sizes)])
        overlaps["estimated_cells"] = np.round(estimated_overlaps, 2)
    return {"clusters": clusters, "overlaps": overlaps}


def _transpose_rows(header: tuple[str, ...], rows: list[tuple]) -> Columns:
    return {name: [row[index] for row in rows] for index, name in enumerate(header)}
