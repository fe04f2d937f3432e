"""Sample sheets: one row per sample or file, whose other columns are joined to the cells."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.strings import casefold_name
from conclave_gpu.io.paths import make_unique_file_names
from conclave_gpu.io.schema.formats import ROLE_PATTERNS, match_pattern, normalize_header
from conclave_gpu.io.small_tables import read_small_table

_FILE_COLUMN_PATTERN = r"(fcs )?file( ?name)?|path|file path|fcs"
_RESERVED_COLUMN_PATTERN = r"sample|cell_id|x|y"


class SampleSheet:
    """Rows are keyed by `file` if the sheet has that column and each file is a sample, else by `sample`."""

    def __init__(self, path: Path, sample_column: str) -> None:
        self.path = path
        table = read_small_table(
            path, optional_names=[*filter(None, [sample_column]), "sample", "sample id", "file", "file name"]
        )
        name_matches = (
            [name for name in table if casefold_name(name) == casefold_name(sample_column)]
            if sample_column
            else []
        )
        pattern_matches = [
            name
            for pattern in ROLE_PATTERNS["sample"][:2]
            for name in table
            if match_pattern(pattern, normalize_header(name))
        ]
        sample_header = next(iter(name_matches + pattern_matches), None)
        file_header = next(
            (name for name in table if match_pattern(_FILE_COLUMN_PATTERN, normalize_header(name))), None
        )
        self.is_keyed_by_file = file_header is not None and not (sample_column and sample_header)
        key_header = file_header if self.is_keyed_by_file else sample_header
        if key_header is None:
            raise InputError(
                f"{path} needs a column named sample or file; it has {', '.join(map(repr, table))}."
            )
        self._keys = [
            key.replace("\\", "/") if self.is_keyed_by_file else key for key in table.pop(key_header)
        ]
        self.sample_names = table.pop(sample_header) if self.is_keyed_by_file and sample_header else None
        """Per row, the sample name that replaces the file name, if the sheet has both columns."""
        self.columns: dict[str, list[str]] = {}
        for header, values in table.items():
            name = "_".join(casefold_name(header).split())
            is_reserved = not name or match_pattern(_RESERVED_COLUMN_PATTERN, name)
            self.columns[f"sheet_{name}" if is_reserved else name] = values
        self._rows_by_key: dict[str, int] = {}
        for row_index, key in enumerate(self._keys):
            if key and self._get_row(self._rows_by_key.setdefault(key, row_index)) != self._get_row(
                row_index
            ):
                raise InputError(f"{path} has two different rows for {key!r}. Remove one.")
        self._rows_by_casefolded_key: dict[str, list[int]] = {}
        for key, row_index in self._rows_by_key.items():
            self._rows_by_casefolded_key.setdefault(casefold_name(key), []).append(row_index)

    def _get_row(self, row_index: int) -> list[str]:
        return [values[row_index] for values in (*self.columns.values(), *filter(None, [self.sample_names]))]

    def get_row_index(self, *keys: str) -> int:
        """Return the row index of the first of `keys` in the sheet, preferring an exact match."""
        for key in keys:
            if key in self._rows_by_key:
                return self._rows_by_key[key]
        for key in keys:
            if len(row_indices := self._rows_by_casefolded_key.get(casefold_name(key), [])) == 1:
                return row_indices[0]
        name = keys[-1]
        hint = format_suggestions(name, self._keys)
        if name.isdigit() and name.lstrip("0") in self._rows_by_key:
            hint = " A spreadsheet may have dropped its leading zeros; format that column as text."
        raise InputError(f"{self.path} has no row for {name!r}.{hint} Every sample requires a row.")

    def get_file_row_indices(self, paths: Sequence[Path]) -> list[int]:
        """Return the row index of each of `paths`. A key may be a trailing subpath, or the file's stem."""
        row_indices = []
        for path, name in zip(paths, make_unique_file_names(paths), strict=True):
            subpaths = [
                PureWindowsPath(*path.parts[-depth:]).as_posix() for depth in range(len(path.parts), 0, -1)
            ]
            # The sheet may list the file under another directory; accept that if it is unambiguous.
            same_name_keys = [key for key in self._rows_by_key if key.endswith(f"/{path.name}")]
            fallback_keys = same_name_keys if len(same_name_keys) == 1 else []
            row_indices.append(self.get_row_index(*subpaths, *fallback_keys, name))
        if len(set(row_indices)) < len(row_indices):
            duplicate_index = next(index for index in row_indices if row_indices.count(index) > 1)
            raise InputError(
                f"{self.path}: several files match {self._keys[duplicate_index]!r}. Add their directories."
            )
        return row_indices
