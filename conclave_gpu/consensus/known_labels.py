"""Matching clusters to the labels in a partly labelled input column."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from conclave_gpu.annotation.matching import ClusterMatch, match_labels
from conclave_gpu.annotation.signatures import MAX_TYPES
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus.storage.run_directory import RunDirectory
from conclave_gpu.core.cell_types import UNKNOWN, Vocabulary, make_label_key
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.core.strings import MISSING_VALUE_STRINGS
from conclave_gpu.io.arrays import factorize_column
from conclave_gpu.io.file_source import FileSource, open_files
from conclave_gpu.io.source import SampleRegistry

_MAX_LABELED_CELLS = 50_000
_UNLABELED_KEYS = {
    *map(
        make_label_key,
        (*MISSING_VALUE_STRINGS, UNKNOWN, "-", "unlabeled", "unlabelled", "unassigned", "unclassified"),
    )
}


def match_label_column(
    run: RunDirectory, column: str, backend: Backend, relocated_inputs: Sequence[str | Path] = ()
) -> dict[str, list[ClusterMatch]]:
    """Return, by method, each cluster's match among the labels in the input `column`.

    The clustered cells may include few labelled ones, so each label counts for the nearest clustered cell.
    """
    clustering, verified_source = run.clustering, run.reopen_inputs(backend, relocated_inputs)
    for plan in verified_source.plans if isinstance(verified_source, FileSource) else ():
        plan.layout.get_column_index(column, plan.table, "--from-column")
    # Reading `column` as the id column yields its values as strings.
    source = open_files(run.manifest["inputs"], replace(run.settings.input, id_column=column), backend)
    normalizer = clustering.normalizer
    names, labels, sample_indices, values = _subsample_labeled_cells(
        source, backend, column, normalizer.is_failed_stain
    )
    vocabulary = Vocabulary.from_names(names)
    queries = normalizer.compute_features(
        backend, normalizer.standardize(backend, backend.asarray(values), sample_indices)
    )
    references = normalizer.compute_features(backend, backend.asarray(clustering.values))
    nearest_indices = backend.to_host(backend.find_neighbors(queries, references, 1)[0])[:, 0]
    labels = vocabulary.encode(names)[labels]
    return {
        method: match_labels(
            cluster_ids[nearest_indices],
            clustering.estimate_cohort_sizes(method),
            labels,
            vocabulary.types[:-1],
        )
        for method, cluster_ids in clustering.clusters.items()
    }


def _subsample_labeled_cells(
    source: FileSource, backend: Backend, column: str, is_failed_marker: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """Return the label names, and the labels, sample indices and values of a subsample of labelled cells.

    `is_failed_marker` is a (samples, markers) mask; samples with a failed marker are skipped.
    """
    label_by_name: dict[str, int] = {}
    reservoir: list[np.ndarray] = []
    registry = SampleRegistry(source.settings.sample_column)
    for chunk in source.iter_chunks():
        names, codes = factorize_column(chunk.metadata["cell_id"])
        label_by_code = [
            -1
            if make_label_key(name) in _UNLABELED_KEYS
            else label_by_name.setdefault(name, len(label_by_name))
            for name in names
        ]
        if len(label_by_name) > MAX_TYPES:
            raise InputError(
                f"Column {column!r} has more than {MAX_TYPES:,} distinct values. "
                "Select a column of cell types."
            )
        labels, values = np.array(label_by_code)[codes], backend.to_host(backend.asarray(chunk.values))
        sample_indices = registry.register_samples(chunk.sample_names)[chunk.sample_indices]
        is_valid = (
            (labels >= 0) & ~np.isnan(values).any(axis=1) & ~is_failed_marker[sample_indices].any(axis=1)
        )
        if chunk.is_excluded is not None:
            is_valid &= ~chunk.is_excluded
        random_values = generate_uniform(derive_rng_key(0, "labelled"), len(labels), chunk.start)
        candidates = [array[is_valid] for array in (random_values, labels, sample_indices, values)]
        if reservoir:
            candidates = [np.concatenate(pair) for pair in zip(reservoir, candidates, strict=True)]
        # Reservoir sampling: retain the cells with the smallest random values.
        random_values, *_ = candidates
        retained_indices = np.argsort(random_values)[:_MAX_LABELED_CELLS]
        reservoir = [array[retained_indices] for array in candidates]
    _, labels, sample_indices, values = reservoir
    if not len(labels):
        raise InputError(
            f"Column {column!r} has no label for any cell with all markers. Select another column."
        )
    return list(label_by_name), labels, sample_indices, values
