"""Detecting and reading the non-marker columns of a labelled table."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import normalize_whitespace
from conclave_gpu.io.arrays import factorize_column
from conclave_gpu.io.limits import MAX_SAMPLES
from conclave_gpu.io.readers.table import ColumnRequest
from conclave_gpu.io.schema.formats import match_pattern, normalize_header
from conclave_gpu.io.schema.roles import InputFile

_ID_SUFFIX = r"( ?(id|name|number|nr|no))?"
_HEADER_PATTERNS = {
    "type": (
        *(r"cell ?types?", "cell meta cluster", "cell cluster", r"(cell )?phenotypes?", r"class(ification)?"),
        r"(cell )?annotation|cluster ?name",
    ),
    "field": (
        rf"(fov|field|roi|point|acquisition){_ID_SUFFIX}",
        rf"(image|img){_ID_SUFFIX}",
        rf"(unique region|region|core|tma core){_ID_SUFFIX}",
    ),
    "sample": (rf"(sample|specimen|biopsy){_ID_SUFFIX}|tissue ?id",),
    "patient": (rf"(patients?|subject|donor|participant){_ID_SUFFIX}|case ?id",),
    "timepoint": (r"time ?point|visit",),
    "compartment": ("compartment",),
    "compartment_area": ("compartment area",),
    "area": (r"cell size", r"(cell |entire cell |area shape )?area( (μm|um|px|pixels?)( ?2)?)?"),
}
"""Per role, regular expressions for its common headers, in order of priority."""
_MAX_HEADER_LENGTH = 200
ARK_LEVELS = ("cell_meta_cluster", "cell_cluster", "cell_cluster_broad")


@dataclass(frozen=True)
class ColumnChoices:
    """User-specified column names. None means detect the column, and "" means use no column."""

    types: tuple[str, ...] = ()
    field: str | None = None
    sample: str | None = None
    patient: str | None = None
    timepoint: str | None = None
    compartment: str | None = None
    area: str | None = None
    x: str | None = None
    y: str | None = None
    id: str | None = None


def detect_column(role: str, headers: Sequence[str]) -> str | None:
    """Return the one of `headers` that best matches `role`, or None."""
    normalized_headers = [normalize_header(header[:_MAX_HEADER_LENGTH]) for header in headers]
    matching_indices = (
        index
        for pattern in _HEADER_PATTERNS[role]
        for index, name in enumerate(normalized_headers)
        if match_pattern(pattern, name)
    )
    return next((headers[index] for index in matching_indices), None)


class CategoryEncoder:
    """Assigns integer codes to distinct values or rows, in order of first appearance."""

    def __init__(self, description: str, max_categories: int = MAX_SAMPLES) -> None:
        self.codes: dict = {}
        self._description, self._max_categories = description, max_categories

    def encode_values(self, values: Sequence[object]) -> np.ndarray:
        codes = np.array([self.codes.setdefault(value, len(self.codes)) for value in values], np.int32)
        if len(self.codes) > self._max_categories:
            raise InputError(
                f"There are at least {len(self.codes):,} {self._description}; "
                f"the limit is {self._max_categories:,}. Check the column options."
            )
        return codes

    def encode_rows(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        row_codes = np.zeros(len(columns[0]), np.int64)
        for column in columns:
            _, first_rows, row_codes = np.unique(
                row_codes << 32 | column, return_index=True, return_inverse=True
            )
        unique_rows = list(zip(*(column[first_rows].tolist() for column in columns), strict=True))
        return self.encode_values(unique_rows)[row_codes]


class AuxiliaryColumnReader:
    """Reads columns of `inputs` by role, in batches of any size: numbers unchanged, strings as codes."""

    def __init__(
        self,
        inputs: Sequence[InputFile],
        string_columns: Mapping[str, str],
        numeric_columns: Mapping[str, str],
    ) -> None:
        self.encoders = {
            role: CategoryEncoder(f"values in column {name!r}") for role, name in string_columns.items()
        }
        self._blocks = self._iter_blocks(inputs, string_columns, numeric_columns)
        self._buffers = {role: np.empty(0, np.int32) for role in (*string_columns, *numeric_columns)}

    def read_rows(self, row_count: int) -> dict[str, np.ndarray]:
        while any(len(values) < row_count for values in self._buffers.values()):
            if (block := next(self._blocks, None)) is None:
                raise InputError("There are fewer labels than cells. Run 'conclave label' again.")
            self._buffers = {
                role: np.concatenate([values, block[role]]) for role, values in self._buffers.items()
            }
        batch = {role: values[:row_count] for role, values in self._buffers.items()}
        self._buffers = {role: values[row_count:] for role, values in self._buffers.items()}
        return batch

    def close(self) -> None:
        """Stop the reader threads now, because joining them from the garbage collector can deadlock."""
        self._blocks.close()

    def _iter_blocks(
        self,
        inputs: Sequence[InputFile],
        string_columns: Mapping[str, str],
        numeric_columns: Mapping[str, str],
    ) -> Generator[dict[str, np.ndarray], None, None]:
        for table, layout in inputs:
            column_indices = {
                role: layout.get_column_index(name, table, "its option")
                for role, name in {**string_columns, **numeric_columns}.items()
            }
            numeric_indices = sorted({column_indices[role] for role in numeric_columns})
            string_indices = sorted({column_indices[role] for role in string_columns})
            for block in table.iter_blocks(ColumnRequest((), numeric_indices, string_indices)):
                columns = {role: block.numbers[column_indices[role]] for role in numeric_columns}
                for role in string_columns:
                    names, codes = factorize_column(block.strings[column_indices[role]])
                    normalized_names = [" ".join(normalize_whitespace(name).split()) for name in names]
                    columns[role] = self.encoders[role].encode_values(normalized_names)[codes]
                yield columns
