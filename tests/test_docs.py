"""The walk-through runs as written, the reference is complete, and the links resolve."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command

import conclave_gpu
from conclave_gpu.cli.app import app
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.core.input_settings import InputSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def test_walkthrough_runs_as_written(conclave, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "phenotyping.md"
    step_pattern = r"^cat > (\S+) <<END\n((?s:.*?))^END$|^conclave (.*)"
    output = ""
    for name, content, command in re.findall(step_pattern, extract_code_blocks(page, "sh"), re.MULTILINE):
        if command:
            output += conclave(*shlex.split(command)).output
        else:
            Path(name).write_text(content)
    exec(extract_code_blocks(page, "python"), {})
    cells = pd.read_parquet("new_labels/cells.parquet")
    assert set(cells["cell_type_broad"][cells["cell_subtype"].str.startswith("Helper T cell")]) == {"Immune"}
    excluded_count = (pd.read_csv("cells.csv")["CD45"] <= 2).sum()
    assert pd.read_csv("counts.csv").groupby("cell_type")["n_cells"].sum()["Excluded"] == excluded_count
    assert re.findall(r"Not analysed \(gated out.*: (\S+)", output) == [f"{excluded_count:,}"]


def parse_table_rows(text):
    """Return the names in code font in each table row of the Markdown `text`."""
    return [re.findall(r"`([^`]+)`", row) for row in re.findall(r"^\| `.*", text, re.MULTILINE)]


def test_reference_lists_every_command_and_public_name():
    command_rows, api_rows = map(
        parse_table_rows, (ROOT / "docs" / "reference.md").read_text().split("## Python")
    )
    expected_commands = set()
    for name, command in get_command(app).commands.items():
        expected_commands |= {f"{name} {subcommand}" for subcommand in getattr(command, "commands", ())} or {
            name
        }
    assert {name for row in command_rows for name in row} == expected_commands
    assert sorted(row[0] for row in api_rows) == sorted(conclave_gpu.__all__)
    for name, *members in api_rows:
        public_object = getattr(conclave_gpu, name)
        # scikit-learn generates the set_* methods.
        member_names = [key for key in vars(public_object) if not key.startswith(("_", "set_"))]
        assert set(getattr(public_object, "__all__", member_names)) == set(members) - {"ValueError"}


def test_every_setting_is_documented():
    documented_names = {
        name for row in parse_table_rows((ROOT / "docs" / "settings.md").read_text()) for name in row
    }
    assert {
        field.name for settings_class in (Settings, InputSettings) for field in fields(settings_class)
    } <= documented_names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
