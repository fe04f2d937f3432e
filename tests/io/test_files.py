import gzip
import json
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import yaml

from conclave_gpu.backends.protocol import Offloads
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.file_source import open_files
from tests.io.helpers import MARKERS, assert_matches_frame, make_cell_table, read_inputs


def make_anndata(frame, make_matrix=np.array):
    obs = (
        frame[["cell_id", "sample"]].astype(object).set_axis(pd.Index(frame.index.astype(str), dtype=object))
    )
    adata = anndata.AnnData(
        make_matrix(frame[MARKERS].to_numpy()), obs, pd.DataFrame(index=pd.Index(MARKERS, dtype=object))
    )
    adata.obsm["spatial"] = frame[["x", "y"]].to_numpy()
    return adata


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t"),
    "a.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=7),
    "coded.parquet": lambda frame, path: frame.astype({"sample": "category"}).to_parquet(path),
    "a.feather": lambda frame, path: frame.to_feather(path, chunksize=9),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
    "a.h5ad": lambda frame, path: make_anndata(frame).write_h5ad(path),
    "csr.h5ad": lambda frame, path: make_anndata(frame, scipy.sparse.csr_matrix).write_h5ad(path),
    "csc.h5ad": lambda frame, path: make_anndata(frame, scipy.sparse.csc_matrix).write_h5ad(path),
    "a.zarr": lambda frame, path: make_anndata(frame).write_zarr(path),
    "csr.zarr": lambda frame, path: make_anndata(frame, scipy.sparse.csr_matrix).write_zarr(path),
}


def save_table(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[f"a{path.suffix}"](frame, path)
    return path


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_every_file_type_yields_the_same_cells_at_any_block_size(name, tmp_path, monkeypatch):
    frame = make_cell_table()
    frame.loc[3, "CD3"] = np.nan
    WRITERS[name](frame, tmp_path / name)
    assert_matches_frame(read_inputs(tmp_path / name), frame)
    monkeypatch.setattr("conclave_gpu.io.readers.table.BLOCK_ROWS", 11)
    monkeypatch.setattr("conclave_gpu.io.file_source.CHUNK_ROWS", 4)
    assert_matches_frame(read_inputs(tmp_path / name), frame)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.parquet", "a.feather", "a.xlsx", "a.h5ad"])
def test_truncated_file_raises_input_error(name, tmp_path):
    WRITERS[name](make_cell_table(), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="truncated"):
        read_inputs(path)


@pytest.mark.parametrize("type_name", ["halffloat", "int16", "uint64", "large_string"])
def test_stored_types_are_converted_to_float32(type_name, tmp_path):
    values = pa.array([3.0, None, 7.0]).cast(pa.type_for_alias(type_name))
    pq.write_table(
        pa.table({"CD3": values, "outline": [[1], [2], [3]], "cell_id": [5, 6, 9]}), tmp_path / "a.pq"
    )
    result = read_inputs(tmp_path / "a.pq")
    np.testing.assert_array_equal(result.values, [[3], [np.nan], [7]])
    assert result.details == {"cell_id": [5, 6, 9]}


def test_layer_selects_the_anndata_matrix(tmp_path, monkeypatch):
    adata = make_anndata(frame := make_cell_table())
    adata.layers["doubled"], adata.raw = 2 * adata.X, make_anndata(make_cell_table(seed=1))
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    np.testing.assert_array_equal(
        read_inputs(path, layer="doubled").values, 2 * frame[MARKERS].to_numpy(np.float32)
    )
    np.testing.assert_array_equal(
        read_inputs(path, layer="raw").values, make_cell_table(seed=1)[MARKERS].to_numpy(np.float32)
    )
    with pytest.raises(InputError, match="X, raw, doubled"):
        read_inputs(path, layer="counts")
    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(InputError, match="needs the extra anndata"):
        read_inputs(path)


@pytest.mark.parametrize("dump, load", [(json.dumps, json.loads), (yaml.safe_dump, yaml.safe_load)])
def test_serialized_settings_apply_unchanged_to_new_files(dump, load, tmp_path):
    raw = pd.DataFrame(np.random.default_rng(0).exponential(900, (50, 3)), columns=["FSC-A", "CD3", "CD4"])
    original = read_inputs(save_table(raw, tmp_path / "raw.csv"))
    assert (original.source.settings.transform, original.source.is_transformed) == ("arcsinh", True)
    low_intensity = (
        (raw / 1e4)[["CD4", "FSC-A", "CD3"]]
        .assign(CD8=raw["CD3"] / 1e4, sample="s")
        .rename(columns={"CD3": "cd3 "})
    )
    assert not read_inputs(save_table(low_intensity, tmp_path / "dim.csv")).source.is_transformed
    reloaded = read_inputs(tmp_path / "dim.csv", **load(dump(asdict(original.source.settings))))
    assert reloaded.source.settings == original.source.settings
    assert reloaded.source.markers == ["CD3", "CD4"] and set(reloaded.samples) == {"dim"}
    np.testing.assert_allclose(reloaded.values, np.arcsinh(raw[["CD3", "CD4"]] / 1e4 / 150), rtol=1e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"markers": []},
        {"markers": ["a", "a"]},
        {"markers": {"a": 1}},
        {"transform": "sqrt"},
        {"cofactor": 0},
        {"cofactor": "five"},
        {"transform": "none", "cofactor": 5},
        {"y_column": True},
        {"logicle_top": 1},
    ],
)
def test_invalid_settings_are_rejected(fields):
    with pytest.raises(InputError, match=r"^(--|input\.)"):
        InputSettings(**fields)


def test_file_sample_names_are_unique_and_naturally_sorted(tmp_path):
    frame = make_cell_table(8).drop(columns="sample")
    for name in "a/s10.csv", "a/s2.csv", "b/s2.csv", "b/s3.csv", "b/s3.parquet":
        save_table(frame, tmp_path / name)
    names = ["a/s2", "s10", "b/s2", "s3.csv", "s3.parquet"]
    for inputs in [tmp_path], [tmp_path / "*" / "s*"], [tmp_path / "a", tmp_path / "b"], [tmp_path / "**"]:
        assert read_inputs(*inputs).sample_names == names
    with pytest.raises(InputError, match="twice"):
        read_inputs(tmp_path / "a", tmp_path / "a/s2.csv")
    with pytest.raises(InputError, match=r"s1\.csv.*Did you mean 's10\.csv'"):
        read_inputs(tmp_path / "a/s1.csv")


def test_sample_ids_span_files_but_image_numbers_are_per_file(tmp_path):
    frame = make_cell_table(8).assign(sample=[7] * 4 + [8] * 4)
    paths = [
        save_table(frame, tmp_path / "a.parquet"),
        save_table(frame[frame.columns[::-1]], tmp_path / "b.csv"),
    ]
    result = read_inputs(*paths)
    assert result.sample_names == ["7", "8"]
    np.testing.assert_array_equal(result.values[:8], result.values[8:])
    paths = [save_table(frame.rename(columns={"sample": "ImageNumber"}), path) for path in paths]
    assert read_inputs(*paths).sample_names == ["a/7", "a/8", "b/7", "b/8"]


@pytest.mark.parametrize("step", [1, -1])
def test_marker_missing_from_one_file_is_rejected_on_open(step, tmp_path):
    paths = [
        save_table(make_cell_table(), tmp_path / "a.csv"),
        save_table(make_cell_table().drop(columns="CD3"), tmp_path / "b.csv"),
    ]
    with pytest.raises(InputError, match=r"b\.csv has no column 'CD3'"):
        open_files(paths[::step], InputSettings())


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    "column, value, expected_message",
    [("CD3", "high", "'high' is not a number"), ("CD3", "inf", "inf"), ("sample", " ", "no sample")],
)
def test_invalid_value_error_reports_file_column_and_row(
    suffix, column, value, expected_message, tmp_path, monkeypatch
):
    monkeypatch.setattr("conclave_gpu.io.readers.table.BLOCK_ROWS", 7)
    frame = make_cell_table().astype({column: str})
    frame.loc[29, column] = value
    with pytest.raises(
        InputError, match=rf"a\{suffix}, column '{column}', data row 30: .*{expected_message}"
    ):
        read_inputs(save_table(frame, tmp_path / f"a{suffix}"))


def test_explicit_markers_preserve_order_and_typos_get_suggestions(tmp_path):
    path = save_table(frame := make_cell_table(), tmp_path / "a.csv")
    result = read_inputs(path, markers=MARKERS[::-1], sample_column="", x_column="", id_column="")
    np.testing.assert_array_equal(result.values, frame[MARKERS[::-1]].to_numpy(np.float32))
    assert result.details == {} and set(result.samples) == {"a"}
    with pytest.raises(InputError, match="Did you mean 'Beta catenin'"):
        read_inputs(path, markers=["Beta katenin"])


def test_non_marker_detection_scans_past_the_first_rows(tmp_path):
    frame = make_cell_table(2000).assign(counter=range(2000), note="text", CD8_call=[0, 1] * 1000, flat=3.0)
    frame["dose"] = frame["sample"].map({"01": 0, "1": 0, "Müller 2": 2.5, "NA": 4})
    frame["Late"] = np.where(frame.index > 1500, frame["CD3"], 0)
    frame["gH2A.X"] = np.where(frame.index > 1000, frame.index % 5, frame.index % 2)
    source = read_inputs(save_table(frame, tmp_path / "a.csv")).source
    assert source.markers == [*MARKERS, "Late", "gH2A.X"]
    assert source.rejection_reasons == {
        "counter": "row counter",
        "note": "text",
        "CD8_call": "0/1 call",
        "flat": "the same in every cell",
        "dose": "constant within each sample",
    }


def test_sample_sheet_joins_by_sample_or_by_file(tmp_path):
    path, sheet_path = save_table(make_cell_table(4), tmp_path / "a.csv"), tmp_path / "sheet.csv"
    sheet_path.write_text("Study;\nSample ID;Patient \n1;b\n01;a\nmüller 2;c\nNA;d\n", "cp1252")
    assert read_inputs(tmp_path, sample_sheet=sheet_path).details["patient"] == list("abcd")
    sheet_path.write_text("sample,patient\n1,b\n")
    with pytest.raises(InputError, match="no row for '01'"):
        read_inputs(path, sample_sheet=sheet_path)
    save_table(make_cell_table(4), tmp_path / "b.csv")
    sheet_path.write_text("file,sample,batch\nC:\\data\\b.csv,second,2\na,first,1\n")
    result = read_inputs(tmp_path, sample_sheet=sheet_path, sample_column="")
    assert list(zip(result.samples, result.details["batch"], strict=True))[::4] == [
        ("first", "1"),
        ("second", "2"),
    ]
    assert [fingerprint["path"] for fingerprint in result.source.get_fingerprints()][-1] == str(sheet_path)


def test_fingerprints_depend_on_content_and_modified_files_are_rejected(tmp_path):
    path = save_table(make_cell_table(), tmp_path / "a.csv")
    source = read_inputs(path).source
    (initial_fingerprint,) = source.get_fingerprints()
    assert initial_fingerprint["bytes"] == path.stat().st_size
    assert (
        read_inputs(save_table(make_cell_table(), tmp_path / "copy.csv")).source.get_fingerprints()[0][
            "digest"
        ]
        == initial_fingerprint["digest"]
    )
    assert (
        read_inputs(save_table(make_cell_table(41), path)).source.get_fingerprints()[0]["digest"]
        != initial_fingerprint["digest"]
    )
    with pytest.raises(InputError, match="changed"):
        list(source.iter_chunks())


def test_input_exceeding_a_size_limit_is_rejected(tmp_path, monkeypatch):
    path = tmp_path / "a.csv"
    for content, expected_message in (
        (b"a," * 60_000 + b"\n", "limit is 50,000"),
        (b"a" * (5 << 20), "line longer"),
        (b"a,b\n" + b"1,2\n3,5\n" * 9000 + b"1" * (3 << 20) + b",2\n", "line longer"),
        (pd.DataFrame(np.eye(3, 300) + 2).add_prefix("m").cumsum().to_csv().encode(), "limit is 256"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=expected_message):
            read_inputs(path)
    monkeypatch.setattr("conclave_gpu.io.readers.lines.FREE_EXPANSION_BYTES", 1 << 20)
    path.write_bytes(gzip.compress(b"a,b\n" + b"1,2\n3,5\n" * (1 << 20)))
    with pytest.raises(InputError, match="decompresses to more than"):
        read_inputs(path)
    monkeypatch.setattr("conclave_gpu.io.source.MAX_SAMPLES", 10)
    with pytest.raises(InputError, match="more than 10 samples"):
        read_inputs(save_table(make_cell_table(), path), sample_column="cell_id")


@pytest.fixture
def fake_backend(monkeypatch):
    """A backend with fake device readers, which record their row counts in `parsed_row_counts`."""
    monkeypatch.setattr("conclave_gpu.io.readers.table.OFFLOAD_BYTES", 0)
    monkeypatch.setattr("conclave_gpu.io.readers.columnar.MAX_GROUP_ROWS", 15)
    monkeypatch.setattr("conclave_gpu.io.readers.delimited.OFFLOAD_LINE_BLOCK_BYTES", 400)
    parsed_row_counts = []

    def to_matrix(table):
        parsed_row_counts.append(len(table))
        return np.ascontiguousarray(table.to_pandas().to_numpy(np.float32))

    def read_csv(lines, numeric_indices, string_indices):
        names = [str(index) for index in range(lines.n_columns)]
        types = {
            names[index]: pa.float64() if index in numeric_indices else pa.string()
            for index in (*numeric_indices, *string_indices)
        }
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(lines.text),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(delimiter=lines.delimiter),
                pyarrow.csv.ConvertOptions(column_types=types, decimal_point=lines.decimal_separator),
            )
        except pa.ArrowInvalid:
            return None
        return to_matrix(table.select(numeric_indices)), table.select(string_indices)

    offloads = Offloads(
        read_parquet=lambda path, names, groups: to_matrix(
            pq.ParquetFile(path).read_row_groups(groups, names)
        ),
        read_csv=read_csv,
    )
    return SimpleNamespace(
        workers=None,
        xp=np,
        offloads=offloads,
        asarray=np.asarray,
        to_host=np.asarray,
        parsed_row_counts=parsed_row_counts,
    )


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_large_files_are_parsed_by_the_device(name, fake_backend, tmp_path):
    path = save_table(frame := make_cell_table(), tmp_path / name)
    assert_matches_frame(read_inputs(path, backend=fake_backend), frame)
    assert len(fake_backend.parsed_row_counts) > 1 and sum(fake_backend.parsed_row_counts) == len(frame)


def test_host_parser_is_the_fallback_for_the_device_parser(fake_backend, tmp_path):
    frame = make_cell_table()
    lines = frame.to_csv(index=False, sep=";", decimal=",").splitlines()
    (path := tmp_path / "a.csv").write_text("\n".join([*lines[:5], ";;;;;;", *lines[5:], ""]), "utf-8")
    assert_matches_frame(read_inputs(path, backend=fake_backend), frame)
    path.write_text("\n".join([*lines, "c;s;1;2;oops;1;1", ""]), "utf-8")
    with pytest.raises(InputError, match="data row 41: 'oops'"):
        read_inputs(path, backend=fake_backend)


def test_reading_parquet_and_small_tables_avoids_slow_imports(tmp_path):
    path = save_table(make_cell_table().assign(dose=1.0), tmp_path / "a.parquet")
    script = f"""
import sys
from conclave_gpu.io.file_source import InputSettings, open_files
from conclave_gpu.io.small_tables import read_small_table, write_csv
list(open_files([{str(path)!r}], InputSettings(cofactor=5, gates=["CD3>0"])).iter_chunks())
slow_imports = {{"pandas", "scipy", "numba", "flowio", "openpyxl", "anndata", "charset_normalizer"}}
print(sorted(slow_imports & set(sys.modules)))
write_csv({str(path)!r}, {{"a": [1], "b": ["x"]}})
print(read_small_table({str(path)!r}), "pandas" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output == "[]\n{'a': ['1'], 'b': ['x']} False\n"


@pytest.mark.parametrize(("marker_count", "expected_line"), [(1, "1 marker: {}"), (2, "2 markers: {}")])
def test_marker_count_is_logged(tmp_path, caplog, marker_count, expected_line):
    with caplog.at_level("INFO", "conclave_gpu"):
        open_files(
            [save_table(make_cell_table(), tmp_path / "a.parquet")],
            InputSettings(markers=tuple(MARKERS[:marker_count])),
        )
    assert expected_line.format(", ".join(MARKERS[:marker_count])) in caplog.messages
