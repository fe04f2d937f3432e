from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.file_source import open_files

MARKERS = ["CD3", "Beta catenin", "NK1/1"]


class ReadResult(NamedTuple):
    source: object
    values: np.ndarray
    samples: list
    details: dict
    excluded: np.ndarray

    @property
    def sample_names(self):
        return list(dict.fromkeys(self.samples))


def read_inputs(*inputs, backend=None, **settings):
    """Read all chunks of `inputs`, assert the chunk invariants and return the concatenated result."""
    source = open_files(inputs, InputSettings(**settings), backend)
    chunks, start = list(source.iter_chunks()), 0
    for chunk in chunks:
        assert chunk.start == start and len(chunk.values) == chunk.row_count == len(chunk.metadata) > 0
        assert chunk.values.dtype == np.float32 and chunk.values.flags.c_contiguous
        assert chunk.sample_indices.dtype == np.int32
        assert len(set(chunk.sample_names)) == len(chunk.sample_names) == len(set(chunk.sample_indices))
        start += len(chunk.values)
    return ReadResult(
        source,
        np.concatenate([chunk.values for chunk in chunks]),
        [chunk.sample_names[index] for chunk in chunks for index in chunk.sample_indices],
        pa.concat_tables(chunk.metadata for chunk in chunks).to_pydict(),
        np.concatenate(
            [
                [False] * len(chunk.values) if chunk.is_excluded is None else chunk.is_excluded
                for chunk in chunks
            ]
        ),
    )


def make_cell_table(cell_count=40, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "cell_id": [f"c{number}" for number in range(cell_count)],
            "sample": np.repeat(["01", "1", "Müller 2", "NA"], ceil_div(cell_count, 4))[:cell_count],
            **{axis: rng.uniform(0, 3000, cell_count).round(2) for axis in "xy"},
            **{marker: rng.normal(2, 3, cell_count).round(4) for marker in MARKERS},
        }
    )


def assert_matches_frame(result, frame):
    np.testing.assert_array_equal(result.values, frame[MARKERS].to_numpy(np.float32))
    assert result.samples == list(frame["sample"])
    assert result.details == frame[["cell_id", "x", "y"]].to_dict("list")


def make_fcs_bytes(
    events,
    names,
    labels=(),
    bit_widths=None,
    byte_order="little",
    keywords=(),
    end_offset_error=0,
    has_next_data_set=False,
):
    """Return the bytes of one FCS 3.0 data set of floats, or of integers if `bit_widths` is set."""
    if bit_widths:
        rows = (
            int(value).to_bytes(bit_width // 8, byte_order)
            for row in events
            for value, bit_width in zip(row, bit_widths, strict=True)
        )
        data = b"".join(rows)
    else:
        data = np.asarray(events, "<f4" if byte_order == "little" else ">f4").tobytes()
    keyword_values = {
        "$PAR": len(names),
        "$TOT": len(events),
        "$MODE": "L",
        "$DATATYPE": "I" if bit_widths else "F",
    }
    keyword_values["$BYTEORD"] = "1,2,3,4" if byte_order == "little" else "4,3,2,1"
    for n, name in enumerate(names, 1):
        bit_width = bit_widths[n - 1] if bit_widths else 32
        keyword_values |= {
            f"$P{n}N": name,
            f"$P{n}B": bit_width,
            f"$P{n}R": 2**bit_width if bit_widths else 262144,
            f"$P{n}E": "0,0",
        }
    keyword_values |= {f"$P{n}S": label for n, label in enumerate(labels, 1)}
    start = 4096
    stop = start + len(data) - 1 + end_offset_error
    keyword_values |= {
        "$BEGINDATA": start,
        "$ENDDATA": stop,
        "$NEXTDATA": (start + len(data)) * has_next_data_set,
        **dict(keywords),
    }
    text_segment = (
        "|" + "".join(f"{key}|{value}|" for key, value in keyword_values.items() if value != "")
    ).encode()
    header = "FCS3.0    " + "".join(
        f"{offset:8d}" for offset in (58, 57 + len(text_segment), start, stop, 0, 0)
    )
    return (header.encode() + text_segment).ljust(start) + data
