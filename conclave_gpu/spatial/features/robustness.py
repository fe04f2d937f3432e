"""The sensitivity of the features to one setting."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import parse_number
from conclave_gpu.io.small_tables import extend_columns, write_csv
from conclave_gpu.spatial.feature_directory import FeatureTable
from conclave_gpu.spatial.feature_tables import get_feature_columns
from conclave_gpu.spatial.preprocessing import FeaturePreprocessor
from conclave_gpu.spatial.settings import FeatureSettings, SpatialSettings, apply_assignment

_MAX_SWEEP_VALUES = 20


class SettingSweep(NamedTuple):
    """A numeric setting, and values to try."""

    setting: str
    values: list[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        setting, _, value_list = text.partition("=")
        values = [value.strip() for value in value_list.split(",") if value.strip()]
        if not 0 < len(values) <= _MAX_SWEEP_VALUES or None in map(parse_number, values):
            raise InputError(
                f"--vary takes a setting and up to {_MAX_SWEEP_VALUES} numbers, such as radius=25,100; "
                f"got {text!r}."
            )
        return cls(setting.strip(), values)

    def make_variants(self, settings: SpatialSettings) -> list[SpatialSettings]:
        return [apply_assignment(settings, f"{self.setting}={value}") for value in self.values]


def write_robustness_tables(
    output_directory: Path, sweep: SettingSweep, baseline: FeatureTable, variants: Iterable[FeatureTable]
) -> None:
    """Write means and rank correlations with `baseline`, per sweep value and feature or feature type."""
    feature_columns: dict[str, list[Any]] = {}
    summary_columns: dict[str, list[Any]] = {}
    n_features, is_changed = len(baseline.features), False
    feature_types = np.array([feature.feature_type for feature in baseline.features])
    for value, variant in zip(sweep.values, variants, strict=True):
        row_by_name = {feature.feature_name_unique: row for row, feature in enumerate(variant.features)}
        padded = np.vstack([variant.values, np.full(len(baseline.fields), np.nan)])
        values = padded[[row_by_name.get(feature.feature_name_unique, -1) for feature in baseline.features]]
        is_changed |= not np.array_equal(values, baseline.values, equal_nan=True)
        preprocessor = FeaturePreprocessor(
            baseline.features * 2, np.vstack([baseline.values, values]), FeatureSettings()
        )
        row_pairs = np.arange(2 * n_features).reshape(2, -1).T
        spearman = preprocessor.compute_correlations(row_pairs, np.ones(len(baseline.fields), bool))
        filter_result = preprocessor.fit()
        baseline_counts, value_counts = (~np.isnan(preprocessor.values)).sum(axis=1).reshape(2, -1)
        columns = {
            "n_fields": value_counts,
            "base_n_fields": baseline_counts,
            "mean": filter_result.mean[n_features:],
            "base_mean": filter_result.mean[:n_features],
        }
        setting_columns: dict[str, Any] = {"setting": sweep.setting, "value": value}
        extend_columns(
            feature_columns,
            setting_columns
            | get_feature_columns(baseline.features, range(n_features))
            | columns
            | {"spearman": spearman},
        )
        for feature_type in dict.fromkeys(feature_types):
            correlations = spearman[(feature_types == feature_type) & ~np.isnan(spearman)]
            fifth_percentile, median = (
                np.quantile(correlations, [0.05, 0.5]) if len(correlations) else (np.nan, np.nan)
            )
            summary_row = setting_columns | {"feature_type": feature_type, "n_features": len(correlations)}
            summary_row |= {"median_spearman": median, "fifth_percentile_spearman": fifth_percentile}
            summary_row |= {
                "n_values": value_counts[feature_types == feature_type].sum(),
                "base_n_values": baseline_counts[feature_types == feature_type].sum(),
            }
            extend_columns(summary_columns, summary_row)
    if not is_changed:
        log.warning("No value of %s changed any feature's raw value.", sweep.setting)
    write_csv(output_directory / "robustness.csv", feature_columns)
    write_csv(output_directory / "robustness_summary.csv", summary_columns)
