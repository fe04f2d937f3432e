"""`conclave associate`: tests features for association with an outcome, and evaluates predictive models."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.core.settings import parse_setting
from conclave_gpu.io.remote import format_manifest_path
from conclave_gpu.io.small_tables import extend_columns, write_csv
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.results.outputs import write_text
from conclave_gpu.spatial import feature_directory
from conclave_gpu.spatial.feature_directory import OUTCOME_FILES
from conclave_gpu.spatial.feature_tables import get_feature_columns
from conclave_gpu.spatial.metadata_tables import MetadataTable
from conclave_gpu.spatial.outcomes.analysis import AssociationResult, AssociationStudy
from conclave_gpu.spatial.outcomes.patients import order_timepoints, read_patients
from conclave_gpu.spatial.outcomes.report import render_outcome_report
from conclave_gpu.spatial.settings import FeatureSettings, OutcomeSettings


def associate_outcome(
    input_directory: Path,
    outcome_path: Path,
    output_directory: Path | None = None,
    *,
    outcome: str | None = None,
    positive: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    timepoints: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Write the results to `output_directory` (default: `input_directory`) and return a summary.

    `columns` names the outcome table's fov, sample, patient or timepoint column. `settings` override the
    `outcomes` section that the features were computed with.
    """
    table, manifest = feature_directory.load_feature_table(input_directory)
    output_directory = output_directory or input_directory
    directory = feature_directory.OutcomeDirectory(output_directory)
    lock_owner = (
        feature_directory.FeatureDirectory(output_directory)
        if output_directory.resolve() == input_directory.resolve()
        else directory
    )
    outcome_settings = parse_setting(
        OutcomeSettings, {**manifest["settings"]["outcomes"], **(settings or {})}, "outcomes"
    )
    feature_settings = parse_setting(FeatureSettings, manifest["settings"]["features"], "features")
    with lock_owner.lock(), feature_directory.capture_warnings() as notes:
        # Without a manifest, existing files that have result names belong to the user.
        existing_paths = [
            output_directory / name for name in OUTCOME_FILES if (output_directory / name).exists()
        ]
        user_paths = (
            []
            if output_directory / feature_directory.OUTCOME_MANIFEST_NAME in existing_paths
            else existing_paths
        )
        directory.protect_inputs([outcome_path, *user_paths])
        patients = read_patients(
            MetadataTable(outcome_path, columns, outcome), table.fields, outcome, positive
        )
        timepoint_order = order_timepoints(patients.fields, timepoints)
        study = AssociationStudy(
            table.features,
            table.values,
            table.n_cells,
            patients,
            timepoint_order,
            feature_settings,
            outcome_settings,
        )
        result = study.run(ThreadPool(threads))
        if (
            result.models
            and outcome_settings.cohort_fitted
            and any(feature.cohort_fitted for feature in table.features)
        ):
            notes.append(
                "The models may use marker thresholds and clusters that were learnt from all patients' "
                "cells, without outcomes. --set cohort_fitted=false keeps those features out."
            )
        summary = result.make_summary() | {"notes": [*manifest["summary"]["notes"], *notes]}
        feature_directory.remove_results(output_directory, OUTCOME_FILES)
        directory.update_manifest({"state": "started"})
        for name, table_columns in _make_tables(result).items():
            write_csv(output_directory / f"{name}.csv", table_columns)
        _write_plots(output_directory, result)
        html = render_outcome_report(input_directory.resolve().name, result, summary, manifest["summary"])
        write_text(output_directory / "report.html", html)
        inputs = [format_manifest_path(input_directory), format_manifest_path(outcome_path)]
        directory.update_manifest(
            {"state": "finished", "inputs": inputs, "summary": summary, "settings": asdict(outcome_settings)}
        )
    return summary


def _write_plots(output_directory: Path, result: AssociationResult) -> None:
    from conclave_gpu.spatial.outcomes.plots import plot_top_features, plot_volcanoes

    for name, plot in ("volcano", plot_volcanoes), ("top_features", plot_top_features):
        with write_atomically(output_directory / f"{name}.pdf") as temporary_path:
            plot(result).savefig(temporary_path, metadata={"CreationDate": None})


def _make_tables(result: AssociationResult) -> dict[str, dict[str, Any]]:
    study, ranking, permutations = result.study, result.ranking, result.permutations
    patients, features = study.patients, study.features
    outcomes = np.where(patients.is_positive, *patients.labels)
    statistics = ranking._asdict()
    retest_p_values, retest_importances = result.retest_statistics
    tables: dict[str, dict[str, Any]] = {
        "feature_ranking": {
            "rank": np.arange(1, len(ranking.pval) + 1),
            **get_feature_columns(features, study.retained_indices[statistics.pop("feature")]),
            **statistics,
            "comparison": [study.comparisons[index].name for index in ranking.comparison],
            "signed_importance_score": ranking.importance_score * np.sign(ranking.med_diff),
            "n_shuffles_in_top": permutations.top_counts[ranking.feature],
            "pval_without_few_cells": retest_p_values,
            "importance_without_few_cells": retest_importances,
        },
        "permutations": {
            "shuffle": ["none", *range(1, len(permutations.mean_pval))],
            "mean_pval": permutations.mean_pval,
            "mean_abs_med_diff": permutations.mean_effect,
        },
        "enrichment": result.enrichment,
        "patients": {
            "patient": patients.names,
            "outcome": outcomes,
            "n_fields": np.bincount(patients.field_patient_indices[patients.field_patient_indices >= 0]),
        },
    }
    for name, (patient_indices, model) in result.models.items():
        selected_features, holdout_indices = (
            model.selected_features._asdict(),
            patient_indices[model.holdout_indices],
        )
        model_tables: dict[str, Any] = {
            "lasso_performance": result.get_performance(name),
            "lasso_repeats": {
                "repeat": range(1, len(model.nested_auroc) + 1),
                "nested_auroc": model.nested_auroc,
                "optimistic_auroc": model.best_auroc,
            },
            "lasso_features": get_feature_columns(features, selected_features.pop("feature"))
            | selected_features,
            "holdout_predictions": {
                "patient": [patients.names[index] for index in holdout_indices],
                "outcome": outcomes[holdout_indices],
                "log_odds": model.holdout_scores,
            },
        }
        for table_name, columns in model_tables.items():
            extend_columns(tables.setdefault(table_name, {}), {"comparison": name} | columns)
    return tables
