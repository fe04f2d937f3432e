"""Apply a function to each row group of a Parquet file, in parallel."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.backends.tasks import get_max_pending_tasks, yield_in_order


class ParquetRowGroups(NamedTuple):
    """Selected columns of a Parquet file. String columns are read dictionary-encoded."""

    path: Path
    string_columns: list[str]
    numeric_columns: list[str]

    def map[Result](self, function: Callable[[pa.Table, int], Result]) -> Iterator[Result]:
        """Yield `function(table, first_row)` for each row group, in order."""
        metadata = pq.read_metadata(self.path)
        sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        first_rows = list(accumulate(sizes, initial=0))

        def process_group(index: int) -> Result:
            with pq.ParquetFile(self.path, metadata=metadata, read_dictionary=self.string_columns) as file:
                table = file.read_row_group(
                    index, self.string_columns + self.numeric_columns, use_threads=False
                )
            return function(table, first_rows[index])

        def submit_group(index: int) -> Callable[[], Any]:
            return executor.submit(process_group, index).result

        tasks = ((None, (index,)) for index in range(len(sizes)))
        with ThreadPoolExecutor(thread_count := pa.cpu_count(), "conclave-row-groups") as executor:
            for _, result in yield_in_order(submit_group, tasks, lambda: get_max_pending_tasks(thread_count)):
                yield result
