"""Print the table in docs/gpu.md: each kernel's resources and maximum throughput on an H100. Needs no GPU.

    python -m bench.backends.kernels

Register counts come from NVRTC's report for sm_90. The maximum throughput is the lower of two rates: that
at which the arithmetic saturates every lane, and that at which the data saturates the memory bandwidth.
"""

import re
from functools import cache
from typing import NamedTuple

from conclave_gpu.backends.cuda import plans
from conclave_gpu.backends.cuda.plans import WARP_SIZE, LaunchPlan
from conclave_gpu.backends.labeler_examples import ExampleShape
from conclave_gpu.backends.protocol import Metric
from conclave_gpu.core.arithmetic import ceil_div

N_MARKERS, N_NODES = 39, 100
CLASSIFIER_SHAPE = ExampleShape(marker_count=N_MARKERS)
N_SEARCH_MARKERS = 25
N_TEMPLATE_CELLS, N_VOTE_NEIGHBORS = 7500, 25
N_GRAPH_CELLS, N_GRAPH_NEIGHBORS = 200_000, 30
N_PROBES, LIST_SIZE = 16, 250

# NVIDIA's specification of the H100 SXM: 132 multiprocessors of 128 lanes at 1.98 GHz.
INSTRUCTIONS_PER_SECOND, BYTES_PER_SECOND = 132 * 128 * 1.98e9, 3.35e12
_MAX_SHARED_BYTES, _RESERVED_BYTES_PER_BLOCK = 227 << 10, 1 << 10
_N_SCHEDULERS, _REGISTERS_PER_SCHEDULER = 4, 1 << 14
_MAX_WARPS, _MAX_BLOCKS = 64, 32


class KernelWorkload(NamedTuple):
    """A kernel at one input shape, with the float32 instructions and bytes required per `unit`."""

    shape: str
    plan: LaunchPlan
    unit: str
    instructions: int
    n_bytes: int

    def compute_max_throughput(self, instructions_per_second, bytes_per_second):
        """Return the maximum units per second and the bottleneck, "arithmetic" or "memory"."""
        seconds, bottleneck = max(
            (self.instructions / instructions_per_second, "arithmetic"),
            (self.n_bytes / bytes_per_second, "memory"),
        )
        return 1 / seconds, bottleneck


def _generate_som_and_search_workloads():
    shape, codebook_size, row_bytes = f"{N_NODES} nodes × {N_MARKERS}", N_NODES * N_MARKERS, 4 * N_MARKERS
    for name, computes_sums, output_bytes in ("find_nearest_codes", False, 8), ("compute_code_sums", True, 0):
        plan = plans.plan_code_search(Metric.EUCLIDEAN, N_NODES, N_MARKERS, computes_sums, _MAX_SHARED_BYTES)
        yield name, KernelWorkload(shape, plan, "cells", codebook_size, row_bytes + output_bytes)
    # Both kernels access a code twice, and its int64 sums and count once.
    yield (
        "pack_codes",
        KernelWorkload(shape, plans.plan_packing(plan), "nodes", 2 * N_MARKERS, 4 * row_bytes + 8),
    )
    yield (
        "update_codes",
        KernelWorkload(
            shape, plans.plan_batch_update(N_NODES, N_MARKERS), "nodes", 0, 4 * row_bytes + 8 + 4 * N_NODES
        ),
    )
    plan = plans.plan_online_som(Metric.EUCLIDEAN, N_NODES, N_MARKERS, _MAX_SHARED_BYTES)
    yield (
        "train_online_som",
        KernelWorkload(f"{shape}, many maps", plan, "cells", 2 * codebook_size, row_bytes),
    )

    row_bytes = 4 * N_SEARCH_MARKERS
    for name, k, n_references, reference_description in (
        ("count_neighbor_votes", N_VOTE_NEIGHBORS, N_TEMPLATE_CELLS, f"{N_TEMPLATE_CELLS:,}"),
        ("find_neighbors", N_GRAPH_NEIGHBORS, N_GRAPH_CELLS, f"{N_GRAPH_CELLS:,}"),
        ("search_lists", N_GRAPH_NEIGHBORS, N_PROBES * LIST_SIZE, f"{N_PROBES} lists of {LIST_SIZE}"),
    ):
        plan = plans.plan_neighbor_search(N_SEARCH_MARKERS, k, _MAX_SHARED_BYTES)
        yield (
            name,
            KernelWorkload(
                f"{k} of {reference_description} × {N_SEARCH_MARKERS}",
                plan,
                "cells",
                2 * n_references * N_SEARCH_MARKERS,
                row_bytes,
            ),
        )
    for name in "pack_references", "pack_lists":
        yield (
            name,
            KernelWorkload(
                f"{N_SEARCH_MARKERS} markers", plans.plan_packing(plan), "cells", 0, 2 * row_bytes + 4
            ),
        )
    yield (
        "count_shared_neighbors",
        KernelWorkload(
            f"k = {N_GRAPH_NEIGHBORS}",
            plans.plan_jaccard(N_GRAPH_NEIGHBORS),
            "cells",
            0,
            4 * N_GRAPH_NEIGHBORS * (N_GRAPH_NEIGHBORS + 1) + 5 * N_GRAPH_NEIGHBORS,
        ),
    )


def _generate_labeler_workloads():
    marker_count, hidden_count, head_count, output_count, prototype_count, _ = CLASSIFIER_SHAPE
    row_bytes, label_bytes = 4 * marker_count, head_count + 7
    for name, active_head_count, other_bytes in (
        ("label_cells", head_count, 4 + label_bytes),
        ("predict_cells", 1, 4),
    ):
        shape = plans.NetworkShape(
            marker_count, hidden_count, active_head_count, output_count, prototype_count
        )
        multiply_adds = (
            marker_count * (hidden_count + prototype_count) + active_head_count * output_count * hidden_count
        )
        description = f"{active_head_count} × {output_count} outputs, {hidden_count} units × {marker_count}"
        plan = plans.plan_labeler(shape, _MAX_SHARED_BYTES)
        yield name, KernelWorkload(description, plan, "cells", multiply_adds, row_bytes + other_bytes)
    yield (
        "sum_cells",
        KernelWorkload(
            f"{marker_count} markers", plans.plan_label_sums(), "cells", 0, row_bytes + 6 + label_bytes
        ),
    )


KERNEL_WORKLOADS = dict([*_generate_labeler_workloads(), *_generate_som_and_search_workloads()])


def get_compile_arguments(variant, architecture):
    """Return the source of `variant` and its NVRTC options for `architecture`, including CuPy's."""
    extra_options = f"-arch=sm_{architecture}", "--device-as-default-execution-space", "--ptxas-options=-v"
    return variant.read_source(), (*variant.get_compile_options(), *extra_options)


@cache
def compile_with_report(source, options):
    """Compile `source` with NVRTC and return the log; raise `RuntimeError` if compilation fails."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(log.decode())
    return log.decode()


def parse_register_count(name, report):
    return int(re.search(rf"entry function '{name}'.*?Used (\d+) registers", report, re.S)[1])


def count_resident_warps(plan, registers):
    """Return the number of resident warps per multiprocessor for `plan` with `registers` per thread.

    Registers are allocated in multiples of 8 per thread, and shared memory in multiples of 128 bytes.
    """
    warps_per_block = plan.thread_count // WARP_SIZE
    max_warps_by_registers = _N_SCHEDULERS * (
        _REGISTERS_PER_SCHEDULER // (ceil_div(registers, 8) * 8 * WARP_SIZE)
    )
    block_bytes = ceil_div(plan.shared_bytes, 128) * 128 + _RESERVED_BYTES_PER_BLOCK
    max_blocks_by_shared_memory = (_MAX_SHARED_BYTES + _RESERVED_BYTES_PER_BLOCK) // block_bytes
    return warps_per_block * min(
        max_warps_by_registers // warps_per_block,
        max_blocks_by_shared_memory,
        _MAX_WARPS // warps_per_block,
        _MAX_BLOCKS,
    )


def main():
    print("| Kernel | Shape | Threads | Registers | Shared KiB | Occupancy | Ceiling, a second | Set by |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    for name, workload in KERNEL_WORKLOADS.items():
        registers = parse_register_count(
            name, compile_with_report(*get_compile_arguments(workload.plan.variant, 90))
        )
        occupancy = count_resident_warps(workload.plan, registers) / _MAX_WARPS
        max_throughput, bottleneck = workload.compute_max_throughput(
            INSTRUCTIONS_PER_SECOND, BYTES_PER_SECOND
        )
        print(
            f"| `{name}` | {workload.shape} | {workload.plan.thread_count} | {registers} "
            f"| {workload.plan.shared_bytes / 1024:.1f} | {occupancy:.0%} "
            f"| {max_throughput:.1e} {workload.unit} | {bottleneck} |"
        )


if __name__ == "__main__":
    main()
