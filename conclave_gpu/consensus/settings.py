"""The settings that affect the result of a consensus run. The device and thread count do not."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Self

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.methods import Method
from conclave_gpu.core.settings import (
    Bounds,
    OneOf,
    ValidatedSettings,
    normalize_key,
    parse_setting,
    resolve_keys,
)
from conclave_gpu.core.settings_layers import merge_layers

PRESETS: dict[str, dict[str, Any]] = {
    "default": {"parameters": {"phenograph": {"n_neighbors": 20, "resolution": 1.6}}},
    "paper": {
        "normalize": "zscore",
        "sampling": "stratified_equal",
        "landmarks": None,
        "relabel": "umap_vote",
        "classify": "umap_vote",
        "safeguards": False,
        "parameters": {
            "flowsom": {
                "algorithm": "online",
                "rlen": 10,
                "metaclustering": "consensus",
                "n_clusters": None,
                "max_clusters": 50,
            }
        },
    },
}
_MAX_METHODS = 15
_METHOD_NAME_PATTERN = r"[a-z][a-z0-9_]{0,63}"
_RESERVED_NAMES = ("cell", "consensus", "input", "n", "row", "sample", "umap_1", "umap_2")
"""A method's name becomes part of column and file names, in which these already have a meaning."""
_SCIENTIFIC_NOTATION_PATTERN = r"[-+]?\d+\.?\d*[eE][-+]?\d+"

_PresetName = Annotated[str, OneOf(tuple(PRESETS))]
_CellCount = Annotated[int, Bounds(50, 2_000_000)]


@dataclass(frozen=True)
class Settings(ValidatedSettings):
    """Create with `Settings.build`, which applies the preset. docs/settings.md explains each field."""

    preset: _PresetName = "default"
    seed: Annotated[int, Bounds(0, 2**63 - 1)] = 0
    normalize: str = "aligned"
    per_sample: bool = True
    sampling: str = "balanced"
    sample_size: _CellCount = 20_000
    landmarks: _CellCount | None = 2_000
    reduce: str = "none"
    methods: tuple[str, ...] = ("phenograph", "kmeans", "flowsom")
    clusterers: dict[str, Any] = field(default_factory=dict)
    """For each method that is not built in, the import path of its class, or an instance."""
    min_votes: Annotated[int, Bounds(1, _MAX_METHODS)] | None = None
    template_size: Annotated[int, Bounds(1, 100_000)] = 500
    n_neighbours: Annotated[int, Bounds(1, 127)] = 25
    relabel: str = "neighbours"
    classify: str = "network"
    safeguards: bool = True
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    input: InputSettings = field(default_factory=InputSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        # These are checked against the stages' registries before a run starts.
        for stage in "normalize", "sampling", "reduce", "relabel", "classify":
            object.__setattr__(self, stage, getattr(self, stage).lower())
        if not 1 <= len(set(self.methods)) == len(self.methods) <= _MAX_METHODS:
            raise InputError(
                f"methods must list 1 to {_MAX_METHODS} different methods; got {list(self.methods)}."
            )
        for name in (*self.methods, *self.clusterers):
            if name in _RESERVED_NAMES or not re.fullmatch(_METHOD_NAME_PATTERN, name):
                raise InputError(
                    f"{name!r} cannot be a method's name. Use lower-case letters, digits and underscores, "
                    f"and none of {', '.join(_RESERVED_NAMES)}."
                )
        if self.required_votes > len(self.methods):
            raise InputError(f"min_votes is {self.min_votes}, but only {len(self.methods)} methods vote.")

    @property
    def required_votes(self) -> int:
        return self.min_votes or min(2, len(self.methods))

    def get_method_parameters(self, method: str) -> dict[str, Any]:
        """Return the parameters that are set for `method`."""
        return self.parameters.get(method, {})

    def as_dict(self) -> dict[str, Any]:
        """Return every value as JSON-compatible data. A clusterer instance is replaced by its `repr`."""
        clusterers = {
            name: clusterer if isinstance(clusterer, str) else repr(clusterer)
            for name, clusterer in self.clusterers.items()
        }
        values = asdict(replace(self, clusterers=clusterers)) | {"input": self.input.as_dict()}
        return json.loads(json.dumps(values, default=_serialize_object))

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        """Return exactly the `stored` settings of a run, without applying the current presets."""
        return cls(
            **{**stored, "methods": tuple(stored["methods"]), "input": InputSettings(**stored["input"])}
        )

    @classmethod
    def build(cls, *layers: Mapping[str, Any]) -> Self:
        """Return the preset's values, overridden by each of `layers` in order."""
        builtin_methods = _get_builtin_methods()
        overrides = merge_layers(cls, *(_normalize_method_keys(layer, builtin_methods) for layer in layers))
        preset = parse_setting(_PresetName, overrides.get("preset", cls.preset), "preset")
        values = merge_layers(cls, PRESETS[preset], overrides)
        values["methods"], values["clusterers"] = assign_method_names(
            values.get("methods", cls.methods), values.get("clusterers", {})
        )
        parameters = values["parameters"]
        for name, method_values in parameters.items():
            if name in builtin_methods:
                parameters[name] = builtin_methods[name].parse_parameters(name, method_values)
            else:  # Another library's class has no annotations to convert by.
                parameters[name] = {
                    key: _parse_scientific_notation(value) for key, value in method_values.items()
                }
        for name, import_path in values["clusterers"].items():
            if isinstance(import_path, str) and import_path in parameters:
                parameters[name] = parameters.pop(import_path) | parameters.get(name, {})
        return parse_setting(cls, values)


def assign_method_names(
    methods: Any, clusterers: Mapping[str, Any]
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return the names of `methods`, and `clusterers` extended by the methods that are not built in.

    A method is a name, an import path or an instance. The last two are named `<package>_<class>`, unless
    passed as "name=path" or (name, instance). Nothing is imported.
    """
    if not isinstance(methods, list | tuple):
        methods = methods.split(",") if isinstance(methods, str) else [methods]
    names: list[str] = []
    all_clusterers = dict(clusterers)
    for method in methods:
        if isinstance(method, str):
            method = [part.strip() for part in method.split("=", 1)] if "=" in method else method.strip()
        if isinstance(method, list | tuple) and len(method) == 2:
            name = normalize_key(method[0])
            all_clusterers[name] = method[1]
        elif isinstance(method, str) and "." not in method:
            name = normalize_key(method)
        elif isinstance(method, str) or hasattr(method, "fit_predict") or hasattr(method, "fit"):
            other_names = (key for key, clusterer in all_clusterers.items() if clusterer != method)
            name = _make_unique_name(method, {*names, *other_names})
            all_clusterers[name] = method
        else:
            raise InputError(f"methods takes names, import paths and clusterers; got {method!r}.")
        names.append(name)
    return tuple(names), all_clusterers


def _make_unique_name(clusterer: Any, used_names: set[str]) -> str:
    if isinstance(clusterer, str):
        import_path = clusterer
    else:
        clusterer_class = clusterer if isinstance(clusterer, type) else type(clusterer)
        import_path = f"{clusterer_class.__module__}.{clusterer_class.__name__}"
    parts = [
        re.sub(r"[^a-z0-9]", "", part).lstrip("0123456789")[:30] or "x"
        for part in import_path.lower().split(".")
    ]
    base_name = f"{parts[0]}_{parts[-1]}"
    candidates = [base_name, *(f"{base_name}_{number}" for number in range(2, len(used_names) + 2))]
    return next(name for name in candidates if name not in used_names)


def _get_builtin_methods() -> dict[str, Method]:
    # Imported here because the stages import this module.
    from conclave_gpu.consensus.stages.classifiers import CLASSIFIERS
    from conclave_gpu.consensus.stages.cluster import CLUSTERERS
    from conclave_gpu.consensus.stages.reduce import REDUCTIONS

    methods = {**REDUCTIONS, **CLASSIFIERS, **CLUSTERERS}
    return {name: method for name, method in methods.items() if isinstance(method, Method)}


def _normalize_method_keys(layer: Mapping[str, Any], builtin_methods: Mapping[str, Method]) -> dict[str, Any]:
    """Return a copy of `layer` with one spelling of each method and parameter name, so that layers merge."""
    values = merge_layers(Settings, layer)
    values["clusterers"] = {normalize_key(key): value for key, value in values.get("clusterers", {}).items()}
    parameters: dict[str, dict[str, Any]] = {}
    for key, method_values in values.get("parameters", {}).items():
        is_import_path = "." in str(key) or ":" in str(key)
        name = key if is_import_path else normalize_key(key)
        if name in parameters:
            raise InputError(f"parameters.{name} is set twice, the second time as {key!r}.")
        if name in builtin_methods:
            parameters[name] = resolve_keys(method_values, builtin_methods[name].parameters, name)
        else:  # The class is not imported yet, so the case of its parameters is unknown.
            parameters[name] = {
                str(parameter).replace("-", "_"): value for parameter, value in method_values.items()
            }
    return values | {"parameters": parameters}


def _serialize_object(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _parse_scientific_notation(value: Any) -> Any:
    """Convert a string such as 1e-3, which YAML 1.1 does not parse as a number."""
    is_number = isinstance(value, str) and re.fullmatch(_SCIENTIFIC_NOTATION_PATTERN, value)
    return float(value) if is_number else value
