"""Sequential reading of Parquet columns, in batches of any requested size."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.io.source import CHUNK_ROWS


class RowStream:
    def __init__(self, path: Path, columns: list[str]) -> None:
        file = pq.ParquetFile(path, read_dictionary=columns)
        self._batches = file.iter_batches(CHUNK_ROWS, columns=columns)
        self._pending_batch = next(self._batches)

    def read_rows(self, row_count: int) -> pa.Table:
        """Return the next `row_count` rows."""
        batches = [self._pending_batch]
        while sum(map(len, batches)) < row_count:
            batches.append(next(self._batches))
        self._pending_batch = batches[-1].slice(row_count - sum(map(len, batches[:-1])))
        return pa.Table.from_batches(batches).slice(0, row_count)
