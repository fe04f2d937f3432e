"""Reading a signature table: cell types by markers, with signs, numbers or scimap's keywords."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from conclave_gpu.annotation.marker_aliases import make_marker_key
from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import MISSING_VALUE_STRINGS, casefold_name, parse_number, strip_separators
from conclave_gpu.io.readers.text_layout import HEADER_SEARCH_ROWS
from conclave_gpu.io.small_tables import read_rows

STARTER_SIGNATURES_PATH = Path(__file__).with_name("starter_signatures.csv")
MAX_TYPES = 2_000
_MAX_FIELDS = 2_000_000
_MIN_BLANKS_PER_ZERO = 5
_SIGN_BY_STRING = {
    **dict.fromkeys(("+", "++", "+++", "pos", "allpos", "positive", "high", "hi"), "pos"),
    **dict.fromkeys(("-", "--", "neg", "allneg", "negative", "low", "lo"), "neg"),
    **dict.fromkeys(("+/-", "-/+", "±", *map(casefold_name, MISSING_VALUE_STRINGS)), ""),
    "anypos": "anypos",
    "anyneg": "anyneg",
}
_SIGN_BY_NUMBER: dict[float | None, str] = {1: "pos", -1: "neg", 0: ""}
_ROOT_TYPE = "all"
_TYPE_HEADERS = ("celltype", "celltypes", "phenotype", "population", "populations", "type", "name", "label")


class MarkerRule(NamedTuple):
    """The condition that at least one of the markers is positive, or that at least one is negative."""

    is_positive: bool
    marker_keys: frozenset[str]
    intermediate_level: float | None = None
    """Between 0 (negative) and 1 (positive), if the marker is neither. `is_positive` is the nearer sign."""

    @property
    def target_level(self) -> float:
        return float(self.is_positive) if self.intermediate_level is None else self.intermediate_level


Signatures = dict[str, frozenset[MarkerRule]]


def resolve_signature_path(location: str | Path) -> Path:
    """Return `location` as a path. "starter" selects the bundled table, unless a file has that name."""
    return (
        STARTER_SIGNATURES_PATH
        if str(location) == "starter" and not Path(location).is_file()
        else Path(location)
    )


def read_signatures(path: Path, panel: Sequence[str]) -> Signatures:
    """Return each type's rules, including inherited ones. `panel` determines the table's orientation."""
    panel_keys = set(map(make_marker_key, panel))
    header, *rows = _orient_table(read_rows(path, panel), panel_keys, path)
    if len(rows) > MAX_TYPES:
        raise InputError(
            f"{path} has {len(rows):,} types; the limit is {MAX_TYPES:,}. Check that it is a signature table."
        )
    columns = list(zip(*rows, strict=True))
    is_marker = [
        bool(name) and (make_marker_key(name) in panel_keys or _is_sign_column(column))
        for name, column in zip(header, columns, strict=False)
    ]
    string_columns = [
        (strip_separators(header[j]), column)
        for j, column in enumerate(columns)
        if not is_marker[j] and any(map(_is_name, column))
    ]
    if not string_columns:
        raise InputError(f"{path} has no cell type names. List them in the first column, one per row.")
    type_column, parent_column = _find_type_and_parent_columns(string_columns)
    marker_indices = [j for j, is_marker_column in enumerate(is_marker) if is_marker_column]
    marker_counts = Counter(casefold_name(header[j]) for j in marker_indices)
    if duplicates := [name for name, count in marker_counts.items() if count > 1]:
        raise InputError(f"{path} lists the marker {duplicates[0].upper()} twice. Remove the duplicate.")
    is_zero_intermediate = _is_zero_intermediate([entry for j in marker_indices for entry in columns[j]])
    declared_rules, parents = {}, {}
    for name, parent, row in zip(type_column, parent_column, rows, strict=True):
        entries_by_marker = {header[j]: row[j] for j in marker_indices}
        rules = _parse_rules(entries_by_marker, f"{path}, type {name!r}", is_zero_intermediate)
        if rules and not name:
            raise InputError(f"{path} has a row with marker signs but no type name. Add the name.")
        if name and make_label_key(name) in declared_rules:
            raise InputError(f"{path} lists the type {name!r} twice. Type names must be unique.")
        if name:
            declared_rules[make_label_key(name)], parents[make_label_key(name)] = rules, parent
    signatures = {name: _inherit_rules(name, declared_rules, parents, path) for name in type_column if name}
    return {name: rules for name, rules in signatures.items() if rules}


def _find_type_and_parent_columns(
    string_columns: Sequence[tuple[str, Sequence[str]]],
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the type column and the parent column among the (header, column) pairs in `string_columns`.

    In scimap's format these two have no headers, and the parent column is first and contains "all".
    """
    _, first_column = string_columns[0]
    is_scimap_format = len(string_columns) > 1 and _ROOT_TYPE in map(casefold_name, first_column)
    default_parents = first_column if is_scimap_format else [""] * len(first_column)
    parent_column = dict(string_columns).get("parent", default_parents)
    candidates = {header: column for header, column in string_columns if column is not parent_column}
    default_types = next(
        (column for _, column in string_columns if column is not parent_column), first_column
    )
    type_column = next(
        (candidates[header] for header in _TYPE_HEADERS if header in candidates), default_types
    )
    return type_column, parent_column


def _orient_table(rows: list[list[str]], panel_keys: set[str], path: Path) -> list[list[str]]:
    """Return the marker header and one row per type, padding and if necessary transposing `rows`."""
    column_count = max(map(len, rows), default=0)
    if len(rows) * column_count > _MAX_FIELDS:
        raise InputError(
            f"{path} has {len(rows) * column_count:,} fields; the limit is {_MAX_FIELDS:,}. "
            "Check that it is a signature table."
        )
    table = [[field.removeprefix("'") for field in row] + [""] * (column_count - len(row)) for row in rows]
    data_rows = [row for row in table if sum(map(bool, row)) > 1]
    transposed = [list(column) for column in zip(*data_rows, strict=True)]
    header_candidates = [
        (len(panel_keys.intersection(map(make_marker_key, row))), oriented, row_index)
        for oriented in (table, transposed)
        for row_index, row in enumerate(oriented[:HEADER_SEARCH_ROWS])
    ]
    marker_count, oriented, header_index = max(header_candidates, key=itemgetter(0), default=(0, [], 0))
    if not marker_count:
        raise InputError(
            f"{path} contains none of the run's markers. List them in the header, one per column."
        )
    if oriented is transposed and any(
        strip_separators(row[0]) in _TYPE_HEADERS for row in oriented[:header_index]
    ):
        raise InputError(
            f"{path} lists markers as values in the rows of its types. Use one column per marker, "
            "with the values + or -."
        )
    return oriented[header_index:]


def _parse_sign(entry: str) -> str | None:
    """Return "pos", "neg", "anypos", "anyneg" or "" for `entry`, or None if it is invalid."""
    return _SIGN_BY_STRING.get(
        make_label_key(entry) if entry else "", _SIGN_BY_NUMBER.get(parse_number(entry))
    )


def _is_fraction(entry: str) -> bool:
    return 0 < abs(parse_number(entry) or 0) < 1


def _is_sign_column(column: Sequence[str]) -> bool:
    """Return whether `column` is valid for a marker. One with only fractions may hold frequencies instead."""
    signs = [_parse_sign(entry) for entry in column if not _is_fraction(entry)]
    return None not in signs and (len(signs) == len(column) or any(signs))


def _is_zero_intermediate(entries: list[str]) -> bool:
    """Return whether 0 means "intermediate" among `entries`, as for Scyan, or "either", as for ACDC.

    A table of Scyan's writes "either" as a blank or NA, so its zeros are few or accompanied by fractions.
    """
    numbers = [parse_number(entry) for entry in entries]
    zero_count, either_count = numbers.count(0), sum(_parse_sign(entry) == "" for entry in entries)
    is_numeric = 1 in numbers and -1 in numbers
    min_blank_count = zero_count * (1 if any(map(_is_fraction, entries)) else _MIN_BLANKS_PER_ZERO)
    return is_numeric and either_count - zero_count > min_blank_count


def _is_name(entry: str) -> bool:
    return bool(entry) and parse_number(entry) is None


def _parse_rules(
    entries_by_marker: dict[str, str], location: str, is_zero_intermediate: bool
) -> frozenset[MarkerRule]:
    """Return the rules of one table row. `location` identifies the row in error messages."""
    keys_by_sign: dict[str, set[str]] = {sign: set() for sign in ("pos", "neg", "anypos", "anyneg", "")}
    intermediate_rules = []
    for marker, entry in entries_by_marker.items():
        key, number = make_marker_key(marker), parse_number(entry)
        if number is not None and abs(number) < 1 and (number or is_zero_intermediate):
            intermediate_rules.append(MarkerRule(number >= 0, frozenset([key]), (number + 1) / 2))
        elif (sign := _parse_sign(entry)) is not None:
            keys_by_sign[sign].add(key)
        else:
            raise InputError(
                f"{location}: {marker} is {entry!r}; expected +, -, empty or a number from -1 to 1."
            )
    single_marker_rules = [
        MarkerRule(sign == "pos", frozenset([key])) for sign in ("pos", "neg") for key in keys_by_sign[sign]
    ]
    any_marker_rules = [
        MarkerRule(sign == "anypos", frozenset(keys_by_sign[sign]))
        for sign in ("anypos", "anyneg")
        if keys_by_sign[sign]
    ]
    return frozenset(single_marker_rules + any_marker_rules + intermediate_rules)


def _inherit_rules(
    name: str, declared_rules: Signatures, parents: dict[str, str], path: Path
) -> frozenset[MarkerRule]:
    """Return the rules of the type `name` and its ancestors. A rule overrides one on the same markers."""
    rules, lineage = declared_rules[make_label_key(name)], [make_label_key(name)]
    while casefold_name(parent := parents[lineage[-1]]) not in ("", _ROOT_TYPE):
        if make_label_key(parent) not in declared_rules or make_label_key(parent) in lineage:
            raise InputError(
                f"{path}: the parent {parent!r} of {name!r} is undefined or part of a cycle. "
                "A parent must be another type, 'all' or empty."
            )
        lineage.append(make_label_key(parent))
        key_sets = {rule.marker_keys for rule in rules}
        rules |= {rule for rule in declared_rules[lineage[-1]] if rule.marker_keys not in key_sets}
    return rules
