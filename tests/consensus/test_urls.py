"""Inputs and run directories in an object store, served by a local moto server."""

import io
import json
import pickle
import sys
import tempfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from uuid import uuid4

import fsspec
import numpy as np
import pandas as pd
import pytest
from moto.server import ThreadedMotoServer

from conclave_gpu.consensus import phases
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io import remote
from conclave_gpu.io.file_source import open_files
from tests.consensus.cohorts import write_true_annotations
from tests.streaming.inputs import make_tissue_with_artifact, split_small_files, write_input

SECRET = "wJalrXUtnFEMI-not-a-real-key"
FAST_RUN_OPTIONS = "--sample-size", 600, "--set", "landmarks=300", "--no-report"
ANNOTATION_KEY = "run/annotations/annotation_template_kmeans.csv"


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()


@pytest.fixture
def bucket(s3, table, tmp_path):
    """The URL of a new bucket with one CSV file per sample under input/; `tmp_path` has the same files."""
    s3.mkdir(bucket_name := uuid4().hex)
    (tmp_path / "input").mkdir()
    for sample, cells in table.drop(columns="truth").groupby("sample"):
        cells.to_csv(path := tmp_path / "input" / f"core {sample}.csv", index=False)
        s3.put_file(str(path), f"{bucket_name}/input/{path.name}")
    return f"s3://{bucket_name}"


def read_remote_cells(s3, url):
    return pd.read_parquet(io.BytesIO(s3.cat_file(f"{url}/cells.parquet")))


@pytest.mark.parametrize("input_pattern", ["input/", "input/*.csv"])
def test_remote_run_equals_local_run(conclave, s3, bucket, tmp_path, run, input_pattern):
    conclave("run", tmp_path / "input", "--out", run)
    output = conclave("run", f"{bucket}/{input_pattern}", "--out", f"{bucket}/run").output
    assert read_remote_cells(s3, f"{bucket}/run").equals(pd.read_parquet(run / "cells.parquet"))
    assert f"{bucket}/run/report.html" in output
    manifest = json.loads(s3.cat_file(f"{bucket}/run/run.json"))
    assert manifest["fingerprints"][0]["path"] == f"{bucket}/input/core 1.csv"
    assert SECRET not in output
    assert not any(
        SECRET.encode() in content
        for content in s3.cat(f"{bucket}/run", recursive=True, on_error="omit").values()
    )


def test_remote_annotations_are_used_and_preserved(conclave, s3, bucket, table, run):
    conclave("cluster", f"{bucket}/input", "--out", f"{bucket}/run")
    s3.get(f"{bucket}/run", str(run), recursive=True)
    write_true_annotations(run, table["truth"])
    s3.put(f"{run}/annotations/", f"{bucket}/run/annotations", recursive=True)
    conclave("label", f"{bucket}/run")
    assert (read_remote_cells(s3, f"{bucket}/run")["cell_type"] == table["truth"]).mean() > 0.99
    rerun_command = "run", f"{bucket}/input", "--out", f"{bucket}/run", "--sample-size", 500
    assert f"{bucket}/run/annotations" in conclave(*rerun_command, status=2).output
    conclave("apply", f"{bucket}/run", f"{bucket}/input/core 2.csv", "--out", f"{bucket}/applied")
    assert len(read_remote_cells(s3, f"{bucket}/applied")) == 600
    s3.pipe_file(f"{bucket}/input/core 2.csv", s3.cat_file(f"{bucket}/input/core 1.csv"))
    assert "core 2.csv is not what" in conclave("label", f"{bucket}/run", status=2).output


@pytest.fixture
def list_retained_results(tmp_path, monkeypatch):
    """A function that lists the local results retained after a failed upload."""
    (retained_directory := tmp_path / "retained").mkdir()
    monkeypatch.setattr(remote, "mkdtemp", partial(tempfile.mkdtemp, dir=retained_directory))
    return lambda: list(retained_directory.glob("*/run/cells.parquet"))


def test_concurrent_annotation_edit_is_preserved(conclave, s3, bucket, monkeypatch, list_retained_results):
    arguments, original_label = (
        (f"{bucket}/input", "--out", f"{bucket}/run", *FAST_RUN_OPTIONS),
        phases.run_labeling_phase,
    )
    conclave("cluster", *arguments)
    edited_annotations = s3.cat_file(f"{bucket}/{ANNOTATION_KEY}").replace(b",,", b",Manual,", 1)

    def edit_and_label(*label_arguments):
        s3.pipe_file(f"{bucket}/{ANNOTATION_KEY}", edited_annotations)
        return original_label(*label_arguments)

    with monkeypatch.context() as patch:
        patch.setattr(phases, "run_labeling_phase", edit_and_label)
        output = conclave("run", *arguments, status=2).output
    assert f"{bucket}/{ANNOTATION_KEY} was modified by another process" in output
    assert not s3.exists(f"{bucket}/run/cells.parquet")
    assert len(list_retained_results()) == 1
    conclave("run", *arguments)
    assert s3.cat_file(f"{bucket}/{ANNOTATION_KEY}") == edited_annotations
    assert "Manual" in set(read_remote_cells(s3, f"{bucket}/run")["kmeans_type"])


@pytest.fixture
def run_cli(conclave, s3, monkeypatch):
    """A function that runs a command with `sys.argv` set; its upload fails at `failing_file`, if given."""

    def run_command(*arguments, failing_file=None, status=0):
        filesystem = fsspec.url_to_fs("s3://", use_listings_cache=False)[0]
        put_file = filesystem.put_file
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["conclave", *map(str, arguments)])
            patch.setattr(
                filesystem,
                "put_file",
                lambda source, target: (
                    1 / 0 if failing_file and target.endswith(failing_file) else put_file(source, target)
                ),
            )
            return conclave(*arguments, status=2 if failing_file else status).output

    return run_command


def test_interrupted_upload_is_not_read_and_can_be_retried(run_cli, s3, bucket, list_retained_results):
    run_command = "run", f"{bucket}/input", "--out", f"{bucket}/run", *FAST_RUN_OPTIONS
    apply_command = "apply", f"{bucket}/run", f"{bucket}/input", "--out", f"{bucket}/new", "--no-report"
    for command, failing_file in (
        (run_command, "run.json"),
        (("label", f"{bucket}/run", "--no-report"), "model.json"),
    ):
        assert "results were saved in" in run_cli(*command, failing_file=failing_file)
        assert f"repeat:\n  conclave {command[0]} {bucket}" in run_cli(*apply_command, status=2)
        run_cli(*command)
        assert not s3.exists(f"{bucket}/run/{remote.UPLOAD_MARKER_NAME}")
    run_cli(*apply_command)
    retained_paths = list_retained_results()
    assert len(retained_paths) == 2
    for cells in (read_remote_cells(s3, f"{bucket}/run"), read_remote_cells(s3, f"{bucket}/new")):
        assert all(cells.equals(pd.read_parquet(path)) for path in retained_paths)


def test_annotations_in_incomplete_upload_are_preserved(run_cli, s3, bucket, list_retained_results):
    command = "cluster", f"{bucket}/input", "--out", f"{bucket}/run", *FAST_RUN_OPTIONS
    run_cli(*command, failing_file="run.json")
    edited_annotations = s3.cat_file(f"{bucket}/{ANNOTATION_KEY}").replace(b",,", b",Manual,", 1)
    s3.pipe_file(f"{bucket}/{ANNOTATION_KEY}", edited_annotations)
    assert "other files" in run_cli(*command, status=2)
    assert s3.cat_file(f"{bucket}/{ANNOTATION_KEY}") == edited_annotations


def test_nonexistent_output_bucket_is_not_created(conclave, s3, bucket, list_retained_results):
    output = conclave("run", f"{bucket}/input", "--out", f"{bucket}x/run", *FAST_RUN_OPTIONS, status=2).output
    assert not s3.exists(f"{bucket}x")
    assert str(list_retained_results()[0].parent) in output


def test_remote_flowsom_model_is_reused_and_not_overwritten(conclave, s3, bucket):
    command = "flowsom", f"{bucket}/input", "--plots", "none", "--out"
    conclave(*command, f"{bucket}/map", "--grid", "4x4", "--rlen", 2)
    conclave(*command, f"{bucket}/new", "--model", f"{bucket}/map")
    assert read_remote_cells(s3, f"{bucket}/new").equals(read_remote_cells(s3, f"{bucket}/map"))
    assert (
        "would be replaced"
        in conclave(*command, f"{bucket}/map/", "--model", f"{bucket}/map", status=2).output
    )


@pytest.mark.parametrize("url", ["s3://KEY:hunter/swordfish@{}/a.csv", "s3://{}/a.csv?Signature=swordfish"])
def test_url_credentials_are_redacted_from_error_message(conclave, bucket, run, url):
    output = conclave("run", url.format(bucket.removeprefix("s3://")), "--out", run, status=2).output
    assert f"{bucket}/a.csv" in output
    assert not any(secret in output for secret in ("KEY", "hunter", "swordfish"))


@pytest.mark.parametrize(
    "url", ["s3://lab/me@lab/a?.csv", "http://host:80/me@lab/a.csv", "abfs://container@account/a.csv"]
)
def test_url_without_credentials_is_not_redacted(url):
    assert remote.redact_url(url) == url


def test_nested_output_directory_persists_after_rerun(conclave, s3, bucket):
    conclave("run", f"{bucket}/input", "--out", f"{bucket}/run", "--no-report")
    for _ in range(2):
        conclave("apply", f"{bucket}/run", f"{bucket}/input", "--out", f"{bucket}/run/new", "--no-report")
        assert read_remote_cells(s3, f"{bucket}/run/new").equals(read_remote_cells(s3, f"{bucket}/run"))


def test_invalid_arguments_write_nothing_to_bucket(conclave, s3, bucket):
    previous_keys = s3.find(bucket)
    assert (
        "does not exist" in conclave("run", f"{bucket}/absent.csv", "--out", f"{bucket}/run", status=2).output
    )
    assert "other files" in conclave("run", f"{bucket}/input", "--out", f"{bucket}/input", status=2).output
    assert (
        "CD88"
        in conclave("run", f"{bucket}/input", "--out", f"{bucket}/run", "--markers", "CD88", status=2).output
    )
    assert "Cannot use" in conclave("run", "nosuchstore://a/b.csv", "--out", f"{bucket}/run", status=2).output
    assert s3.find(bucket) == previous_keys


def test_url_credentials_appear_in_no_output_or_file(conclave, cells_file, run, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=cells_file.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://reader:{SECRET}@127.0.0.1:{server.server_port}"
        output = conclave("run", f"{base_url}/cells.parquet?signature={SECRET}", "--out", run).output
        output += conclave("run", f"{base_url}/absent.csv?signature={SECRET}", "--out", run, status=2).output
        server.shutdown()
    assert len(pd.read_parquet(run / "cells.parquet")) == 1800
    assert SECRET not in output
    assert not any(SECRET.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_only_local_copy_paths_are_restored_to_urls(cells_file):
    url = cells_file.as_uri()
    assert remote.restore_urls(f"{remote.download_url(url)} from {url}") == f"{url} from {url}"


@pytest.mark.parametrize("layout", ["row groups", "csv", "csv.gz", "csv files", "fcs"])
def test_worker_without_the_local_copy_reads_its_partitions_from_the_store(s3, tmp_path, monkeypatch, layout):
    split_small_files(monkeypatch, layout)
    s3.mkdir(bucket_name := uuid4().hex)
    for path in write_input(make_tissue_with_artifact(), tmp_path / "input", layout).iterdir():
        s3.put_file(str(path), f"{bucket_name}/{path.name}")
    source = open_files([f"s3://{bucket_name}/"], InputSettings())
    expected, partitions = list(source.iter_chunks()), list(source.iter_partitions())
    worker_source = pickle.loads(pickle.dumps(source))
    for path in source.paths:
        path.unlink()
    actual = [chunk for partition in partitions for chunk in worker_source.read_partition(partition, None)]
    assert len(actual) == len(expected) > 1
    for chunk, expected_chunk in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(chunk.values, expected_chunk.values)
        assert chunk.metadata.equals(expected_chunk.metadata)
    if layout != "csv.gz":  # gzip partitions contain their text, so the file is not reread
        s3.pipe_file(f"{bucket_name}/{source.paths[0].name}", b"replaced")
        with pytest.raises(InputError, match="changed while it was being read"):
            list(worker_source.read_partition(partitions[0], None))
