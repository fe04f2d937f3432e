"""Progress, reported through `logging` so that the library itself never prints."""

import logging

log = logging.getLogger("conclave_gpu")
log.addHandler(logging.NullHandler())


def report_progress(task: str, done_count: int, total_count: int) -> None:
    """Log the progress of `task`. The command line renders these records as a progress bar."""
    log.debug(
        "%s: %d of %d", task, done_count, total_count, extra={"progress": (task, done_count, total_count)}
    )
