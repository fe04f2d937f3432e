"""The summaries and next steps that the consensus commands print."""

from shlex import quote
from typing import TYPE_CHECKING

from typer import echo

if TYPE_CHECKING:
    from conclave_gpu.consensus.storage.run_directory import RunDirectory

_MAX_PRINTED_LINES = 12


def print_cluster_summary(run: "RunDirectory") -> None:
    manifest = run.manifest
    counts = ", ".join(f"{method} {count}" for method, count in manifest["clusters"].items())
    echo(
        f"Clustered {manifest['n_sampled']:,} of {manifest['n_cells']:,} cells "
        f"on {len(manifest['markers'])} markers."
    )
    echo(f"Clusters: {counts}. Device: {manifest['device']}.")
    _print_annotation_instructions(run, "Next: name the clusters")


def print_annotation_summary(run: "RunDirectory") -> None:
    from conclave_gpu.consensus.annotations import read_annotation_tables

    population = "sampled cells" if run.clustering.weights is None else "cells"
    for method, table in read_annotation_tables(run).items():
        is_named = [bool(name) for name in table.names]
        sizes = run.clustering.estimate_cohort_sizes(method)
        named_fraction = sizes[is_named].sum() / sizes.sum()
        manual_count = table.annotation_sources.count("person")
        manual_note = f"; {manual_count} by you" if manual_count else ""
        echo(
            f"{method}: {sum(is_named)} of {len(is_named)} clusters are named "
            f"({named_fraction:.0%} of {population}{manual_note})."
        )
    _print_annotation_instructions(run, "Next: check the names")


def print_report_paths(run: "RunDirectory") -> None:
    for name in ("annotate.html", "report.html"):
        if (run.path / name).exists():
            echo(f"Wrote {run.path / name}.")


def print_label_summary(run: "RunDirectory") -> None:
    manifest, summary = run.manifest, run.manifest["summary"]
    types = sorted(((count, name) for name, count in summary["types"].items() if count), reverse=True)
    total = sum(count for count, _ in types)
    type_prefix = f"{manifest['within']} " if "within" in manifest else ""
    echo(
        f"Labelled {total:,} {type_prefix}cells "
        f"in {len(manifest['samples']):,} sample(s) on {manifest['device']}."
    )
    if not type_prefix and (excluded_count := manifest["n_cells"] - total):
        echo(f"Not analysed (gated out, or without values): {excluded_count:,} more.")
    _print_truncated_list([f"{count / total:6.1%}  {name}" for count, name in types])
    echo(f"Flagged samples: {len(summary['flagged']) or 'none'}")
    _print_truncated_list([f"{sample}: {reason}" for sample, reason in summary["flagged"].items()])
    for note in summary["notes"]:
        echo(f"Note: {note}")
    if parent := run.parent:
        echo(f"The subtypes are the column cell_subtype of {parent.path / 'cells.parquet'}.")
    else:
        echo(f"Every cell's type is in {run.path / 'cells.parquet'}.")
    if (report_path := run.path / "report.html").exists():
        echo(f"Next: open {report_path}.")
    if run.has_clusters:
        _print_annotation_instructions(run, "You can change the names")


def _print_annotation_instructions(run: "RunDirectory", prefix: str) -> None:
    command = f"conclave label {quote(str(run.path))}"
    if (page_path := run.path / "annotate.html").exists():
        echo(f"{prefix} in {page_path}, download them, and run:\n  {command} --annotations FILE")
        prefix = "Or edit them"
    echo(f"{prefix} in {run.path / 'annotations'}, and run:\n  {command}")


def _print_truncated_list(lines: list[str]) -> None:
    for line in lines[:_MAX_PRINTED_LINES]:
        echo(f"  {line}")
    if len(lines) > _MAX_PRINTED_LINES:
        echo(f"  and {len(lines) - _MAX_PRINTED_LINES} more")
