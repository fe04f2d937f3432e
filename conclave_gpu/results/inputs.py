"""The input files of a result: listing them, and reopening them with a check of their fingerprints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.file_source import FileSource, open_files
from conclave_gpu.io.remote import is_url


def list_input_files(source: FileSource) -> list[str | Path | None]:
    """Return the cell tables of `source`, its sample sheet and its compensation matrix."""
    return [*source.files, source.settings.sample_sheet, source.settings.compensation]


@dataclass(frozen=True)
class RecordedInputs:
    """The cell tables from which a result was computed, as its manifest records them."""

    result_path: Path
    locations: list[str]
    """Files, directories, globs or URLs."""
    fingerprints: list[dict[str, Any]]
    settings: InputSettings

    def open_source(self, relocated_inputs: Sequence[str | Path], backend: Backend | None) -> FileSource:
        """Open `relocated_inputs`, or else the recorded locations. `verify_source` checks the content."""
        if not relocated_inputs:
            for path in (fingerprint["path"] for fingerprint in self.fingerprints):
                if not is_url(path) and not Path(path).exists():
                    raise InputError(
                        f"{path}, an input of {self.result_path}, is missing. Give the current location of "
                        "the inputs with --input."
                    )
        return open_files(relocated_inputs or self.locations, self.settings, backend)

    def verify_source(self, source: FileSource) -> None:
        """Raise `InputError` unless the files of `source` have the recorded digests."""
        actual_fingerprints = source.get_fingerprints()
        changed = [
            actual["path"]
            for actual, expected in zip(actual_fingerprints, self.fingerprints, strict=False)
            if actual["digest"] != expected["digest"]
        ]
        if changed or len(actual_fingerprints) != len(self.fingerprints):
            raise InputError(
                f"{changed[0] if changed else 'The list of input files'} is not what {self.result_path} was "
                "computed from. Restore it, or cluster the new data in a new directory."
            )

    def open_verified_source(self, relocated_inputs: Sequence[str | Path] = ()) -> FileSource:
        """Open the inputs and check that they are unchanged."""
        source = self.open_source(relocated_inputs, backend=None)
        self.verify_source(source)
        return source
