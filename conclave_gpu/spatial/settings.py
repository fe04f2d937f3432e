"""The sections of the imaging settings file that configure features and outcome models.

Defaults are those of Greenwald, Nederlof et al. (extended methods, version 3). Lengths are in the units of
x and y, which with images are pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import Bounds, OneOf, ValidatedSettings, parse_setting
from conclave_gpu.core.settings_layers import merge_layers, parse_assignment, read_settings_file
from conclave_gpu.imaging.settings import ImagingSettings, NameTuple, PixelSettings

_MAX_VALUE = 1e12
_REGIONAL_FEATURE_TYPES = (
    *("density", "density_ratio", "density_proportion", "region_diversity", "cell_diversity"),
    *("functional_marker", "morphology", "linear_distance", "mixing_score", "kmeans_cluster"),
)

_NamePairs = tuple[tuple[str, str], ...]
_PositiveNumber = Annotated[float, Bounds(1e-12, _MAX_VALUE)]
_NonNegativeNumber = Annotated[float, Bounds(0, _MAX_VALUE)]
_Fraction = Annotated[float, Bounds(0, 1)]
_Count = Annotated[int, Bounds(0, 10**9)]
_Seed = Annotated[int, Bounds(0, 2**63)]


@dataclass(frozen=True)
class FeatureSettings(ValidatedSettings):
    unknown_types: NameTuple = (
        "Unknown",
        "Unassigned",
        "Unlabeled",
        "Unlabelled",
        "Unclassified",
        "Unidentified",
    )
    radius: _PositiveNumber = 50.0
    neighbourhood_radius: _PositiveNumber | None = None
    strict_radius: bool = False
    area_reach: _PositiveNumber = 25.0
    occupied_area_only: bool = False
    min_cells: Annotated[int, Bounds(1, 10**9)] = 5
    few_cells: _Count = 500
    field_wide: tuple[Annotated[str, OneOf(_REGIONAL_FEATURE_TYPES)], ...] = ()
    """Feature types that are not computed per compartment."""
    groups: dict[str, NameTuple] = field(default_factory=dict)
    ratios: _NamePairs = ()
    min_density: _PositiveNumber = 0.0005
    add_min_density: bool = False
    empty_diversity: Annotated[float, Bounds(0, 0)] | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    threshold_rule: Literal["modes", "median_sd"] = "modes"
    """How a marker that `thresholds` omits gets its threshold."""
    threshold_scale: _PositiveNumber = 1.0
    double_positives: bool = False
    always_keep: dict[str, NameTuple] = field(default_factory=dict)
    marker_ratios: _NamePairs = ()
    marker_floors: dict[str, _PositiveNumber] = field(default_factory=dict)
    morphology: NameTuple | None = None
    cancer_morphology: NameTuple | None = None
    own_type_distances: bool = False
    mixing: Literal["cell", "homogeneous", "percent"] = "cell"
    mixing_pairs: _NamePairs = ()
    mixing_min_cells: _Count = 200
    mixing_max_ratio: Annotated[float, Bounds(1, _MAX_VALUE)] = 5.0
    neighbourhoods: Annotated[int, Bounds(0, 200)] = 12
    neighbourhood_cells: Annotated[int, Bounds(1000, 10**7)] = 20_000
    min_positive: _Fraction = 0.05
    min_present: _Fraction = 0.15
    max_correlation: _Fraction = 0.8
    max_rival_correlation: _Fraction = 0.7
    seed: _Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for marker_pair in self.marker_ratios:
            for marker in marker_pair:
                if marker not in self.marker_floors:
                    raise InputError(
                        f"features.marker_ratios uses {marker!r}. Give it a value in features.marker_floors."
                    )

    @property
    def empty_region_diversity(self) -> float:
        """The diversity of a region without cells."""
        return math.nan if self.empty_diversity is None else self.empty_diversity


@dataclass(frozen=True)
class CompartmentSettings(ValidatedSettings):
    border: Annotated[int, Bounds(0, 10_000)] = 50
    blur: Annotated[float, Bounds(0, 100)] = 10.0
    cancer_threshold: _NonNegativeNumber = 0.0015
    cell_share: _Fraction = 0.3
    min_area: _Count = 7_000
    max_hole: _Count = 1_000
    slide_threshold: _NonNegativeNumber = 350.0
    slide_min_area: _Count = 5_000
    slide_margin: Annotated[int, Bounds(0, 10_000)] = 15
    aggregate_min_area: _Count = 25_000
    aggregate_max_hole: _Count = 7_000
    aggregate_features: bool = False


@dataclass(frozen=True)
class FiberSettings(ValidatedSettings):
    ridge_cutoff: _NonNegativeNumber = 0.1
    min_area: Annotated[int, Bounds(1, 10**9)] = 15
    alignment: Literal["mean", "root"] = "mean"
    neighbours: Annotated[int, Bounds(1, 100)] = 5
    tile: Annotated[int, Bounds(16, 10**6)] = 512
    tile_summary: Literal["mean", "max"] = "mean"
    min_fibres: Annotated[int, Bounds(1, 10**6)] = 5


@dataclass(frozen=True)
class MatrixSettings(ValidatedSettings):
    tile_channels: NameTuple = ()
    """The channels that tiles are clustered by; `channels.matrix` if empty."""
    mask_channels: NameTuple = ()
    """The channels that define the matrix mask; `tile_channels` if empty."""
    tile: Annotated[int, Bounds(16, 10**6)] = 256
    threshold: _NonNegativeNumber = 0.1
    min_share: _Fraction = 0.1
    pixels: PixelSettings = PixelSettings()  # noqa: RUF009 (frozen)
    mapping: str | None = None
    """An edited copy of pixel_meta_cluster_mapping.csv, which names and merges the pixel clusters."""
    window: Annotated[int, Bounds(2, 10_000)] = 100
    neighbourhoods: Annotated[int, Bounds(1, 200)] = 5


@dataclass(frozen=True)
class OutcomeSettings(ValidatedSettings):
    min_patients: Annotated[int, Bounds(2, 10**6)] = 3
    permutations: Annotated[int, Bounds(0, 100_000)] = 100
    top: Annotated[int, Bounds(1, 10**6)] = 100
    folds: Annotated[int, Bounds(2, 20)] = 3
    repeats: Annotated[int, Bounds(0, 1000)] = 10
    holdout: Annotated[float, Bounds(0.05, 0.8)] = 0.3
    cohort_fitted: bool = True
    """Whether models may use features whose thresholds or clusters were fitted on all fields."""
    seed: _Seed = 0


@dataclass(frozen=True)
class SpatialSettings(ImagingSettings):
    features: FeatureSettings = FeatureSettings()
    compartments: CompartmentSettings = CompartmentSettings()
    fibres: FiberSettings = FiberSettings()
    matrix: MatrixSettings = MatrixSettings()
    outcomes: OutcomeSettings = OutcomeSettings()


_BASE_LAYER = {"matrix": {"pixels": {"metaclusters": 15, "training_share": 0.5}}}
PRESETS: dict[str, dict[str, Any]] = {
    "protocol": {},
    "spacecat": {
        "features": {
            "neighbourhood_radius": 100,
            "strict_radius": True,
            "occupied_area_only": True,
            "field_wide": ["morphology", "linear_distance", "mixing_score"],
            "add_min_density": True,
            "empty_diversity": 0,
            "threshold_rule": "median_sd",
            "double_positives": True,
            "own_type_distances": True,
            "mixing": "homogeneous",
            "max_correlation": 0.7,
        },
        "compartments": {"border": 51},
        "fibres": {"alignment": "root", "neighbours": 4, "tile_summary": "max"},
    },
}
"""The preset spacecat holds the values in which the reference code differs from the protocol."""


def build_spatial_settings(
    path: Path | None = None, preset: str = "protocol", assignments: Sequence[str] = ()
) -> SpatialSettings:
    """Apply `preset`, the file at `path`, then `assignments`, whose default section is `features`."""
    preset = parse_setting(Annotated[str, OneOf(tuple(PRESETS))], preset, "--preset")
    overrides = _read_overrides(path, assignments, "features")
    return parse_setting(
        SpatialSettings, merge_layers(SpatialSettings, _BASE_LAYER, PRESETS[preset], overrides)
    )


def read_outcome_overrides(path: Path | None, assignments: Sequence[str]) -> dict[str, Any]:
    """Validate the file at `path` and `assignments`, and return their values for the section `outcomes`."""
    overrides = _read_overrides(path, assignments, "outcomes")
    parse_setting(SpatialSettings, overrides)
    return overrides.get("outcomes", {})


def apply_assignment(settings: SpatialSettings, assignment: str) -> SpatialSettings:
    """Return `settings` with one `assignment`, such as `radius=30` or `compartments.border=25`."""
    layer = parse_assignment(assignment, SpatialSettings, "features")
    return parse_setting(SpatialSettings, merge_layers(SpatialSettings, asdict(settings), layer))


def _read_overrides(path: Path | None, assignments: Sequence[str], default_section: str) -> dict[str, Any]:
    return merge_layers(
        SpatialSettings,
        read_settings_file(path) if path else {},
        *(parse_assignment(text, SpatialSettings, default_section) for text in assignments),
    )
