"""steinbock's tables: per image, intensities in one directory, and positions and shapes in another."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import NameIndex
from conclave_gpu.io.arrays import combine_chunks, factorize_column, from_numpy
from conclave_gpu.io.readers.delimited import DelimitedTable
from conclave_gpu.io.readers.table import BLOCK_ROWS, Columns, Table


def join_regionprops(table: DelimitedTable) -> Table:
    """Return `table` joined to its image's region properties, or unchanged if there are none."""
    regionprops_path = table.path.parent.parent / "regionprops" / table.path.name
    if (
        table.path.parent.name == "intensities"
        and regionprops_path.is_file()
        and NameIndex(table.columns).find_indices("Object")
    ):
        return _SteinbockTable(table, DelimitedTable(regionprops_path))
    return table


class _SteinbockTable(Table):
    file_format = "CSV"
    max_unsplit_bytes = DelimitedTable.max_unsplit_bytes

    def __init__(self, intensities: DelimitedTable, regions: DelimitedTable) -> None:
        intensity_keys, region_keys = (
            NameIndex(table.columns).find_indices("Object") for table in (intensities, regions)
        )
        if not region_keys:
            raise InputError(f"{regions.path} has no column 'Object' for the join with {intensities.path}.")
        self._intensities, self._regions = intensities, regions
        self._key_column, self._region_key_column = intensity_keys[0], region_keys[0]
        property_columns = [
            column for column in range(len(regions.columns)) if column != self._region_key_column
        ]
        self._region_column_map = dict(enumerate(property_columns, len(intensities.columns)))
        super().__init__(
            intensities.path,
            [*intensities.columns, *(regions.columns[column] for column in property_columns)],
        )
        self.files.append(regions.path)
        self.measurement_columns = range(self._key_column == 0, len(intensities.columns))
        self.decimal_separator = intensities.decimal_separator

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        region_column_map = {
            column: self._region_column_map[column] for column in columns if column in self._region_column_map
        }
        region_columns = [self._region_key_column, *region_column_map.values()]
        numeric_regions = [
            region_column_map[column] for column in region_column_map if column in numeric_columns
        ]
        region_batches = list(self._regions.iter_batches(region_columns, BLOCK_ROWS, numeric_regions))
        regions = {
            column: pa.chunked_array(
                [combine_chunks(region_batch[column]) for region_batch in region_batches] or [pa.nulls(0)]
            )
            for column in region_columns
        }
        object_ids, codes = factorize_column(regions[self._region_key_column])
        if len(object_ids) < len(codes):
            raise InputError(
                f"{self._regions.path} has duplicate values in column 'Object'. Measure the regions again."
            )
        row_by_object = {name.strip(): row for row, name in enumerate(object_ids)}
        intensity_columns = sorted({self._key_column, *columns} - region_column_map.keys())
        numeric_intensities = set(numeric_columns).intersection(intensity_columns) - {self._key_column}
        for batch in self._intensities.iter_batches(intensity_columns, batch_rows, numeric_intensities):
            names, codes = factorize_column(batch[self._key_column])
            if missing_objects := [name for name in names if name.strip() not in row_by_object]:
                raise InputError(
                    f"Object {missing_objects[0]!r} of {self.path} is not in {self._regions.path}. "
                    "Measure both from the same masks."
                )
            region_rows = from_numpy(np.array([row_by_object[name.strip()] for name in names])[codes])
            yield {
                column: regions[region_column_map[column]].take(region_rows)
                if column in region_column_map
                else batch[column]
                for column in columns
            }
