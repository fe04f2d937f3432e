"""Assigns cells to the compartments of their image."""

from pathlib import Path
from typing import Any

import numpy as np

from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.fields import ImageField
from conclave_gpu.imaging.objects import map_labels_to_indices
from conclave_gpu.imaging.tiff_writer import write_image
from conclave_gpu.spatial.cohort import TUMOR_COMPARTMENTS, FieldCells
from conclave_gpu.spatial.images.compartments import (
    MASK_NAMES,
    CompartmentInputs,
    count_overlap_pixels,
    find_compartments,
)
from conclave_gpu.spatial.populations import CellTypeHierarchy
from conclave_gpu.spatial.settings import SpatialSettings


class MaskCompartmentProvider:
    """A `CompartmentProvider` that derives compartments from a field's cell mask and channels."""

    def __init__(
        self,
        fields: dict[str, ImageField],
        types: CellTypeHierarchy,
        settings: SpatialSettings,
        output_directory: Path,
    ) -> None:
        self._fields, self._settings, self._output_directory = fields, settings, output_directory
        self.names = list(MASK_NAMES[:-1] if settings.compartments.aggregate_features else TUMOR_COMPARTMENTS)
        self._leaf_masks = [
            types.get_leaf_mask(getattr(settings.cell_types, role), f"cell_types.{role}") > 0
            for role in ("cancer", "t_cells", "b_cells")
        ]

    def assign_compartments(self, field_name: str, cells: FieldCells) -> tuple[np.ndarray, np.ndarray]:
        """Write the field's masks, and return each cell's compartment index and each compartment's area."""
        field, ids, roles = self._fields[field_name], cells.records["id"], self._settings.channels
        is_valid_id = (ids > 0) & (ids < 2**53) & (np.floor(ids) == ids)
        if not is_valid_id.all() or len(np.unique(ids)) < len(ids):
            raise InputError(
                f"The cells of {field_name} must have distinct positive integer labels, as in its mask. "
                "Check --id-column."
            )
        labels, order = field.read_labels(), np.argsort(ids)
        rows = map_labels_to_indices(labels, ids[order].astype(np.int64))
        type_masks = (
            np.append(leaf_mask[cells.leaves[order]], False)[rows] for leaf_mask in self._leaf_masks
        )
        channels = (
            field.read_channel(channel) if channel else None for channel in (roles.cancer, roles.slide)
        )
        images: list[Any] = [labels > 0, *type_masks, *channels]
        compartment_image = find_compartments(CompartmentInputs(*images), self._settings.compartments)
        overlap_counts = count_overlap_pixels(compartment_image, rows, len(ids))[np.argsort(order)]
        if len(missing_ids := ids[~overlap_counts.any(axis=1)]):
            raise InputError(
                f"The mask of {field_name} has no cell {missing_ids[0]:.0f}. "
                "Check --id-column, and that the masks match the cell table."
            )
        for code, mask_name in enumerate(MASK_NAMES, 1):
            write_image(
                self._output_directory / field.name / f"{mask_name}.tiff",
                (compartment_image == code).astype(np.uint8),
            )
        compartment_indices = np.arange(len(MASK_NAMES) + 1, dtype=np.int32)
        compartment_indices[len(self.names) + 1 :] = 0
        pixel_counts = np.bincount(compartment_image.ravel(), minlength=len(MASK_NAMES) + 1)[:-1]
        return compartment_indices[overlap_counts.argmax(axis=1)], np.bincount(
            compartment_indices[:-1], pixel_counts
        )
