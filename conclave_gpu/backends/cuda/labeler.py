"""The fused labelling primitive on a GPU. `backends/labeler.py` defines its results."""

from operator import itemgetter
from typing import Any

import cupy
import numpy as np
from numpy import float32, int32, int64, uint64

from conclave_gpu.backends import labeler_inputs
from conclave_gpu.backends.cuda import plans
from conclave_gpu.backends.cuda.batch_buffer import BatchLayout
from conclave_gpu.backends.cuda.device import CudaDevice, translate_memory_errors
from conclave_gpu.backends.cuda.plans import OUTPUT_GROUP_SIZE, PROTOTYPE_GROUP_SIZE, LaunchPlan
from conclave_gpu.backends.labeler import CellBatch, CellLabels, LabelerParameters, LabelSums
from conclave_gpu.core.arithmetic import ceil_div

_get_label_arguments = itemgetter(
    "sample_ids", "sample_indices", "types", "confidences", "probability_units", "flags"
)
_get_sum_arguments = itemgetter(
    *("sample_indices", "tile_indices", "value_scales", "types", "confidences", "flags"),
    *("consensus_totals", "method_counts", "disputed_counts", "novel_counts", "agreement_counts"),
    *("value_sums", "missing_counts", "tile_totals"),
)


def _pack_weights(parameters: LabelerParameters, shape: plans.NetworkShape) -> np.ndarray:
    """Concatenate the weights for `load_network` in network.cuh. Heads are last: `predict` reads only one."""
    network, hidden_count = parameters.network, shape.padded_hidden_count
    zero_values, _ = labeler_inputs.get_zero_replacement(parameters)
    parts = (
        labeler_inputs.pack_hidden_layer(network, hidden_count),
        labeler_inputs.pack_prototypes(network, PROTOTYPE_GROUP_SIZE)[: shape.prototype_group_count],
        np.pad([network.origin, zero_values], ((0, 0), (0, -shape.marker_count % 4))),
        labeler_inputs.pack_heads(network, OUTPUT_GROUP_SIZE, input_count=hidden_count),
    )
    return np.concatenate([part.ravel() for part in parts], dtype=float32)


class CudaLabeler:
    """See `Labeler` for the meaning of each method."""

    def __init__(self, parameters: LabelerParameters, device: CudaDevice) -> None:
        labeler_inputs.validate_parameters(parameters)
        self._parameters, self._device = parameters, device
        network, standardization = parameters.network, parameters.standardization
        head_count, output_count, hidden_count = network.output_weights.shape
        prototype_count = len(network.prototypes) if parameters.has_safeguards else 0
        self._shape = shape = plans.NetworkShape(
            len(network.origin), hidden_count, head_count, output_count, prototype_count
        )
        self._label_plan = plans.plan_labeler(shape, device.max_shared_bytes)
        self._predict_plan = plans.plan_labeler(shape._replace(head_count=1), device.max_shared_bytes)

        def upload_array(array: np.ndarray, dtype: Any = float32) -> Any:
            return cupy.asarray(np.ascontiguousarray(array, dtype))

        with device.cupy_device:
            # The first arguments of both `label_cells` and `predict_cells`.
            self._network_arguments = (
                upload_array(_pack_weights(parameters, shape)),
                *map(int32, (shape.marker_count, shape.hidden_count)),
                *map(int32, (shape.output_group_count, shape.prototype_group_count)),
                upload_array(labeler_inputs.stack_standardization(standardization, axis=2)),
                labeler_inputs.get_zero_replacement(parameters)[1],
                int32(standardization.is_logarithmic),
                labeler_inputs.get_squared_radius(parameters),
                upload_array(network.type_codes, int32),
                *map(int32, (parameters.unknown_code, parameters.has_safeguards)),
            )
            self._confidence_arguments = (
                int32(head_count),
                upload_array(network.centers),
                upload_array(network.misfit_weights),
            )
            cupy.cuda.get_current_stream().synchronize()  # other streams will read these arrays
            # Loading needs a current CUDA context, which a new thread does not have yet.
            device.load_kernel(self._label_plan, "label_cells")
            device.load_kernel(self._predict_plan, "predict_cells")
            device.load_kernel(plans.plan_label_sums(), "sum_cells")

    @translate_memory_errors
    def label_batch(self, batch: CellBatch) -> tuple[CellLabels, LabelSums]:
        labeler_inputs.validate_batch(batch, self._parameters)
        has_host_values = not hasattr(batch.values, "__cuda_array_interface__")
        layout = BatchLayout(batch, self._parameters, has_host_values=has_host_values)
        input_range, result_range = slice(layout.labels_offset), slice(layout.labels_offset, None)
        with self._device.stream_pool.use_stream() as context:
            host_buffer = context.reserve_pinned(layout.byte_count)
            layout.write_inputs(host_buffer, batch)
            device_buffer = cupy.empty(layout.byte_count, np.uint8)
            arrays = layout.view_on_device(device_buffer)
            if not has_host_values:
                arrays["values"] = cupy.asarray(batch.values, float32, order="C")
            sums = device_buffer[layout.sums_offset :]
            sums.data.memset_async(0, sums.nbytes, context.stream)
            device_buffer[input_range].set(host_buffer[input_range])
            self._launch_batch(arrays, *batch.values.shape)
            device_buffer[result_range].get(out=host_buffer[result_range], blocking=False)
            context.stream.synchronize()
            return layout.read_labels(host_buffer), layout.read_sums(host_buffer)

    @translate_memory_errors
    def predict(self, values: Any, sample_ids: Any) -> Any:
        labeler_inputs.validate_values(values, sample_ids, self._shape.marker_count)
        (cell_count, column_count), plan = values.shape, self._predict_plan
        with self._device.cupy_device:
            type_codes = cupy.empty(cell_count, int32)
            self._device.launch_kernel(
                plan,
                "predict_cells",
                self._count_blocks(plan, cell_count),
                *self._network_arguments,
                int32(len(self._parameters.standardization.offsets)),
                *(cupy.ascontiguousarray(values, float32), int64(cell_count), int32(column_count)),
                uint64(0) if sample_ids is None else cupy.ascontiguousarray(sample_ids, int32),
                type_codes,
            )
        return type_codes

    def _count_blocks(self, plan: LaunchPlan, cell_count: int) -> int:
        """Return the grid size: at most one block per multiprocessor, since each block loads the weights."""
        return min(self._device.multiprocessor_count, ceil_div(cell_count, plan.tile_size))

    def _launch_batch(self, arrays: dict[str, Any], cell_count: int, column_count: int) -> None:
        cell_arguments = arrays["values"], int32(cell_count), int32(column_count)
        sum_plan = plans.plan_label_sums()
        self._device.launch_kernel(
            self._label_plan,
            "label_cells",
            self._count_blocks(self._label_plan, cell_count),
            *self._network_arguments,
            *self._confidence_arguments,
            *cell_arguments,
            *_get_label_arguments(arrays),
        )
        self._device.launch_kernel(
            sum_plan,
            "sum_cells",
            ceil_div(cell_count, sum_plan.thread_count),
            *map(int32, (self._shape.marker_count, self._shape.head_count, self._parameters.unknown_code)),
            *cell_arguments,
            *_get_sum_arguments(arrays),
        )
