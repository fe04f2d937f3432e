"""Options with the same meaning in every command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from conclave_gpu.cli.remote_paths import parse_location
from conclave_gpu.core.cpus import limit_library_threads


def make_option(metavar: str, help_text: str, **constraints: Any) -> Any:
    """Return a Typer option with `metavar`, `help_text` and `constraints` such as `min`."""
    return Option(metavar=metavar, help=help_text, **constraints)


def _limit_library_threads(context: Context, threads: int | None) -> int | None:
    context.with_resource(limit_library_threads(threads))
    return threads


Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Cell tables: files, directories, globs or URLs.")
]
OutputDirectoryOption = Annotated[
    Path, Option("--out", parser=parse_location, metavar="DIR", help="Directory or URL for the results.")
]
RunDirectoryArgument = Annotated[
    Path, Argument(parser=parse_location, metavar="RUN", help="A run directory, or its URL.")
]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed. Default: 0.")]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        callback=_limit_library_threads,
        help="CPU threads. Default: all available to this job.",
    ),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="The compute device.")]
