"""The imaging settings file: the roles of channels and cell types, and the parameters of each stage.

Defaults are those of Greenwald, Nederlof et al. (extended methods, version 3). To add a setting or a section,
add a field: it is validated against its annotation.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from conclave_gpu.algorithms.som.settings import GridShape, SomAlgorithm
from conclave_gpu.backends.protocol import MAX_CODES
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import Bounds, ValidatedSettings, normalize_key, parse_setting
from conclave_gpu.core.settings_layers import read_settings_file

NameTuple = tuple[str, ...]


@dataclass(frozen=True)
class ChannelRoles(ValidatedSettings):
    names: NameTuple = ()
    """The plane names, in order, for multi-channel files that do not store them."""
    lineage: NameTuple = ()
    """The channels that Pixie clusters; all channels if empty."""
    smoothed: NameTuple = ()
    nuclear_include: NameTuple = ()
    nuclear_exclude: NameTuple = ()
    functional: NameTuple = ()
    cancer: str | None = None
    """An epithelial marker, such as E-cadherin."""
    slide: str | None = None
    """A channel that is bright where there is no tissue, such as gold."""
    collagen: str | None = None
    matrix: NameTuple = ()
    """Markers of the extracellular matrix."""


@dataclass(frozen=True)
class TypeRoles(ValidatedSettings):
    """Each field lists cell types from any level of the hierarchy."""

    cancer: NameTuple = ()
    t_cells: NameTuple = ()
    b_cells: NameTuple = ()
    immune: NameTuple = ()
    structural: NameTuple = ()
    ambiguous: NameTuple = ()
    """Types that may contain mislabelled cancer cells; if empty, the audit uses all non-cancer types."""


@dataclass(frozen=True)
class MapSettings(ValidatedSettings):
    grid: GridShape = (15, 15)
    metaclusters: Annotated[int, Bounds(1, MAX_CODES)] = 33
    algorithm: SomAlgorithm = "batch"
    passes: Annotated[int, Bounds(1, 10_000)] | None = None
    z_limit: Annotated[float, Bounds(0.1, 1e6)] = 3.0


@dataclass(frozen=True)
class PixelSettings(MapSettings):
    channel_percentile: Annotated[float, Bounds(90, 100)] = 99.9
    blur: Annotated[float, Bounds(0, 100)] = 2.0
    smoothing: Annotated[float, Bounds(0, 100)] = 6.0
    dim_percent: Annotated[float, Bounds(0, 50)] = 5.0
    dim_measured: Literal["blurred", "unblurred"] = "blurred"
    dim_scope: Literal["field", "cohort"] = "field"
    share_percentile: Annotated[float, Bounds(90, 100)] = 99.9
    training_share: Annotated[float, Bounds(1e-6, 1)] = 0.1
    training_pixels: Annotated[int, Bounds(1000, 100_000_000)] = 2_000_000


@dataclass(frozen=True)
class CellSettings(MapSettings):
    percentile: Annotated[float, Bounds(50, 100)] = 99.9


@dataclass(frozen=True)
class RelabelRule(ValidatedSettings):
    """Relabels cells of `clusters` as `name` if their mean `marker` is in (`above`, `below`)."""

    clusters: NameTuple
    name: str
    marker: str | None = None
    above: float | None = None
    below: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.marker is None) != (self.above is None and self.below is None):
            raise InputError(
                f"The rule for {self.name!r} needs both a marker and above or below, or neither."
            )


@dataclass(frozen=True)
class AuditSettings(ValidatedSettings):
    radius: Annotated[float, Bounds(1, 1000)] = 50.0
    cancer_percent: Annotated[float, Bounds(0, 100)] = 70.0


@dataclass(frozen=True)
class ImagingSettings(ValidatedSettings):
    channels: ChannelRoles = ChannelRoles()
    cell_types: TypeRoles = TypeRoles()
    pixels: PixelSettings = PixelSettings()
    cells: CellSettings = CellSettings()
    rules: tuple[RelabelRule, ...] = ()
    hierarchy: dict[str, dict[str, NameTuple]] = field(default_factory=dict)
    """From fine to broad: each level's column, its groups, and their members in the previous level."""
    audit: AuditSettings = AuditSettings()


SPATIAL_SECTIONS = ("features", "compartments", "fibres", "matrix", "outcomes")
"""The sections of the shared settings file that only `features` and `associate` read."""


def read_imaging_settings(path: str | Path | None) -> ImagingSettings:
    """Return the settings in the YAML file at `path`, or the defaults if `path` is None."""
    if path is None:
        return ImagingSettings()
    layer = read_settings_file(Path(path))
    sections = {key: value for key, value in layer.items() if normalize_key(key) not in SPATIAL_SECTIONS}
    try:
        return parse_setting(ImagingSettings, sections)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
