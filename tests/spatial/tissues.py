"""Small synthetic cohorts, and a reader for the output of `conclave features`."""

import numpy as np
import pandas as pd

from conclave_gpu.spatial.feature_directory import load_feature_table

BROAD_TYPE_BY_CLUSTER = {
    "Cancer_1": "Cancer",
    "Cancer_2": "Cancer",
    "CD4T": "T",
    "CD8T": "T",
    "Treg": "T",
    "B": "B",
}
TYPE_COLUMNS = ("cell_cluster", "cell_cluster_broad")


def make_spatial_cohort(n_fields=3, cells_per_field=350, seed=0, field_width=450):
    """Return a cell table with integer coordinates, so that some distances equal 0 or the exact radius."""
    rng = np.random.default_rng(seed)
    field_tables = []
    for field_index in range(n_fields):
        x, y = 10.0 * rng.integers(0, field_width // 10, (2, cells_per_field))
        x[-1] = 5 * field_width
        proportions = np.append(0.95 * rng.dirichlet(np.full(len(BROAD_TYPE_BY_CLUSTER), 4)), 0.05)
        types = rng.choice([*BROAD_TYPE_BY_CLUSTER, "Unknown"], cells_per_field, p=proportions)
        columns = {
            "fov": f"fov{field_index + 1}",
            "x": x,
            "y": y,
            "cell_cluster": types,
            "cell_cluster_broad": [BROAD_TYPE_BY_CLUSTER.get(name, name) for name in types],
            "compartment": np.where(x < rng.uniform(0.3, 0.7) * field_width, "cancer_core", "stroma_core"),
            "area": rng.integers(100, 400, cells_per_field),
            "eccentricity": rng.integers(0, 64, cells_per_field) / 64,
            "Ki67": np.where(
                rng.random(cells_per_field) < 0.05, np.nan, rng.integers(0, 256, cells_per_field) / 64
            ),
            "PD1": rng.integers(-20, 256, cells_per_field) / 64,
        }
        field_tables.append(pd.DataFrame(columns))
    return pd.concat(field_tables, ignore_index=True)


def read_raw_values(features_directory):
    """Return the unfiltered values in `features_directory`, with a row per feature and a column per field."""
    table = load_feature_table(features_directory)[0]
    names = [feature.feature_name_unique for feature in table.features]
    return pd.DataFrame(table.values, names, [info.fov for info in table.fields])
