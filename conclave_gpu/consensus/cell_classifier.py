"""A model's classifiers on a device: the fused labeller, and the template for cells with missing values."""

from functools import cached_property
from threading import Lock

import numpy as np

from conclave_gpu.backends.cpu.label_sums import sum_labels
from conclave_gpu.backends.labeler import (
    MAX_BATCH_CELLS,
    PREDICTED_MISSING_MARKERS,
    PREDICTED_UNKNOWN,
    SKIPPED,
    CellBatch,
    CellLabels,
    Flag,
    LabelSums,
    get_type_dtype,
)
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.model import Model, make_labeler_parameters
from conclave_gpu.consensus.stages.classify import TemplateClassifier
from conclave_gpu.consensus.stages.normalize import Normalizer
from conclave_gpu.streaming.counts import take_rows


class CellClassifier:
    """The network, if there is one, labels the complete cells, and the template labels all others."""

    def __init__(self, backend: Backend, model: Model, normalizer: Normalizer) -> None:
        self._backend, self._model, self._normalizer = backend, model, normalizer
        self._unknown_code = model.vocabulary.unknown_index
        self._labeler = None
        if model.network is not None:
            self._labeler = backend.create_labeler(make_labeler_parameters(model, normalizer))
        self._template_lock = Lock()

    def label_batch(self, batch: CellBatch) -> tuple[CellLabels, LabelSums]:
        """Return the labels of the cells in `batch`, and their sums."""
        if self._labeler is None:
            labels = self._label_all_by_template(batch)
            return labels, self.compute_sums(batch, labels)
        labels, sums = self._labeler.label_batch(batch)
        if len(incomplete_rows := np.flatnonzero(labels.flags == Flag.MISSING_MARKERS)):
            self._label_by_template(batch, labels, incomplete_rows)
            remaining_sums = self._sum_rows(batch, labels, incomplete_rows)
            sums = LabelSums._make(map(np.add, sums, remaining_sums))
        return labels, sums

    def predict(self, values: Array, sample_ids: Array | None) -> Array:
        """Return the int32 consensus types of cells on the device; -1 for Unknown. See `Labeler.predict`."""
        backend = self._backend
        if self._labeler is None:
            codes = backend.xp.full(len(values), PREDICTED_MISSING_MARKERS, np.int32)
        else:
            codes = self._labeler.predict(values, sample_ids)
        if int(codes.min()) > PREDICTED_MISSING_MARKERS:
            return codes
        pending_rows = backend.xp.flatnonzero(codes == PREDICTED_MISSING_MARKERS)
        for start in range(0, len(pending_rows), MAX_BATCH_CELLS):
            rows = pending_rows[start : start + MAX_BATCH_CELLS]
            batch = CellBatch(
                values=values[rows],
                sample_ids=np.arange(len(self._normalizer.parameters), dtype=np.int32),
                sample_indices=np.zeros(len(rows), np.int32)
                if sample_ids is None
                else backend.to_host(sample_ids[rows]),
                tile_indices=None,
                tile_count=0,
                value_scales=None,
            )
            types = self._label_all_by_template(batch).types[0].astype(np.int32)
            codes[rows] = backend.asarray(np.where(types == self._unknown_code, PREDICTED_UNKNOWN, types))
        return codes

    def compute_sums(self, batch: CellBatch, labels: CellLabels) -> LabelSums:
        """Return the sums of labels that did not all come from the fused labeller."""
        return self._sum_rows(batch, labels, np.arange(len(labels.flags)))

    def _sum_rows(self, batch: CellBatch, labels: CellLabels, rows: np.ndarray) -> LabelSums:
        """Sum the analysed cells among `rows`, on the host."""
        rows = rows[labels.flags[rows] < Flag.NO_VALUES]
        host_batch = batch._replace(
            values=self._backend.to_host(take_rows(self._backend, batch.values, rows)),
            sample_indices=batch.sample_indices[rows],
            tile_indices=None if batch.tile_indices is None else batch.tile_indices[rows],
        )
        return sum_labels(
            host_batch,
            CellLabels._make(array[..., rows] for array in labels),
            unknown_code=self._unknown_code,
        )

    def _label_all_by_template(self, batch: CellBatch) -> CellLabels:
        is_skipped = batch.sample_indices == SKIPPED
        shape = 1 + len(self._model.settings.methods), len(is_skipped)
        types = np.full(shape, self._unknown_code, get_type_dtype(self._unknown_code)) + is_skipped
        flags = np.where(is_skipped, Flag.EXCLUDED, Flag.NO_VALUES).astype(np.int8)
        labels = CellLabels(types, np.zeros(len(flags), np.float32), np.zeros(len(flags), np.float32), flags)
        self._label_by_template(batch, labels, np.flatnonzero(~is_skipped))
        return labels

    def _label_by_template(self, batch: CellBatch, labels: CellLabels, rows: np.ndarray) -> None:
        """Overwrite the labels of the cells in `rows` that have at least one value."""
        if not len(rows):
            return
        backend = self._backend
        values = backend.asarray(take_rows(backend, batch.values, rows))
        standardized = self._normalizer.standardize(
            backend, values, batch.sample_ids[batch.sample_indices[rows]]
        )
        nonempty_indices = np.flatnonzero(~backend.to_host(backend.xp.isnan(standardized).all(axis=1)))
        if len(rows := rows[nonempty_indices]):
            # Serialized: each call uses every thread, and some classifiers' libraries are not thread-safe.
            with self._template_lock:
                result = self._template_classifier(take_rows(backend, standardized, nonempty_indices))
            labels.types[:, rows] = result.types.T
            labels.confidence[rows] = result.confidence
            labels.neighbour_share[rows] = result.neighbour_share
            labels.flags[rows] = result.flags

    @cached_property
    def _template_classifier(self) -> TemplateClassifier:
        model = self._model
        return TemplateClassifier(
            self._backend, self._normalizer, model.template, self._unknown_code, model.settings
        )
