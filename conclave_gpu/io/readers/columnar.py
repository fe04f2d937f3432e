"""Parquet and Feather."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.io.raw_values import choose_spaced_indices
from conclave_gpu.io.readers import table
from conclave_gpu.io.readers.table import Block, ColumnRequest, Columns, Part, ReadContext, Table

MAX_GROUP_ROWS = 1 << 21
"""The largest row group that one task decodes. A file with larger ones is streamed by one reader."""
_SUBSAMPLE_GROUPS = 8


@contextmanager
def _open_arrow_file(path: Path) -> Iterator[pa.NativeFile]:
    with pa.OSFile(bytes(path)) as file:
        try:
            yield file
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise InputError(f"{path} is truncated or corrupt. Copy or export it again. ({error})") from None


class _ArrowTable(Table):
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        super().__init__(path, schema.names)
        self._names, self._types = schema.names, schema.types

    def has_integer_type(self, column: int) -> bool:
        return pa.types.is_integer(self._types[column]) and self._types[column] != pa.uint64()


class _RowGroupLocator(NamedTuple):
    indices: list[int]
    is_for_device: bool


class ParquetTable(_ArrowTable):
    file_format = "Parquet"

    def __init__(self, path: Path) -> None:
        with _open_arrow_file(path) as file:
            reader = pq.ParquetFile(file)
            super().__init__(path, reader.schema_arrow)
        metadata = reader.metadata
        self._group_sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        # Parsing the footer again for each part would take time quadratic in the number of row groups.
        self._metadata = metadata if metadata.num_rows > table.PART_ROWS else None

    def estimate_row_count(self) -> int:
        return sum(self._group_sizes)

    def get_max_part_rows(self) -> int:
        largest_group = max(self._group_sizes, default=0)
        return max(super().get_max_part_rows(), largest_group if largest_group <= MAX_GROUP_ROWS else 0)

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        return self._read_row_groups(columns, batch_rows, row_groups=None, use_threads=True)

    def iter_subsample_batches(
        self, columns: Sequence[int], min_rows: int, max_rows: int
    ) -> Iterator[Columns]:
        group_indices = choose_spaced_indices(len(self._group_sizes), _SUBSAMPLE_GROUPS).tolist()
        for index in group_indices:
            row_count = max_rows // len(group_indices)
            batches = self._read_row_groups(
                columns, min(row_count, table.BLOCK_ROWS), row_groups=[index], use_threads=True
            )
            yield from table.limit_batches(batches, row_count)

    def _read_row_groups(
        self, columns: Sequence[int], batch_rows: int, *, row_groups: list[int] | None, use_threads: bool
    ) -> Iterator[Columns]:
        names, is_remote = list(dict.fromkeys(self._names[index] for index in columns)), self.is_remote
        with self.open_binary() if is_remote else _open_arrow_file(self.path) as file:
            # Buffered, so that a large row group is not loaded at once. Object stores prefer large reads.
            reader = pq.ParquetFile(file, metadata=self._metadata, buffer_size=1 << 16, pre_buffer=is_remote)
            field_indices: dict[int, int] = {}
            for batch in reader.iter_batches(batch_rows, row_groups, names, use_threads=use_threads):
                field_indices = field_indices or self._find_fields(batch.schema, columns)
                yield {column: batch.column(index) for column, index in field_indices.items()}

    def _find_fields(self, schema: pa.Schema, columns: Sequence[int]) -> dict[int, int]:
        """Return each column's index in `schema`. Names may repeat."""
        field_indices = {}
        for column in columns:
            name = self._names[column]
            field_indices[column] = schema.get_all_field_indices(name)[self._names[:column].count(name)]
        return field_indices

    def split(self, request: ColumnRequest, backend: Backend | None) -> Iterator[Part]:
        if max(self._group_sizes, default=0) > MAX_GROUP_ROWS:
            yield from super().split(request, backend)
            return
        is_for_device = bool(backend and backend.offloads.read_parquet) and self._is_device_readable(request)
        max_rows = MAX_GROUP_ROWS if is_for_device else table.PART_ROWS
        indices: list[int] = []
        row_count = 0
        for index, size in enumerate(self._group_sizes):
            if row_count and row_count + size > max_rows:
                yield Part(_RowGroupLocator(indices, is_for_device), row_count)
                indices, row_count = [], 0
            if size:
                indices.append(index)
                row_count += size
        if row_count:
            yield Part(_RowGroupLocator(indices, is_for_device), row_count)

    def _is_device_readable(self, request: ColumnRequest) -> bool:
        types = [self._types[column] for column in request.markers]
        is_numeric = all(
            pa.types.is_integer(dtype) or dtype in (pa.float32(), pa.float64()) for dtype in types
        )
        return is_numeric and self.path.stat().st_size >= table.OFFLOAD_BYTES

    def read_part(self, locator: Any, context: ReadContext) -> Iterator[Block]:
        if not isinstance(locator, _RowGroupLocator):
            return super().read_part(locator, context)
        if locator.is_for_device:
            return iter([self._read_on_device(locator.indices, context)])
        batches = self._read_row_groups(
            context.request.columns,
            table.BLOCK_ROWS,
            row_groups=locator.indices,
            use_threads=context.use_threads,
        )
        return self.to_blocks(batches, context)

    def _read_on_device(self, row_groups: list[int], context: ReadContext) -> Block:
        assert context.backend and context.backend.offloads.read_parquet
        names = [self._names[column] for column in context.request.markers]
        markers = context.backend.offloads.read_parquet(str(self.path), names, row_groups)
        host_request = context.request._replace(markers=())
        if not (columns := host_request.columns):
            return Block(markers, {}, {})
        batches = list(
            self._read_row_groups(columns, MAX_GROUP_ROWS, row_groups=row_groups, use_threads=True)
        )
        batch = {column: pa.chunked_array([batch[column] for batch in batches]) for column in columns}
        return self.to_block(batch, host_request, context.first_row)._replace(markers=markers)


class FeatherTable(_ArrowTable):
    file_format = "Feather"

    def __init__(self, path: Path) -> None:
        with _open_arrow_file(path) as file:
            super().__init__(path, pa.ipc.open_file(file).schema)

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        fields = sorted(set(columns))
        with _open_arrow_file(self.path) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
            for batch_index in range(reader.num_record_batches):
                batch = reader.get_batch(batch_index)
                for start in range(0, len(batch), batch_rows):
                    yield dict(zip(fields, batch.slice(start, batch_rows).columns, strict=True))
