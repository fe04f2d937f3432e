"""Clusterings and models as JSON, NumPy arrays and Parquet. Nothing is pickled."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.consensus.clustering import Clustering
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.network import NETWORK
from conclave_gpu.consensus.storage import array_keys
from conclave_gpu.consensus.storage.model_validation import validate_model
from conclave_gpu.core.cell_types import Vocabulary
from conclave_gpu.core.errors import InputError
from conclave_gpu.io.arrays import from_numpy, make_dictionary_column, to_numpy
from conclave_gpu.results.arrays import load_arrays, save_arrays
from conclave_gpu.results.manifest import FORMAT_VERSION, read_versioned_json
from conclave_gpu.results.outputs import write_json, write_parquet


def save_clustering(directory: Path, clustering: Clustering, sample_names: list[str]) -> None:
    columns = {
        "row": from_numpy(clustering.rows),
        "sample": make_dictionary_column(clustering.sample_ids, sample_names),
        **{method: from_numpy(ids) for method, ids in clustering.clusters.items()},
        **{f"umap_{axis + 1}": from_numpy(clustering.embedding[:, axis]) for axis in range(2)},
    }
    write_parquet(
        directory / "clusters.parquet", [pa.Table.from_arrays(list(columns.values()), list(columns))]
    )
    arrays = {
        "values": clustering.values,
        "samples": clustering.sample_ids,
        "sample_keys": clustering.sample_keys,
        "weights": clustering.weights,
    }
    save_arrays(directory / "clustering.npz", arrays | array_keys.pack_normalizer(clustering.normalizer))


def load_clustering(directory: Path, markers: list[str], methods: Iterable[str]) -> Clustering:
    arrays = load_arrays(directory / "clustering.npz")
    try:
        table = pq.ParquetFile(directory / "clusters.parquet").read()
        rows, umap_x, umap_y, *clusters = (
            np.array(to_numpy(table[name])) for name in ("row", "umap_1", "umap_2", *methods)
        )
    except (pa.ArrowInvalid, KeyError) as error:
        raise InputError(
            f"{directory / 'clusters.parquet'} is corrupt. Cluster again in a new directory."
        ) from error
    return Clustering(
        markers,
        array_keys.unpack_normalizer(arrays),
        arrays["sample_keys"],
        rows,
        arrays["samples"],
        arrays["values"],
        np.column_stack([umap_x, umap_y]),
        dict(zip(methods, clusters, strict=True)),
        weights=arrays.get("weights"),
    )


def save_model(directory: Path, model: Model) -> None:
    arrays = array_keys.pack_normalizer(model.normalizer) | array_keys.pack_template(model.template)
    if model.network is not None:
        arrays |= array_keys.pack_network(model.network)
    save_arrays(directory / "arrays.npz", {"sample_keys": model.sample_keys, **arrays})
    metadata = {
        "format_version": FORMAT_VERSION,
        "markers": model.markers,
        "types": model.vocabulary.types,
        "notes": model.notes,
        "settings": model.settings.as_dict(),
    }
    write_json(directory / "model.json", metadata)


def load_model(directory: Path) -> Model:
    metadata, arrays = read_versioned_json(directory / "model.json"), load_arrays(directory / "arrays.npz")
    try:
        settings = Settings.restore(metadata["settings"])
        if int(metadata["format_version"]) == 1:  # breaks ties by the lowest vocabulary index
            arrays["template.type_order"] = np.arange(len(metadata["types"]), dtype=np.int32)
        has_network = settings.classify == NETWORK
        model = Model(
            settings,
            metadata["markers"],
            array_keys.unpack_normalizer(arrays),
            arrays["sample_keys"],
            Vocabulary(metadata["types"]),
            array_keys.unpack_template(arrays),
            metadata["notes"],
            array_keys.unpack_network(arrays) if has_network else None,
        )
        validate_model(model)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"{error} is missing." if isinstance(error, KeyError) else error
        raise InputError(
            f"The model in {directory} is corrupt: {reason} Copy it again, or repeat the run."
        ) from error
    return model
