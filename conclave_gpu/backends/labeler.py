"""The contract of the fused labelling primitive: its inputs, its results and its arithmetic.

All arithmetic is float32. A sum starts at its bias, or at 0, and runs in index order with one fused
multiply-add per term. `exp` and `log10` are the polynomials of `cpu/elementary.py`, and a comparison with
NaN is false, so every backend gives the same bits. For each cell:

1. A cell whose sample index is `SKIPPED` gets the flag `EXCLUDED`.
2. Each of the network's markers is standardized as `Standardization` describes. If all results are NaN,
   the flag is `NO_VALUES`. If some are, it is `MISSING_MARKERS`, and the caller labels the cell.
3. With `radius` above 0, the standardized vector z is multiplied by `1 / sqrt(sum(z * z) + radius**2)`.
   The network's input x is that vector less `origin`.
4. `hidden = max(0, hidden_bias + x @ hidden_weights)`. Each head has the logits `output_bias +
   output_weights @ hidden`. Its type is the output with the maximum logit, the first on a tie.
5. Each head keeps a running softmax, from `max_logit = -inf` and `total = 0`. With `e = exp(-|logit -
   max_logit|)`, a larger logit replaces `max_logit` and makes `total = fma(total, e, 1)`; any other adds e.
   An output's probability is `exp(logit - max_logit) / total`. `probability` is that of head 0's type,
   and `agreement` is the mean, over the other heads, of their probability of that same output.
6. With safeguards,
   `confidence = sqrt(probability * agreement) / (1 + misfit_weights[t] * |x - centers[t]|**2)`
   for head 0's output t. Without safeguards, `confidence = probability`. A probability or a confidence
   that overflow leaves outside (0, 1] is 0. A confidence below the threshold is `LOW_CONFIDENCE`.
7. A cell whose consensus type is Unknown is `UNNAMED`. With safeguards, a cell outside every prototype is
   `UNLIKE_TEMPLATE` and its consensus type is Unknown. Both have confidence 0, and keep their probability
   and their methods' types. A cell is inside prototype p if `bias + sum(x * -2p) <= -sum(x * x)`, where
   `bias = |p|**2 - max_squared_distance` is computed in float64. The rounding error of that test is about
   1e-6 of `|x|**2`, so `origin` should be near the cells' mean and each distance should have a margin.

A cell that stops at step 1 or 2 has confidence and probability 0, and is excluded from all sums. Its types
are `unknown_code + 1` if it is skipped, and otherwise `unknown_code`.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

SKIPPED = -1
"""The sample index of a cell that is not analysed, and the tile index of a cell without a position."""
LOW_CONFIDENCE_THRESHOLD = 0.5
CONFIDENCE_UNITS = 2**24
"""Confidence is summed as `rint(confidence * CONFIDENCE_UNITS)`, so that chunking cannot change a mean."""
PROBABILITY_UNITS = 2**15
"""The reported probability is rounded to a multiple of 1 / this, so that it is downloaded in two bytes."""
MAX_VALUE_UNITS = 2**30
MAX_BATCH_CELLS = 1 << 18
MAX_HIDDEN_UNITS = 128
MAX_HEADS = 16
PREDICTED_UNKNOWN = -1
PREDICTED_MISSING_MARKERS = -2


class Flag(IntEnum):
    """A cell gets the last flag that applies."""

    NONE = 0
    LOW_CONFIDENCE = 1
    MISSING_MARKERS = 2
    UNNAMED = 3
    UNLIKE_TEMPLATE = 4
    NO_VALUES = 5
    EXCLUDED = 6


class Standardization(NamedTuple):
    """Per sample and marker, `clip((value - offset) * factor, lower, upper)`. Host arrays, float32."""

    offsets: np.ndarray  # (samples, markers)
    factors: np.ndarray  # (samples, markers); NaN for a failed stain, whose values all count as missing
    lower: np.ndarray  # (samples, markers)
    upper: np.ndarray  # (samples, markers)
    zero_values: np.ndarray | None  # (markers,): if given, the result for a value of exactly 0, not clipped
    is_logarithmic: bool  # whether log10(1 + result) follows, which is NaN unless 1 + result is positive
    radius: float


class Network(NamedTuple):
    """A trained classifier. Head 0 gives the consensus and each other head one method. Host arrays.

    The field names are keys in model files.
    """

    origin: np.ndarray  # float32 (markers,)
    hidden_weights: np.ndarray  # float32 (markers, hidden units)
    hidden_bias: np.ndarray  # float32 (hidden units,)
    output_weights: np.ndarray  # float32 (heads, outputs, hidden units)
    output_bias: np.ndarray  # float32 (heads, outputs); -1e30 for an output that a head never gives
    type_codes: np.ndarray  # int32 (outputs,): each output's index in the vocabulary
    centers: np.ndarray  # float32 (outputs, markers), less `origin`
    misfit_weights: np.ndarray  # float32 (outputs,)
    prototypes: np.ndarray  # float32 (prototypes, markers), less `origin`
    max_squared_distances: np.ndarray  # float32 (prototypes,)


class LabelerParameters(NamedTuple):
    """The parameters common to all batches of a cohort."""

    standardization: Standardization
    network: Network
    unknown_code: int  # the index of Unknown, which is the vocabulary's last type
    has_safeguards: bool


class CellBatch(NamedTuple):
    """1 to `MAX_BATCH_CELLS` cells. All arrays but `values` are on the host."""

    values: Any
    """float32 (cells, columns), C-ordered, on the host or the device. NaN is missing; none is infinite.
    The network's markers come first. Later columns are only summed."""
    sample_ids: np.ndarray
    """int32 (batch samples,): the rows of `Standardization` that this batch uses."""
    sample_indices: np.ndarray
    """int32 (cells,): indices into `sample_ids`, or `SKIPPED`."""
    tile_indices: np.ndarray | None
    """int32 (cells,): indices below `tile_count`, or `SKIPPED`."""
    tile_count: int
    value_scales: np.ndarray | None
    """float32 (columns,): a value is summed as `rint(value * scale)`, clipped to `MAX_VALUE_UNITS`.
    With None, no values are summed."""


class CellLabels(NamedTuple):
    """A row per cell, on the host."""

    types: np.ndarray  # (heads, cells) of `get_type_dtype`: the consensus, then each method's type
    confidence: np.ndarray  # float32
    neighbour_share: np.ndarray  # float32: the consensus type's probability; named as its output column
    flags: np.ndarray  # int8 values of `Flag`


class LabelSums(NamedTuple):
    """int64 totals over a batch's analysed cells, on the host. Types are the vocabulary's, Unknown last."""

    type_counts: np.ndarray  # (batch samples, heads, types)
    confidence_units: np.ndarray  # (batch samples, types), by consensus type
    disputed_counts: np.ndarray  # (batch samples,): two or more methods, all different and none Unknown
    novel_counts: np.ndarray  # (batch samples,): flagged `UNLIKE_TEMPLATE`
    agreement_counts: np.ndarray  # (2**methods,): named cells, by the bit set of agreeing methods
    value_sums: np.ndarray  # (batch samples, types, columns), by consensus type; no columns without scales
    missing_counts: np.ndarray  # as `value_sums`: the NaN values, which add nothing to it
    tile_counts: np.ndarray  # (tile_count,)
    tile_confidence_units: np.ndarray  # (tile_count,)


class Labeler(Protocol):
    """A classifier on a device. Several threads may call it at once; on a GPU their transfers overlap."""

    def label_batch(self, batch: CellBatch) -> tuple[CellLabels, LabelSums]:
        """Label and sum one batch on the calling thread, with one upload and one synchronization."""

    def predict(self, values: Any, sample_ids: Any) -> Any:
        """Return the int32 consensus types of any number of cells, computing nothing else.

        `values` and the result are on the device. `sample_ids` is an int32 device array with each cell's
        row of `Standardization`, or None for row 0. Unknown is `PREDICTED_UNKNOWN`, as is a cell whose id
        is not a row, and a cell flagged `MISSING_MARKERS` is `PREDICTED_MISSING_MARKERS`.
        """


def get_type_dtype(unknown_code: int) -> np.dtype:
    """Return the narrowest unsigned dtype that represents every type, Unknown and Excluded."""
    return np.dtype(np.uint8 if unknown_code + 1 <= np.iinfo(np.uint8).max else np.uint16)
