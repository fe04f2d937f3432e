"""Consistency checks of a model that was read from disk. The kernels that use it check no bounds."""

import numpy as np

from conclave_gpu.backends.labeler import Network
from conclave_gpu.backends.labeler_inputs import require_range, require_shape, validate_parameters
from conclave_gpu.consensus.model import Model, make_labeler_parameters
from conclave_gpu.consensus.stages.normalize import Normalizer


def validate_model(model: Model) -> None:
    """Raise `ValueError` if an array disagrees with the model's markers, methods or types."""
    template, type_count = model.template, len(model.vocabulary.types)
    cell_count, marker_count = len(template.values), len(model.markers)
    head_count = 1 + len(model.settings.methods)
    require_shape("normalizer.terms", model.normalizer.parameters, (len(model.sample_keys), 4, marker_count))
    _validate_staining(model.normalizer)
    if model.normalizer.marker_weights is not None:
        for name in "marker_background", "marker_weights":
            require_shape(f"normalizer.{name}", getattr(model.normalizer, name), (marker_count,))
    require_shape("template.values", template.values, (cell_count, marker_count))
    require_shape("template.labels", template.labels, (cell_count, head_count))
    require_range("template.labels", template.vote_columns, 0, type_count - 1)
    type_order = template.get_type_order(type_count)
    _require_dtype("template.type_order", type_order, np.int32)
    if not np.array_equal(np.sort(type_order), np.arange(type_count)) or type_order[-1] != type_count - 1:
        raise ValueError(f"template.type_order must list each of {type_count} types once, with Unknown last.")
    if model.network is not None:
        _validate_network(model.network, head_count)
        validate_parameters(make_labeler_parameters(model, model.normalizer))


def _validate_staining(normalizer: Normalizer) -> None:
    sample_count, _, marker_count = normalizer.parameters.shape
    if normalizer.class_reference is not None:
        class_count = 0 if normalizer.anchors is None else len(normalizer.anchors)
        for name, array in normalizer.class_reference._asdict().items():
            shape = (class_count, marker_count) if name in ("means", "deviations") else (marker_count,)
            require_shape(f"normalizer.class_reference.{name}", array, shape)
    if normalizer.findings is not None:
        for name, array in normalizer.findings._asdict().items():
            shape = (sample_count,) if name == "scale_factors" else (sample_count, marker_count)
            require_shape(f"normalizer.findings.{name}", array, shape)


def _validate_network(network: Network, head_count: int) -> None:
    for name, array in network._asdict().items():
        _require_dtype(f"network.{name}", array, np.int32 if name == "type_codes" else np.float32)
        if not np.isfinite(array).all():
            raise ValueError(f"network.{name} must contain only finite values.")
    expected_shape = (head_count, network.type_codes.size, network.hidden_bias.size)
    require_shape("network.output_weights", network.output_weights, expected_shape)


def _require_dtype(name: str, array: np.ndarray, expected: type) -> None:
    if array.dtype != expected:
        raise ValueError(f"{name} must have dtype {np.dtype(expected)}; got {array.dtype}.")
