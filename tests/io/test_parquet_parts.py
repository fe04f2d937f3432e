"""Files joined from separately encoded parts, read back by Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.io.writers.parquet_parts import encode_part, open_part_writer
from conclave_gpu.io.writers.thrift import Field, WireType, decode_struct, encode_struct


def make_part(rng, start, row_count, extra_column_count):
    names = [f"sample {start}", "Müller", ""]
    columns = {
        "row": np.arange(start, start + row_count),
        "sample": pa.DictionaryArray.from_arrays(rng.integers(3, size=row_count, dtype=np.int32), names),
        "cell_id": pa.array(
            [None if index % 7 == 0 else f"c{index}" for index in range(row_count)], pa.string()
        ),
        "outlier": rng.random(row_count) < 0.5,
        **{f"value{index}": rng.random(row_count, np.float32) for index in range(extra_column_count)},
    }
    return pa.table(columns)


def write_parts(path, tables, keep_categories=False):
    with open_part_writer(path) as append:
        for table in tables:
            append(encode_part(table, keep_categories=keep_categories))


@given(
    seed=st.integers(0, 10**6),
    row_counts=st.lists(st.integers(1, 3000), min_size=1, max_size=20),
    extra_column_count=st.sampled_from([0, 10, 11, 12, 40]),
    keep_categories=st.booleans(),
)
def test_joined_parts_read_back_as_their_concatenation(
    tmp_path_factory, seed, row_counts, extra_column_count, keep_categories
):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("parts") / "cells.parquet"
    starts = 2**33 + np.cumsum([0, *row_counts[:-1]])
    tables = [make_part(rng, *span, extra_column_count) for span in zip(starts, row_counts, strict=True)]
    write_parts(path, tables, keep_categories)
    actual = pq.read_table(path)
    assert actual.to_pydict() == pa.concat_tables(tables).to_pydict()
    assert pa.types.is_dictionary(actual["sample"].type) == keep_categories
    assert pq.read_metadata(path).num_rows == sum(row_counts)


def test_row_groups_can_be_read_individually_and_filtered_by_sample(tmp_path):
    rng = np.random.default_rng(0)
    tables = [make_part(rng, start, 100, 2) for start in range(0, 500, 100)]
    write_parts(path := tmp_path / "cells.parquet", tables)
    assert pq.ParquetFile(path).read_row_group(3).to_pydict() == tables[3].to_pydict()
    assert pq.read_metadata(path).row_group(3).column(0).statistics.min == 300
    selected = pq.read_table(path, filters=[("sample", "==", "sample 200")])
    assert len(selected) == tables[2]["sample"].to_pylist().count("sample 200") > 0


def test_part_with_another_schema_is_rejected(tmp_path):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="schema"):
        write_parts(tmp_path / "cells.parquet", [make_part(rng, 0, 5, 1), make_part(rng, 5, 5, 2)])


def test_footer_written_by_arrow_is_reproduced_byte_for_byte():
    content = encode_part(make_part(np.random.default_rng(0), 0, 50, 20), keep_categories=True).to_pybytes()
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") : -8]
    assert encode_struct(decode_struct(footer)) == footer


@given(st.dictionaries(st.integers(1, 2**15 - 1), st.integers(-(2**63), 2**63 - 1)))
def test_integer_fields_round_trip_with_any_ids(values):
    fields = {field_id: Field(WireType.INT64, value) for field_id, value in values.items()}
    assert decode_struct(encode_struct(fields)) == fields
