"""Every kernel variant compiles with NVRTC, without register spills, and is within the device's limits."""

import itertools
import re
from hashlib import blake2b

import pytest

from bench.backends.kernels import (
    KERNEL_WORKLOADS,
    compile_with_report,
    count_resident_warps,
    get_compile_arguments,
)
from conclave_gpu.backends.cuda import plans
from conclave_gpu.backends.labeler import MAX_HIDDEN_UNITS
from conclave_gpu.backends.protocol import MAX_CODES, MAX_MARKERS, MAX_NEIGHBORS, Metric
from tests.backends.cuda.emulator.machine import SHARED_MEMORY_LIMITS


def generate_plans(shared_limit, metrics=tuple(Metric), marker_step=16):
    for n_markers in {*range(1, MAX_MARKERS, marker_step), MAX_MARKERS}:
        for metric, n_nodes in itertools.product(metrics, [1, *range(16, MAX_CODES + 1, 48)]):
            yield plans.plan_code_search(metric, n_nodes, n_markers, False, shared_limit)
            yield plans.plan_code_search(metric, n_nodes, n_markers, True, shared_limit)
            yield plans.plan_online_som(metric, n_nodes, n_markers, shared_limit)
        yield from (plans.plan_neighbor_search(n_markers, k, shared_limit) for k in (1, 25, MAX_NEIGHBORS))
        for hidden_count, output_count in itertools.product([1, 33, 64, MAX_HIDDEN_UNITS], [1, 20, 2000]):
            yield plans.plan_labeler(
                plans.NetworkShape(n_markers, hidden_count, 4, output_count, 64), shared_limit
            )
    yield plans.plan_label_sums()
    yield plans.plan_batch_update(MAX_CODES, MAX_MARKERS)
    yield plans.plan_jaccard(MAX_NEIGHBORS)


VARIANTS = [
    pytest.param(
        architecture,
        variant,
        id="-".join(
            [f"sm{architecture}", variant.files[-1], *(str(value) for _, value in variant.constants)]
        ),
    )
    for architecture, shared_limit in SHARED_MEMORY_LIMITS.items()
    for variant in sorted({plan.variant for plan in generate_plans(shared_limit)})
]


@pytest.mark.parametrize(("architecture", "variant"), VARIANTS)
def test_compiles_without_spills(cache, architecture, variant):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    job = get_compile_arguments(variant, architecture)
    cache_key = "nvrtc/" + blake2b(repr((job, nvrtc.nvrtcVersion())).encode(), digest_size=12).hexdigest()
    report = cache.get(cache_key, None) or compile_with_report(*job)
    cache.set(cache_key, report)
    local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert local_bytes == ["0"] * 3 * job[0].count("__global__"), report
    assert "warning" not in report, report


@pytest.mark.parametrize("shared_limit", SHARED_MEMORY_LIMITS.values())
def test_every_plan_is_within_device_limits(shared_limit):
    for plan in generate_plans(shared_limit, [Metric.EUCLIDEAN], marker_step=1):
        assert plans.WARP_SIZE <= plan.thread_count <= 1024 and plan.shared_bytes <= shared_limit, plan


def test_default_codebook_fits_in_h100_shared_memory():
    plan = plans.plan_code_search(Metric.EUCLIDEAN, 100, 39, True, SHARED_MEMORY_LIMITS[90])
    assert (plan.thread_count, plan.uses_global_memory, dict(plan.variant.constants)["SHARED_CODEBOOK"]) == (
        384,
        False,
        1,
    )


def test_typical_classifier_stays_in_shared_memory_on_every_architecture():
    for shared_limit in SHARED_MEMORY_LIMITS.values():
        plan = plans.plan_labeler(plans.NetworkShape(39, 64, 4, 20, 64), shared_limit)
        assert dict(plan.variant.constants)["SHARED_WEIGHTS"] == 1


def test_resource_table_lists_every_kernel():
    sources = "".join(path.read_text("utf-8") for path in plans.KERNEL_DIRECTORY.glob("*.cu"))
    assert set(re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\(", sources)) == set(
        KERNEL_WORKLOADS
    )


@pytest.mark.parametrize(
    ("threads", "registers", "shared_kib", "warps"),
    [(256, 32, 0, 64), (256, 33, 0, 48), (32, 16, 0, 32), (32, 32, 28, 7), (384, 168, 227, 12)],
)
def test_occupancy_is_set_by_the_limiting_resource(threads, registers, shared_kib, warps):
    assert count_resident_warps(plans.LaunchPlan(None, threads, shared_kib << 10), registers) == warps


def test_default_vote_has_two_warps_per_h100_scheduler():
    assert (
        count_resident_warps(plans.plan_neighbor_search(35, 25, SHARED_MEMORY_LIMITS[90]), registers=255) == 8
    )
