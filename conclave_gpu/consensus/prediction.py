"""Predicting only the consensus types of cells in memory, without a labelling pass's tables and sums."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.calibration import plan_transfer_subsamples, transfer_normalizer
from conclave_gpu.consensus.cell_classifier import CellClassifier
from conclave_gpu.consensus.model import Model
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.io.array_source import ArraySource
from conclave_gpu.io.transforms import apply_transform
from conclave_gpu.streaming.cohort import Cohort

_MAX_TRANSFORMED_VALUES = 1 << 27
"""Cells are copied and transformed in blocks of at most this many values."""


def predict_types(backend: Backend, model: Model, cells: Array, samples: Any) -> Array:
    """Return int32 indices into the model's types, or -1 for Unknown. They and `cells` are on the device.

    With `samples`, a label per cell, each sample is normalized like the samples of the model's cohort.
    """
    source = ArraySource(cells, model.markers, model.settings.input, samples)
    classifier = CellClassifier(
        backend, model, _get_normalizer(backend, model, source, cells, samples is not None)
    )
    sample_ids = None if samples is None else backend.asarray(source.sample_indices)
    if not source.is_transformed:
        return classifier.predict(cells, sample_ids)
    parts, block_size = [], max(1, _MAX_TRANSFORMED_VALUES // cells.shape[1])
    for start in range(0, len(cells), block_size):
        values = cells[start : start + block_size].copy()
        apply_transform(values, source.settings, backend.xp)
        parts.append(
            classifier.predict(values, None if sample_ids is None else sample_ids[start : start + block_size])
        )
    return backend.xp.concatenate(parts)


def _get_normalizer(
    backend: Backend, model: Model, source: ArraySource, cells: Array, has_samples: bool
) -> Normalizer:
    settings = replace(model.settings, per_sample=model.settings.per_sample and has_samples)
    # Without samples, a pass is needed only to recognize the cells as one of the model's own samples.
    if not has_samples and len(cells) not in model.sample_keys[:, 0]:
        with np.errstate(all="ignore"):
            if math.isfinite(float(cells.sum())):
                return model.normalizer.replace_parameters(model.normalizer.pooled_parameters[None])
    cohort = Cohort(source, backend)
    cohort.register_subsamples(*plan_transfer_subsamples(settings))
    return transfer_normalizer(model.normalizer, model.sample_keys, cohort, settings)
