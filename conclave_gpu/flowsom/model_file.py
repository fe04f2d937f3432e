"""A FlowSOM model as one JSON file, with the markers and the input settings of its training."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.algorithms.som.flowsom import FlowSomModel, SomModel
from conclave_gpu.algorithms.som.metaclusters import MetaclusterSettings
from conclave_gpu.algorithms.som.outliers import NodeProfile
from conclave_gpu.algorithms.som.scaling import MarkerScaling
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.transforms import apply_transform
from conclave_gpu.results.outputs import write_json

MODEL_FILE_NAME = "model.json"
_MODEL_KIND = "conclave flowsom model"
_FORMAT_VERSION = 1
_FIXED_INPUT_SETTINGS = ("markers", "transform", "cofactor", "logicle_top", "compartment")
"""The input settings that determine the marker values, which cannot differ from those of training."""


class StoredFlowSomModel(NamedTuple):
    """A model fitted in Python has no `input_settings`, and no `markers` if its input had no column names."""

    model: FlowSomModel
    markers: list[str] | None
    input_settings: InputSettings | None

    def transform_cells(self, backend: Backend, cells: Array) -> Array:
        """Return `cells` after the transform that was applied to the training files."""
        if self.input_settings is None or self.input_settings.transform == "none":
            return cells
        cells = cells.copy()
        apply_transform(cells, self.input_settings, backend.xp)
        return cells

    def resolve_input_settings(self, overrides: dict[str, Any]) -> InputSettings:
        """Return the input settings of training with `overrides`, which must not change marker values."""
        training_settings = self.input_settings or InputSettings(
            markers=tuple(self.markers) if self.markers else None
        )
        normalized_overrides = InputSettings(
            **{name: overrides[name] for name in ("markers", "compartment") if name in overrides}
        )
        for name in _FIXED_INPUT_SETTINGS:
            stored_value = getattr(training_settings, name)
            requested_value = getattr(normalized_overrides, name) or overrides.get(name)
            is_fixed = stored_value is not None or (self.input_settings is not None and name != "compartment")
            is_different = str(requested_value).lower() != str(stored_value).lower()
            if is_fixed and requested_value is not None and is_different:
                raise InputError(
                    f"The model fixes --{name.replace('_', '-')} to {stored_value}; got {requested_value}. "
                    "Omit that option."
                )
        input_settings = training_settings.adapt_to_new_files(overrides)
        if input_settings.transform is None and input_settings.cofactor is None:
            raise InputError(
                "This model was fitted in Python, so its transform is unknown. Give --transform "
                "(none, if the files contain the values that it was fitted on)."
            )
        if len(input_settings.markers or ()) != (marker_count := self.model.som.codes.shape[1]):
            raise InputError(
                f"This model has no marker names. Pass its {marker_count} markers in order to --markers."
            )
        return input_settings


def save_model(path: Path, stored_model: StoredFlowSomModel) -> None:
    """Write `stored_model` to `path`. Every number is read back bit for bit."""
    model, som = stored_model.model, stored_model.model.som
    arrays = {
        "codes": som.codes,
        "centre": som.scaling.center,
        "factor": som.scaling.factor,
        "counts": model.profile.counts,
        "medians": model.profile.medians,
        "mads": model.profile.mads,
        "distance_medians": model.profile.distance_medians,
        "distance_mads": model.profile.distance_mads,
    }
    content = {
        "kind": _MODEL_KIND,
        "format": _FORMAT_VERSION,
        "markers": stored_model.markers,
        "reading": stored_model.input_settings and stored_model.input_settings.as_dict(),
        "som": asdict(som.settings),
        "metaclustering": asdict(model.metacluster_settings),
        "seed": som.seed,
        "scale": som.scale,
        "importance": som.importance,
        "n_steps": som.n_steps,
        "metaclusters": model.metaclusters.tolist(),
        **{
            name: np.where(np.isnan(values), np.array(None), values).tolist()
            for name, values in arrays.items()
        },
    }
    write_json(path, content)


def is_model_file(path: Path) -> bool:
    """Return whether the file `path` starts with the header that `save_model` writes."""
    with path.open("rb") as file:
        return _MODEL_KIND.encode() in file.read(100)


def load_model(path: Path) -> StoredFlowSomModel:
    """Read the model file `path`, or the model in the result directory `path`."""
    path = path / MODEL_FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no model at {path}. Pass a directory written by `conclave flowsom`.")
    try:
        content = json.loads(path.read_bytes())
        if content["kind"] != _MODEL_KIND:
            raise ValueError(f"kind must be {_MODEL_KIND!r}; got {content['kind']!r}")
        if content["format"] <= _FORMAT_VERSION:
            return _parse_model(content)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a FlowSOM model, or is corrupt ({error!r}). Save it again."
        ) from error
    raise InputError(
        f"{path} was written by a later release: its format is {content['format']}, but this release reads "
        f"up to {_FORMAT_VERSION}. Upgrade conclave-gpu."
    )


def _parse_model(content: dict[str, Any]) -> StoredFlowSomModel:
    settings, markers = SomSettings(**content["som"]), content["markers"]
    node_count, marker_count = settings.n_nodes, len(markers or content["centre"])

    def parse_array(
        name: str, *shape: int, dtype: type = np.float32, allow_missing: bool = False
    ) -> np.ndarray:
        values = np.array(content[name], np.float64)
        if values.shape != shape or not (allow_missing or np.isfinite(values).all()):
            raise ValueError(f"{name} must be finite numbers of shape {shape}; got shape {values.shape}")
        return values.astype(dtype)

    scaling = MarkerScaling(parse_array("centre", marker_count), parse_array("factor", marker_count))
    seed, scale, importance = int(content["seed"]), content["scale"], content["importance"]
    codes = parse_array("codes", node_count, marker_count)
    som = SomModel(settings, seed, scale, importance, scaling, codes, int(content["n_steps"]))
    profile = NodeProfile(
        parse_array("counts", node_count, dtype=np.int64),
        parse_array("medians", node_count, marker_count, allow_missing=True),
        parse_array("mads", node_count, marker_count, allow_missing=True),
        parse_array("distance_medians", node_count, allow_missing=True),
        parse_array("distance_mads", node_count, allow_missing=True),
    )
    metaclusters = parse_array("metaclusters", node_count, dtype=np.int32)
    if not 0 <= metaclusters.min() <= metaclusters.max() < node_count:
        raise ValueError(
            f"metaclusters must be in [0, {node_count - 1}]; got {metaclusters.min()} to {metaclusters.max()}"
        )
    model = FlowSomModel(som, MetaclusterSettings(**content["metaclustering"]), metaclusters, profile)
    return StoredFlowSomModel(model, markers, content["reading"] and InputSettings(**content["reading"]))
