"""A simulated imaging cohort: tumour nests in stroma, with lymphoid follicles and vessels."""

import numpy as np
import pyarrow as pa

from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.io.arrays import from_numpy, make_string_column

MARKERS = (
    *("CD45", "CD3", "CD4", "CD8", "FoxP3", "CD20", "CD21", "CD138", "CD56"),
    *("CD68", "CD163", "CD11b", "CD11c", "HLA-DR", "CD15", "MPO", "CD31", "CD34"),
    *("SMA", "Vimentin", "PanCK", "E-cadherin", "Ki67", "PD-1", "PD-L1"),
)
TYPES = {
    # Positive markers, and relative abundance in stroma, nests, follicles and vessels.
    "Tumour": ("PanCK E-cadherin", (1, 70, 0, 0)),
    "Proliferating tumour": ("PanCK E-cadherin Ki67", (0, 20, 0, 0)),
    "Fibroblast": ("SMA Vimentin", (40, 1, 2, 10)),
    "Endothelial": ("CD31 CD34 Vimentin", (2, 0, 1, 80)),
    "CD4 T cell": ("CD45 CD3 CD4", (14, 1, 20, 2)),
    "CD8 T cell": ("CD45 CD3 CD8", (12, 4, 5, 2)),
    "Regulatory T cell": ("CD45 CD3 CD4 FoxP3", (3, 0, 3, 0)),
    "B cell": ("CD45 CD20 CD21 HLA-DR", (2, 0, 65, 0)),
    "Plasma cell": ("CD45 CD138", (4, 0, 1, 0)),
    "NK cell": ("CD45 CD56", (1.5, 0.3, 0, 0)),
    "Macrophage": ("CD45 CD68 CD163 CD11b", (14, 3, 1, 2)),
    "Dendritic cell": ("CD45 CD11c HLA-DR", (3, 0.5, 2, 0)),
    "Neutrophil": ("CD15 MPO CD11b", (4, 0.5, 0, 4)),
}
_CELL_SPACING = 14


def simulate_tissue_cohort(
    n_cells: int = 40_000, n_samples: int = 8, seed: int = 0, gain_sigma: float = 0.15
) -> pa.Table:
    """Return a table of `sample`, `cell_id`, `x`, `y`, raw marker intensities and the true `cell_type`.

    Samples differ in tumour fraction and in each marker's gain, whose logarithm has the SD `gain_sigma`.
    """
    rng = np.random.default_rng(derive_rng_key(seed, "tissue"))
    is_positive = np.array([np.isin(MARKERS, markers.split()) for markers, _ in TYPES.values()])
    cumulative_abundance = np.cumsum([weights for _, weights in TYPES.values()], axis=0).T
    brightness = rng.lognormal(2, 0.5, len(MARKERS))
    tables = []
    for index, cell_count in enumerate(np.diff(np.arange(n_samples + 1) * n_cells // n_samples)):
        coordinates = rng.random((cell_count, 2))
        cumulative_weights = cumulative_abundance[_assign_zones(coordinates, rng.uniform(0.15, 0.75), rng)]
        types = (cumulative_weights < rng.random((cell_count, 1)) * cumulative_weights[:, -1:]).sum(axis=1)
        signal = is_positive[types] * rng.lognormal(0, 0.3, (cell_count, len(MARKERS)))
        values = (signal + rng.gamma(2, 0.05, signal.shape)) * rng.lognormal(0, 0.15, (cell_count, 1))
        values *= brightness * rng.lognormal(0, gain_sigma, len(MARKERS))
        coordinates = (coordinates * _CELL_SPACING * np.sqrt(cell_count)).round(1)
        columns = {
            "sample": make_string_column([f"core_{index + 1:02}"]).take(
                from_numpy(np.zeros(cell_count, np.int8))
            ),
            "cell_id": from_numpy(np.arange(1, cell_count + 1)),
            **dict(zip("xy", map(from_numpy, coordinates.T), strict=True)),
            **dict(zip(MARKERS, map(from_numpy, values.astype(np.float32).T), strict=True)),
            "cell_type": make_string_column(list(TYPES)).take(from_numpy(types)),
        }
        tables.append(pa.Table.from_arrays(list(columns.values()), list(columns)))
    return pa.concat_tables(tables)


def _assign_zones(coordinates: np.ndarray, tumor_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return each cell's zone: 0 for stroma, 1 for nests, 2 for follicles and 3 for vessels."""

    def generate_random_field(frequency: float) -> np.ndarray:
        return np.cos(coordinates @ rng.normal(0, frequency, (2, 6)) + rng.uniform(0, 2 * np.pi, 6)).sum(
            axis=1
        )

    nest_field = generate_random_field(9)
    zones = (nest_field > np.quantile(nest_field, 1 - tumor_fraction)).astype(np.int64)
    follicle_distances = np.linalg.norm(coordinates[:, None] - rng.random((3, 2)), axis=2).min(axis=1)
    zones[(zones == 0) & (follicle_distances < 0.11)] = 2
    zones[(zones == 0) & (np.abs(generate_random_field(5)) < 0.08)] = 3
    return zones
