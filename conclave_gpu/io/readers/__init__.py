"""One reader per file format. Readers yield columns without assigning roles to them."""

from pathlib import Path

from conclave_gpu.core.errors import InputError
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.readers.table import Table
from conclave_gpu.io.readers.workbooks import ZIP_MAGIC


def open_table(path: Path, settings: InputSettings) -> Table:
    """Return the reader for `path`, selected by its magic bytes. Only the header is read."""
    magic = b""
    if not path.is_dir():
        with path.open("rb") as file:
            magic = file.read(8)
    if path.is_dir() or magic.startswith(b"\x89HDF"):
        from conclave_gpu.io.readers.anndata import AnnDataTable

        return AnnDataTable(path, settings.layer or "X")
    if settings.layer not in (None, "X"):
        raise InputError(f"--layer requires an AnnData file; got --layer {settings.layer!r} for {path}.")
    if magic.startswith((b"PAR1", b"ARROW1")):
        from conclave_gpu.io.readers.columnar import FeatherTable, ParquetTable

        return ParquetTable(path) if magic.startswith(b"PAR1") else FeatherTable(path)
    if magic.startswith((b"FCS1.", b"FCS2.", b"FCS3.")):
        from conclave_gpu.io.readers.fcs import FcsTable

        return FcsTable(path, settings.compensation or "file")
    if magic.startswith(ZIP_MAGIC):
        from conclave_gpu.io.readers.excel import SheetTable

        return SheetTable(path)
    if magic.startswith((b"\xd0\xcf\x11\xe0", b"FEA1")):
        raise InputError(
            f"{path} has an unsupported format (xls or Feather 1). Save it as xlsx, CSV or Parquet."
        )
    from conclave_gpu.io.readers.delimited import DelimitedTable
    from conclave_gpu.io.readers.steinbock import join_regionprops

    return join_regionprops(DelimitedTable(path))
