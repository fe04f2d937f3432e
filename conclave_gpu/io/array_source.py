"""A cell source over arrays in host or device memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.source import CHUNK_ROWS, Chunk, Partition
from conclave_gpu.io.transforms import apply_transform


class ArraySource:
    """A `CellSource` over float32 `values` (cells, markers), with optional `samples` and `positions`.

    Only the transform fields of `settings` apply.
    """

    name = "The array"

    def __init__(
        self,
        values: Array,
        markers: list[str],
        settings: InputSettings,
        samples: Any = None,
        positions: Any = None,
    ) -> None:
        self.markers, self.settings = markers, settings
        self.is_transformed = bool(settings.cofactor or settings.logicle_top)
        if settings.transform not in (None, "none") and not self.is_transformed:
            raise InputError(
                f"transform={settings.transform!r} requires cofactor or logicle_top for array input."
            )
        self._values = values
        self._positions = None
        if positions is not None:
            if np.shape(positions) != (len(values), 2):
                raise InputError(f"positions must have shape ({len(values)}, 2); got {np.shape(positions)}.")
            self._positions = pa.table(dict(zip("xy", np.asarray(positions, np.float64).T, strict=True)))
        self._sample_names, self.sample_indices = ["all"], np.zeros(len(values), np.int32)
        if samples is not None:
            if np.shape(samples) != (len(values),):
                raise InputError(
                    f"samples must have one entry per cell ({len(values)}); got {np.shape(samples)}."
                )
            encoded_samples = (
                pa.array(np.asarray(samples), from_pandas=True).cast(pa.string()).dictionary_encode()
            )
            if encoded_samples.null_count:
                raise InputError(
                    f"samples must have no missing values; {encoded_samples.null_count} cells have no sample."
                )
            self._sample_names = encoded_samples.dictionary.to_pylist()
            self.sample_indices = encoded_samples.indices.to_numpy(zero_copy_only=False, writable=True)

    @cached_property
    def _metadata(self) -> pa.Table:
        if self._positions is None:
            return pa.table({"": pa.nulls(len(self._values))}).select([])
        return self._positions

    def estimate_row_count(self) -> int:
        return len(self._values)

    def get_max_partition_rows(self) -> int:
        return CHUNK_ROWS

    def iter_partitions(self) -> Iterator[Partition]:
        for start in range(0, len(self._values), CHUNK_ROWS):
            yield Partition(file_index=0, locator=None, row_count=min(CHUNK_ROWS, len(self._values) - start))

    def read_partition(self, partition: Partition, backend: Backend) -> Iterator[Chunk]:
        all_cells = Chunk(
            start=0,
            values=self._values,
            sample_names=self._sample_names,
            sample_indices=self.sample_indices,
            metadata=self._metadata,
        )
        chunk = all_cells.slice_rows(partition.start, partition.start + CHUNK_ROWS)
        if self.is_transformed:
            chunk = replace(chunk, values=chunk.values.copy())
            apply_transform(chunk.values, self.settings, backend.xp)
        yield chunk

    def start_hashing(self, last_file_index: int | None = None) -> None:
        """Do nothing: there are no files to hash."""

    def get_fingerprints(self) -> list[dict[str, Any]]:
        return []
