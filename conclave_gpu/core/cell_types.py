"""Normalizing user-entered names into a list of cell types."""

import re
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import combinations
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.strings import casefold_name

UNKNOWN = "Unknown"
EXCLUDED = "Excluded"

ClusterNames = dict[str, list[str]]
"""Per method, the cluster names indexed by cluster id; "" for an unnamed cluster."""


def make_label_key(name: str) -> str:
    """Return a key for `name` that ignores case, whitespace and dash variants. "" has the key of Unknown."""
    return casefold_name(name).translate({0x2212: "-", 0x2013: "-", 0x2010: "-"}) or UNKNOWN.casefold()


class Vocabulary(NamedTuple):
    """Cell types in alphabetical order, each in its most frequent spelling, followed by Unknown."""

    types: list[str]

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "Vocabulary":
        """Return the vocabulary of `names`."""
        spellings: dict[str, str] = {}
        for spelling, _ in Counter(" ".join(name.split()) for name in names).most_common():
            spellings.setdefault(make_label_key(spelling), spelling)
        spellings.pop(make_label_key(UNKNOWN), None)
        return cls([*(spellings[key] for key in sorted(spellings)), UNKNOWN])

    @property
    def unknown_index(self) -> int:
        return len(self.types) - 1

    def encode(self, names: Iterable[str]) -> np.ndarray:
        """Return the int32 index in `types` of each of `names`. An empty name is Unknown."""
        index_by_key = {make_label_key(name): index for index, name in enumerate(self.types)}
        return np.array([index_by_key[make_label_key(name)] for name in names], np.int32)

    def find_similar_names(self) -> list[tuple[str, str]]:
        """Return the pairs of types that may be variants of one name, such as "B cell" and "B cells"."""
        tokens = {
            name: re.findall(r"[^\W\d_]+|\d+|\+|-(?!\w)", make_label_key(name)) for name in self.types[:-1]
        }
        return [
            (first, second)
            for first, second in combinations(tokens, 2)
            if _is_similar(tokens[first], tokens[second])
        ]


def compute_type_order(codes: np.ndarray, type_count: int) -> np.ndarray:
    """Return the int32 indices below `type_count` in an order that no renaming of the types changes.

    Types are sorted by their first occurrence in `codes`. The last type, Unknown, stays last.
    """
    first_indices = np.full(type_count, codes.size)
    np.minimum.at(first_indices, codes.ravel(), np.arange(codes.size))
    return np.append(np.argsort(first_indices[:-1], kind="stable"), type_count - 1).astype(np.int32)


def invert_order(type_order: np.ndarray) -> np.ndarray:
    """Return each type's int32 index in `type_order`."""
    return np.argsort(type_order).astype(np.int32)


def _is_similar(first_tokens: list[str], second_tokens: list[str]) -> bool:
    """Return whether two tokenized names differ only by a plural or "cell" suffix, or by a likely typo."""

    def strip_suffix(tokens: list[str]) -> str:
        return re.sub(r"(cells?|s)$", "", "".join(tokens))

    if strip_suffix(first_tokens) == strip_suffix(second_tokens):
        return True
    # Accept a typo in one long token. Short tokens and numbers (B and T, CD4 and CD8) differ intentionally.
    mismatches = [pair for pair in zip(first_tokens, second_tokens, strict=False) if pair[0] != pair[1]]
    return (
        len(first_tokens) == len(second_tokens)
        and len(mismatches) == 1
        and min(map(len, mismatches[0])) >= 4
        and SequenceMatcher(None, *mismatches[0]).ratio() >= 0.85
    )
