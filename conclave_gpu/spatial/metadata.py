"""The sample, patient and timepoint of each field."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import MISSING_VALUE_STRINGS, casefold_name


class FieldInfo(NamedTuple):
    """A field's ids, named as in `fields.csv`. An unknown patient or timepoint is ""."""

    fov: str
    sample: str
    patient: str = ""
    timepoint: str = ""


def make_field_infos(field_keys: Sequence[Mapping[str, str]]) -> list[FieldInfo]:
    """Name each of `field_keys`: a distinct combination of patient, timepoint, sample and field."""
    _require_consistent_keys(field_keys)
    samples = _make_unique_names(field_keys, ["sample", "patient", "timepoint"])
    fovs = _make_unique_names(
        [{**key, "sample": name} for key, name in zip(field_keys, samples, strict=True)], ["field", "sample"]
    )
    return [
        FieldInfo(fov, sample, *(normalize_missing(key.get(role, "")) for role in ("patient", "timepoint")))
        for fov, sample, key in zip(fovs, samples, field_keys, strict=True)
    ]


def _require_consistent_keys(field_keys: Sequence[Mapping[str, str]]) -> None:
    """Reject a blank or a second spelling, which would split a field and lower its neighbour counts."""
    for role in field_keys[0] if field_keys else ():
        spellings_by_field: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for field_key in field_keys:
            other_ids = tuple(
                casefold_name(text) for other_role, text in field_key.items() if other_role != role
            )
            spellings = spellings_by_field[other_ids]
            text, key = field_key[role], casefold_name(normalize_missing(field_key[role]))
            spellings.setdefault(key, text)
            if spellings[key] != text or (len(spellings) > 1 and "" in spellings):
                conflicting = next(value for value in (spellings[key], *spellings.values()) if value != text)
                raise InputError(
                    f"Cells that appear to be in one field have {role} {conflicting!r} and {text!r}. "
                    f"Use the same {role} for every cell of a field, or remove the other cells."
                )


def normalize_missing(text: str) -> str:
    """Return `text`, or "" if it denotes a missing value."""
    return "" if text in MISSING_VALUE_STRINGS else text


def _make_unique_names(field_keys: Sequence[Mapping[str, str]], roles: Sequence[str]) -> list[str]:
    """Return the values of `roles[0]`, prefixed with as many further `roles` as make them unique."""
    ids = [tuple(key[role] for role in roles if key.get(role)) for key in field_keys]
    for n_roles in range(1, len(roles) + 1):
        names = ["/".join(dict.fromkeys(reversed(parts[:n_roles]))) for parts in ids]
        if len(set(names)) == len(set(ids)):
            return names
    return [" | ".join(reversed(parts)) for parts in ids]


def normalize_id(name: str) -> str:
    """Casefold `name` and strip the zeros that programs add to integers: 01 and 1.0 become 1."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", casefold_name(name)) if len(name) < 100 else casefold_name(name)


def unify_spellings(fields: Sequence[FieldInfo]) -> list[FieldInfo]:
    """Use one spelling per patient and timepoint, so that p1 and P1 are never in different folds."""
    for role in ("patient", "timepoint"):
        spellings: dict[str, str] = {}
        for name, _ in Counter(getattr(info, role) for info in fields).most_common():
            spellings.setdefault(normalize_id(name), name)
        fields = [info._replace(**{role: spellings[normalize_id(getattr(info, role))]}) for info in fields]
    return list(fields)
