"""A run's labels with the columns of its sample sheet as it is now, which the user may have corrected."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.core.progress import log
from conclave_gpu.io.column_stream import RowStream
from conclave_gpu.io.file_source import FileSource
from conclave_gpu.io.fingerprints import Fingerprinter
from conclave_gpu.results.inputs import RecordedInputs
from conclave_gpu.results.outputs import write_tables


@contextmanager
def join_current_sample_sheet(
    inputs: RecordedInputs, cells_path: Path, relocated_inputs: Sequence[str | Path]
) -> Iterator[tuple[RecordedInputs, Path]]:
    """Yield `inputs` and `cells_path`, or, if the sample sheet was edited, versions that reflect the edit.

    The yielded copy of cells.parquet is temporary. The run is not changed.
    """
    if (current_inputs := _accept_current_sheet(inputs)) is inputs:
        yield inputs, cells_path
        return
    log.warning(
        "%s changed after the run, so the export has its current content. The cell types were not "
        "recomputed; if a sample's name or batch changed, run again.",
        inputs.settings.sample_sheet,
    )
    source = current_inputs.open_verified_source(relocated_inputs)
    with TemporaryDirectory(prefix="conclave-export-") as directory:
        current_cells_path = Path(directory, cells_path.name)
        write_tables(current_cells_path, _iter_joined_tables(source, cells_path))
        yield current_inputs, current_cells_path


def _accept_current_sheet(inputs: RecordedInputs) -> RecordedInputs:
    """Return `inputs` with its sample sheet's current fingerprint, or `inputs` itself if that is the same."""
    if not inputs.settings.sample_sheet:
        return inputs
    sheet_path = Path(inputs.settings.sample_sheet)
    if not sheet_path.is_file():
        log.warning("%s is missing. Its columns are known only as they were during the run.", sheet_path)
        return inputs
    (fingerprint,) = Fingerprinter([sheet_path]).wait_for_fingerprints([sheet_path])
    *table_fingerprints, recorded_fingerprint = inputs.fingerprints  # `FileSource.files` has the sheet last
    if fingerprint["digest"] == recorded_fingerprint["digest"]:
        return inputs
    return replace(inputs, fingerprints=[*table_fingerprints, fingerprint])


def _iter_joined_tables(source: FileSource, cells_path: Path) -> Iterator[pa.Table]:
    """Yield the identifier and sample sheet columns of `source` beside the labels in `cells_path`."""
    names = pq.read_schema(cells_path).names
    label_columns = names[names.index("cell_type") :]
    label_stream = RowStream(cells_path, label_columns)
    for chunk in source.iter_chunks():
        labels = label_stream.read_rows(chunk.row_count)
        yield chunk.make_table({name: labels[name] for name in label_columns}, collision_format="input_{}")
