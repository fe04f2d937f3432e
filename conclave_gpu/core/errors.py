"""Expected errors. The command line prints them as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConclaveError(Exception):
    """Base class of the errors that a user can fix."""


class InputError(ConclaveError, ValueError):
    """An invalid file, column or option. The message states the cause and how to fix it."""


class DeviceError(ConclaveError, RuntimeError):
    """The requested device is missing, or ran out of memory."""


def format_suggestions(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the `candidates` closest to `name`, or ""."""
    by_casefolded = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(name.casefold(), by_casefolded, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_casefolded[match]) for match in matches)}?" if matches else ""


def require_choice(option: str, value: str, choices: Iterable[str]) -> None:
    """Raise `InputError` naming `option` if `value` is not one of `choices`."""
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{option} must be one of {', '.join(allowed)}; got {value!r}.")
