"""Counts and checksums per sample, computed in the first pass over the input."""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends import is_on_device
from conclave_gpu.backends.cpu.blocks import scan_values
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.io.source import Chunk


class SampleCounts(NamedTuple):
    """int64 totals per sample. A cell is usable if no gate excludes it and it has a marker value."""

    cells: np.ndarray
    usable: np.ndarray
    missing: np.ndarray  # (samples, markers): usable cells without a value
    checksums: np.ndarray  # of the usable cells' values, in any order


class ChunkCounts(NamedTuple):
    """One chunk's totals in the first pass."""

    sample_counts: SampleCounts  # in the order of the chunk's `sample_names`
    max_magnitudes: np.ndarray  # float32 (markers,)


def get_namespace(backend: Backend, values: Array) -> Any:
    """Return the array namespace of `values`, which may be on the host under any backend."""
    return backend.xp if is_on_device(values) else np


def take_rows(backend: Backend, values: Array, row_indices: np.ndarray) -> Array:
    """Return `values[row_indices]` for distinct, ascending indices. Selecting all rows makes no copy."""
    if len(row_indices) == len(values):
        return values
    return values[backend.asarray(row_indices)] if is_on_device(values) else values.take(row_indices, axis=0)


def count_chunk(backend: Backend, chunk: Chunk) -> ChunkCounts:
    values, xp = chunk.values, get_namespace(backend, chunk.values)
    is_usable = np.ones(chunk.row_count, np.bool_) if chunk.is_excluded is None else ~chunk.is_excluded
    missing = np.zeros((len(chunk.sample_names), values.shape[1]), np.int64)
    max_magnitudes, checksum = _scan_values(backend, values)
    if np.isnan(max_magnitudes).any():
        is_missing = xp.isnan(values)
        values = xp.where(is_missing, np.float32(0), values)
        max_magnitudes, checksum = _scan_values(backend, values)
        is_missing = backend.to_host(is_missing)
        is_usable &= ~is_missing.all(axis=1)
        for marker in np.flatnonzero(is_missing.any(axis=0)):
            missing[:, marker] = _count_by_sample(chunk, is_missing[:, marker] & is_usable)
    if len(chunk.sample_names) == 1 and is_usable.all():  # much faster than a sum per row
        cells = usable = np.array([chunk.row_count], np.int64)
        checksums = np.array([checksum], np.int64)
    else:
        cells, usable = _count_by_sample(chunk, slice(None)), _count_by_sample(chunk, is_usable)
        checksums = np.zeros(len(cells), np.int64)
        row_checksums = backend.to_host(values.view(np.int32).sum(axis=1, dtype=np.int64))
        np.add.at(checksums, chunk.sample_indices, row_checksums * is_usable)
    return ChunkCounts(SampleCounts(cells, usable, missing, checksums), max_magnitudes)


def _count_by_sample(chunk: Chunk, selection: np.ndarray | slice) -> np.ndarray:
    return np.bincount(chunk.sample_indices[selection], minlength=len(chunk.sample_names))


def _scan_values(backend: Backend, values: Array) -> tuple[np.ndarray, int]:
    """Return each column's maximum absolute value and a checksum of `values`, on the host or the device."""
    if not is_on_device(values):
        return scan_values(values)
    return backend.to_host(abs(values).max(axis=0)), int(values.view(np.int32).sum(dtype=np.int64))


class CountAccumulator:
    """Running totals over the chunks of a cohort, in which new samples may appear at any time."""

    def __init__(self, marker_count: int) -> None:
        self.max_magnitudes = np.zeros(marker_count, np.float32)
        self._sample_count = self._chunk_count = 0
        empty = np.zeros(0, np.int64)
        self._totals = SampleCounts(empty, empty, np.zeros((0, marker_count), np.int64), empty)
        self._chunk_spans = np.zeros((0, 2), np.int64)

    @property
    def counts(self) -> SampleCounts:
        return SampleCounts(*(totals[: self._sample_count] for totals in self._totals))

    @property
    def chunk_spans(self) -> np.ndarray:
        """(samples, 2): the indices of the first and the last chunk that contain each sample."""
        return self._chunk_spans[: self._sample_count]

    def add(self, sample_ids: np.ndarray, chunk_counts: ChunkCounts) -> None:
        previous_count = self._sample_count
        self._sample_count = max(previous_count, int(sample_ids.max()) + 1)
        if self._sample_count > len(self._chunk_spans):
            capacity = 2 * self._sample_count
            self._totals = SampleCounts(*(_grow_rows(totals, capacity) for totals in self._totals))
            self._chunk_spans = _grow_rows(self._chunk_spans, capacity)
        for totals, addend in zip(self._totals, chunk_counts.sample_counts, strict=True):
            totals[sample_ids] += addend
        self._chunk_spans[previous_count : self._sample_count, 0] = self._chunk_count
        self._chunk_spans[sample_ids, 1] = self._chunk_count
        self._chunk_count += 1
        np.maximum(self.max_magnitudes, chunk_counts.max_magnitudes, out=self.max_magnitudes)


def _grow_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    resized = np.zeros((row_count, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized
