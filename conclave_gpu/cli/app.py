"""The Typer application. Command modules import heavy dependencies inside their commands."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext
from enum import StrEnum
from functools import wraps
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from conclave_gpu import __version__
from conclave_gpu.cli.console import display_progress, enable_json_logging
from conclave_gpu.cli.groups import Command, add_option_group
from conclave_gpu.cli.imaging import MIBI_COMMANDS
from conclave_gpu.cli.remote_paths import manage_remote_mirrors
from conclave_gpu.core.cpus import limit_library_threads
from conclave_gpu.core.errors import ConclaveError
from conclave_gpu.core.progress import log
from conclave_gpu.io.remote import restore_urls

COMMAND_MODULES = ("phenotyping", "som", "tables", "imaging", "spatial", "study", "doctor")
_LOG_FORMAT_VARIABLE = "CONCLAVE_LOG_FORMAT"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class ConclaveCommandGroup(TyperGroup):
    """Displays progress during a command, and reports invalid input with a message and exit status 2."""

    is_json_log = False

    def main(self, args: Sequence[str] | None = None, *extra_args: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, TextIOWrapper):  # a Windows pipe cannot encode names such as TCRγδ
            sys.stdout.reconfigure(errors="backslashreplace")
        arguments = sys.argv[1:] if args is None else args
        self.is_json_log = _parse_log_format(arguments) == "json"
        if not self.is_json_log:
            return super().main(args, *extra_args, **options)
        options["standalone_mode"] = False
        with enable_json_logging():
            try:
                sys.exit(super().main(args, *extra_args, **options))
            except Exception as error:  # noqa: BLE001, as internal errors must be logged as JSON too
                if hasattr(error, "format_message"):  # a usage error; its class varies by Typer version
                    log.error("%s", error.format_message())
                    sys.exit(2)
                log.exception("This is a bug: %r", error)
                sys.exit(1)

    def invoke(self, ctx: Any) -> Any:
        try:
            progress_context = nullcontext() if self.is_json_log else display_progress()
            with limit_library_threads(None), progress_context, manage_remote_mirrors():
                return super().invoke(ctx)
        except (ConclaveError, OSError, MemoryError) as error:
            if self.is_json_log:
                log.error("%s", restore_urls(str(error)))
            else:
                typer.echo(restore_urls(f"Error: {error}"), err=True)
            raise typer.Exit(2) from None


def _parse_log_format(arguments: Sequence[str]) -> str | None:
    """Return `--log-format` before Typer parses `arguments`, so that usage errors use the format too."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--log-format", nargs="?", default=os.environ.get(_LOG_FORMAT_VARIABLE))
    return parser.parse_known_args(arguments)[0].log_format


def _add_log_format_option(command: Command) -> Command:
    """Make `command` accept `--log-format`, which `ConclaveCommandGroup.main` has already applied."""

    def declare_options(
        log_format: Annotated[
            LogFormat,
            typer.Option(envvar=_LOG_FORMAT_VARIABLE, help="Format of progress and errors on stderr."),
        ] = LogFormat.text,
    ) -> None: ...

    return add_option_group("_", declare_options)(wraps(command)(lambda _, **options: command(**options)))


app = typer.Typer(
    cls=ConclaveCommandGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"conclave {__version__}")
        raise typer.Exit


@app.callback()
@_add_log_format_option
def conclave(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Assign a type, a confidence and quality flags to every cell in a marker table.

    Start with 'conclave demo --out demo', or 'conclave run cells.csv --out run'.
    """


def _register_commands(group: typer.Typer, commands: Sequence[Command]) -> None:
    for command in commands:
        # Click would truncate its default summary to one terminal line.
        summary = (command.__doc__ or "").partition("\n")[0]
        group.command(short_help=summary)(_add_log_format_option(command))


for _module_name in COMMAND_MODULES:
    _register_commands(app, import_module(f"conclave_gpu.cli.{_module_name}").COMMANDS)

_mibi_group = typer.Typer(help="Compensate, normalize and check MIBI images.", no_args_is_help=True)
_register_commands(_mibi_group, MIBI_COMMANDS)
app.add_typer(_mibi_group, name="mibi")
