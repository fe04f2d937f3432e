"""Kernel variants and launch configurations for a problem size and a shared memory limit.

The sizes here must match the shared memory layouts of the kernels. This module does not import CuPy.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from conclave_gpu.backends.protocol import Metric
from conclave_gpu.core.arithmetic import ceil_div

WARP_SIZE = 32
GROUP_SIZE = 16
"""Codes or references per packed group."""
PASS_SIZE = 2 * GROUP_SIZE
"""References that a neighbour search scores per pass."""

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
KERNEL_DIRECTORY = (
    _PACKAGE_DIRECTORY / "kernels"
    if (_PACKAGE_DIRECTORY / "kernels").is_dir()
    else _PACKAGE_DIRECTORY.parent / "kernels"
)
"""Inside the package in an installation, next to it in a checkout."""

_MIN_WARPS = 4
"""One warp per scheduler of a multiprocessor."""
_ONLINE_BATCH_STEPS = 16
"""`BATCH_STEPS` in online.cu."""

OUTPUT_GROUP_SIZE, PROTOTYPE_GROUP_SIZE = 4, 16
_MAX_THREADS_BY_HIDDEN_COUNT = {32: 384, 64: 384, 128: 256}
"""The hidden unit counts that are compiled, and the largest block whose threads have registers for them."""


class KernelVariant(NamedTuple):
    """Source files in kernels/, and the macro definitions that they are compiled with."""

    files: tuple[str, ...]
    constants: tuple[tuple[str, int], ...] = ()

    def read_source(self) -> str:
        return "".join(
            f'#line 1 "{name}"\n{(KERNEL_DIRECTORY / name).read_text("utf-8")}'
            for name in ("common.cuh", *self.files)
        )

    def get_compile_options(self) -> tuple[str, ...]:
        return "--std=c++17", "--fmad=false", *(f"-D{name}={value}" for name, value in self.constants)


class LaunchPlan(NamedTuple):
    """A kernel variant, with the threads and shared memory of each block."""

    variant: KernelVariant
    thread_count: int
    shared_bytes: int
    tile_size: int = 1
    """Cells that a warp processes per iteration."""
    uses_global_memory: bool = False
    """Whether the sums, or the codes of an online SOM, are too large for shared memory."""


class NetworkShape(NamedTuple):
    """The dimensions of the part of a classifier that a kernel reads."""

    marker_count: int
    hidden_count: int
    head_count: int
    output_count: int
    prototype_count: int

    @property
    def padded_hidden_count(self) -> int:
        return min(count for count in _MAX_THREADS_BY_HIDDEN_COUNT if count >= self.hidden_count)

    @property
    def output_group_count(self) -> int:
        return ceil_div(self.output_count, OUTPUT_GROUP_SIZE)

    @property
    def prototype_group_count(self) -> int:
        return ceil_div(self.prototype_count, PROTOTYPE_GROUP_SIZE)


def count_codebook_floats(n_nodes: int, n_markers: int) -> int:
    """Return the number of float32 values in one map's packed codebook."""
    return ceil_div(n_nodes, GROUP_SIZE) * GROUP_SIZE * (1 + n_markers)


@cache  # called for every update of a map
def plan_code_search(
    metric: Metric, n_nodes: int, n_markers: int, has_sums: bool, max_shared_bytes: int
) -> LaunchPlan:
    """Plan codes.cu, with the codebook, the sums or both in shared memory if `_MIN_WARPS` warps still fit."""
    codebook_bytes = 4 * count_codebook_floats(n_nodes, n_markers)
    count_bytes = 4 * n_nodes * has_sums
    sum_bytes = 2 * count_bytes * n_markers
    layouts = [
        (8, codebook_bytes, sum_bytes),
        (8, 0, sum_bytes),
        (8, codebook_bytes, 0),
        (8, 0, 0),
        (2, 0, sum_bytes),
        (2, 0, 0),
    ]
    for quad_rows, shared_codebook_bytes, shared_sum_bytes in layouts:
        tile_size = 8 * quad_rows
        fixed_bytes = count_bytes + shared_codebook_bytes + shared_sum_bytes
        warp_bytes = 4 * (3 * tile_size + n_markers * (tile_size + 4))
        max_warps = 12 if shared_codebook_bytes else 8  # MAX_THREADS in codes.cu
        warp_count = min(max_warps, (max_shared_bytes - fixed_bytes) // warp_bytes)
        if warp_count >= _MIN_WARPS:
            break
    constants = (
        ("METRIC", int(metric)),
        ("QUAD_ROWS", quad_rows),
        ("SHARED_CODEBOOK", int(shared_codebook_bytes > 0)),
    )
    variant = KernelVariant(("tile.cuh", "codes.cu"), constants)
    shared_bytes = fixed_bytes + warp_count * warp_bytes
    return LaunchPlan(
        variant,
        warp_count * WARP_SIZE,
        shared_bytes,
        tile_size,
        uses_global_memory=shared_sum_bytes < sum_bytes,
    )


def plan_neighbor_search(n_markers: int, k: int, max_shared_bytes: int) -> LaunchPlan:
    """Plan the neighbour search, with large tiles if `_MIN_WARPS` one-warp blocks fit a multiprocessor."""
    for quad_rows in 8, 2:
        tile_size = 8 * quad_rows
        heap_bytes = 8 * k * tile_size
        tile_bytes = 4 * n_markers * (tile_size + 4)
        score_bytes = 4 * PASS_SIZE * (min(tile_size, WARP_SIZE) + 4)
        index_bytes = 4 * (PASS_SIZE + tile_size)
        shared_bytes = heap_bytes + tile_bytes + score_bytes + index_bytes
        if _MIN_WARPS * shared_bytes <= max_shared_bytes:
            break
    variant = KernelVariant(("tile.cuh", "neighbors.cu"), (("QUAD_ROWS", quad_rows),))
    return LaunchPlan(variant, WARP_SIZE, shared_bytes, tile_size)


def plan_batch_update(n_nodes: int, n_markers: int) -> LaunchPlan:
    """Plan batch.cu, with one thread per marker."""
    return LaunchPlan(
        KernelVariant(("batch.cu",)), ceil_div(n_markers, WARP_SIZE) * WARP_SIZE, 4 * (1 + n_nodes)
    )


def plan_online_som(metric: Metric, n_nodes: int, n_markers: int, max_shared_bytes: int) -> LaunchPlan:
    """Plan online.cu, with the codes in shared memory if they fit."""
    row_bytes = 16 * ceil_div(n_markers, 4)
    batch_bytes = 16 * WARP_SIZE + _ONLINE_BATCH_STEPS * (20 + row_bytes)  # a StepBatch and its cells
    has_shared_codes = batch_bytes + n_nodes * row_bytes <= max_shared_bytes
    variant = KernelVariant(
        ("online.cu",), (("METRIC", int(metric)), ("SHARED_CODES", int(has_shared_codes)))
    )
    shared_bytes = batch_bytes + has_shared_codes * n_nodes * row_bytes
    return LaunchPlan(
        variant,
        ceil_div(n_nodes, WARP_SIZE) * WARP_SIZE,
        shared_bytes,
        uses_global_memory=not has_shared_codes,
    )


def plan_packing(plan: LaunchPlan) -> LaunchPlan:
    """Plan the kernel that packs the input of `plan`'s kernel. Both are in the same module."""
    return LaunchPlan(plan.variant, 4 * WARP_SIZE, 0)


def plan_jaccard(k: int) -> LaunchPlan:
    """Plan jaccard.cu, with eight warps that each sort `k` neighbours."""
    return LaunchPlan(KernelVariant(("jaccard.cu",)), 8 * WARP_SIZE, 8 * 4 * k)


def plan_labeler(shape: NetworkShape, max_shared_bytes: int) -> LaunchPlan:
    """Plan the classifier, with the weights in shared memory if `_MIN_WARPS` warps still fit."""
    marker_count, hidden_count = shape.marker_count, shape.padded_hidden_count
    weight_bytes = 4 * (
        (1 + marker_count) * (hidden_count + shape.prototype_group_count * PROTOTYPE_GROUP_SIZE)
        + 2 * 4 * ceil_div(marker_count, 4)
        + shape.head_count * shape.output_group_count * OUTPUT_GROUP_SIZE * (1 + hidden_count)
    )
    warp_bytes, max_threads = 4 * WARP_SIZE * (marker_count | 1), _MAX_THREADS_BY_HIDDEN_COUNT[hidden_count]
    if weight_bytes + _MIN_WARPS * warp_bytes > max_shared_bytes:
        weight_bytes = 0
    warp_count = min(max_threads // WARP_SIZE, (max_shared_bytes - weight_bytes) // warp_bytes)
    constants = (
        ("HIDDEN_UNITS", hidden_count),
        ("MAX_THREADS", max_threads),
        ("SHARED_WEIGHTS", int(weight_bytes > 0)),
    )
    variant = KernelVariant(("labels.cuh", "elementary.cuh", "network.cuh", "labeler.cu"), constants)
    return LaunchPlan(
        variant, warp_count * WARP_SIZE, weight_bytes + warp_count * warp_bytes, tile_size=WARP_SIZE
    )


def plan_label_sums() -> LaunchPlan:
    """Plan label_sums.cu, with one thread per cell."""
    return LaunchPlan(KernelVariant(("labels.cuh", "label_sums.cu")), 4 * WARP_SIZE, 0, tile_size=WARP_SIZE)
