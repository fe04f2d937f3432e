"""Progress on standard error: bars on a terminal, plain lines elsewhere, or JSON lines."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any

from conclave_gpu.core.progress import log


class _ProgressBarHandler(logging.Handler):
    """Draws progress records as bars, and prints other records above them."""

    def __init__(self, exit_stack: ExitStack) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        super().__init__()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self.progress = Progress(
            *columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
        )
        self.task_ids: dict[str, Any] = {}
        exit_stack.callback(self.progress.stop)

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            self._update_bar(*record.progress)
        elif record.levelno >= logging.INFO:
            style = "yellow" if record.levelno >= logging.WARNING else None
            self.progress.console.print(record.getMessage(), style=style, markup=False, highlight=False)

    def _update_bar(self, task: str, done: int, total: int) -> None:
        if task not in self.task_ids:
            self.task_ids[task] = self.progress.add_task(task)
            self.progress.start()
        self.progress.update(self.task_ids[task], completed=done, total=total)
        if done >= total:
            self.progress.remove_task(self.task_ids.pop(task))
        if not self.task_ids:
            self.progress.stop()


def _create_text_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    return handler


class _JsonLinesHandler(logging.StreamHandler):
    """Writes one JSON object per line for each message and progress update."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno >= logging.INFO or hasattr(record, "progress")

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if hasattr(record, "progress"):
            task, done, total = record.progress
            fields.update(task=task, done=int(done), total=int(total))
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        return json.dumps(fields)


@contextmanager
def enable_json_logging() -> Iterator[None]:
    """Write this package's log and other libraries' warnings as JSON lines within the context."""
    with ExitStack() as exit_stack:
        _attach_handler(logging.getLogger(), _JsonLinesHandler(), exit_stack)
        logging.captureWarnings(True)
        exit_stack.callback(logging.captureWarnings, False)
        yield


@contextmanager
def display_progress() -> Iterator[None]:
    """Display this package's log and progress within the context."""
    with ExitStack() as exit_stack:
        _attach_handler(
            log,
            _ProgressBarHandler(exit_stack) if sys.stderr.isatty() else _create_text_handler(),
            exit_stack,
        )
        yield


def _attach_handler(logger: logging.Logger, handler: logging.Handler, exit_stack: ExitStack) -> None:
    exit_stack.callback(log.setLevel, log.level)
    exit_stack.callback(logger.removeHandler, handler)
    log.setLevel(logging.DEBUG)
    logger.addHandler(handler)
