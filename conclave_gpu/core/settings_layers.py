"""Reading and merging layers of settings: YAML files and the values of --set."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.settings import (
    MAPPING_DESCRIPTION,
    get_field_annotations,
    join_setting_path,
    make_setting_error,
    normalize_key,
    resolve_keys,
)


def merge_layers(settings_type: type, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers` of `settings_type` recursively; later ones override. A null section changes nothing."""
    merged_values: dict[str, Any] = {}
    for layer in layers:
        merged_values = _merge_values(settings_type, merged_values, layer, "")
    return merged_values


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return the settings layer in the YAML file at `path`."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"There is no settings file {path}. Check the path.") from None
    layer = _load_yaml(content, str(path)) or {}
    if not isinstance(layer, dict):
        raise make_setting_error(str(path), MAPPING_DESCRIPTION, layer)
    return layer


def parse_assignment(text: str, settings_type: type, default_section: str) -> dict[str, Any]:
    """Return the layer of `settings_type` for the `text` of a --set option, `dotted.path=value`.

    A path that does not start with a field of `settings_type` is relative to `default_section`.
    """
    target, separator, value = text.partition("=")
    keys = [key.strip() for key in target.split(".")]
    if not (separator and all(keys)):
        raise InputError(f"--set takes NAME=VALUE, such as seed=1; got {text!r}.")
    annotations = get_field_annotations(settings_type)
    first_annotation = annotations.get(normalize_key(keys[0]))
    if len(keys) > 1:
        is_relative = not _is_section(first_annotation)
    else:  # A single key cannot name both a method and its parameter.
        is_relative = first_annotation is None and is_dataclass(annotations[default_section])
    if is_relative:
        keys.insert(0, default_section)
    return _nest_value(settings_type, keys, _load_yaml(value, f"--set {text!r}"))


def _load_yaml(content: str | bytes, source_name: str) -> Any:
    import yaml

    class UniqueKeyLoader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            """Reject a duplicate key, of which PyYAML would silently keep the last."""
            line_numbers: dict[str, int] = {}
            for key_node, _ in node.value:
                key, line_number = str(key_node.value), key_node.start_mark.line + 1
                if key in line_numbers:
                    raise InputError(
                        f"{source_name} has {key!r} twice (lines {line_numbers[key]} and {line_number}). "
                        "Merge the entries, or remove one."
                    )
                line_numbers[key] = line_number
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(content, UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{source_name} is not valid YAML: {error}") from error


def _nest_value(annotation: Any, keys: list[str], value: Any) -> Any:
    """Return `value` inside one mapping per level of `keys`."""
    if not keys:
        return value
    key_count = 1
    if get_origin(annotation) is dict:
        # A marker name or an import path may contain dots.
        item_annotation = get_args(annotation)[1]
        key_count = max(1, len(keys) - 1) if _is_section(item_annotation) else len(keys)
    key = ".".join(keys[:key_count])
    return {key: _nest_value(_get_item_annotation(annotation, key), keys[key_count:], value)}


def _merge_values(annotation: Any, base: Any, override: Any, setting_path: str) -> Any:
    if _is_section(annotation):
        override = {} if override is None else override
        if not isinstance(override, Mapping):
            raise make_setting_error(setting_path, MAPPING_DESCRIPTION, override)
    if not isinstance(override, Mapping):
        return override
    if is_dataclass(annotation):
        override = resolve_keys(override, get_field_annotations(annotation), setting_path)
    merged_values = dict(base) if isinstance(base, Mapping) else {}
    for key, value in override.items():
        item_annotation, item_path = (
            _get_item_annotation(annotation, key),
            join_setting_path(setting_path, key),
        )
        merged_values[key] = _merge_values(item_annotation, merged_values.get(key), value, item_path)
    return merged_values


def _is_section(annotation: Any) -> bool:
    return is_dataclass(annotation) or get_origin(annotation) is dict


def _get_item_annotation(annotation: Any, key: Any) -> Any:
    if is_dataclass(annotation):
        return get_field_annotations(annotation).get(normalize_key(key), Any)
    return get_args(annotation)[1] if get_origin(annotation) is dict else Any
