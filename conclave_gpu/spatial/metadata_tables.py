"""Small input tables: field metadata, outcomes and the cell type hierarchy."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import casefold_name, format_list
from conclave_gpu.io.small_tables import read_small_table
from conclave_gpu.spatial.columns import detect_column
from conclave_gpu.spatial.metadata import FieldInfo, normalize_id, normalize_missing

_COLUMN_ROLES = {"fov": "field", "sample": "sample", "patient": "patient", "timepoint": "timepoint"}
"""For each attribute of `FieldInfo`, its role in `detect_column`."""
_COMMON_HEADERS = ("fov", "sample", "sample id", "tissue id", "patient", "patient id", "timepoint", "image")


def _match_ids(names: set[str], ids: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices in `ids` of each name. A normalized id must match exactly one of `names`."""
    rows_by_name: dict[str, list[int]] = {}
    for normalize in casefold_name, str, normalize_id:
        name_counts, rows_by_key = Counter(map(normalize, names)), defaultdict(list)
        for row, name in enumerate(ids):
            rows_by_key[normalize(name)].append(row)
        for name in names:
            if not rows_by_name.get(name) and name_counts[normalize(name)] == 1:
                rows_by_name[name] = rows_by_key[normalize(name)]
    return rows_by_name


class MetadataTable:
    """A table with a row per field, sample or patient. Its most specific id column is its key."""

    def __init__(
        self,
        path: Path,
        column_overrides: Mapping[str, str | None] | None = None,
        required_column: str | None = None,
    ) -> None:
        """Read `path`, which must contain `required_column` and the `column_overrides` (names by role)."""
        overrides = {role: name for role, name in (column_overrides or {}).items() if name is not None}
        required_columns = [name for name in (*overrides.values(), required_column) if name]
        self.path, self.table = path, read_small_table(path, required_columns, _COMMON_HEADERS)
        columns = {
            role: overrides.get(role, detect_column(column_role, list(self.table)))
            for role, column_role in _COLUMN_ROLES.items()
        }
        self.columns = {role: name for role, name in columns.items() if name}
        self.key_roles = [role for role in ("fov", "sample", "patient") if role in self.columns]
        if not self.key_roles:
            raise InputError(
                f"{path} needs a column named fov, sample or patient; "
                f"it has {format_list(list(map(repr, self.table)))}."
            )

    def get_value(self, role: str, row: int) -> str:
        return normalize_missing(self.table[self.columns[role]][row]) if role in self.columns else ""

    def match_rows(self, fields: Sequence[FieldInfo]) -> tuple[list[list[int]], list[str]]:
        """Return the row indices of each of `fields`, and the ids that match no field."""
        # Pairs of a key column of this table and an attribute of `FieldInfo`.
        joins = [(key, role) for key in self.key_roles for role in dict.fromkeys((key, "sample", "fov"))]
        if any(info.patient for info in fields):  # patient ids must then match patients only
            joins = [(key, role) for key, role in joins if key != "patient" or role == key]
        for key, role in sorted(joins, key=lambda join: join[0] != join[1]):
            ids = self.table[self.columns[key]]
            rows_by_name = _match_ids({getattr(info, role) for info in fields} - {""}, ids)
            field_rows = [rows_by_name.get(getattr(info, role), []) for info in fields]
            if any(field_rows):
                if key == "patient" != role:
                    log.warning(
                        "The cells name no patient, so the patients of %s are matched to %s names.",
                        self.path.name,
                        _COLUMN_ROLES[role],
                    )
                matched_rows = {row for rows in field_rows for row in rows}
                unmatched_ids = (name for row, name in enumerate(ids) if name and row not in matched_rows)
                return field_rows, list(dict.fromkeys(unmatched_ids))
        table_id = next(filter(None, self.table[self.columns[self.key_roles[0]]]), "")
        field_id = getattr(fields[0], self.key_roles[0]) or fields[0].sample
        raise InputError(
            f"No id in {self.path} matches a field, sample or patient: "
            f"it has {table_id!r} where the cells have {field_id!r}."
            f"{format_suggestions(table_id, [info.sample for info in fields])} Use the same ids in both."
        )

    def update_field_info(self, info: FieldInfo, rows: Sequence[int]) -> FieldInfo:
        """Return `info` updated from its `rows`, which may regroup samples but not contradict the cells."""
        changes = {}
        for role in ("sample", "patient", "timepoint"):
            current_value = getattr(info, role)
            values = {normalize_id(value): value for row in rows if (value := self.get_value(role, row))}
            if len(values) > 1 and normalize_id(current_value) not in values:
                raise InputError(
                    f"{self.path} has more than one {role} for field {info.fov!r}: "
                    f"{format_list(list(values.values()))}. "
                    "Add a fov or sample column that distinguishes its rows."
                )
            is_applicable = len(values) == 1 and (self.key_roles[0] != "patient" or not current_value)
            conflicts = [value for key, value in values.items() if key != normalize_id(current_value)]
            if current_value and conflicts and (role == "patient" or (role == "timepoint" and is_applicable)):
                raise InputError(
                    f"Field {info.fov!r} has {role} {current_value!r} in the cells, "
                    f"but {conflicts[0]!r} in {self.path}. Correct one of them, or pass --{role}-column ''."
                )
            if is_applicable:
                changes[role] = values.popitem()[1]
        return info._replace(**changes)


def read_hierarchy(path: Path) -> dict[str, dict[str, tuple[str, ...]]]:
    """Read a table with a column per level, in the format of the `hierarchy` setting."""
    table = read_small_table(path)
    complete_columns = [name for name, values in table.items() if name and values and all(values)]
    if incomplete_columns := [name for name in table if name and name not in complete_columns]:
        log.warning(
            "In %s, columns with blanks are not levels: %s.", path.name, format_list(incomplete_columns)
        )
    levels = sorted(complete_columns, key=lambda name: -len(set(map(casefold_name, table[name]))))
    if len(levels) < 2:
        raise InputError(
            f"{path} needs a column of cell types and one for each broader level, without blanks; "
            f"it has {len(levels)} such column(s)."
        )
    hierarchy: dict[str, dict[str, tuple[str, ...]]] = {}
    for child_level, level in pairwise(levels):
        groups = hierarchy.setdefault(level, {})
        spellings = {casefold_name(name): name for name in reversed(table[level])}
        for child, parent in zip(table[child_level], table[level], strict=True):
            parent_name = spellings[casefold_name(parent)]
            groups[parent_name] = (*groups.get(parent_name, ()), child)
    return hierarchy
