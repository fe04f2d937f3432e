"""The HTML pages of a Pixie run: an annotation page for each phase, and the report."""

from typing import Any

import numpy as np

from conclave_gpu.algorithms.stratified_sampling import embed_landmarks
from conclave_gpu.annotation.page import MethodClusters, SampledCells, render_annotation_page
from conclave_gpu.annotation.tables import AnnotationTable
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.imaging.pixie.masks import get_overlay_path
from conclave_gpu.imaging.pixie.names import compute_phase_profiles
from conclave_gpu.imaging.pixie.report import render_pixie_report
from conclave_gpu.imaging.pixie.run_directory import PHASE_NAMES, PixieRun
from conclave_gpu.results.outputs import write_text

_ANNOTATION_PAGE_NAMES = {"pixel": "annotate_pixels.html", "cell": "annotate.html"}
_N_LANDMARKS = 2_000
_MIN_EXAMPLES_TO_EMBED = 5
_MAX_OVERLAY_FIELDS = 24


def write_pixie_pages(
    run: PixieRun,
    annotations: dict[str, AnnotationTable],
    tables: dict[str, dict[str, Any]],
    backend: Backend,
) -> None:
    """Write the annotation pages from `annotations` (by phase name) and the report from `tables`."""
    title, field_names = run.path.resolve().name, run.manifest["samples"]
    pages = {
        _ANNOTATION_PAGE_NAMES[name]: _render_phase_page(run, title, name, annotations[name], backend)
        for name in PHASE_NAMES
    }
    field_indices = np.unique(np.linspace(0, len(field_names) - 1, _MAX_OVERLAY_FIELDS).astype(int))
    overlays = {
        field_name: [get_overlay_path(run.path, field_name, name).read_bytes() for name in PHASE_NAMES]
        for field_name in (field_names[index] for index in field_indices)
    }
    pages["report.html"] = render_pixie_report(title, run.manifest, tables, overlays)
    for file_name, html in pages.items():
        write_text(run.path / file_name, html)


def _render_phase_page(
    run: PixieRun, title: str, phase_name: str, annotations: AnnotationTable, backend: Backend
) -> str:
    phase, seed = run.phases[phase_name], run.manifest["seed"]
    _, values, field_indices, x, y = phase.examples
    row_indices, embedding = np.arange(len(values)), values[:, :2]
    if len(values) >= _MIN_EXAMPLES_TO_EMBED:
        rows = backend.asarray(values)
        embedding = embed_landmarks(backend, rows, _N_LANDMARKS, seed).transform(
            backend, rows, row_indices, seed
        )
    profiles = compute_phase_profiles(phase)
    return render_annotation_page(
        f"{title} {phase_name}s",
        run.manifest["samples"],
        [MethodClusters(phase_name, phase.fingerprint, phase.example_cluster_ids, profiles, annotations)],
        SampledCells(run.channels, values, embedding, field_indices, [field_indices, x, y, row_indices]),
        required_votes=1,
        count_blank_votes=True,
        unit=phase_name,
        command="remap",
    )
