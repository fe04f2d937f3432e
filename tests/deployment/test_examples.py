"""The examples and Docker files are consistent with the package."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from typer.main import get_command

from conclave_gpu import __version__
from conclave_gpu.cli.app import app

ROOT = Path(__file__).parents[2]


def read_command_lines(relative_path):
    text = (ROOT / relative_path).read_text()
    if relative_path.endswith(".yaml"):
        containers = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"]
        return [container["command"] for container in containers]
    if relative_path.endswith(".py"):
        return [["conclave", *line.split()] for line in runpy.run_path(str(ROOT / relative_path))["COMMANDS"]]
    lines = re.findall(r'^ +"?(conclave .*?)(?: 2> .*|"?)$', re.sub(r"\{.*?\}", "1", text), re.M)
    return list(map(shlex.split, lines))


@pytest.mark.parametrize(
    ("relative_path", "min_count"),
    [
        ("examples/slurm/run.sbatch", 1),
        ("examples/snakemake/Snakefile", 3),
        ("examples/kubernetes/job.yaml", 1),
        ("docker/warm.py", 6),
    ],
)
def test_example_command_lines_parse(relative_path, min_count):
    lines = read_command_lines(relative_path)
    assert len(lines) >= min_count
    for program, command, *arguments in lines:
        with get_command(app).commands[command].make_context(command, arguments) as context:
            assert program == "conclave" and not context.args


def test_constraints_pin_every_image_dependency():
    lines = (ROOT / "docker/constraints.txt").read_text().splitlines()
    pinned_versions = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"install.sh \S+ (\S+)", (ROOT / "docker/Dockerfile").read_text())[1].split(",")
    optional_dependencies = [
        dependency
        for extra in (*extras, "cupy12", "cu12")
        for dependency in project["optional-dependencies"][extra]
    ]
    for requirement in map(Requirement, project["dependencies"] + optional_dependencies):
        if requirement.name != project["name"]:
            assert requirement.name.lower() in pinned_versions, (
                f"docker/constraints.txt does not pin {requirement.name}"
            )
            assert pinned_versions[requirement.name.lower()] in requirement.specifier


def test_image_tags_match_the_package_version():
    file_contents = (
        (ROOT / name).read_text() for name in ("docker/Dockerfile", "examples/kubernetes/job.yaml")
    )
    assert set(re.findall(r"conclave:([\d.]+)-", "".join(file_contents))) == {__version__}
