"""Readers for the keys and values of result files, independent of the package's readers."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import tifffile
import yaml

# The values of these keys depend on the machine or the release.
_RUNTIME_KEYS = {"device", "implementation", "packages", "ran", "seconds", "version"}


def assert_equal_cells(directory, expected_directory):
    cells = pd.read_parquet(Path(directory, "cells.parquet"))
    expected = pd.read_parquet(Path(expected_directory, "cells.parquet"))
    pd.testing.assert_frame_equal(cells, expected, check_exact=True)


def list_files(directory):
    """Return the relative paths of the files in `directory`, excluding locks and checkpoints."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(path for path in paths if not str(path).startswith("."))


def read_entries(path):
    """Return the arrays, columns or manifest values in `path` by key; empty for HTML reports and plots."""
    match path.suffix:
        case ".json" | ".yaml":
            parse = json.loads if path.suffix == ".json" else yaml.safe_load
            text = path.read_text().replace(f"{Path.cwd()}/", "")  # the archive's paths are relative
            return flatten_mapping(parse(text))
        case ".jsonl":
            return dict(pd.read_json(path, lines=True).items())
        case ".csv":
            return dict(pd.read_csv(path).items())
        case ".parquet":
            return dict(pd.read_parquet(path).items())
        case ".npz":
            return _read_arrays(path)
        case ".h5ad":
            return _read_dataset_names(path)
        case ".tiff":
            return {"pixels": tifffile.imread(path)}
    return {}


def flatten_mapping(mapping, prefix=""):
    """Join nested keys with slashes. A list of mappings is keyed by index."""
    entries = {}
    for key, value in mapping.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        if key in _RUNTIME_KEYS:
            entries[f"{prefix}{key}"] = None
        elif isinstance(value, dict) and value:
            entries |= flatten_mapping(value, f"{prefix}{key}/")
        else:
            entries[f"{prefix}{key}"] = value
    return entries


def _read_dataset_names(path):
    names = []
    with h5py.File(path) as file:
        file.visit(names.append)
        # The members of other groups, such as categoricals, are named by anndata.
        return dict.fromkeys(
            name for name in names if file[name].parent.attrs["encoding-type"] in ("dict", "dataframe")
        )


def _read_arrays(path):
    with np.load(path) as stored:
        arrays = dict(stored)
    if path.name == "raw_values.npz":
        arrays |= flatten_mapping(json.loads(arrays.pop("names").tobytes()), "names/")
    return arrays
