"""`conclave features`: computes spatial features from labelled cells and, optionally, their images."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import format_list, make_natural_sort_key
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column
from conclave_gpu.io.remote import download_url, format_manifest_path, is_url
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.results.inputs import list_input_files
from conclave_gpu.results.labeled import has_labeling_manifest, open_labeled_result
from conclave_gpu.results.outputs import write_parquet
from conclave_gpu.spatial import feature_directory
from conclave_gpu.spatial.catalog import require_unique_feature_names
from conclave_gpu.spatial.cohort import SpatialCohort
from conclave_gpu.spatial.columns import ColumnChoices
from conclave_gpu.spatial.feature_directory import FeatureTable
from conclave_gpu.spatial.feature_tables import write_feature_tables
from conclave_gpu.spatial.features.extraction import FeatureExtractor, compute_cohort_statistics, map_fields
from conclave_gpu.spatial.features.robustness import SettingSweep, write_robustness_tables
from conclave_gpu.spatial.field import divide_or_nan
from conclave_gpu.spatial.metadata import FieldInfo, unify_spellings
from conclave_gpu.spatial.metadata_tables import MetadataTable, read_hierarchy
from conclave_gpu.spatial.preprocessing import FeaturePreprocessor
from conclave_gpu.spatial.schema import CohortSchema, open_cohort
from conclave_gpu.spatial.settings import SpatialSettings, build_spatial_settings

if TYPE_CHECKING:
    from conclave_gpu.spatial.images.extraction import CohortImages

AREA_SOURCE_DESCRIPTIONS = {
    "masks": "the tissue in the images",
    "compartment_area": "the table's compartment areas",
    "area": "the sum of the cells' sizes",
    "positions": "the ground within {:g} of any cell",
}


@dataclass(frozen=True)
class AuxiliaryInputs:
    """Optional input files besides the cell tables."""

    hierarchy: Path | None = None
    metadata: Path | None = None
    images: Path | None = None
    masks: Path | None = None
    subdirectory: str | None = None
    relocated_inputs: Sequence[str] = ()
    """The current locations of a run's input files."""


class _CohortMeasurement(NamedTuple):
    """The measurements of the cohort with one set of settings."""

    table: FeatureTable
    extractor: FeatureExtractor
    areas: np.ndarray
    n_unknown: np.ndarray


def compute_features(
    inputs: Sequence[str | Path],
    output_directory: Path,
    settings: SpatialSettings | None = None,
    columns: ColumnChoices | None = None,
    auxiliary_inputs: AuxiliaryInputs | None = None,
    sweep: SettingSweep | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Write the features of `inputs` (a run directory or labelled tables) and return a summary."""
    settings, auxiliary_inputs = settings or build_spatial_settings(), auxiliary_inputs or AuxiliaryInputs()
    backend = CpuBackend(threads)
    input_paths = [
        *inputs,
        auxiliary_inputs.hierarchy,
        auxiliary_inputs.metadata,
        auxiliary_inputs.images,
        auxiliary_inputs.masks,
        settings.matrix.mapping,
    ]
    directory = feature_directory.FeatureDirectory(output_directory)
    directory.protect_inputs(input_paths)
    if auxiliary_inputs.masks and not auxiliary_inputs.images:
        raise InputError("--masks requires --images.")
    with directory.lock(), feature_directory.capture_warnings() as notes:
        if auxiliary_inputs.hierarchy:
            settings = replace(settings, hierarchy=read_hierarchy(auxiliary_inputs.hierarchy))
        variants = sweep.make_variants(settings) if sweep else []
        schema = _open_inputs(inputs, columns or ColumnChoices(), settings, auxiliary_inputs)
        directory.protect_inputs(list_input_files(schema.source))
        with TemporaryFile(dir=output_directory) as spill_file:
            cohort = SpatialCohort(schema, settings, spill_file, has_ids=bool(auxiliary_inputs.masks))
            cohort.fields = _apply_metadata(cohort.fields, auxiliary_inputs.metadata)
            job = _FeatureJob(cohort, backend, settings, auxiliary_inputs)
            directory.update_manifest({"state": "started"})
            feature_directory.remove_results(output_directory, feature_directory.FEATURE_FILES)
            # Without this manifest, a file such as patients.csv belongs to the user.
            if (output_directory / feature_directory.OUTCOME_MANIFEST_NAME).exists():
                feature_directory.remove_results(output_directory, feature_directory.OUTCOME_FILES)
            baseline = job.measure_cohort(settings, output_directory)
            filter_result = FeaturePreprocessor(
                baseline.table.features, baseline.table.values, settings.features
            ).fit()
            summary = _write_results(output_directory, baseline, settings)
            summary["n_kept"] = int((filter_result.reason_codes == 0).sum())
            has_few_cells = baseline.table.n_cells < settings.features.few_cells
            write_feature_tables(output_directory, baseline.table, filter_result, has_few_cells)
            if sweep:
                variant_tables = (
                    job.measure_variant(variant, baseline, output_directory) for variant in variants
                )
                write_robustness_tables(output_directory, sweep, baseline.table, variant_tables)
        summary["notes"] = notes
        recorded_inputs = list(map(format_manifest_path, inputs))
        directory.update_manifest(
            {"state": "finished", "inputs": recorded_inputs, "summary": summary, "settings": asdict(settings)}
        )
    return summary


def _open_inputs(
    inputs: Sequence[str | Path],
    columns: ColumnChoices,
    settings: SpatialSettings,
    auxiliary_inputs: AuxiliaryInputs,
) -> CohortSchema:
    paths = (download_url(str(location)) if is_url(location) else Path(location) for location in inputs)
    run_directories = [path for path in paths if has_labeling_manifest(path)]
    if run_directories and len(inputs) > 1:
        raise InputError(
            f"{run_directories[0]} is a run directory and must be the only input; got {len(inputs)} inputs."
        )
    result = open_labeled_result(run_directories[0]) if run_directories else None
    if result:
        result.require_workflow("features", "consensus", "Pixie")
    if result and (run_inputs := result.inputs):
        run_inputs.open_verified_source(auxiliary_inputs.relocated_inputs)
        locations = auxiliary_inputs.relocated_inputs or run_inputs.locations
        schema = open_cohort(locations, columns, settings, run_inputs.settings, result.cells_path)
    else:  # Pixie's cell table contains the marker values
        schema = open_cohort([result.cells_path] if result else inputs, columns, settings, InputSettings())
    if auxiliary_inputs.masks and not schema.source.settings.id_column:
        raise InputError("--masks requires a column of mask labels. Specify it with --id-column.")
    return schema


def _apply_metadata(fields: list[FieldInfo], metadata_path: Path | None) -> list[FieldInfo]:
    """Return `fields` with their metadata, in natural order.

    A field that only the metadata lists is added as a field without cells.
    """
    if metadata_path:
        metadata_table = MetadataTable(metadata_path)
        rows, unmatched = metadata_table.match_rows(fields)
        if missing_fovs := [
            info.fov for info, field_rows in zip(fields, rows, strict=True) if not field_rows
        ]:
            raise InputError(
                f"{metadata_path} has no row for {format_list(missing_fovs)}. Add a row for each field."
            )
        if unmatched and metadata_table.key_roles[0] == "fov":
            listed_fovs = metadata_table.table[metadata_table.columns["fov"]]
            fields = [*fields, *(FieldInfo(name, name) for name in unmatched if name in listed_fovs)]
            rows = metadata_table.match_rows(fields)[0]
        elif unmatched:
            log.warning("%s has ids without cells: %s.", metadata_path.name, format_list(unmatched))
        fields = [
            metadata_table.update_field_info(info, field_rows)
            for info, field_rows in zip(fields, rows, strict=True)
        ]
    by_name = {info.fov: info for info in unify_spellings(fields)}
    return [by_name[name] for name in sorted(by_name, key=make_natural_sort_key)]


class _FeatureJob:
    """The state shared by all measurement passes over one cohort."""

    def __init__(
        self,
        cohort: SpatialCohort,
        backend: CpuBackend,
        settings: SpatialSettings,
        auxiliary_inputs: AuxiliaryInputs,
    ) -> None:
        self.cohort, self.backend, self.statistics = cohort, backend, compute_cohort_statistics(cohort)
        self.field_names = [info.fov for info in cohort.fields]
        self.images: CohortImages | None = None
        if auxiliary_inputs.images:
            from conclave_gpu.spatial.images import extraction

            self.images = extraction.CohortImages(
                cohort,
                settings,
                backend,
                image_directory=auxiliary_inputs.images,
                mask_directory=auxiliary_inputs.masks,
                subdirectory=auxiliary_inputs.subdirectory,
            )

    def measure_cohort(self, settings: SpatialSettings, output_directory: Path) -> _CohortMeasurement:
        cohort, field_names, images = self.cohort, self.field_names, self.images
        compartment_provider = (
            images.make_compartment_provider(settings, output_directory) if images else None
        )
        extractor = FeatureExtractor(cohort, settings, self.statistics, self.backend, compartment_provider)
        require_unique_feature_names(extractor.features)
        values = np.empty((len(extractor.features), len(field_names)))
        areas, n_unknown, n_isolated = np.zeros((3, len(field_names)))

        def iter_cell_tables() -> Iterator[pa.Table]:
            measurements = map_fields(self.backend, "Measuring fields", field_names, extractor.measure_field)
            for index, measurement in enumerate(measurements):
                values[:, index], areas[index] = measurement.values, measurement.area
                n_unknown[index], n_isolated[index] = measurement.n_unknown, measurement.n_isolated
                if cell_columns := measurement.cell_columns:
                    columns = {name: from_numpy(column) for name, column in cell_columns.items()}
                    columns["compartment"] = make_dictionary_column(
                        cell_columns["compartment"], ["", *extractor.compartments]
                    )
                    columns["fov"] = make_dictionary_column(
                        np.zeros(len(cell_columns["row"])), field_names[index : index + 1]
                    )
                    yield pa.Table.from_arrays(list(columns.values()), list(columns))

        write_parquet(output_directory / "cell_features.parquet", iter_cell_tables())
        n_cells = np.array(list(map(cohort.get_cell_count, field_names)))
        if 2 * n_isolated.sum() > n_cells.sum():
            log.warning(
                "Most cells have no neighbour within %g. Is the radius in the units of x and y?",
                settings.features.radius,
            )
        features = extractor.features
        if images:
            image_features, image_values = images.compute_features(
                settings, output_directory, areas if compartment_provider else None
            )
            features, values = [*features, *image_features], np.vstack([values, image_values])
        return _CohortMeasurement(
            FeatureTable(features, cohort.fields, values, n_cells), extractor, areas, n_unknown
        )

    def measure_variant(
        self, settings: SpatialSettings, baseline: _CohortMeasurement, output_directory: Path
    ) -> FeatureTable:
        """Measure with `settings`, numbering each neighbourhood like the most similar one in `baseline`."""
        from scipy.optimize import linear_sum_assignment

        with TemporaryDirectory(dir=output_directory, prefix=".") as temporary_directory:
            table, extractor, *_ = self.measure_cohort(settings, Path(temporary_directory))
        squared_distances = np.square(
            extractor.neighborhood_centers[:, None] - baseline.extractor.neighborhood_centers
        ).sum(axis=2)
        pairs = zip(*linear_sum_assignment(squared_distances), strict=True)
        new_names = {
            f"cluster_{index + 1}__proportion": f"cluster_{baseline_index + 1}__proportion"
            for index, baseline_index in pairs
        }
        table.features = [
            feature._replace(feature_name=new_names.get(feature.feature_name, ""))
            if feature.feature_type == "kmeans_cluster"
            else feature
            for feature in table.features
        ]
        return table


def _write_results(
    output_directory: Path, result: _CohortMeasurement, settings: SpatialSettings
) -> dict[str, Any]:
    table, extractor = result.table, result.extractor
    cohort, markers = extractor.cohort, extractor.markers
    has_few_cells = table.n_cells < settings.features.few_cells
    feature_directory.save_feature_table(output_directory, table)
    columns = {name: [getattr(info, name) for info in table.fields] for name in FieldInfo._fields}
    counts = {"n_cells": table.n_cells, "n_unknown": result.n_unknown.astype(np.int64)}
    counts["n_left_out"] = np.array([cohort.get_excluded_count(info.fov) for info in table.fields])
    write_csv(
        output_directory / "fields.csv",
        {**columns, **counts, "area": result.areas, "few_cells": has_few_cells},
    )
    write_csv(
        output_directory / "marker_thresholds.csv",
        {
            "marker": [marker.name for marker in markers],
            "threshold": [marker.threshold for marker in markers],
            "source": [marker.threshold_source for marker in markers],
        },
    )
    fraction_columns = {
        f"{name}_share": fractions
        for name, fractions in zip(
            cohort.types.main_level.type_names, extractor.neighborhood_centers.T, strict=True
        )
    }
    write_csv(
        output_directory / "neighbourhoods.csv",
        {"neighbourhood": range(1, len(extractor.neighborhood_centers) + 1), **fraction_columns},
    )
    if empty_fovs := [
        info.fov for info, cell_count in zip(table.fields, table.n_cells, strict=True) if not cell_count
    ]:
        log.warning("Fields without cells, whose cell features are missing: %s.", format_list(empty_fovs))
    if len(table.fields) == 1:
        log.warning("One field has no z-scores, so its features are only in combined_feature_data.csv.")
    return {
        "n_cells": int(table.n_cells.sum()),
        "n_fields": len(table.fields),
        "n_few_cells": int(has_few_cells.sum()),
        "unknown_share": float(divide_or_nan(result.n_unknown.sum(), table.n_cells.sum())),
        "n_features": len(table.features),
        "levels": {level.name: len(level.type_names) for level in cohort.types.levels},
        "compartments": extractor.compartments,
        "area": AREA_SOURCE_DESCRIPTIONS[extractor.area_source].format(settings.features.area_reach),
    }
