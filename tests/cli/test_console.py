"""Console output of the CLI."""

from typer.testing import CliRunner

from conclave_gpu.cli.app import app


def test_unencodable_marker_name_is_escaped(tmp_path):
    rows = "".join(f"{row}.5,{row % 7}.25\n" for row in range(60))
    (tmp_path / "cells.csv").write_text(f"CD3,TCRγδ\n{rows}", encoding="utf-8")
    result = CliRunner(charset="cp1252").invoke(app, ["inspect", str(tmp_path / "cells.csv")])
    assert result.exit_code == 0 and r"TCR\u03b3\u03b4" in result.stdout


def test_help_does_not_truncate_command_summaries(conclave):
    assert "..." not in conclave("--help").output.partition("Commands:")[2]
