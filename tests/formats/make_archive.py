"""Archive one result of every type, written by a checkout of a release.

Usage: python -m tests.formats.make_archive CHECKOUT tests/formats/COMMIT.tar.xz
"""

import shlex
import shutil
import sys
import tarfile
from argparse import ArgumentParser
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from typer.testing import CliRunner

from tests.formats.commands import CLUSTER, COMMANDS, run_commands, save_estimators
from tests.formats.inputs import write_inputs

_INTERRUPTED_STATUS = 130


def run_conclave(*arguments, status=0):
    from conclave_gpu.cli.app import app

    print("conclave", shlex.join(arguments), flush=True)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    if result.exit_code != status:
        raise RuntimeError(f"Expected exit status {status}; got {result.exit_code}:\n{result.output}")


def write_results():
    write_inputs(Path("inputs"))
    for directory in COMMANDS:
        run_commands(run_conclave, directory)
    save_estimators()
    with interrupt_at("resuming.Clusterings"):
        run_conclave(*shlex.split(CLUSTER), "--out", "interrupted_cluster", status=_INTERRUPTED_STATUS)
    with interrupt_at("phases.save_clustering"):
        run_conclave(*shlex.split(CLUSTER), "--out", "started", status=_INTERRUPTED_STATUS)
    shutil.copytree("clustered", "interrupted_label")
    run_conclave("annotate", "interrupted_label", "--from-column", "truth")
    with interrupt_at("results.Explanation.tables"):
        run_conclave("label", "interrupted_label", status=_INTERRUPTED_STATUS)


def interrupt_at(function_name):
    """Simulate Ctrl-C in a function of the release's pipeline, which then writes its checkpoints."""
    return patch(f"conclave_gpu.pipeline.{function_name}", side_effect=KeyboardInterrupt)


def write_archive(root, archive_path):
    """Archive `root` with relative paths. Plots, which no command reads, are stored as empty files."""
    prefix = f"{root}/".encode()
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix in (".png", ".pdf"):
                path.write_bytes(b"")
            elif path.suffix in (".json", ".yaml", ".html"):
                path.write_bytes(content.replace(prefix, b""))
            elif prefix in content:
                raise RuntimeError(f"{path} contains an absolute path.")
            member = tarfile.TarInfo(path.relative_to(root).as_posix())  # no owner and no time
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("archive", type=Path)
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    if not (checkout / "conclave_gpu").is_dir():
        parser.error(f"checkout must contain the package conclave_gpu; got {checkout}.")
    sys.path.insert(0, str(checkout))
    with TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        with chdir(root):
            write_results()
        write_archive(root, arguments.archive)


if __name__ == "__main__":
    main()
