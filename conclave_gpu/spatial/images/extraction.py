"""The features that require images: cell compartments, fibres and the extracellular matrix."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.core.strings import NameIndex, format_list
from conclave_gpu.imaging.discovery import attach_masks, find_fields
from conclave_gpu.imaging.fields import ImageField, resolve_common_channels
from conclave_gpu.imaging.percentiles import StreamingPercentile
from conclave_gpu.imaging.pixie.clusters import make_metacluster_lookup
from conclave_gpu.imaging.pixie.mapping import ClusterMapping, read_mapping
from conclave_gpu.imaging.pixie.pixels import cluster_pixels
from conclave_gpu.imaging.pixie.preprocess import average_ignoring_nan
from conclave_gpu.imaging.settings import ChannelRoles
from conclave_gpu.imaging.tiff_writer import write_image
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.spatial.catalog import Feature
from conclave_gpu.spatial.cohort import SpatialCohort
from conclave_gpu.spatial.features.extraction import map_fields
from conclave_gpu.spatial.features.proximity import fit_best_centers
from conclave_gpu.spatial.images import matrix
from conclave_gpu.spatial.images.masks import MaskCompartmentProvider
from conclave_gpu.spatial.settings import SpatialSettings

MAX_FIELD_PIXELS = 1 << 27
"""The size limit of a field, which is loaded into memory completely."""
_MAX_CONCURRENT_PIXELS = 1 << 25
_MAX_SUBSAMPLE_FRACTION, _MAX_SUBSAMPLE_PIXELS = 0.1, 100_000
"""Upper limits of the pixel subsample from which matrix neighbourhoods are fitted."""
FeatureValues = dict[str, float]


def _create_image_directory(output_directory: Path) -> Path:
    """Create the image directory, with a marker file that allows a later run to delete it."""
    directory = output_directory / "images"
    if directory.exists() and not (directory / ".conclave").exists():
        raise InputError(
            f"{directory} is reserved for result images. Move it, or set --out to another directory."
        )
    directory.mkdir(exist_ok=True)
    (directory / ".conclave").touch()
    return directory


class CohortImages:
    """The images of a cohort's fields, by the fields' names in the table."""

    def __init__(
        self,
        cohort: SpatialCohort,
        settings: SpatialSettings,
        backend: CpuBackend,
        image_directory: Path,
        mask_directory: Path | None,
        subdirectory: str | None,
    ) -> None:
        self.cohort, self.backend, self._has_masks = cohort, backend, bool(mask_directory)
        channel_roles = settings.channels
        cancer_leaf_mask = cohort.types.get_leaf_mask(settings.cell_types.cancer, "cell_types.cancer")
        if mask_directory and not (channel_roles.cancer or cancer_leaf_mask.any()):
            raise InputError("Compartments require cancer cells. Set cell_types.cancer or channels.cancer.")
        if not (mask_directory or channel_roles.collagen or channel_roles.matrix):
            raise InputError(
                "--images requires --masks for compartments, or channels.collagen in the settings file."
            )
        image_fields = find_fields(image_directory, subfolder=subdirectory, channel_names=channel_roles.names)
        name_index = NameIndex([field.name for field in image_fields])
        matches = {info.fov: name_index.find_indices(info.fov) for info in cohort.fields}
        if len(image_fields) == len(matches) == 1:
            matches = dict.fromkeys(matches, [0])  # noqa: RUF024
        if missing_fovs := [
            name for name, indices in matches.items() if len(indices) != 1 and cohort.get_cell_count(name)
        ]:
            raise InputError(
                f"{image_directory} has no field named {format_list(missing_fovs)}; "
                f"it has {format_list([field.name for field in image_fields])}."
            )
        index_by_fov = {name: indices[0] for name, indices in matches.items() if len(indices) == 1}
        if unused_indices := sorted(set(range(len(image_fields))) - set(index_by_fov.values())):
            log.warning(
                "Images without cells in the table are left out: %s.",
                format_list([image_fields[index].name for index in unused_indices]),
            )
        matched_fields = [image_fields[index] for index in index_by_fov.values()]
        fields = attach_masks(matched_fields, mask_directory) if mask_directory else matched_fields
        self.fields = dict(zip(index_by_fov, fields, strict=True))
        largest_field = max(matched_fields, key=lambda field: field.n_pixels)
        if largest_field.n_pixels > MAX_FIELD_PIXELS:
            raise InputError(
                f"Field {largest_field.name} has {largest_field.n_pixels:,} pixels; "
                f"the limit is {MAX_FIELD_PIXELS:,}. Split it."
            )
        self._field_backend = CpuBackend(
            min(backend.threads.count, max(1, _MAX_CONCURRENT_PIXELS // largest_field.n_pixels))
        )
        configured_channels = [
            channel_roles.cancer,
            channel_roles.slide,
            channel_roles.collagen,
            *channel_roles.matrix,
            *settings.matrix.tile_channels,
            *settings.matrix.mask_channels,
        ]
        if channels := list(filter(None, configured_channels)):
            resolve_common_channels(matched_fields, channels)
        self._cache: dict[object, list[FeatureValues]] = {}

    def make_compartment_provider(
        self, settings: SpatialSettings, output_directory: Path
    ) -> MaskCompartmentProvider | None:
        if not self._has_masks:
            return None
        directory = _create_image_directory(output_directory) / "compartments"
        return MaskCompartmentProvider(self.fields, self.cohort.types, settings, directory)

    def compute_features(
        self, settings: SpatialSettings, output_directory: Path, areas: np.ndarray | None
    ) -> tuple[list[Feature], np.ndarray]:
        """Return the image features and their values (features, fields) for all fields of the cohort.

        `areas` are the fields' tissue areas; if None, the image areas are used.
        """
        channel_roles, directory = settings.channels, _create_image_directory(output_directory)
        field_names = [info.fov for info in self.cohort.fields]
        area_by_field = {} if areas is None else dict(zip(field_names, areas, strict=True))
        tissue_areas = [area_by_field.get(name, field.n_pixels) for name, field in self.fields.items()]
        steps: list[tuple[str, object, Callable[[], list[FeatureValues]]]] = []
        if channel_roles.collagen:
            steps.append(
                (
                    "fiber",
                    settings.fibres,
                    lambda: self._compute_fiber_features(settings, directory / "fibres"),
                )
            )
        if channel_roles.collagen and (channel_roles.matrix or settings.matrix.tile_channels):
            steps.append(
                ("ecm_cluster", settings.matrix, lambda: self._compute_tile_features(settings, directory))
            )
        if channel_roles.matrix:
            steps.append(
                (
                    "pixie_ecm",
                    (settings.matrix, str(tissue_areas)),
                    lambda: self._compute_pixel_features(settings, directory / "ecm", tissue_areas),
                )
            )
        features, rows = [], []
        for feature_type, dependencies, compute in steps:
            if (cache_key := (feature_type, dependencies, settings.features.seed)) not in self._cache:
                self._cache[cache_key] = compute()
            values_by_field = dict(zip(self.fields, self._cache[cache_key], strict=True))
            for feature_name in self._cache[cache_key][0]:
                features.append(Feature(feature_name, feature_type, cohort_fitted=feature_type != "fiber"))
                rows.append(
                    [
                        values_by_field[name][feature_name] if name in values_by_field else np.nan
                        for name in field_names
                    ]
                )
        return features, np.array(rows, np.float64).reshape(len(features), len(field_names))

    def _map_fields(self, task: str, function: Callable[[ImageField], Any]) -> list[Any]:
        return list(
            map_fields(self._field_backend, task, list(self.fields), lambda name: function(self.fields[name]))
        )

    def _compute_fiber_features(self, settings: SpatialSettings, directory: Path) -> list[FeatureValues]:
        from conclave_gpu.spatial.images import fibers

        def measure_field(field: ImageField) -> tuple[dict[str, Any], FeatureValues]:
            collagen = field.read_channel(settings.channels.collagen or "")
            labels = fibers.find_fibers(collagen, settings.fibres)
            write_image(directory / f"{field.name}_fiber_labels.tiff", labels)
            table = fibers.measure_fibers(labels, settings.fibres)
            values = fibers.compute_fiber_features(table, field.shape, settings.fibres)
            if not collagen.any():
                log.warning("The collagen channel of %s is empty, so it has no fibre features.", field.name)
                values = dict.fromkeys(values, np.nan)
            return {"fov": np.full(len(table["label"]), field.name, object), **table}, values

        tables, values = zip(*self._map_fields("Finding fibres", measure_field), strict=True)
        write_csv(
            directory / "fiber_object_table.csv",
            {name: np.concatenate([table[name] for table in tables]) for name in tables[0]},
        )
        return list(values)

    def _resolve_channels(self, settings: SpatialSettings, names: Sequence[str]) -> list[str]:
        """Return the collagen channel followed by `names`, as spelled in the images."""
        return resolve_common_channels(
            list(self.fields.values()), filter(None, [settings.channels.collagen, *names])
        )

    def _compute_tile_features(self, settings: SpatialSettings, directory: Path) -> list[FeatureValues]:
        tile_channels = self._resolve_channels(
            settings, settings.matrix.tile_channels or settings.channels.matrix
        )
        mask_channels = self._resolve_channels(settings, settings.matrix.mask_channels or tile_channels)
        if len(tile_channels) < 2:
            raise InputError("Matrix tiles require a channel besides collagen. Add one to channels.matrix.")
        channels = list(dict.fromkeys([*tile_channels, *mask_channels]))

        def compute_percentiles(field: ImageField) -> list[float]:
            estimators = [StreamingPercentile(99.9, field.n_pixels, exclusive_minimum=0) for _ in channels]
            for estimator, channel in zip(estimators, channels, strict=True):
                estimator.add_values(field.read_channel(channel))
            return [estimator.get_percentile() for estimator in estimators]

        def measure_field(field: ImageField) -> matrix.MatrixTiles:
            scaled = {
                name: np.clip(field.read_channel(name) / np.float32(scale or 1), 0, 1)
                for name, scale in zip(channels, scales, strict=True)
            }
            mask_signal = np.sum([scaled[name] for name in mask_channels], axis=0)
            return matrix.measure_tiles(
                mask_signal, [scaled[name] for name in tile_channels], settings.matrix
            )

        scales = average_ignoring_nan(self._map_fields("Scaling the matrix", compute_percentiles))
        tiles = self._map_fields("Measuring matrix tiles", measure_field)
        classes = matrix.classify_tiles(self.backend, tiles, settings.matrix, settings.features.seed)
        columns = {
            "fov": [
                name for name, field_classes in zip(self.fields, classes, strict=True) for _ in field_classes
            ],
            "tile": np.concatenate([np.arange(len(field_classes)) for field_classes in classes]),
            "ecm_share": np.concatenate(
                [field_tiles.matrix_areas / field_tiles.pixel_counts for field_tiles in tiles]
            ),
            "class": np.array([*matrix.TILE_CLASSES, ""])[np.concatenate(classes)],
        }
        write_csv(directory / "ecm_tiles.csv", columns)
        return list(map(matrix.compute_tile_features, tiles, classes))

    def _compute_pixel_features(
        self, settings: SpatialSettings, directory: Path, areas: Sequence[float]
    ) -> list[FeatureValues]:
        fields, matrix_settings, seed = list(self.fields.values()), settings.matrix, settings.features.seed
        channel_roles = ChannelRoles(
            lineage=tuple(self._resolve_channels(settings, settings.channels.matrix))
        )
        clustering = cluster_pixels(
            self.backend, fields, directory, channel_roles, matrix_settings.pixels, seed
        )
        clusters, serial_backend = clustering.clusters, CpuBackend(1)
        mapping = ClusterMapping(
            clusters.metaclusters, [str(index + 1) for index in range(clusters.n_metaclusters)]
        )
        if matrix_settings.mapping:
            mapping = read_mapping(Path(matrix_settings.mapping), "pixel", clusters.counts > 0)
        mapping = mapping.merge_by_name()
        cluster_names, lookup = mapping.names, make_metacluster_lookup(mapping.metaclusters)
        write_csv(directory / "pixel_meta_cluster_mapping.csv", mapping.to_columns("pixel"))
        cluster_sizes, means = replace(clusters, metaclusters=mapping.metaclusters).aggregate_metaclusters()
        columns = {
            "pixel_meta_cluster_rename": cluster_names,
            **dict(zip(clusters.features, means.T, strict=True)),
        }
        write_csv(directory / "pixel_channel_avg_meta_cluster.csv", columns | {"count": cluster_sizes})
        sampling_probability = min(_MAX_SUBSAMPLE_FRACTION, _MAX_SUBSAMPLE_PIXELS / clusters.counts.sum())

        def subsample_windows(field: ImageField) -> np.ndarray:
            image = lookup[clustering.open_node_plane(field).read()]
            rng_key = derive_rng_key(seed, "matrix", field.name)
            is_sampled = generate_uniform(rng_key, image.size).reshape(image.shape) < sampling_probability
            is_sampled &= image > 0
            bands = matrix.iter_window_counts(image, len(cluster_names), matrix_settings.window, is_sampled)
            return np.concatenate(list(bands))

        def measure_field(field: ImageField) -> tuple[np.ndarray, np.ndarray, FeatureValues]:
            image = lookup[clustering.open_node_plane(field).read()]
            neighborhood_mask = np.zeros(image.shape, np.uint8)
            bands = matrix.iter_window_counts(image, len(cluster_names), matrix_settings.window, image > 0)
            neighborhood_mask[image > 0] = 1 + np.concatenate(
                [find_nearest_codes(serial_backend, band, centers)[0] for band in bands]
            )
            write_image(directory / f"{field.name}_pixel_mask.tiff", image)
            write_image(directory / f"{field.name}_neighborhood_mask.tiff", neighborhood_mask)
            cluster_sizes = np.bincount(image.ravel(), minlength=len(cluster_names) + 1)[1:]
            neighborhood_sizes = np.bincount(neighborhood_mask.ravel(), minlength=len(centers) + 1)[1:]
            return cluster_sizes, neighborhood_sizes, matrix.compute_shape_features(image, cluster_names)

        centers = fit_best_centers(
            self.backend,
            np.concatenate(self._map_fields("Sampling the matrix", subsample_windows)),
            matrix_settings.neighbourhoods,
            seed,
        )
        neighborhood_names = [str(number) for number in range(1, len(centers) + 1)]
        counts = {f"cluster_{name}": column for name, column in zip(cluster_names, centers.T, strict=True)}
        write_csv(directory / "neighborhoods.csv", {"neighborhood": neighborhood_names, **counts})
        return [
            matrix.compute_pixel_count_features("cluster", cluster_names, cluster_sizes, area)
            | shape_values
            | matrix.compute_pixel_count_features(
                "neighborhood", neighborhood_names, neighborhood_sizes, area
            )
            for (cluster_sizes, neighborhood_sizes, shape_values), area in zip(
                self._map_fields("Measuring the matrix", measure_field), areas, strict=True
            )
        ]
