"""Expand files, directories and globs to a list of cell tables, and derive sample names from their paths."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from conclave_gpu.core.errors import InputError, format_suggestions
from conclave_gpu.core.progress import log
from conclave_gpu.core.strings import make_natural_sort_key
from conclave_gpu.io.limits import MAX_SAMPLES
from conclave_gpu.io.remote import download_url, is_url, redact_url

_TABLE_SUFFIX_PATTERN = re.compile(
    r"(\.(csv|tsv|txt|tab)(\.gz)?|\.(parquet|pq|feather|arrow|xlsx|h5ad|zarr|fcs|lmd))$", re.IGNORECASE
)
# Auxiliary tables next to cell tables: user metadata, and those of inForm, steinbock and CellProfiler.
_AUXILIARY_FILE_PATTERN = re.compile(
    r"(_summary|_tissue_seg_data|_score_data|_rejected.*)\.txt$"
    r"|^(readme|markers?|panel|signatures?|sample.?sheet|metadata|images|experiment)\.",
    re.IGNORECASE,
)
_MANIFEST_NAMES = "run.json", "flowsom.json", "tune.json"
"""Files that identify this package's output directories."""
# By file name suffix: tables of the same cells or their images, skipped if the key's table exists.
_REDUNDANT_SUFFIXES = {
    "cells.csv": ("nuclei.csv", "cytoplasm.csv", "image.csv", "experiment.csv"),  # CellProfiler
    "cell.csv": ("nuclei.csv", "cyto.csv"),  # MCMICRO
    "cellring.csv": ("nucleiring.csv", "cytoring.csv"),
    "size_normalized.csv": ("arcsinh_transformed.csv",),  # ark-analysis
}


def find_files(inputs: Sequence[str | Path], excluded_paths: Collection[Path] = ()) -> list[Path]:
    """Return the absolute paths of the cell tables in `inputs`. Sort directories and globs naturally."""
    resolved_exclusions = {path.resolve() for path in excluded_paths}
    paths: list[Path] = []
    for location in [inputs] if isinstance(inputs, str | Path) else inputs:
        path = download_url(str(location)) if is_url(location) else Path(location).expanduser()
        matching_paths = [path] if path.exists() else _match_glob(path)
        if not str(location) or not matching_paths:
            siblings = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
            suggestion = format_suggestions(path.name, siblings)
            raise InputError(f"There is no file {redact_url(str(location))}.{suggestion} Check the path.")
        if "**" in str(path):  # the glob already matches the files inside matching directories
            matching_paths = [match for match in matching_paths if _is_table(match)]
        table_paths = [
            file
            for match in matching_paths
            for file in _find_tables(match)
            if file.resolve() not in resolved_exclusions
        ]
        if not table_paths:
            raise InputError(
                f"{path} contains no cell table (CSV, TSV, Parquet, Feather, xlsx, AnnData or FCS)."
            )
        paths += [Path(os.path.abspath(file)) for file in table_paths]  # noqa: PTH100 (preserves symlink names)
    if not paths:
        raise InputError("No input was specified. Pass a file, a directory or a glob.")
    if len(paths) > MAX_SAMPLES:
        raise InputError(
            f"The inputs have {len(paths):,} files; the limit is {MAX_SAMPLES:,}. Merge some files."
        )
    if duplicates := [path for path, count in Counter(path.resolve() for path in paths).items() if count > 1]:
        raise InputError(f"{duplicates[0]} occurs twice in the inputs. Pass it once.")
    # The steinbock reader joins each regionprops table to its intensities table.
    regionprops_paths = {
        path.parent.parent / "regionprops" / path.name for path in paths if path.parent.name == "intensities"
    }
    return [path for path in paths if path not in regionprops_paths]


def _match_glob(pattern: Path) -> list[Path]:
    """Return the matches of `pattern`. Leading directories that exist, such as `run[1]`, are literal."""
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return _sort_naturally(root / match for match in matches)


def _is_zarr_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup"))


def _is_table(path: Path) -> bool:
    has_table_name = (
        _TABLE_SUFFIX_PATTERN.search(path.name)
        and not path.name.startswith((".", "~$"))
        and not _AUXILIARY_FILE_PATTERN.search(path.name)
    )
    return bool(has_table_name) and (path.is_file() or _is_zarr_store(path))


def _find_tables(path: Path) -> list[Path]:
    if path.is_file() or _is_zarr_store(path):
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, but input is read repeatedly. Save it as a file.")
    if (path / "intensities").is_dir():
        return _find_tables(path / "intensities")
    entries = _sort_naturally(entry for entry in path.iterdir() if not entry.name.startswith((".", "__")))
    tables = _drop_redundant_tables([entry for entry in entries if _is_table(entry)])
    fcs_paths = [table for table in tables if table.suffix.lower() in (".fcs", ".lmd")]
    if fcs_paths and len(fcs_paths) < len(tables):
        log.info("Reading only the FCS files in %s", path)
    subdirectories = [
        entry
        for entry in entries
        if entry.is_dir()
        and not entry.is_symlink()
        and not any((entry / name).exists() for name in _MANIFEST_NAMES)
    ]
    return (
        fcs_paths
        or tables
        or [file for subdirectory in subdirectories for file in _find_tables(subdirectory)]
    )


def _drop_redundant_tables(tables: list[Path]) -> list[Path]:
    redundant_names = {
        name.removesuffix(primary_suffix) + redundant_suffix
        for name in (table.name.lower() for table in tables)
        for primary_suffix, redundant_suffixes in _REDUNDANT_SUFFIXES.items()
        if name.endswith(primary_suffix)
        for redundant_suffix in redundant_suffixes
    }
    if skipped_tables := [table for table in tables if table.name.lower() in redundant_names]:
        log.info("Skipping %s, which describes the same cells as another table", skipped_tables[0])
    return [table for table in tables if table.name.lower() not in redundant_names]


def _sort_naturally(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: make_natural_sort_key(str(path)))


def make_unique_file_names(paths: Sequence[Path]) -> list[str]:
    """Return the stem of each of `paths`, with as many parent directories as are needed to be unique."""
    depths = [1] * len(paths)
    stem_paths = [path.with_name(_TABLE_SUFFIX_PATTERN.sub("", path.name) or path.name) for path in paths]
    stem_counts = Counter(stem_paths)
    path_parts = [
        (stem_path if stem_counts[stem_path] == 1 else path).parts
        for stem_path, path in zip(stem_paths, paths, strict=True)
    ]
    while True:
        names = ["/".join(parts[-depth:]) for parts, depth in zip(path_parts, depths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names) or max(depths) > max(map(len, path_parts)):
            return [os.fsencode(name).decode(errors="replace") for name in names]
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]
