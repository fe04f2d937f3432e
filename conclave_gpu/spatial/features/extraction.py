"""Extraction of all cell-table features of a cohort, one field at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, Protocol

import numpy as np

from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log, report_progress
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.core.strings import format_list
from conclave_gpu.spatial.catalog import FeatureFamily, compute_field_features, list_features
from conclave_gpu.spatial.cohort import FieldCells, SpatialCohort
from conclave_gpu.spatial.features import abundance, expression, proximity
from conclave_gpu.spatial.features.neighbors import compute_voronoi_areas
from conclave_gpu.spatial.features.positivity import Threshold, fit_threshold
from conclave_gpu.spatial.features.thresholds import ColumnStatistics, compute_column_statistics
from conclave_gpu.spatial.field import FieldData, RegionTotals
from conclave_gpu.spatial.settings import FeatureSettings, SpatialSettings

MAX_FEATURE_VALUES = 500_000_000
"""The limit on the feature count times the field count."""
_MIN_ASSUMED_FIELDS = 250
_THRESHOLD_CELLS = 100_000
_FIELDS_PER_THREAD = 4


class CompartmentProvider(Protocol):
    """Compartments that are derived from images."""

    names: list[str]

    def assign_compartments(self, name: str, cells: FieldCells) -> tuple[np.ndarray, np.ndarray]:
        """Return `FieldData.compartments` and `FieldData.areas` for the `cells` of field `name`."""


class FieldMeasurement(NamedTuple):
    """The feature values and per-cell columns of one field."""

    values: np.ndarray
    area: float
    n_unknown: int
    n_isolated: int
    cell_columns: dict[str, np.ndarray]


def compute_cohort_statistics(cohort: SpatialCohort) -> ColumnStatistics:
    names = [info.fov for info in cohort.fields]
    return compute_column_statistics(
        lambda: (cohort.read_records(name)["measurements"] for name in names), len(cohort.columns)
    )


def _subsample_measurements(cohort: SpatialCohort) -> np.ndarray:
    """Return about `_THRESHOLD_CELLS` cells, chosen by field and position so that row order has no effect."""
    names = [info.fov for info in cohort.fields]
    probability = _THRESHOLD_CELLS / max(1, sum(map(cohort.get_cell_count, names)))
    subsamples = []
    for name in names:
        records = cohort.read_records(name)
        if probability < 1:
            records = records.take(np.argsort(records["x"] + 1j * records["y"], kind="stable"))
            records = records[
                generate_uniform(derive_rng_key(0, "thresholds", name), len(records)) < probability
            ]
        subsamples.append(records["measurements"])
    return np.concatenate(subsamples)


def map_fields[Result](
    backend: CpuBackend, task: str, field_names: Sequence[str], function: Callable[[str], Result]
) -> Iterator[Result]:
    """Yield `function(name)` for `field_names` in order, in parallel batches that bound memory use."""
    batch_size = _FIELDS_PER_THREAD * backend.threads.count
    for start in range(0, len(field_names), batch_size):
        report_progress(task, start, len(field_names))
        yield from backend.threads.map(function, field_names[start : start + batch_size])
    report_progress(task, len(field_names), len(field_names))


class FeatureExtractor:
    """Fits the cohort-wide marker thresholds and neighbourhoods, then computes any field's features."""

    def __init__(
        self,
        cohort: SpatialCohort,
        settings: SpatialSettings,
        statistics: ColumnStatistics,
        backend: CpuBackend,
        compartment_provider: CompartmentProvider | None,
    ) -> None:
        self.cohort, self._compartment_provider = cohort, compartment_provider
        self._statistics, self._type_roles = statistics, settings.cell_types
        self.settings = self._add_role_groups(settings)
        self.compartments = compartment_provider.names if compartment_provider else cohort.compartments
        self._serial_backend = CpuBackend(1)  # the fields already use every thread
        self.markers = self._find_markers(settings)
        self.neighborhood_centers = self._fit_neighborhood_centers(backend)
        field_wide_types = self.settings.field_wide
        self.families = [
            family._replace(
                is_regional=family.is_regional and family.features[0].feature_type not in field_wide_types
            )
            for family in self._iter_families()
            if family.features
        ]
        n_features = sum(
            len(family.features) * (1 + family.is_regional * len(self.compartments))
            for family in self.families
        )
        max_features = MAX_FEATURE_VALUES // max(len(cohort.fields), _MIN_ASSUMED_FIELDS)
        if n_features > max_features:
            raise InputError(
                f"These settings give {n_features:,} features for each of {len(cohort.fields):,} fields; "
                f"the limit is {max_features:,}. "
                "List fewer markers in channels.functional, or group the types in a hierarchy."
            )
        self.features = list_features(self.families, self.compartments)

    @property
    def area_source(self) -> str:
        if self._compartment_provider:
            return "masks"
        return next(
            (role for role in ("compartment_area", "area") if role in self.cohort.schema.numeric_columns),
            "positions",
        )

    def measure_field(self, field_name: str) -> FieldMeasurement:
        cells = self.cohort.read_cells(field_name)
        if not len(cells.records):
            values = np.full(len(self.features), np.nan)
            return FieldMeasurement(values, area=np.nan, n_unknown=0, n_isolated=0, cell_columns={})
        if self._compartment_provider:
            compartments, areas = self._compartment_provider.assign_compartments(field_name, cells)
        else:
            compartments, areas = cells.compartments, self._compute_areas(field_name, cells)
        totals = self._make_totals(cells, compartments, areas)
        values = compute_field_features(self.families, totals)
        return FieldMeasurement(
            values,
            area=float(totals.areas[0]),
            n_unknown=int(totals.counts[0, self.cohort.types.unknown_leaf]),
            n_isolated=int((~totals.get_neighbor_counts().any(axis=1)).sum()),
            cell_columns={"row": cells.records["row"], "compartment": compartments, **totals.cell_columns},
        )

    def _make_totals(self, cells: FieldCells, compartments: np.ndarray, areas: np.ndarray) -> RegionTotals:
        x, y, measurements = (cells.records[name].copy() for name in ("x", "y", "measurements"))
        field_data = FieldData(
            x, y, leaves=cells.leaves, compartments=compartments, areas=areas, measurements=measurements
        )
        return RegionTotals(field_data, self.cohort.types, self.settings)

    def _compute_areas(self, field_name: str, cells: FieldCells) -> np.ndarray:
        records, source, n_regions = cells.records, self.area_source, len(self.compartments) + 1
        if source == "positions":
            cell_areas = compute_voronoi_areas(records["x"], records["y"], self.settings.area_reach)
        else:
            cell_areas = records["measurements"][:, self._get_column_index(source)].astype(np.float64)
            cell_areas[(cells.compartments == 0) & (source == "compartment_area")] = 0
            if not (cell_areas >= 0).all():
                raise InputError(
                    f"Column {self.cohort.schema.numeric_columns[source]!r} is empty or negative "
                    "for a cell of field "
                    f"{field_name!r}. "
                    "Correct it, or pass --area-column '' to estimate areas from positions."
                )
        areas = np.bincount(cells.compartments, cell_areas, n_regions)
        if source == "compartment_area":
            return areas / np.maximum(np.bincount(cells.compartments, minlength=n_regions), 1)
        return areas

    def _get_column_index(self, role: str) -> int:
        return len(self.cohort.schema.markers) + list(self.cohort.schema.numeric_columns).index(role)

    def _add_role_groups(self, settings: SpatialSettings) -> FeatureSettings:
        """Add the roles cancer, structural and immune as groups, unless a type has the same name."""
        types, features = self.cohort.types, settings.features
        type_keys = {make_label_key(population.name) for population in types.populations}
        roles = {
            role.title(): names
            for role in ("cancer", "structural", "immune")
            if (names := getattr(self._type_roles, role))
        }
        groups = {
            name: names for name, names in roles.items() if make_label_key(name) not in type_keys
        } | features.groups
        pairs = features.mixing_pairs or (*combinations(self._sort_broad_types(), 2), *combinations(roles, 2))
        return replace(features, groups=groups, mixing_pairs=tuple(dict.fromkeys(pairs)))

    def _sort_broad_types(self) -> list[str]:
        """Return the broad types, cancer first and structural next, as in the reference's mixing scores."""
        types = self.cohort.types
        entries = list(zip(types.broad_level.type_names, types.broad_level.membership, strict=True))
        for role in ("structural", "cancer"):
            outside_mask = 1 - types.get_leaf_mask(getattr(self._type_roles, role), f"cell_types.{role}")
            entries = [
                (name, leaf_mask)
                for is_outside in (False, True)
                for name, leaf_mask in entries
                if bool(leaf_mask @ outside_mask) == is_outside
            ]
        return [name for name, _ in entries]

    def _find_markers(self, settings: SpatialSettings) -> list[expression.FunctionalMarker]:
        schema, features, statistics = self.cohort.schema, self.settings, self._statistics
        names = schema.markers
        user_thresholds = {
            schema.get_marker_index(name): value for name, value in features.thresholds.items()
        }
        requested_indices = {*map(schema.get_marker_index, settings.channels.functional), *user_thresholds}
        indices = sorted(requested_indices) if settings.channels.functional else range(len(names))
        if constant_markers := [names[index] for index in indices if not statistics.is_variable[index]]:
            log.warning(
                "Not used as markers, being the same for all cells of each field: %s.",
                format_list(constant_markers),
            )
        indices = [index for index in indices if statistics.is_variable[index]]
        thresholds = self._fit_thresholds([index for index in indices if index not in user_thresholds])
        thresholds |= {index: Threshold(value, "settings") for index, value in user_thresholds.items()}
        return [
            expression.FunctionalMarker(
                names[index],
                column_index=index,
                threshold=features.threshold_scale * thresholds[index].value,
                threshold_source=thresholds[index].source,
            )
            for index in indices
        ]

    def _fit_thresholds(self, column_indices: list[int]) -> dict[int, Threshold]:
        if self.settings.threshold_rule == "median_sd" or not column_indices:
            values = self._statistics.median + self._statistics.std
            return {index: Threshold(values[index], "median + SD") for index in column_indices}
        measurements = _subsample_measurements(self.cohort)
        return {index: fit_threshold(measurements[:, index]) for index in column_indices}

    def _fit_neighborhood_centers(self, backend: CpuBackend) -> np.ndarray:
        """Return the k-means centres of the neighbour proportions of a uniform subsample of all cells."""
        cohort, settings = self.cohort, self.settings
        n_types = len(cohort.types.main_level.type_names)
        no_centers = np.empty((0, n_types), np.float32)
        if not settings.neighbourhoods or n_types < 2:
            return no_centers
        field_names = sorted(info.fov for info in cohort.fields if cohort.get_cell_count(info.fov))
        probability = settings.neighbourhood_cells / sum(map(cohort.get_cell_count, field_names))

        def subsample_field(name: str) -> np.ndarray:
            cells = cohort.read_cells(name)
            _, points = proximity.compute_neighbor_proportions(
                self._make_totals(cells, cells.compartments, areas=np.empty(0))
            )
            random_values = generate_uniform(
                derive_rng_key(settings.seed, "neighbourhoods", name), len(points)
            )
            return points[random_values < probability]

        points = np.concatenate(
            list(map_fields(backend, "Finding neighbourhoods", field_names, subsample_field))
        )
        if not len(points):
            return no_centers
        return proximity.fit_best_centers(
            self._serial_backend, points, settings.neighbourhoods, settings.seed
        )

    def _iter_families(self) -> Iterator[FeatureFamily]:
        types, schema = self.cohort.types, self.cohort.schema
        settings, roles = self.settings, self._type_roles
        cancer_mask, structural_mask = (
            types.get_leaf_mask(getattr(roles, role), f"cell_types.{role}")
            for role in ("cancer", "structural")
        )
        yield abundance.make_density_family(types)
        yield abundance.make_density_ratio_family(types, settings, [cancer_mask, structural_mask])
        yield abundance.make_proportion_family(types)
        yield abundance.make_region_diversity_family(types, settings)
        yield from (proximity.make_cell_diversity_family(level, settings) for level in types.levels)
        yield expression.make_marker_frequency_family(types, settings, self.markers)
        yield expression.make_marker_ratio_family(
            types, settings, {name: schema.get_marker_index(name) for name in settings.marker_floors}
        )
        cancer_populations = [
            population
            for population in types.populations
            if not roles.cancer or (population.leaf_mask <= cancer_mask).all()
        ]
        for populations, metrics in (
            ([*types.populations, types.all_cells], schema.shapes),
            (cancer_populations, schema.cancer_shapes),
        ):
            column_indices = {
                name: self._get_column_index(name)
                for name in metrics
                if self._statistics.is_variable[self._get_column_index(name)]
            }
            yield expression.make_morphology_family(populations, column_indices)
        yield proximity.make_distance_family(types, settings)
        yield proximity.make_mixing_family(types, settings)
        yield proximity.make_neighborhood_family(types, self.neighborhood_centers, self._serial_backend)
        yield abundance.make_compartment_area_family(self.compartments)
