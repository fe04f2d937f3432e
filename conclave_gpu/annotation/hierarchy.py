"""Merging and renaming cell types with a merge table, and grouping them at three levels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from conclave_gpu.annotation.naming import MOST_MARKERS_NAME, NO_MARKER_NAME
from conclave_gpu.core.cell_types import EXCLUDED, UNKNOWN, Vocabulary, make_label_key
from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.strings import NameIndex
from conclave_gpu.io.small_tables import read_small_table

HIERARCHY_LEVELS = ("broad", "intermediate", "detailed")


@dataclass(frozen=True)
class Hierarchy:
    """Renames and groups of cell types, keyed by `make_label_key`. The fields are stored as JSON."""

    renames: dict[str, str] = field(default_factory=dict)
    groups: dict[str, dict[str, str]] = field(default_factory=dict)
    """Per level, the group of each type or subtype, keyed by its new name."""

    def get_current_name(self, name: str) -> str:
        """Return the new name of `name`, or `name` if it is not renamed."""
        return self.renames.get(make_label_key(name), name)

    def get_group(self, level: str, subtype: str, cell_type: str) -> str:
        """Return the group at `level` of `subtype`, else that of `cell_type`, else the ungrouped name."""
        groups = self.groups[level]
        default_name = subtype if level == HIERARCHY_LEVELS[-1] else cell_type
        return groups.get(make_label_key(subtype)) or groups.get(make_label_key(cell_type)) or default_name

    def apply_merge_table(self, path: Path, names: Iterable[str]) -> "Hierarchy":
        """Return a new hierarchy with the merge table at `path` applied.

        The table may refer to a type by its original name in `names` or by its current name.
        """
        names = list(names)
        row_types, columns = _read_merge_table(path, [*names, *map(self.get_current_name, names)])
        current_names = {make_label_key(name): name for name in names} | self.renames
        name_pairs = zip(row_types, columns.pop("new_name", ()), strict=False)
        changes = {make_label_key(old_name): new_name for old_name, new_name in name_pairs if new_name}
        target_keys = {
            row_key: self._find_target_keys(row_key, current_names, changes)
            for row_key in map(make_label_key, row_types)
        }
        renames = self.renames | {
            key: new_name for row_key, new_name in changes.items() for key in target_keys[row_key]
        }
        updated_names = current_names | renames
        groups = {}
        for level in HIERARCHY_LEVELS:
            previous_groups = self.groups.get(level, {})
            column = columns.get(level, [""] * len(row_types))
            vocabulary = Vocabulary.from_names(column)
            table_memberships = [
                (
                    updated_names.get(target_keys[make_label_key(row_type)][0], row_type),
                    vocabulary.types[code],
                )
                for row_type, code, entry in zip(row_types, vocabulary.encode(column), column, strict=True)
                if entry
            ]
            table_groups = _build_group_mapping(table_memberships, level, path)
            inherited_memberships = [
                (updated_names[key], previous_groups[make_label_key(name)])
                for key, name in current_names.items()
                if make_label_key(name) in previous_groups
                and make_label_key(updated_names[key]) not in table_groups
            ]
            unused_keys = previous_groups.keys() - set(map(make_label_key, current_names.values()))
            groups[level] = {key: previous_groups[key] for key in sorted(unused_keys)}
            groups[level] |= _build_group_mapping(inherited_memberships, level, path) | table_groups
        return Hierarchy(renames, {level: mapping for level, mapping in groups.items() if mapping})

    def move_entries(self, old_name: str, new_name: str) -> None:
        """Move the rename and group entries of `old_name` to `new_name`, in place."""
        for mapping in self.renames, *self.groups.values():
            if make_label_key(old_name) in mapping:
                mapping[make_label_key(new_name)] = mapping.pop(make_label_key(old_name))

    def _find_target_keys(
        self, row_key: str, current_names: dict[str, str], changes: dict[str, str]
    ) -> list[str]:
        """Return the keys of the original types that the row with `row_key` applies to.

        These are the types that currently have that name and that no other row in `changes` renames.
        If there are none, it is the type that originally had that name.
        """
        keys = [
            key
            for key, name in current_names.items()
            if make_label_key(name) == row_key and key not in changes
        ]
        return (
            [row_key, *keys]
            if not keys or make_label_key(self.get_current_name(row_key)) == row_key
            else keys
        )


def qualify_subtype_name(cell_type: str, name: str) -> str:
    """Return the subtype `name`, prefixed with `cell_type` if it is ambiguous alone, such as "FoxP3+"."""
    is_marker_name = name in (NO_MARKER_NAME, MOST_MARKERS_NAME) or name.endswith(("+", "-"))
    needs_prefix = is_marker_name and not make_label_key(name).startswith(f"{make_label_key(cell_type)} ")
    return f"{cell_type} {name}" if needs_prefix else name


def _build_group_mapping(memberships: list[tuple[str, str]], level: str, path: Path) -> dict[str, str]:
    """Map label keys to groups; raise `InputError` if `memberships` has a name with two groups."""
    groups: dict[str, str] = {}
    for name, group in memberships:
        if make_label_key(groups.setdefault(make_label_key(name), group)) != make_label_key(group):
            raise InputError(
                f"{path} assigns {name!r} to two {level} groups, {groups[make_label_key(name)]!r} "
                f"and {group!r}. "
                f"Set the same group for all merged rows in the column {level!r}."
            )
    return groups


def _read_merge_table(path: Path, known_names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the validated `cell_type` column, and the `new_name` and level columns that are present."""
    table = read_small_table(path, ("cell_type",))
    row_types, header_index, values = table["cell_type"], NameIndex(list(table)), list(table.values())
    columns = {
        name: values[indices[0]]
        for name in ("new_name", *HIERARCHY_LEVELS)
        if (indices := header_index.find_indices(name))
    }
    if not columns:
        raise InputError(
            f"{path} needs a column new_name, {', '.join(HIERARCHY_LEVELS[:-1])} or {HIERARCHY_LEVELS[-1]}; "
            f"got {', '.join(table)}."
        )
    remaining_keys = {make_label_key(name) for name in (*known_names, UNKNOWN, EXCLUDED)}
    for name in row_types:
        if not name or make_label_key(name) not in remaining_keys:
            is_duplicate = name and make_label_key(name) in map(make_label_key, known_names)
            if is_duplicate:
                raise InputError(f"{path} lists {name!r} twice.")
            raise InputError(
                f"{path} lists {name!r} but the run has no such type.{format_suggestions(name, known_names)}"
            )
        remaining_keys.remove(make_label_key(name))
    for name, new_name in zip(row_types, columns.get("new_name", ()), strict=False):
        if (
            make_label_key(name) in map(make_label_key, (UNKNOWN, EXCLUDED))
            and new_name
            and make_label_key(new_name) != make_label_key(name)
        ):
            raise InputError(
                f"{path}: {name!r} cannot be renamed; got new_name {new_name!r}. "
                "Annotate the unnamed clusters instead."
            )
    return row_types, columns
