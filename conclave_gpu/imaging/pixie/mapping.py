"""Names and merges of metaclusters, and ark-analysis's mapping CSV that stores them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import NameIndex, parse_number
from conclave_gpu.io.small_tables import read_small_table

_LEGACY_HEADERS = "cluster", "metacluster", "mc_name"


class ClusterMapping(NamedTuple):
    """The metacluster of each node, and the metacluster names. Equal names denote a merge."""

    metaclusters: np.ndarray  # int32 (nodes,), 1-based; 0 for an empty node
    names: list[str]
    """Index 0 is metacluster 1; "" if unnamed."""

    def merge_by_name(self) -> "ClusterMapping":
        """Merge the metaclusters with equal names. An unnamed one is named after its cluster_id."""
        entries: dict[str, tuple[int, str]] = {}  # label key -> (new number, first spelling)
        names = [name or f"cluster_{index}" for index, name in enumerate(self.names)]
        numbers = [entries.setdefault(make_label_key(name), (len(entries) + 1, name))[0] for name in names]
        return ClusterMapping(
            np.array([0, *numbers], np.int32)[self.metaclusters], [name for _, name in entries.values()]
        )

    def equals(self, other: "ClusterMapping") -> bool:
        return self.names == other.names and np.array_equal(self.metaclusters, other.metaclusters)

    def to_columns(self, phase_name: str) -> dict[str, list[int] | list[str]]:
        """Return the columns of the mapping CSV; `phase_name` is "pixel" or "cell"."""
        node_indices = np.flatnonzero(self.metaclusters)
        numbers = self.metaclusters[node_indices].tolist()
        columns = (node_indices + 1).tolist(), numbers, [self.names[number - 1] for number in numbers]
        return dict(zip(_get_headers(phase_name), columns, strict=True))


def _get_headers(phase_name: str) -> tuple[str, str, str]:
    return f"{phase_name}_som_cluster", f"{phase_name}_meta_cluster", f"{phase_name}_meta_cluster_rename"


def read_mapping(path: Path, phase_name: str, is_occupied: np.ndarray) -> ClusterMapping:
    """Read a mapping CSV with a row for each node in `is_occupied`; renumber metaclusters consecutively."""
    headers = _get_headers(phase_name)
    table = read_small_table(path, optional_names=(*headers, *_LEGACY_HEADERS))
    header_index, columns = NameIndex(list(table)), list(table.values())
    node_matches, metacluster_matches, name_matches = (
        header_index.find_indices(header) or header_index.find_indices(legacy_header)
        for header, legacy_header in zip(headers, _LEGACY_HEADERS, strict=True)
    )
    if not (node_matches and metacluster_matches):
        raise InputError(
            f"{path} is not a mapping of {phase_name} clusters. The expected header is {','.join(headers)}."
        )
    nodes = [_parse_cluster_number(text, path) for text in columns[node_matches[0]]]
    numbers = [_parse_cluster_number(text, path) for text in columns[metacluster_matches[0]]]
    row_names = columns[name_matches[0]] if name_matches else [""] * len(nodes)
    number_by_node = np.full(len(is_occupied), -1)
    name_by_number: dict[int, str] = {}
    for node, number, name in zip(nodes, numbers, row_names, strict=True):
        if not 1 <= node <= len(is_occupied) or number_by_node[node - 1] not in (-1, number):
            raise InputError(
                f"{path}: node {node} is duplicated or outside 1 to {len(is_occupied)}. Use the mapping file "
                "of this run."
            )
        number_by_node[node - 1] = number
        if name and make_label_key(name_by_number.setdefault(number, name)) != make_label_key(name):
            raise InputError(
                f"{path} calls metacluster {number} both {name_by_number[number]!r} and {name!r}. Use one "
                "name, or assign some of its nodes to a new metacluster number."
            )
    if len(missing_indices := np.flatnonzero(is_occupied & (number_by_node < 0))):
        raise InputError(
            f"{path} has no row for node {missing_indices[0] + 1}. Start from the mapping file of this run."
        )
    used_numbers, ranks = np.unique(number_by_node[is_occupied], return_inverse=True)
    metaclusters = np.zeros(len(is_occupied), np.int32)
    metaclusters[is_occupied] = ranks + 1
    return ClusterMapping(
        metaclusters, [name_by_number.get(number, str(number)) for number in used_numbers.tolist()]
    )


def _parse_cluster_number(text: str, path: Path) -> int:
    if (number := parse_number(text)) is None or not (number.is_integer() and 0 <= number < 2**31):
        raise InputError(f"{path}: a cluster number must be an integer from 0 to {2**31 - 1}; got {text!r}.")
    return int(number)
