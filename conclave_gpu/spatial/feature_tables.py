"""Writes the CSV tables of a features directory, with SpaceCat's file and column names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from conclave_gpu.io.arrays import from_numpy, make_string_column
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.io.writers.csv import append_csv
from conclave_gpu.spatial.catalog import Feature
from conclave_gpu.spatial.feature_directory import FeatureTable
from conclave_gpu.spatial.preprocessing import (
    EXCLUSION_REASONS,
    FIRST_FILTER_REASON,
    FilterResult,
    compute_group_moments,
)

NAME_COLUMNS = ("feature_name", "feature_name_unique", "compartment", "cell_pop_level", "feature_type")
_VALUES_PER_BLOCK = 1 << 17


def get_feature_columns(
    features: Sequence[Feature], indices: Iterable[int], columns: Sequence[str] = NAME_COLUMNS
) -> dict[str, list[str]]:
    """Return the attributes `columns` of the `features` at `indices`, by column name."""
    selected = [features[index] for index in indices]
    return {name: [getattr(feature, name) for feature in selected] for name in columns}


def write_feature_tables(
    directory: Path, table: FeatureTable, filter_result: FilterResult, has_few_cells: np.ndarray
) -> None:
    retained, excluded = (
        np.flatnonzero(filter_result.reason_codes == 0),
        np.flatnonzero(filter_result.reason_codes),
    )
    fov_columns = {"fov": [info.fov for info in table.fields]}
    unfiltered_indices = np.flatnonzero(
        (filter_result.reason_codes == 0) | (filter_result.reason_codes >= FIRST_FILTER_REASON)
    )
    for name, feature_indices in (
        ("combined_feature_data", unfiltered_indices),
        ("combined_feature_data_filtered", retained),
    ):
        _write_long_table(
            directory / f"{name}.csv",
            fov_columns,
            _iter_field_blocks(table, filter_result, feature_indices),
            get_feature_columns(table.features, feature_indices),
        )
    sample_keys = [(info.sample, info.patient, info.timepoint) for info in table.fields]
    index_by_sample = {key: index for index, key in enumerate(dict.fromkeys(sample_keys))}
    sample_columns = dict(
        zip(("sample", "patient", "timepoint"), zip(*index_by_sample, strict=True), strict=True)
    )
    sample_indices = np.array([index_by_sample[key] for key in sample_keys])
    blocks = _iter_sample_blocks(table, filter_result, retained, sample_indices, len(index_by_sample))
    _write_long_table(
        directory / "sample_feature_data.csv",
        sample_columns,
        blocks,
        get_feature_columns(table.features, retained),
    )
    metadata = get_feature_columns(
        table.features, retained, (*NAME_COLUMNS, "cell_pop", "marker", "cohort_fitted")
    )
    write_csv(directory / "feature_metadata.csv", metadata)
    reasons = [EXCLUSION_REASONS[reason] for reason in filter_result.reason_codes[excluded]]
    write_csv(
        directory / "excluded_features.csv",
        get_feature_columns(table.features, excluded) | {"reason": reasons},
    )
    if has_few_cells.any() and not has_few_cells.all():
        group_means, _ = compute_group_moments(table.values, 1 - has_few_cells, 2)
        few_cell_means, other_means = filter_result.compute_z_scores(group_means[retained], retained).T
        order = np.argsort(-np.abs(few_cell_means - other_means), kind="stable")
        effects = {
            "few_cells_mean": few_cell_means[order],
            "others_mean": other_means[order],
            "difference": (few_cell_means - other_means)[order],
        }
        write_csv(
            directory / "few_cells_effect.csv", get_feature_columns(table.features, retained[order]) | effects
        )


_ValueBlock = tuple[int, dict[str, np.ndarray]]
"""The index of the first of consecutive units (fields or samples), and (features, units) arrays by name."""


def _iter_field_blocks(
    table: FeatureTable, filter_result: FilterResult, feature_indices: np.ndarray
) -> Iterator[_ValueBlock]:
    block_size = max(1, _VALUES_PER_BLOCK // max(1, len(feature_indices)))
    for start in range(0, len(table.fields), block_size):
        raw_values = table.values[feature_indices, start : start + block_size]
        z_scores = filter_result.compute_z_scores(raw_values, feature_indices)
        yield start, {"raw_value": raw_values, "normalized_value": z_scores}


def _iter_sample_blocks(
    table: FeatureTable,
    filter_result: FilterResult,
    feature_indices: np.ndarray,
    sample_indices: np.ndarray,
    sample_count: int,
) -> Iterator[_ValueBlock]:
    block_size = max(1, _VALUES_PER_BLOCK // max(1, len(feature_indices)))
    for start in range(0, sample_count, block_size):
        field_indices = np.flatnonzero((sample_indices >= start) & (sample_indices < start + block_size))
        mean, std = compute_group_moments(
            table.values[np.ix_(feature_indices, field_indices)],
            sample_indices[field_indices] - start,
            min(block_size, sample_count - start),
        )
        normalized = {
            "normalized_mean": filter_result.compute_z_scores(mean, feature_indices),
            "normalized_std": std / filter_result.std[feature_indices, None],
        }
        yield start, {"raw_mean": mean, "raw_std": std, **normalized}


def _write_long_table(
    path: Path,
    unit_columns: Mapping[str, Sequence[str]],
    blocks: Iterable[_ValueBlock],
    feature_columns: Mapping[str, Sequence[str]],
) -> None:
    """Write a row for each unit (field or sample) and feature whose first value column is not missing."""
    dictionaries = {
        name: make_string_column(values) for name, values in {**unit_columns, **feature_columns}.items()
    }
    is_ascii = all(
        text.isascii() for values in (*unit_columns.values(), *feature_columns.values()) for text in values
    )

    def encode_columns(names: Iterable[str], indices: np.ndarray) -> dict[str, pa.Array]:
        return {
            name: pa.DictionaryArray.from_arrays(from_numpy(indices), dictionaries[name]) for name in names
        }

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for start, values in blocks:
            unit_indices, feature_indices = np.nonzero(~np.isnan(next(iter(values.values())).T))
            numeric_columns = {
                name: from_numpy(array[feature_indices, unit_indices]) for name, array in values.items()
            }
            columns = (
                encode_columns(unit_columns, start + unit_indices)
                | numeric_columns
                | encode_columns(feature_columns, feature_indices)
            )
            append_csv(
                file, pa.Table.from_arrays(list(columns.values()), list(columns)), write_bom=not is_ascii
            )
