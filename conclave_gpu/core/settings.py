"""Validation of every kind of setting. docs/settings.md states the rules.

A setting is a field of a `ValidatedSettings` dataclass or a keyword-only parameter of a method. Its
annotation declares its constraints, as in `Annotated[int, Bounds(1, 100)]`.

Annotations are compiled to schemas of pydantic's engine, `pydantic_core`, on first use. `TypeAdapter` would
take five times as long to import, and would not apply these rules to a plain `int` or `str` annotation.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.settings_coercion import (
    convert_to_choice,
    convert_to_integer,
    convert_to_list,
    convert_to_number,
    convert_to_string,
    unwrap_scalar,
)

MAPPING_DESCRIPTION = "a mapping of the form 'name: value'"


@dataclass(frozen=True)
class Bounds:
    """The bounds of a number, or of every number in a list or mapping."""

    minimum: float
    maximum: float
    multiple: int | None = None
    is_exclusive: bool = False

    def describe_range(self) -> str:
        """Return the bounds as they appear in an error message."""
        if self.is_exclusive:
            upper_bound = f" and below {self.maximum:,}" if self.maximum < math.inf else ""
            return f"above {self.minimum:,}{upper_bound}"
        if self.maximum == math.inf:
            return f"of at least {self.minimum:,}"
        step = f" that is a multiple of {self.multiple}" if self.multiple else ""
        return f"from {self.minimum:,} to {self.maximum:,}{step}"


@dataclass(frozen=True)
class OneOf:
    """The allowed values of a string, in lower case. Input is matched case-insensitively."""

    choices: tuple[str, ...]


@dataclass(frozen=True)
class AllowBlank:
    """Permits an empty string."""


class ValidatedSettings:
    """Base class of a frozen dataclass whose fields are validated and converted on construction.

    A subclass checks combinations of fields in its own `__post_init__`, after calling this one.
    """

    setting_path: ClassVar[str] = ""
    """The prefix of field names in error messages."""

    def __post_init__(self: Any) -> None:
        # Defaults are valid, so a default instance does not import pydantic.
        values = {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
        }
        if values:
            validator = _get_validator(_make_fields_schema, self.__class__)
            for name, value in _run_validator(validator, values, self.setting_path).items():
                object.__setattr__(self, name, value)


def parse_setting(annotation: Any, value: Any, setting_path: str = "") -> Any:
    """Convert `value` to the type `annotation`; raise `InputError`, naming `setting_path`, if invalid."""
    return _run_validator(_get_validator(_make_schema, annotation), value, setting_path)


def normalize_key(key: Any) -> str:
    """Return `key` in lower case, with underscores for hyphens."""
    return str(key).strip().lower().replace("-", "_")


def resolve_keys(
    values: Mapping[Any, Any], valid_names: Collection[str], setting_path: str
) -> dict[str, Any]:
    """Return `values` with keys spelled as in `valid_names`. Reject an unknown or repeated key."""
    names_by_key = {normalize_key(name): name for name in valid_names}
    resolved_values = {}
    for key, value in values.items():
        if (name := names_by_key.get(normalize_key(key))) is None:
            raise make_unknown_key_error(key, valid_names, setting_path)
        if name in resolved_values:
            raise InputError(
                f"{join_setting_path(setting_path, name)} is set twice, the second time as {key!r}."
            )
        resolved_values[name] = value
    return resolved_values


def make_unknown_key_error(key: Any, valid_names: Collection[str], setting_path: str) -> InputError:
    """Return the error for a `key` that is not one of `valid_names`."""
    hint = format_suggestions(normalize_key(key), valid_names)
    hint = hint or f" Valid settings: {', '.join(valid_names) or 'none'}."
    return InputError(f"Unknown setting {join_setting_path(setting_path, key)!r}.{hint}")


def get_field_annotations(settings_type: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(settings_type)}


@cache
def _get_validator(make_schema: Callable[[Any], Any], annotation: Any) -> Any:
    from pydantic_core import SchemaValidator

    return SchemaValidator(make_schema(annotation))


def _make_schema(annotation: Any, constraint: Any = None, is_nullable: bool = False) -> Any:
    """Return the pydantic schema of `annotation`. A type that is not listed here accepts any value."""
    from pydantic_core import core_schema

    schema: Any
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _make_schema(arguments[0], arguments[1], is_nullable)
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return _make_schema(str, OneOf(arguments), is_nullable)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return core_schema.nullable_schema(_make_schema(arguments[0], constraint, is_nullable=True))
    if is_dataclass(annotation):
        construct = partial(_construct_dataclass, annotation)
        return core_schema.no_info_wrap_validator_function(construct, _make_fields_schema(annotation))
    if origin is dict:
        schema = core_schema.dict_schema(_make_schema(arguments[0]), _make_schema(arguments[1], constraint))
        return core_schema.no_info_before_validator_function(_convert_to_mapping, schema)
    if origin is tuple and arguments[-1] is Ellipsis:
        schema = core_schema.tuple_schema([_make_schema(arguments[0], constraint)], variadic_item_index=0)
        return core_schema.no_info_before_validator_function(convert_to_list, schema)
    if origin is tuple:
        item_schemas = [_make_schema(argument, constraint) for argument in arguments]
        schema = core_schema.no_info_before_validator_function(
            convert_to_list, core_schema.tuple_schema(item_schemas)
        )
        item_description = item_schemas[0].get("custom_error_message", "valid")
        description = f"a list of {len(arguments)} values, each {item_description}"
    elif annotation in (bool, int, float, str):
        schema, description = _make_scalar_schema(annotation, constraint)
    else:
        return core_schema.any_schema()
    description += ", or null" if is_nullable else ""
    return core_schema.custom_error_schema(schema, "invalid_setting", custom_error_message=description)


def _make_scalar_schema(scalar_type: type, constraint: Any) -> tuple[Any, str]:
    """Return the schema of `scalar_type` under `constraint`, and a description of the allowed values."""
    from pydantic_core import core_schema

    schema: Any
    convert: Callable[[Any], Any]
    if scalar_type is bool:
        convert, schema, description = unwrap_scalar, core_schema.bool_schema(strict=True), "true or false"
    elif isinstance(constraint, OneOf):
        convert, schema = convert_to_choice, core_schema.literal_schema(list(constraint.choices))
        description = f"one of {', '.join(constraint.choices)}"
    elif scalar_type is str:
        min_length = 0 if isinstance(constraint, AllowBlank) else 1
        convert, schema = convert_to_string, core_schema.str_schema(strict=True, min_length=min_length)
        description = "a name (in quotes, if YAML parses it as another type)"
    else:
        bounds: dict[str, Any] = {}
        if isinstance(constraint, Bounds):
            lower_key, upper_key = ("gt", "lt") if constraint.is_exclusive else ("ge", "le")
            bounds = {lower_key: constraint.minimum, "multiple_of": constraint.multiple}
            if scalar_type is float or constraint.maximum < math.inf:
                bounds[upper_key] = constraint.maximum
        if scalar_type is int:
            convert, schema = convert_to_integer, core_schema.int_schema(strict=True, **bounds)
        else:  # Any bound rejects NaN.
            bounds = bounds or {"ge": -math.inf}
            convert, schema = convert_to_number, core_schema.float_schema(strict=True, **bounds)
        description = "an integer" if scalar_type is int else "a number"
        description += f" {constraint.describe_range()}" if isinstance(constraint, Bounds) else ""
    return core_schema.no_info_before_validator_function(convert, schema), description


def _make_fields_schema(settings_type: Any) -> Any:
    """Return the schema of a mapping that contains any of the fields of `settings_type`."""
    from pydantic_core import core_schema

    field_schemas = {
        name: core_schema.typed_dict_field(_make_schema(annotation), required=False)
        for name, annotation in get_field_annotations(settings_type).items()
    }
    return core_schema.typed_dict_schema(field_schemas)


def _convert_to_mapping(value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping | None):
        raise _DeferredError(partial(make_setting_error, expected=MAPPING_DESCRIPTION, value=value))
    return value or {}


def _construct_dataclass(settings_type: Any, value: Any, validate_fields: Callable[[Any], Any]) -> Any:
    if isinstance(value, settings_type):
        return value
    values, field_names = _convert_to_mapping(value), get_field_annotations(settings_type)
    for key in values:
        if normalize_key(key) not in field_names:
            raise _DeferredError(partial(make_unknown_key_error, key, field_names))
    values = resolve_keys(values, field_names, "")
    for field in fields(settings_type):
        if field.default is MISSING and field.default_factory is MISSING and field.name not in values:
            raise _DeferredError(partial(_make_missing_key_error, field.name))
    return settings_type(**validate_fields(values))


class _DeferredError(ValueError):
    """An error whose message needs the setting path, which pydantic reports only after validation."""

    def __init__(self, make_error: Callable[[str], InputError]) -> None:
        self.make_error = make_error


def _run_validator(validator: Any, value: Any, setting_path: str) -> Any:
    from pydantic_core import ValidationError

    try:
        return validator.validate_python(value)
    except ValidationError as error:
        details = error.errors()[0]
    for part in details["loc"]:
        if part != "[key]":  # pydantic's marker for an invalid key of a mapping
            setting_path = (
                f"{setting_path}[{part}]" if type(part) is int else join_setting_path(setting_path, part)
            )
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, _DeferredError):
        raise cause.make_error(setting_path)
    raise cause or make_setting_error(setting_path, details["msg"], details["input"])


def make_setting_error(setting_path: str, expected: str, value: Any) -> InputError:
    is_grouped_number = isinstance(value, str) and "," in value and value.replace(",", "").isdecimal()
    is_number_expected = expected.startswith(("an integer", "a number"))
    hint = " Write it in digits alone." if is_grouped_number and is_number_expected else ""
    return InputError(f"{setting_path or 'settings'} must be {expected}; got {value!r:.80}.{hint}")


def _make_missing_key_error(key: str, setting_path: str) -> InputError:
    return InputError(f"{setting_path} is missing the required key {key!r}.")


def join_setting_path(setting_path: str, key: Any) -> str:
    return f"{setting_path}.{key}" if setting_path else str(key)
