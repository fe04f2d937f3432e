"""The fused labelling primitive on the CPU. `backends/labeler.py` defines its results."""

from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.dense import BLOCK_CELLS
from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.label_sums import (
    HostBatch,
    add_cell,
    allocate_sums,
    convert_batch,
    trim_sums,
    view_read_only,
)
from conclave_gpu.backends.cpu.network import (
    NetworkWorkspace,
    PackedNetwork,
    allocate_network_workspace,
    compute_confidence,
    compute_hidden,
    evaluate_head,
    is_novel,
    pack_network,
    score_prototypes,
    standardize_cell,
)
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.labeler import (
    LOW_CONFIDENCE_THRESHOLD,
    MAX_BATCH_CELLS,
    PREDICTED_MISSING_MARKERS,
    PREDICTED_UNKNOWN,
    PROBABILITY_UNITS,
    SKIPPED,
    CellBatch,
    CellLabels,
    Flag,
    LabelerParameters,
    LabelSums,
    get_type_dtype,
)
from conclave_gpu.backends.labeler_inputs import validate_batch, validate_parameters, validate_values


@jit_inline
def _sanitize_probability(value: np.float32) -> np.float32:
    return value if 0 < value <= 1 else np.float32(0)


@jit_inline
def _write_unclassified(network: PackedNetwork, flag: Flag, labels: CellLabels, row: int) -> None:
    for head in range(network.head_count):
        labels.types[head, row] = network.unknown_code + (flag == Flag.EXCLUDED)
    labels.confidence[row] = labels.neighbour_share[row] = 0
    labels.flags[row] = flag.value


@jit_inline
def _write_classified(
    network: PackedNetwork, workspace: NetworkWorkspace, cell: int, labels: CellLabels, row: int
) -> None:
    for head in range(network.head_count):
        labels.types[head, row] = network.type_codes[np.uint32(workspace.winners[head, cell])]
    probability = _sanitize_probability(workspace.probabilities[cell])
    confidence = _sanitize_probability(workspace.confidence[cell]) if network.has_safeguards else probability
    flag = Flag.LOW_CONFIDENCE if confidence < LOW_CONFIDENCE_THRESHOLD else Flag.NONE
    if labels.types[0, row] == network.unknown_code:
        flag, confidence = Flag.UNNAMED, np.float32(0)
    if is_novel(network, workspace, cell):
        flag, confidence = Flag.UNLIKE_TEMPLATE, np.float32(0)
        labels.types[0, row] = network.unknown_code
    labels.confidence[row] = confidence
    labels.neighbour_share[row] = np.rint(probability * np.float32(PROBABILITY_UNITS)) * np.float32(
        1 / PROBABILITY_UNITS
    )
    labels.flags[row] = flag.value


@jit_cached
def _label_cells(
    network: PackedNetwork, workspace: NetworkWorkspace, batch: HostBatch, labels: CellLabels, sums: LabelSums
) -> None:
    for start in range(0, len(batch.values), BLOCK_CELLS):
        cell_count = min(BLOCK_CELLS, len(batch.values) - start)
        for cell in range(cell_count):
            sample = batch.sample_indices[start + cell]
            if sample != SKIPPED:
                standardize_cell(
                    network, workspace, cell, batch.values, start + cell, batch.sample_ids[sample]
                )
        compute_hidden(network, workspace)
        score_prototypes(network, workspace)
        for head in range(network.head_count):
            evaluate_head(network, workspace, head, np.bool_(True))
        if network.has_safeguards:
            compute_confidence(network, workspace)
        for cell in range(cell_count):
            row, missing_count = start + cell, workspace.missing_counts[cell]
            if batch.sample_indices[row] == SKIPPED:
                _write_unclassified(network, Flag.EXCLUDED, labels, row)
            elif missing_count:
                flag = Flag.NO_VALUES if missing_count == len(network.origin) else Flag.MISSING_MARKERS
                _write_unclassified(network, flag, labels, row)
            else:
                _write_classified(network, workspace, cell, labels, row)
                add_cell(batch, labels, row, sums)


@jit_cached
def _predict_cells(
    network: PackedNetwork,
    workspace: NetworkWorkspace,
    values: np.ndarray,
    sample_ids: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Fill `codes`, which is initialized to `PREDICTED_UNKNOWN`."""
    for start in range(0, len(values), BLOCK_CELLS):
        cell_count = min(BLOCK_CELLS, len(values) - start)
        for cell in range(cell_count):
            if 0 <= sample_ids[start + cell] < len(network.standardization):
                standardize_cell(network, workspace, cell, values, start + cell, sample_ids[start + cell])
        compute_hidden(network, workspace)
        score_prototypes(network, workspace)
        evaluate_head(network, workspace, np.intp(0), np.bool_(False))
        for cell in range(cell_count):
            code = network.type_codes[np.uint32(workspace.winners[0, cell])]
            missing_count = workspace.missing_counts[cell]
            if not 0 <= sample_ids[start + cell] < len(network.standardization) or missing_count == len(
                network.origin
            ):
                continue
            if missing_count:
                codes[start + cell] = PREDICTED_MISSING_MARKERS
            elif code != network.unknown_code and not is_novel(network, workspace, cell):
                codes[start + cell] = code


class CpuLabeler:
    """See `Labeler` for the meaning of each method."""

    def __init__(self, parameters: LabelerParameters, threads: ThreadPool) -> None:
        validate_parameters(parameters)
        self._parameters, self._network, self._threads = parameters, pack_network(parameters), threads

    def label_batch(self, batch: CellBatch) -> tuple[CellLabels, LabelSums]:
        validate_batch(batch, self._parameters)
        network, cell_count = self._network, len(batch.values)
        labels = CellLabels(
            types=np.empty((network.head_count, cell_count), np.uint16),
            confidence=np.empty(cell_count, np.float32),
            neighbour_share=np.empty(cell_count, np.float32),
            flags=np.empty(cell_count, np.int8),
        )
        sums = allocate_sums(batch, head_count=network.head_count, unknown_code=network.unknown_code)
        _label_cells(network, allocate_network_workspace(network), convert_batch(batch), labels, sums)
        types = labels.types.astype(get_type_dtype(network.unknown_code), copy=False)
        return labels._replace(types=types), trim_sums(sums)

    def predict(self, values: Any, sample_ids: Any) -> np.ndarray:
        network = self._network
        validate_values(values, sample_ids, len(network.origin))
        codes = np.full(len(values), PREDICTED_UNKNOWN, np.int32)

        def predict_rows(rows: slice) -> None:
            row_sample_ids = (
                np.zeros(rows.stop - rows.start, np.int32) if sample_ids is None else sample_ids[rows]
            )
            inputs = view_read_only(values[rows], np.float32), view_read_only(row_sample_ids, np.int32)
            _predict_cells(network, allocate_network_workspace(network), *inputs, codes[rows])

        flops_per_cell = network.hidden_layer.size + network.prototype_layer.size
        row_ranges = self._threads.split(0, len(values), flops_per_cell, max_length=MAX_BATCH_CELLS)
        self._threads.map(predict_rows, row_ranges)
        return codes
