"""The memory limits of a job."""

import re
from typing import NamedTuple

from conclave_gpu.core.errors import InputError

MB = 10**6
MIN_DEVICE_BYTES = 400 * MB
"""For chunks, their temporary copies and the template."""
_UNIT_PREFIXES = "kmgt"


class MemoryLimits(NamedTuple):
    """Limits in bytes. The host limit includes the `n_workers` processes that the job starts."""

    host_bytes: int | None = None
    device_bytes: int | None = None
    n_workers: int = 0


def parse_size(option: str, text: str | None) -> int | None:
    """Return the size `text` in bytes. GB is 10**9; GiB is 2**30, and so is G, as in Slurm and Docker."""
    if text is None:
        return None
    match = re.fullmatch(rf"(\d{{1,15}}(?:\.\d*)?) ?([{_UNIT_PREFIXES}])(i?b|i|)", text.strip().lower())
    if not match:
        raise InputError(f"{option} must be a size with a unit, such as 800MB or 4GB; got {text!r}.")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** (1 + _UNIT_PREFIXES.index(prefix)))
