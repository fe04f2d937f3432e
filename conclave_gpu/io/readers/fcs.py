"""FCS 2.0 to 3.1, and LMD. Events are streamed, so a file is never held in memory."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.strings import NameIndex, normalize_whitespace
from conclave_gpu.io.arrays import from_numpy
from conclave_gpu.io.readers import spillover, table
from conclave_gpu.io.readers.fcs_header import FcsHeader, read_fcs_header
from conclave_gpu.io.readers.table import BLOCK_ROWS, Block, ColumnRequest, Columns, Part, ReadContext, Table

# Events are decoded in tiles at fixed file offsets, so no value depends on the block size.
_TILE_ROWS = 1 << 11
_MAX_DATA_SETS = 64
_MAX_CHANNELS = 1024


class _Amplification(NamedTuple):
    """A channel's $PnE keyword."""

    decades: float  # 0 if the channel is linear
    minimum: float  # the linear value of a stored 0


class FcsDataSet:
    """The keywords of one data set, and the offset and encoding of its events."""

    def __init__(self, path: Path, offset: int) -> None:
        header = read_fcs_header(path, offset)
        self.keywords = keywords = header.keywords
        self.n_events, n_channels = int(keywords["tot"]), int(keywords["par"])
        if not 0 < n_channels <= _MAX_CHANNELS:
            raise InputError(f"{path} has {n_channels:,} channels; the limit is {_MAX_CHANNELS:,}.")
        channel_numbers = range(1, n_channels + 1)
        self.data_type = keywords["datatype"].strip().upper()
        self.byte_order = {"1": "<", "2": ">", "4": ">", "8": ">"}.get(keywords["byteord"].strip()[:1])
        bit_widths = [
            {"F": 32, "D": 64}.get(self.data_type) or int(keywords[f"p{n}b"])
            for n in channel_numbers
            if self.data_type in "IFD"
        ]
        is_list_mode = keywords.get("mode", "L").strip().upper() == "L"
        has_invalid_width = any(width % 8 or not 0 < width <= 64 for width in bit_widths)
        if not (is_list_mode and bit_widths and self.byte_order) or has_invalid_width:
            raise InputError(
                f"{path} contains histograms, ASCII values or packed bits. Export it as FCS 3 list-mode data."
            )
        self.byte_widths = [width // 8 for width in bit_widths]
        self.names = [keywords.get(f"p{n}n", "").strip() or f"P{n}" for n in channel_numbers]
        self.labels = [normalize_whitespace(keywords.get(f"p{n}s", "")) for n in channel_numbers]
        self.ranges = [
            float(keywords.get(f"p{n}r", 0)) or 2.0**width
            for n, width in zip(channel_numbers, bit_widths, strict=True)
        ]
        self.gains = [float(keywords.get(f"p{n}g", "").strip() or 1) or 1.0 for n in channel_numbers]
        amplifications = [
            [float(field) for field in keywords.get(f"p{n}e", "0,0").split(",")] for n in channel_numbers
        ]
        # The standard defines floats as linear regardless of $PnE; some CyTOF files rely on that.
        self.amplifications = [
            _Amplification(decades * (self.data_type == "I"), minimum or 1.0)
            for decades, minimum in amplifications
        ]
        self._scaled_channels = {
            channel
            for channel, name in enumerate(self.names)
            if self.amplifications[channel].decades or (self.gains[channel] != 1 and name.lower() != "time")
        }
        self.data_offset = offset + self._find_data_offset(header, path.stat().st_size - offset, path)

    def _find_data_offset(self, header: FcsHeader, available_bytes: int, path: Path) -> int:
        """Return the DATA offset, from TEXT or HEADER, whose span best matches the event count.

        The two may disagree, and end offsets are often off by one.
        """
        expected_bytes = self.n_events * sum(self.byte_widths)
        text_span = (
            int(self.keywords.get("begindata", "").strip() or 0),
            int(self.keywords.get("enddata", "").strip() or 0),
        )
        header_span = (header.data_start, header.data_end)
        spans = [(start, stop) for start, stop in (text_span, header_span) if start > 0]

        def get_size_error(span: tuple[int, int]) -> int:
            first_byte, last_byte = span
            return abs(last_byte + 1 - first_byte - expected_bytes)

        start, stop = min(spans, key=get_size_error, default=(0, 0))
        if expected_bytes and (
            not start or start + expected_bytes > available_bytes or 0 < stop < start + expected_bytes - 2
        ):
            raise InputError(
                f"{path} is truncated: it contains fewer than the {self.n_events:,} events that $TOT states."
            )
        return start

    def decode(self, data: bytes, channels: Sequence[int]) -> np.ndarray:
        """Decode `data` to floats (events, `channels`), reversing log amplification and gain."""
        if len(set(self.byte_widths)) == 1 and self.byte_widths[0] in (1, 2, 4, 8):
            dtype = f"{self.byte_order}{'u' if self.data_type == 'I' else 'f'}{self.byte_widths[0]}"
            stored = np.frombuffer(data, dtype).reshape(-1, len(self.byte_widths))
            if list(channels) != list(range(len(self.byte_widths))):
                stored = stored.take(channels, axis=1)
        else:
            event_bytes = np.frombuffer(data, np.uint8).reshape(-1, sum(self.byte_widths))
            padded = np.zeros((len(event_bytes), len(channels), 8), np.uint8)
            for index, channel in enumerate(channels):
                offset, width = sum(self.byte_widths[:channel]), self.byte_widths[channel]
                channel_bytes = event_bytes[:, offset : offset + width]
                padded[:, index, :width] = channel_bytes if self.byte_order == "<" else channel_bytes[:, ::-1]
            stored = padded.view("<u8")[:, :, 0]
        if self.data_type == "I":  # bits above the range are flags, not signal
            masks = [(1 << min(64, (int(self.ranges[channel]) - 1).bit_length())) - 1 for channel in channels]
            stored = stored & np.array(masks, np.uint64)
        scaled = [
            (index, channel) for index, channel in enumerate(channels) if channel in self._scaled_channels
        ]
        if self.data_type != "I" and not scaled:
            return stored
        with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs; infinities are reported later
            values = stored.astype(np.float64)
            for index, channel in scaled:
                decades, minimum = self.amplifications[channel]
                if decades:
                    values[:, index] = minimum * 10 ** (decades * values[:, index] / self.ranges[channel])
                else:
                    values[:, index] /= self.gains[channel]
        return values


class FcsTable(Table):
    """An FCS file. Columns are the detectors ($PnN); labels are the stains ($PnS)."""

    file_format = "FCS"

    def __init__(self, path: Path, compensation: str) -> None:
        try:
            data_sets, offset = [FcsDataSet(path, 0)], 0
            while (next_offset := int(data_sets[-1].keywords.get("nextdata", "").strip() or 0)) > 0:
                if len(data_sets) == _MAX_DATA_SETS:
                    raise InputError(
                        f"{path} has more than {_MAX_DATA_SETS} data sets. Export each separately."
                    )
                offset += next_offset
                data_sets.append(FcsDataSet(path, offset))
        except InputError:
            raise
        except (ValueError, KeyError, IndexError, OverflowError) as error:
            raise InputError(f"{path} is truncated or not valid FCS ({error}). Export it again.") from None
        resolutions = [(max(data_set.byte_widths), max(data_set.ranges)) for data_set in data_sets]
        selected_index = resolutions.index(max(resolutions))
        self.data_set = data_sets[selected_index]
        if resolutions.count(resolutions[selected_index]) > 1:
            raise InputError(
                f"{path} has {len(data_sets)} data sets of equal resolution. Export each separately."
            )
        name_counts: Counter[str] = Counter()
        names = []
        for name in self.data_set.names:
            name_counts[name] += 1
            names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
        super().__init__(path, names)
        self.labels, self.notes = self.data_set.labels, []
        if len(data_sets) > 1:
            self.notes.append(
                f"data set {selected_index + 1} of {len(data_sets)}, which has the higher resolution"
            )
            # An LMD file names its stains only in the first data set.
            if not any(self.labels) and len(data_sets[0].labels) == len(names):
                self.labels = data_sets[0].labels
        self._spillover_channels: list[int] = []
        if matrix := self._find_spillover(compensation):
            self._configure_compensation(matrix, is_embedded=compensation.lower() == "file")

    def _find_spillover(self, compensation: str) -> spillover.Spillover | None:
        if compensation.lower() == "none":
            return None
        if compensation.lower() != "file":
            self.files.append(Path(compensation).absolute())
            return spillover.read_spillover_table(Path(compensation))
        keyword_values = [
            text for key in ("spillover", "spill") if (text := self.data_set.keywords.get(key, "").strip())
        ]
        return spillover.parse_spillover_keyword(keyword_values[0], self.path) if keyword_values else None

    def _configure_compensation(self, spillover_matrix: spillover.Spillover, is_embedded: bool) -> None:
        channel_numbers = [str(number + 1) for number in range(len(self.columns))]
        name_index = NameIndex(self.columns, self.labels, channel_numbers)
        matches = [name_index.find_indices(channel)[:1] for channel in spillover_matrix.channels]
        is_compensated = any(re.match(r"(FJ)?Comp-|<.*>$", name) for name in self.columns)
        if np.array_equal(spillover_matrix.matrix, np.eye(len(matches))) or (is_embedded and is_compensated):
            return
        if not all(matches):
            missing_channel = spillover_matrix.channels[matches.index([])]
            raise InputError(
                f"{self.path} has no channel {missing_channel!r}, which the spillover matrix requires. "
                "If the file is already compensated, pass --compensation none."
            )
        self._spillover_channels = [channel for (channel,) in matches]
        self.compensated_columns = self._spillover_channels
        self._inverse_spillover = np.linalg.inv(spillover_matrix.matrix)
        self.notes = [
            *self.notes,
            f"compensated with {'its own' if is_embedded else 'the given'} spillover matrix",
        ]

    def get_full_scale(self, columns: Sequence[int]) -> float | None:
        data_set, maxima = self.data_set, []
        for channel in columns:
            decades, minimum = data_set.amplifications[channel]
            if decades:
                maxima.append(minimum * 10 ** min(decades, 12))
            else:
                maxima.append(data_set.ranges[channel] / data_set.gains[channel])
        return max(maxima, default=None)

    def _iter_tiles(self, columns: Sequence[int], events: range) -> Iterator[np.ndarray]:
        spillover_channels = self._spillover_channels if set(self._spillover_channels) & set(columns) else []
        channels = [
            *spillover_channels,
            *(channel for channel in dict.fromkeys(columns) if channel not in spillover_channels),
        ]
        column_order = [channels.index(channel) for channel in columns]
        row_bytes = sum(self.data_set.byte_widths)
        with self.open_binary() as source:
            source.seek(self.data_set.data_offset + events.start * row_bytes)
            # One large request to an object store is much faster than one per tile.
            file = BytesIO(source.read(len(events) * row_bytes)) if self.is_remote else source
            for start in events[::_TILE_ROWS]:
                tile_bytes = min(_TILE_ROWS, events.stop - start) * row_bytes
                if len(data := file.read(tile_bytes)) < tile_bytes:
                    raise InputError(f"{self.path} is truncated. Copy it again.")
                values = self.data_set.decode(data, channels)
                if spillover_channels:
                    values = self._compensate(values, start)
                yield values if channels == list(columns) else values.take(column_order, axis=1)

    def _compensate(self, events: np.ndarray, first_row: int) -> np.ndarray:
        """Return `events` with spillover removed from the leading channels."""
        if np.isinf(events[:, : len(self._spillover_channels)]).any():
            row, index = np.argwhere(np.isinf(events[:, : len(self._spillover_channels)]))[0]
            raise self.make_value_error(
                self._spillover_channels[index], first_row + row, f"the value is {events[row, index]}."
            )
        padded = np.zeros((_TILE_ROWS, events.shape[1]))
        with np.errstate(invalid="ignore"):
            padded[: len(events)] = events
            # Products this small run on one thread, so their bits do not depend on the thread count.
            blocks = padded.reshape(-1, 32, events.shape[1])[:, :, : len(self._spillover_channels)]
            blocks[:] = blocks @ self._inverse_spillover
        return padded[: len(events)]

    def iter_batches(
        self, columns: Sequence[int], batch_rows: int, numeric_columns: Collection[int] = ()
    ) -> Iterator[Columns]:
        for tile in self._iter_tiles(columns, range(self.data_set.n_events)):
            yield {
                channel: from_numpy(tile[:, index].astype(tile.dtype.newbyteorder("=")))
                for index, channel in enumerate(columns)
            }

    def estimate_row_count(self) -> int:
        return self.data_set.n_events

    def split(self, request: ColumnRequest, backend: Backend | None) -> Iterator[Part]:
        part_rows = max(1, table.PART_ROWS // _TILE_ROWS) * _TILE_ROWS
        for start in range(0, self.data_set.n_events, part_rows):
            events = range(start, min(start + part_rows, self.data_set.n_events))
            yield Part(events, len(events))

    def read_part(self, locator: Any, context: ReadContext) -> Iterator[Block]:
        request, events = context.request, locator
        n_markers, other_columns = len(request.markers), sorted({*request.numbers, *request.strings})
        tiles = self._iter_tiles([*request.markers, *other_columns], events)
        for start in events[::BLOCK_ROWS]:
            row_count = min(BLOCK_ROWS, events.stop - start)
            markers = np.empty((row_count, n_markers), np.float32)
            other_values = np.empty((len(other_columns), row_count))
            with np.errstate(over="ignore", invalid="ignore"):  # the caller reports values that overflow
                for tile_start in range(0, row_count, _TILE_ROWS):
                    tile = next(tiles)
                    markers[tile_start : tile_start + _TILE_ROWS] = tile[:, :n_markers]
                    other_values[:, tile_start : tile_start + _TILE_ROWS] = tile[:, n_markers:].T
            numbers = dict(zip(other_columns, other_values, strict=True))
            string_columns = {channel: from_numpy(numbers[channel]) for channel in request.strings}
            yield Block(markers, numbers, string_columns)
