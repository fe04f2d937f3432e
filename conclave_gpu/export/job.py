"""`conclave export`: a run's labels as CSV, h5ad, FCS or counts per sample."""

import gzip
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.core.cell_types import EXCLUDED
from conclave_gpu.core.errors import InputError, require_choice
from conclave_gpu.export.labeled_cells import LabeledCellExporter
from conclave_gpu.export.sample_columns import join_current_sample_sheet
from conclave_gpu.io.small_tables import write_csv
from conclave_gpu.io.writers.atomic import write_atomically
from conclave_gpu.io.writers.csv import append_csv
from conclave_gpu.results.labeled import open_labeled_result
from conclave_gpu.results.outputs import require_new_path

EXPORT_FORMATS = ("csv", "h5ad", "fcs", "counts")


def export_run(
    run_directory: str | Path,
    output_path: str | Path,
    file_format: str | None = None,
    relocated_inputs: Sequence[str | Path] = (),
    level: str = "cell_type",
) -> list[Path]:
    """Export a labelled run and return the new files.

    `file_format` is one of `EXPORT_FORMATS`; the default is the suffix of `output_path`.
    """
    result, output_path = open_labeled_result(run_directory), Path(output_path)
    result.require_workflow("export", "consensus")
    inputs = result.inputs
    assert inputs is not None
    file_format = (file_format or Path(output_path.name.removesuffix(".gz")).suffix[1:]).lower()
    require_choice("--format, or the suffix of --out,", file_format, EXPORT_FORMATS)
    if not output_path.is_dir() or file_format != "fcs":
        require_new_path(output_path)
    output_locations = output_path.resolve(), output_path.resolve().parent
    if any(Path(location).resolve() in output_locations for location in inputs.locations):
        raise InputError(
            f"{output_path} would be read as one of the run's inputs. Set --out to another directory."
        )
    if file_format == "counts":
        require_choice("--level", level, result.levels)
    with join_current_sample_sheet(inputs, result.cells_path, relocated_inputs) as (inputs, cells_path):
        if file_format == "counts":
            write_csv(output_path, _count_cells(cells_path, level))
            return [output_path]
        exporter = LabeledCellExporter(inputs.open_verified_source(relocated_inputs), cells_path)
        return _write_cells(exporter, output_path, file_format)


def _write_cells(exporter: LabeledCellExporter, output_path: Path, file_format: str) -> list[Path]:
    """Write one row or event per cell, and return the new files."""
    if file_format == "fcs":
        return _write_fcs(exporter, output_path)
    with write_atomically(output_path) as temporary_path:
        if file_format == "h5ad":
            exporter.to_anndata().write_h5ad(temporary_path)
        else:
            is_gzip = output_path.suffix == ".gz"
            with (
                gzip.open(temporary_path, "wb", compresslevel=3)
                if is_gzip
                else temporary_path.open("wb") as file
            ):
                for table in exporter.iter_tables():
                    append_csv(file, table)
    return [output_path]


def _write_fcs(exporter: LabeledCellExporter, output_path: Path) -> list[Path]:
    """Write one FCS file per input, and a key table for the codes in their label channels."""
    plans = exporter.source.plans
    if output_path.suffix.lower() != ".fcs" or output_path.is_dir():
        paths = [
            output_path / f"{name.strip('/').replace('/', '_')}.fcs" for name in exporter.source.file_names
        ]
        key_path = output_path / "key.csv"
    elif len(plans) == 1:
        paths, key_path = [output_path], output_path.with_name(f"{output_path.stem}_key.csv")
    else:
        raise InputError(
            f"The run has {len(plans)} inputs, and each is written to a separate FCS file, "
            f"so --out must be a directory; got {output_path}."
        )
    if len({path.name.casefold() for path in paths}) < len(paths):
        paths = [path.with_name(f"{number}_{path.name}") for number, path in enumerate(paths, 1)]
    for path in (*paths, key_path):
        require_new_path(path)
    with ExitStack() as exit_stack:
        temporary_paths = [exit_stack.enter_context(write_atomically(path)) for path in paths]
        temporary_key_path = exit_stack.enter_context(write_atomically(key_path))
        write_csv(temporary_key_path, exporter.write_fcs(temporary_paths))
    return [*paths, key_path]


def _count_cells(cells_path: Path, level: str) -> dict[str, list[object]]:
    """Return one row per sample and type, including zeros. Proportions omit cells that a gate excluded."""
    reader = pq.ParquetFile(cells_path)
    names = reader.schema_arrow.names
    sample_columns = [
        name for name in names[: names.index("cell_type")] if name not in ("row", "cell_id", "x", "y")
    ]
    counts_by_sample: dict[tuple[object, ...], dict[str, int]] = {}
    for batch in reader.iter_batches(1 << 20, columns=[*sample_columns, level]):
        grouped = pa.Table.from_batches([batch]).group_by(batch.schema.names, use_threads=False)
        for row in grouped.aggregate([([], "count_all")]).to_pylist():
            counts = counts_by_sample.setdefault(tuple(row[name] for name in sample_columns), {})
            counts[row[level]] = counts.get(row[level], 0) + row["count_all"]
    types = sorted({name for counts in counts_by_sample.values() for name in counts})
    rows = []
    for sample, counts in counts_by_sample.items():
        analyzed_count = sum(counts.values()) - counts.get(EXCLUDED, 0)
        for name in types:
            count = counts.get(name, 0)
            proportion = count / analyzed_count if analyzed_count and name != EXCLUDED else None
            rows.append((*sample, name, count, proportion))
    header = [f"input_{name}" if name in ("n_cells", "proportion") else name for name in sample_columns]
    columns = map(list, zip(*rows, strict=True))
    return dict(zip([*header, level, "n_cells", "proportion"], columns, strict=True))
