"""Threshold gates: conditions on a channel, or on the ratio of two, that a cell must meet."""

import math
import operator
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import parse_number
from conclave_gpu.io.readers.table import Table
from conclave_gpu.io.schema.layout import HeaderLayout

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


class Gate(NamedTuple):
    """One comparison, on the columns of one file."""

    column_indices: tuple[int, ...]  # a channel, or a numerator and a denominator
    comparison: str
    threshold: float

    def compute_mask(self, columns_by_index: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return a mask of the cells that satisfy the condition; it is False for a missing value."""
        values = columns_by_index[self.column_indices[0]]
        if len(self.column_indices) > 1:
            with np.errstate(divide="ignore", invalid="ignore"):
                values = values / columns_by_index[self.column_indices[1]]
        return _COMPARISONS[self.comparison](values, self.threshold)


def parse_gate(text: str, table: Table, layout: HeaderLayout) -> list[Gate]:
    """Return the comparisons in `text`, such as "DNA1>100", "FSC-A/FSC-H<1.3" or "2e4<FSC-A<2e5"."""
    tokens = [token.strip() for token in re.split(r"([<>]=?)", text)]
    if len(tokens) == 5 or (len(tokens) == 3 and parse_number(tokens[2]) is None):
        left_threshold, left_comparison, name, *right_bound = tokens
        flipped_comparison = left_comparison.translate(str.maketrans("<>", "><"))
        bounds = [[flipped_comparison, left_threshold], right_bound]
    else:
        name, *right_bound = tokens
        bounds = [right_bound]
    thresholds = [(bound[0], parse_number(bound[1], ".")) for bound in bounds if len(bound) == 2]
    if not name or not thresholds or any(value is None or math.isnan(value) for _, value in thresholds):
        raise InputError(f"--gate {text!r} is not a condition such as 'DNA1>100' or 'FSC-A/FSC-H<1.3'.")
    # A slash is either part of a column name or a division.
    ratios = [(name[:index], name[index + 1 :]) for index, character in enumerate(name) if character == "/"]
    names = next((names for names in [(name,), *ratios] if all(map(layout.has_column, names))), None)
    column_indices = tuple(
        layout.get_marker_index(operand, table, "--gate") for operand in names or name.split("/")
    )
    return [Gate(column_indices, comparison, value) for comparison, value in thresholds if value is not None]
