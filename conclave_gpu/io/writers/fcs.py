"""FCS files, written a block of events at a time."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

_FCS_HEADER_BYTES = 58
_FCS_MAX_HEADER_OFFSET = 99_999_999


class FcsWriter:
    """An FCS 3.1 writer. It spools float32 events, because the preceding TEXT states their range."""

    def __init__(
        self, path: Path, names: Sequence[str], labels: Sequence[str], keywords: Mapping[str, str]
    ) -> None:
        self._path, self._names, self._labels, self._keywords = path, names, labels, keywords
        self._spool_file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115 (closed on exit)
        self._event_count, self._channel_maxima = 0, np.ones(len(names))

    def write(self, events: np.ndarray) -> None:
        """Append `events`, of shape (events, channels)."""
        self._spool_file.write(events.astype("<f4").tobytes())
        self._event_count += len(events)
        self._channel_maxima = np.maximum(
            self._channel_maxima, events.max(axis=0, initial=1, where=np.isfinite(events))
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        with self._spool_file as spool_file:
            if exception_type is None:
                with self._path.open("wb") as file:
                    file.write(self._build_header_and_text(spool_file.tell()))
                    spool_file.seek(0)
                    shutil.copyfileobj(spool_file, file)
                    file.write(b"0" * 8)  # no checksum

    def _build_header_and_text(self, data_bytes: int) -> bytes:
        start = _FCS_HEADER_BYTES + len(self._build_text_segment(0, 0))
        stop = start + data_bytes - 1
        header_data_span = (start, stop) if stop <= _FCS_MAX_HEADER_OFFSET else (0, 0)
        offsets = "".join(
            f"{offset:8d}" for offset in (_FCS_HEADER_BYTES, start - 1, *header_data_span, 0, 0)
        )
        return f"FCS3.1    {offsets}".encode() + self._build_text_segment(start, stop)

    def _build_text_segment(self, start: int, stop: int) -> bytes:
        keywords = dict.fromkeys(
            ("$BEGINANALYSIS", "$ENDANALYSIS", "$BEGINSTEXT", "$ENDSTEXT", "$NEXTDATA"), "0"
        )
        keywords |= {"$BEGINDATA": f"{start:020d}", "$ENDDATA": f"{stop:020d}", "$BYTEORD": "1,2,3,4"}
        keywords |= {
            "$DATATYPE": "F",
            "$MODE": "L",
            "$PAR": str(len(self._names)),
            "$TOT": str(self._event_count),
        }
        for n, (name, label, maximum) in enumerate(
            zip(self._names, self._labels, self._channel_maxima, strict=True), 1
        ):
            keywords |= {f"$P{n}N": name.replace(",", " ") or f"P{n}", f"$P{n}S": label, f"$P{n}B": "32"}
            keywords |= {f"$P{n}E": "0,0", f"$P{n}R": str(int(maximum) + 1)}
        keywords |= self._keywords
        fields = [field for name, value in keywords.items() if value for field in (name, value)]
        # A form feed delimiter occurs in no name, which avoids escapes; readers parse those differently.
        return "\f".join(["", *(field.replace("\f", " ") for field in fields), ""]).encode()
