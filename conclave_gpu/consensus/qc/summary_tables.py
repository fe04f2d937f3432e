"""The tables of the directory qc that come from the second pass's sums."""

from typing import Any

import numpy as np
import pyarrow as pa

from conclave_gpu.consensus.labeling import LabelingPass
from conclave_gpu.consensus.qc.flags import describe_sample_flags, find_low_confidence_regions
from conclave_gpu.consensus.qc.scores import compute_mean_confidence, divide_or_nan
from conclave_gpu.consensus.qc.tiles import REGION_TILES, TileStatistics
from conclave_gpu.core.coordinates import TILE_SIDE
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column

Columns = dict[str, Any]


def make_quality_tables(labeling: LabelingPass) -> dict[str, Columns]:
    """Return the tables of the finished `labeling` by name, except the tile and mean tables."""
    scores, counts = labeling.scores, labeling.cohort.counts
    sample_names = np.array(labeling.cohort.sample_names, object)
    type_names = np.array(labeling.model.vocabulary.types, object)
    labeling_names = np.array(["consensus", *labeling.model.settings.methods], object)
    divergences, tables = scores.compute_divergences(), {}
    flagged_region_counts = np.zeros(len(sample_names), np.int64)
    if labeling.regions is not None:
        regions = find_low_confidence_regions(labeling.regions)
        flagged_region_counts = np.bincount(regions.sample_ids, minlength=len(sample_names))
        tables["regions"] = {"sample": sample_names[regions.sample_ids]}
        tables["regions"] |= _make_tile_columns(regions, TILE_SIDE * REGION_TILES)
    divergence_by_pair = divergences.sum(axis=2)
    reasons = describe_sample_flags(
        scores,
        divergences=divergence_by_pair.mean(axis=0),
        missing_counts=counts.missing,
        is_failed=labeling.normalizer.is_failed_stain,
        findings=labeling.normalizer.findings,
        markers=labeling.model.markers,
        flagged_region_counts=flagged_region_counts,
    )
    tables["samples"] = {
        "sample": sample_names,
        "n_cells": counts.cells,
        "disagreement_pct": 100 * scores.disagreement,
        "mean_confidence": scores.confidence,
        "jsd": divergence_by_pair.mean(axis=0),
        "flagged": [bool(reason) for reason in reasons],
        "reason": reasons,
    }
    sample_ids, type_codes = nonzero = np.nonzero(scores.type_counts.any(axis=0))
    tables["types"] = {
        "sample": sample_names[sample_ids],
        "cell_type": type_names[type_codes],
        "n_cells": scores.consensus_counts[nonzero],
        "proportion": divide_or_nan(scores.consensus_counts, scores.analyzed_counts[:, None])[nonzero],
        "mean_confidence": compute_mean_confidence(scores.confidence_units, scores.consensus_counts)[nonzero],
        "jsd": divergences.mean(axis=0)[nonzero],
        **{
            f"{method}_cells": type_counts[nonzero]
            for method, type_counts in zip(labeling_names[1:], scores.type_counts[1:], strict=True)
        },
    }
    first, second = np.tile(labeling_names[np.array(scores.labeling_pairs)].T, len(sample_names))
    tables["jsd"] = {
        "sample": sample_names.repeat(len(divergence_by_pair)),
        "first": first,
        "second": second,
        "jsd": divergence_by_pair.T.ravel(),
    }
    return tables


def make_tile_table(tiles: TileStatistics, sample_names: list[str]) -> pa.Table:
    """Return the rows of tiles.parquet for `tiles`, which are sorted by sample."""
    sample_ids = tiles.sample_ids
    first_id, last_id = (int(sample_ids[0]), int(sample_ids[-1])) if len(sample_ids) else (0, 0)
    columns = {name: from_numpy(column) for name, column in _make_tile_columns(tiles, TILE_SIDE).items()}
    columns = {
        "sample": make_dictionary_column(sample_ids - first_id, sample_names[first_id : last_id + 1]),
        **columns,
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def make_mean_table(labeling: LabelingPass) -> pa.Table | None:
    """Return each marker's mean in each sample and type that has cells, or None if there are too many."""
    if labeling.marker_sums is None:
        return None
    type_counts, markers = labeling.scores.consensus_counts, labeling.cohort.source.markers
    sample_ids, type_codes = np.nonzero(type_counts)
    value_counts, means = labeling.marker_sums.compute_means(type_counts)
    columns = {
        "sample": make_dictionary_column(sample_ids.repeat(len(markers)), labeling.cohort.sample_names),
        "cell_type": make_dictionary_column(type_codes.repeat(len(markers)), labeling.model.vocabulary.types),
        "marker": make_dictionary_column(np.tile(np.arange(len(markers)), len(sample_ids)), markers),
        "n_cells": from_numpy(value_counts[sample_ids, type_codes].ravel()),
        "mean": from_numpy(means[sample_ids, type_codes].ravel()),
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _make_tile_columns(tiles: TileStatistics, side_length: int) -> Columns:
    """Return the columns for tiles or regions. `x` and `y` are the minimum coordinates of each."""
    return {
        "x": tiles.x_indices * side_length,
        "y": tiles.y_indices * side_length,
        "n_cells": tiles.cell_counts,
        "mean_confidence": tiles.confidence,
    }
