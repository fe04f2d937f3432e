"""Cell types at each level of a hierarchy, and the populations that features are computed for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.core.cell_types import make_label_key
from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.progress import log


class TypeLevel(NamedTuple):
    """One level of the hierarchy. `membership` (types, leaves + 1) is 1 where a type contains a leaf."""

    name: str
    type_names: list[str]
    membership: np.ndarray


class Population(NamedTuple):
    """A named set of cells. `leaf_mask` is 1 for each of its leaves."""

    name: str
    level_name: str
    leaf_mask: np.ndarray


class CellTypeHierarchy:
    """A hierarchy in which a cell's leaf is its most specific type.

    The last leaf, `unknown_leaf`, contains the cells without a type and belongs to no type.
    """

    def __init__(self, level_names: Sequence[str], leaves: Sequence[Sequence[str]]) -> None:
        """`leaves` has a row per leaf, with its type name at each of `level_names`."""
        self.unknown_leaf = len(leaves)
        self.missing_names: list[str] = []
        """Type names that are in the settings, but that no cell has."""
        levels = []
        for index, level_name in enumerate(level_names):
            type_names = sorted({leaf[index] for leaf in leaves}, key=make_label_key)
            membership = np.array(
                [[*(leaf[index] == name for leaf in leaves), 0] for name in type_names], np.int64
            )
            levels.append(TypeLevel(level_name, type_names, membership))
        self.levels: list[TypeLevel] = sorted(levels, key=lambda level: -len(level.type_names))
        """Most specific first."""
        for child_level, parent_level in zip(self.levels, self.levels[1:], strict=False):
            parent_masks = child_level.membership @ parent_level.membership.T > 0
            for name, is_parent in zip(child_level.type_names, parent_masks, strict=True):
                if is_parent.sum() > 1:
                    first, second = (
                        parent_level.type_names[index] for index in np.flatnonzero(is_parent)[:2]
                    )
                    raise InputError(
                        f"{child_level.name} {name!r} belongs to both {first!r} and {second!r} "
                        f"of {parent_level.name}. Each type needs one parent."
                    )
        self.broad_level = self.levels[-1]
        self.main_level = self.levels[max(0, len(self.levels) - 2)]
        """The level used for neighbourhoods: the second broadest, if there are several."""
        self.populations = self._list_populations()

    def _list_populations(self) -> list[Population]:
        """Return every type once. A name reused for more cells at a broader level gets a level suffix."""
        populations: dict[str, Population] = {}
        for level in self.levels:
            for name, leaf_mask in zip(level.type_names, level.membership, strict=True):
                if name in populations and (populations[name].leaf_mask == leaf_mask).all():
                    continue
                unique_name = f"{name}__{level.name}" if name in populations or name == "all" else name
                populations[unique_name] = Population(unique_name, level.name, leaf_mask)
        return list(populations.values())

    @property
    def all_cells(self) -> Population:
        """All cells, including those of unknown type."""
        return Population("all", "all", np.ones(self.unknown_leaf + 1, np.int64))

    def get_leaf_mask(self, names: Sequence[str], setting_name: str) -> np.ndarray:
        """Return 1 for each leaf under any of `names`, each resolved at the broadest level that has it."""
        masks_by_key = {
            make_label_key(name): type_mask
            for level in self.levels
            for name, type_mask in zip(level.type_names, level.membership, strict=True)
        }
        leaf_mask = np.zeros(self.unknown_leaf + 1, np.int64)
        for name in names:
            if make_label_key(name) in masks_by_key:
                leaf_mask |= masks_by_key[make_label_key(name)]
            elif name not in self.missing_names:
                self.missing_names.append(name)
                hint = format_suggestions(
                    name, (type_name for level in self.levels for type_name in level.type_names)
                )
                log.warning("No cell has the type %r, which %s names.%s", name, setting_name, hint)
        return leaf_mask


def find_canonical_spellings(counts: Counter[str]) -> dict[str, str]:
    """Map each spelling in `counts` to the most frequent spelling of the same name."""
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings.setdefault(make_label_key(name), name)
    return {name: spellings[make_label_key(name)] for name in counts}
