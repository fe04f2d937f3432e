"""A batch's inputs, labels and sums in one buffer, so that each direction needs one transfer."""

import math
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.labeler import (
    PROBABILITY_UNITS,
    CellBatch,
    CellLabels,
    LabelerParameters,
    LabelSums,
    get_type_dtype,
)

_ALIGNMENT = 16
_PACKED_COUNT_SHIFT = 44
"""A packed total has a count from this bit upwards, and confidence units (at most 2**42) below it."""


class BufferSection(NamedTuple):
    """The location of one array in the buffer."""

    byte_range: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class BatchLayout:
    """The sections of the buffer, which is the same on the host and the device: inputs, labels, then sums."""

    def __init__(self, batch: CellBatch, parameters: LabelerParameters, *, has_host_values: bool) -> None:
        (cell_count, column_count), sample_count = batch.values.shape, len(batch.sample_ids)
        head_count, type_count = len(parameters.network.output_bias), parameters.unknown_code + 1
        summed_column_count = 0 if batch.value_scales is None else column_count
        extra_column_count = max(0, summed_column_count - len(parameters.network.origin))
        self.sections: dict[str, BufferSection] = {}
        self.byte_count = 0

        self._append_section("values", np.float32, cell_count if has_host_values else 0, column_count)
        self._append_section("sample_ids", np.int32, sample_count)
        self._append_section("sample_indices", np.int32, cell_count)
        self._append_section("tile_indices", np.int32, 0 if batch.tile_indices is None else cell_count)
        self._append_section("value_scales", np.float32, summed_column_count)
        self.labels_offset = self.byte_count
        # Kernels take the types as bytes, since their width varies.
        self._type_dtype = get_type_dtype(parameters.unknown_code)
        self._append_section("types", np.uint8, head_count, cell_count * self._type_dtype.itemsize)
        self._append_section("confidences", np.float32, cell_count)
        self._append_section("probability_units", np.uint16, cell_count)
        self._append_section("flags", np.uint8, cell_count)
        self.sums_offset = self.byte_count
        self._append_section("consensus_totals", np.uint64, sample_count, type_count)
        self._append_section("method_counts", np.uint32, sample_count, head_count - 1, type_count)
        self._append_section("disputed_counts", np.uint32, sample_count)
        self._append_section("novel_counts", np.uint32, sample_count)
        self._append_section("agreement_counts", np.uint32, 2 ** (head_count - 1))
        self._append_section("value_sums", np.uint64, sample_count, type_count, summed_column_count)
        self._append_section("missing_counts", np.uint32, sample_count, type_count, extra_column_count)
        self._append_section("tile_totals", np.uint64, batch.tile_count)

    def _append_section(self, name: str, dtype: Any, *shape: int) -> None:
        stop = self.byte_count + math.prod(shape) * np.dtype(dtype).itemsize
        self.sections[name] = BufferSection(slice(self.byte_count, stop), shape, np.dtype(dtype))
        self.byte_count = stop + -stop % _ALIGNMENT

    def _view_section(self, host_buffer: np.ndarray, name: str) -> np.ndarray:
        section = self.sections[name]
        return host_buffer[section.byte_range].view(section.dtype).reshape(section.shape)

    def view_on_device(self, device_buffer: Any) -> dict[str, Any]:
        """Return each section as a kernel argument. An empty section is a null pointer."""
        return {
            name: device_buffer[byte_range].view(dtype) if all(shape) else np.uint64(0)
            for name, (byte_range, shape, dtype) in self.sections.items()
        }

    def write_inputs(self, host_buffer: np.ndarray, batch: CellBatch) -> None:
        for name, array in batch._asdict().items():
            if name in self.sections and all(self.sections[name].shape):
                self._view_section(host_buffer, name)[...] = array

    def read_labels(self, host_buffer: np.ndarray) -> CellLabels:
        """Return copies, since the next batch overwrites the buffer."""
        return CellLabels(
            types=self._view_section(host_buffer, "types").view(self._type_dtype).copy(),
            confidence=self._view_section(host_buffer, "confidences").copy(),
            neighbour_share=self._view_section(host_buffer, "probability_units")
            * np.float32(1 / PROBABILITY_UNITS),
            flags=self._view_section(host_buffer, "flags").astype(np.int8),
        )

    def read_sums(self, host_buffer: np.ndarray) -> LabelSums:
        def read_section(name: str) -> np.ndarray:
            return self._view_section(host_buffer, name).astype(np.int64)

        def unpack_totals(name: str) -> tuple[np.ndarray, np.ndarray]:
            packed_totals = self._view_section(host_buffer, name).view(np.int64)
            return packed_totals >> _PACKED_COUNT_SHIFT, packed_totals & ((1 << _PACKED_COUNT_SHIFT) - 1)

        consensus_counts, confidence_units = unpack_totals("consensus_totals")
        tile_counts, tile_confidence_units = unpack_totals("tile_totals")
        value_sums, extra_missing_counts = read_section("value_sums"), read_section("missing_counts")
        missing_counts = np.zeros_like(value_sums)
        missing_counts[..., value_sums.shape[2] - extra_missing_counts.shape[2] :] = extra_missing_counts
        return LabelSums(
            type_counts=np.concatenate([consensus_counts[:, None], read_section("method_counts")], axis=1),
            confidence_units=confidence_units,
            disputed_counts=read_section("disputed_counts"),
            novel_counts=read_section("novel_counts"),
            agreement_counts=read_section("agreement_counts"),
            value_sums=value_sums,
            missing_counts=missing_counts,
            tile_counts=tile_counts,
            tile_confidence_units=tile_confidence_units,
        )
