import json
import logging
import warnings
from datetime import datetime

import pytest

from conclave_gpu.consensus import jobs


def parse_log_records(result):
    return [json.loads(line) for line in result.stderr.splitlines()]


def test_run_logs_stages_and_progress(conclave, tmp_path):
    conclave("simulate", "dummy6", "--cells", 1500, "--out", tmp_path / "cells.parquet")
    options = "--out", tmp_path / "run", "--no-report", "--device", "cpu", "--log-format", "json"
    result = conclave("run", tmp_path / "cells.parquet", *options)
    assert all(datetime.fromisoformat(record["time"]).tzinfo for record in parse_log_records(result))
    assert [record["done"] for record in parse_log_records(result) if record.get("task") == "phenograph"] == [
        0,
        1,
    ]
    assert "Labelled 1,500 cells" in result.stdout


@pytest.mark.parametrize(
    ("command", "expected_fragment"),
    [
        ("--log-format json report nowhere", "nowhere"),
        ("report --log-format=json nowhere", "nowhere"),
        ("report nowhere --log-format json", "nowhere"),
        ("report nowhere --bogus --log-format json", "--bogus"),
        ("run cells.csv --log-format json", "--out"),
        ("repot --log-format json", "repot"),
    ],
)
def test_usage_errors_are_json_for_any_option_position(conclave, command, expected_fragment):
    (record,) = parse_log_records(conclave(*command.split(), status=2))
    assert record["level"] == "error" and expected_fragment in record["message"]


def test_environment_variable_sets_the_default_log_format(conclave, monkeypatch):
    monkeypatch.setenv("CONCLAVE_LOG_FORMAT", "json")
    assert parse_log_records(conclave("report", "nowhere", status=2))[0]["level"] == "error"
    assert conclave("report", "nowhere", "--log-format", "text", status=2).stderr.startswith("Error: ")


def test_unknown_log_format_is_rejected(conclave):
    assert "'json'" in conclave("report", "nowhere", "--log-format", "xml", status=2).stderr


@pytest.mark.filterwarnings("default")
def test_library_logs_warnings_and_exceptions_are_json(conclave, monkeypatch):
    def raise_key_error(directory):
        logging.getLogger("plots").warning("two\nlines")
        warnings.warn("outdated", stacklevel=1)
        raise KeyError("marker")

    monkeypatch.setattr(jobs, "write_run_reports", raise_key_error)
    log_record, warning_record, exception_record = parse_log_records(
        conclave("report", "run", "--log-format", "json", status=1)
    )
    assert (log_record["logger"], log_record["message"]) == ("plots", "two\nlines")
    assert warning_record["level"] == "warning" and "outdated" in warning_record["message"]
    assert exception_record["traceback"].endswith("KeyError: 'marker'")
