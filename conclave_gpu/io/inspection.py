"""Summarize how input files are parsed, for `conclave inspect`."""

from collections import Counter
from typing import Any

import numpy as np

from conclave_gpu.core.strings import format_list
from conclave_gpu.io.file_source import FileSource


def summarize_source(source: FileSource) -> dict[str, Any]:
    """Return a JSON-serializable summary of `source`. Read every cell, so that invalid values raise."""
    sample_sizes = Counter[str]()
    missing_counts = np.zeros(len(source.markers), np.int64)
    n_excluded = 0
    for chunk in source.iter_chunks():
        cell_counts = np.bincount(chunk.sample_indices).tolist()
        sample_sizes.update(dict(zip(chunk.sample_names, cell_counts, strict=True)))
        missing_counts += np.isnan(chunk.values).sum(axis=0)
        n_excluded += 0 if chunk.is_excluded is None else int(chunk.is_excluded.sum())
    settings, first_plan = source.settings, source.plans[0]
    headers = first_plan.table.columns
    used_indices = {*first_plan.marker_indices, *first_plan.request.strings}.union(
        *first_plan.axis_indices.values()
    )
    unused_columns = [
        {"column": headers[index], "name": column.name or headers[index]}
        | {
            "reason": column.rejection_reason
            or source.rejection_reasons.get(column.name or "", "not asked for")
        }
        for index, column in enumerate(first_plan.layout.columns)
        if index not in used_indices
    ]
    return {
        "n_cells": sample_sizes.total(),
        "markers": source.markers,
        **{
            name: getattr(settings, name) or None
            for name in ("sample_column", "x_column", "y_column", "id_column")
        },
        "format": first_plan.layout.format.name,
        "file_type": first_plan.table.file_format,
        "files": [str(path) for path in source.paths],
        "samples": dict(sample_sizes),
        "marker_columns": {
            name: headers[index]
            for name, index in zip(source.markers, first_plan.marker_indices, strict=True)
        },
        "left_out": unused_columns,
        "missing_values": {
            name: count for name, count in zip(source.markers, missing_counts.tolist(), strict=True) if count
        },
        "n_excluded": n_excluded,
        **{name: getattr(settings, name) for name in ("transform", "cofactor", "logicle_top", "compartment")},
        "choices": source.describe_settings(),
    }


def format_source_summary(summary: dict[str, Any]) -> str:
    """Format the result of `summarize_source` as human-readable text."""
    samples = [f"{name} ({size:,})" for name, size in summary["samples"].items()]
    position = summary["x_column"] and f"{summary['x_column']}, {summary['y_column']}"
    fields = {
        "Format": f"{summary['format']} ({summary['file_type']}); files: {len(summary['files']):,}",
        "Cells": f"{summary['n_cells']:,}"
        + f", {summary['n_excluded']:,} excluded by gates" * bool(summary["n_excluded"]),
        "Samples": f"{len(samples):,}: {format_list(samples, 6)}",
        "Position": position or "none",
        "Cell id": summary["id_column"] or "none",
        "Reading": "; ".join(summary["choices"]),
    }
    lines = [f"{title:<10}{value}" for title, value in fields.items()]
    lines += ["", f"Markers ({len(summary['markers'])})"]
    for name, column in summary["marker_columns"].items():
        missing_count = summary["missing_values"].get(name)
        notes = [f"from {column}"] * (column != name) + (
            [f"{missing_count:,} missing"] if missing_count else []
        )
        lines.append(f"  {name:<20} {', '.join(notes)}".rstrip())
    names_by_reason: dict[str, list[str]] = {}
    for column in summary["left_out"]:
        names_by_reason.setdefault(column["reason"], []).append(column["name"] or "(no name)")
    if names_by_reason:
        lines += ["", "Left out (--markers can name any of them)"]
        lines += [f"  {reason}: {', '.join(names)}" for reason, names in names_by_reason.items()]
    return "\n".join(lines)
