"""Every CSV dialect gives the same result as the standard one, or raises `InputError`."""

import csv
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import parse_number
from conclave_gpu.io.readers.lines import iter_line_blocks
from conclave_gpu.io.small_tables import read_names, read_small_table, write_csv
from conclave_gpu.io.writers.csv import append_csv
from tests.io.helpers import MARKERS, assert_matches_frame, make_cell_table, read_inputs


def format_csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def edit_header(frame, rename_column):
    return format_csv(frame.rename(columns=rename_column)).encode()


def insert_lines(frame, line):
    lines = format_csv(frame).splitlines(keepends=True)
    return "".join([*lines[:3], line, *lines[3:], line, line]).encode()


CSV_DIALECTS = {
    "semicolons and decimal commas": lambda frame: format_csv(frame, sep=";", decimal=",").encode(),
    "quoted decimal commas": lambda frame: format_csv(frame, decimal=",").encode(),
    "tabs and decimal commas": lambda frame: format_csv(frame, sep="\t", decimal=",").encode(),
    "BOM": lambda frame: format_csv(frame).encode("utf-8-sig"),
    "UTF-16": lambda frame: format_csv(frame, sep="\t").encode("utf-16"),
    "UTF-16 big-endian": lambda frame: ("\ufeff" + format_csv(frame)).encode("utf-16-be"),
    "Windows-1252": lambda frame: format_csv(frame).encode("cp1252"),
    "CRLF": lambda frame: format_csv(frame).replace("\n", "\r\n").encode(),
    "CR": lambda frame: format_csv(frame).replace("\n", "\r").encode(),
    "no final newline": lambda frame: format_csv(frame).rstrip().encode(),
    "title": lambda frame: ("Study 7, exported today\n\n" + format_csv(frame)).encode(),
    "padded title": lambda frame: (
        "Study 7,,,,,,\nDate:,2024-01-02,,,,,\n,,,,,,\n" + format_csv(frame)
    ).encode(),
    "sep line": lambda frame: ("sep=;\n" + format_csv(frame, sep=";")).encode(),
    "empty rows": lambda frame: insert_lines(frame, "\n"),
    "rows of spaces": lambda frame: insert_lines(frame, "  \n"),
    "rows of separators": lambda frame: insert_lines(frame, "," * (frame.shape[1] - 1) + "\n"),
    "header case": lambda frame: edit_header(frame, str.upper),
    "header spaces": lambda frame: edit_header(frame, " {} ".format),
    "all quoted": lambda frame: format_csv(frame, quoting=csv.QUOTE_ALL).encode(),
    "spaces after commas": lambda frame: (
        format_csv(frame, quoting=csv.QUOTE_NONNUMERIC).replace(",", ", ").encode()
    ),
    "spaces without quotes": lambda frame: (
        format_csv(frame[[frame.columns[1], frame.columns[0], *frame.columns[2:]]])
        .replace(",", ", ")
        .encode()
    ),
    "negatives in brackets": lambda frame: re.sub(r"-([\d.]+)", r"(\1)", format_csv(frame)).encode(),
    "trailing minus": lambda frame: re.sub(r"-([\d.]+)", r"\1-", format_csv(frame)).encode(),
    "trailing separators": lambda frame: (
        format_csv(frame).replace("\n", ",\n").replace(",\n", "\n", 1).encode()
    ),
    "total row": lambda frame: (format_csv(frame) + "Total" + ",1" * (frame.shape[1] - 1) + "\n").encode(),
}


@pytest.mark.parametrize("n_cells", [12, 1500])
@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_cell_table_is_read_in_each_dialect(dialect, n_cells, tmp_path, monkeypatch):
    monkeypatch.setattr("conclave_gpu.io.readers.delimited.LINE_BLOCK_BYTES", 5000)
    (path := tmp_path / "a.csv").write_bytes(CSV_DIALECTS[dialect](frame := make_cell_table(n_cells)))
    assert_matches_frame(read_inputs(path), frame)
    assert read_inputs(path, markers=MARKERS).source.markers == MARKERS


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_small_table_is_read_in_each_dialect(dialect, tmp_path):
    frame = pd.DataFrame(
        {"cluster_id": ["0", "01", "2"], "fraction": [0.5, 1.25, 3], "annotation": ["NA", "", "Zellé; B"]}
    )
    (path := tmp_path / "a.csv").write_bytes(CSV_DIALECTS[dialect](frame))
    table = read_small_table(path, list(frame))
    assert table | {"fraction": [parse_number(text) for text in table["fraction"]]} == frame.to_dict("list")


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_sample_named_total_keeps_its_last_row(suffix, tmp_path):
    frame = make_cell_table().replace("NA", "Total").set_index("sample")
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path := tmp_path / f"a.{suffix}")
    assert_matches_frame(read_inputs(path), frame.reset_index())


def test_encoding_is_detected_after_an_ascii_prefix(tmp_path):
    frame = make_cell_table(4000)
    (path := tmp_path / "a.csv").write_bytes(format_csv(frame).encode("cp1252"))
    assert_matches_frame(read_inputs(path), frame)
    path.write_bytes(format_csv(frame).replace("-", "−").encode())
    assert_matches_frame(read_inputs(path), frame)


def test_r_row_names_and_multiline_values_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("conclave_gpu.io.readers.delimited.LINE_BLOCK_BYTES", 100)
    frame = make_cell_table().assign(note='two\n"lines"')
    frame.to_csv(path := tmp_path / "a.tsv", sep="\t", index_label=False)
    assert_matches_frame(read_inputs(path), frame)
    path.write_text(format_csv(frame.assign(note="a")).replace(",a\n", ',5" slide\n', 1), "utf-8")
    assert_matches_frame(read_inputs(path), frame)


@pytest.mark.parametrize(
    "content, expected_message",
    [
        ("CD3;CD4\n1.234;7\n12;2.345\n", "decimal separator or a thousands separator"),
        ('CD3,CD4\n0.5,"1,234"\n2.5,3\n', "'1,234' is ambiguous"),
        ("CD3,CD4\n1,5,2,5\n3,5,4,25\n", "4 values for the header's 2"),
        ("CD3,CD4\n1.5,2.5\n3.5,4.5\n5.5,", "truncated"),
        ("1.5,2.5\n3.5,4.5\n", "header row"),
        ("CD3,CD3\n1.5,2.5\n3.5,4.5\n", "column 1.*column 2"),
        ('CD3,note\n1.5,a\n2.5,"b\n3.5,c\n', "never closed"),
        ("CD3,CD4\n", "no cells"),
        ("", "empty"),
        ("\0\1\2\3", "not text"),
    ],
)
def test_ambiguous_or_invalid_file_raises_input_error(content, expected_message, tmp_path):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=expected_message):
        read_inputs(path)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("1,5", 1.5),
        (" −2.5e1 ", -25),
        ("1.234,5", 1234.5),
        ("1,234,567", 1234567),
        ("1 234", 1234),
        *dict.fromkeys(["1_0", "1,2,3", "+", "0x10"]).items(),
    ],
)
def test_parse_number_accepts_only_valid_formats(text, expected):
    assert parse_number(text) == expected


@given(
    st.lists(st.lists(st.text('ab",\n', min_size=1, max_size=4), min_size=2, max_size=2), max_size=12),
    st.integers(1, 30),
)
def test_line_blocks_never_split_a_row(rows, block_bytes):
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "a.csv")).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        blocks = [
            block.lines.decode().splitlines(keepends=True)
            for block in iter_line_blocks(path, "utf_8", 0, block_bytes)
        ]
    assert [row for lines in blocks for row in csv.reader(lines)] == rows


@given(
    st.lists(st.text("=+-@'1.a γ\",;\t\n", max_size=6).map(str.strip), min_size=1, max_size=6), st.booleans()
)
def test_written_csv_round_trips_and_escapes_formulas(strings, rewrite_with_pandas):
    with tempfile.TemporaryDirectory() as directory:
        write_csv(path := Path(directory, "a.csv"), {"id": range(len(strings)), "=name": strings})
        stored = pd.read_csv(path, dtype=str, keep_default_na=False)
        for text in [*stored, *stored.iloc[:, 1]]:
            assert not text.startswith(tuple("=+-@")) or math.isfinite(float(text))
        if rewrite_with_pandas:
            stored.to_csv(path, index=False)
        assert read_small_table(path, ["id"])["=name"] == strings


def test_write_csv_and_append_csv_produce_identical_bytes(tmp_path):
    columns = {
        "n": np.array([-1, 2, 3]),
        "fraction": np.array([-0.1, np.nan, -np.inf], np.float32),
        "ok": [True, False, None],
        "=name": ["=1", 'a "b"; c', None],
    }
    write_csv(tmp_path / "small.csv", columns)
    table = pa.table(columns | {"=name": pa.array(columns["=name"]).dictionary_encode()})
    with (tmp_path / "streamed.csv").open("wb") as file:
        for block in table[:0], table[:1], table[1:]:
            append_csv(file, block)
    expected = b"n,fraction,ok,'=name\n-1,-0.1,True,'=1\n" + b'2,,False,"a ""b""; c"\n3,-inf,,\n'
    assert (tmp_path / "small.csv").read_bytes() == (tmp_path / "streamed.csv").read_bytes() == expected


def test_non_ascii_table_is_written_with_bom(tmp_path):
    write_csv(tmp_path / "a.csv", {"name": ["γδ"]})
    assert (tmp_path / "a.csv").read_bytes() == "name\nγδ\n".encode("utf-8-sig")


def test_small_workbook_is_read_and_invalid_tables_are_rejected(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"notes": list("abcdefgh")}).to_excel(workbook, sheet_name="About")
        pd.DataFrame({"Cluster ID": [1.0], "Annotation": ["T"]}).to_excel(workbook, startrow=3, index=False)
    assert read_small_table(path, ["cluster_id", "annotation"]) == {"cluster_id": ["1"], "annotation": ["T"]}
    for content, expected_message in (
        ("id,anotation\n1,T\n", "Did you mean 'anotation'"),
        ("id,annotation\n1,T cell, naive\n", "beyond the last column"),
        ("id,annotation,Annotation \n1,T,B\n", "two columns"),
        ('id,annotation\n1,"T\n2,B\n', "never closed"),
    ):
        (path := tmp_path / "a.csv").write_text(content)
        with pytest.raises(InputError, match=expected_message):
            read_small_table(path, ["id", "annotation"])


def test_read_names_skips_comments_and_blank_lines(tmp_path):
    (path := tmp_path / "markers.txt").write_text("# panel\r\n TCRγδ \r\n\r\nBeta catenin\r\nNA", "utf-16")
    assert read_names(path) == ["TCRγδ", "Beta catenin", "NA"]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_delimiter_detection_ignores_delimiters_in_title_and_values(delimiter, tmp_path):
    sheet = pd.DataFrame({"file": ["a.fcs", "b.fcs"], "note": ["Crohn's, treated", "O'Neil's, CD4|CD8"]})
    (path := tmp_path / "a.csv").write_text("Study 7, exported today\n" + format_csv(sheet, sep=delimiter))
    assert read_small_table(path, optional_names=["file"]) == sheet.to_dict("list")


def test_object_name_row_above_the_header_is_skipped(tmp_path):
    frame = make_cell_table()
    (path := tmp_path / "a.csv").write_text("Image,Image" + ",Cells" * 5 + "\n" + format_csv(frame), "utf-8")
    assert_matches_frame(read_inputs(path), frame)
