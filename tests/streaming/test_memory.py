"""Memory limits change what is cached between passes, but never a result."""

import os
import re
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu.consensus.qc import tile_aggregation
from conclave_gpu.consensus.qc.tiles import TileStatistics, index_tiles
from conclave_gpu.core import memory
from conclave_gpu.core.limits import parse_size
from conclave_gpu.streaming.memory_budget import MemoryBudget
from tests.streaming.commands import FAST_RUN_OPTIONS, assert_same_results


def get_min_limit_mb(conclave, *command):
    """Return the minimum limit in MB that `command` reports; its last argument is the limit option."""
    return int(re.search(r"must be at least (\d+)MB", conclave(*command, "1MB", status=2).output)[1])


def test_minimum_memory_limit_gives_same_results(conclave, cells_file, reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(tile_aggregation, "MAX_BUFFERED_TILES", 100)
    command = (
        "run",
        cells_file,
        "--out",
        (output_directory := tmp_path / "run"),
        *FAST_RUN_OPTIONS,
        "--memory-limit",
    )
    min_limit_mb = get_min_limit_mb(conclave, *command)
    conclave(*command, f"{min_limit_mb - 1}MB", status=2)
    assert not output_directory.exists()
    conclave(*command, f"{min_limit_mb}MB")
    assert_same_results(output_directory, reference_run)


@pytest.mark.parametrize("command", ["flowsom", "tune", "cluster"])
def test_other_commands_reject_insufficient_memory_limit(conclave, cells_file, tmp_path, command):
    assert get_min_limit_mb(conclave, command, cells_file, "--out", tmp_path / "out", "--memory-limit") > 100


def test_memory_limit_bounds_thread_count_and_gives_same_results(
    conclave, cells_file, reference_run, tmp_path, monkeypatch
):
    thread_counts, get_thread_count = [], MemoryBudget.get_thread_count
    monkeypatch.setattr(
        MemoryBudget,
        "get_thread_count",
        lambda budget: thread_counts.append(get_thread_count(budget)) or thread_counts[-1],
    )
    command = (
        "run",
        cells_file,
        "--out",
        (output_directory := tmp_path / "run"),
        *FAST_RUN_OPTIONS,
        "--threads",
        8,
        "--memory-limit",
    )
    conclave(*command, f"{get_min_limit_mb(conclave, *command)}MB")
    assert thread_counts[-1] == 1
    assert_same_results(output_directory, reference_run)
    conclave(*command, "8GB")
    assert thread_counts[-1] == 8
    assert_same_results(output_directory, reference_run)


@pytest.mark.parametrize(
    ("files", "environment", "expected_mib"),
    [
        ({}, {}, 8000),
        ({"memory.max": "max", "slurm/job/memory.max": "max"}, {}, 8000),
        ({"memory.max": str(500 << 20)}, {}, 500),
        ({"slurm/memory.max": str(700 << 20), "slurm/job/memory.max": "max"}, {}, 700),
        ({"other/memory.max": str(700 << 20)}, {}, 8000),
        ({"memory/legacy/memory.limit_in_bytes": str(300 << 20)}, {}, 300),
        ({}, {"SLURM_MEM_PER_NODE": "2000"}, 2000),
        ({}, {"SLURM_MEM_PER_NODE": "0"}, 8000),
        ({}, {"SLURM_MEM_PER_CPU": "1000", "SLURM_CPUS_PER_TASK": "3"}, 3000),
    ],
)
def test_available_memory_is_minimum_of_all_limits(tmp_path, monkeypatch, files, environment, expected_mib):
    system_files = {
        "meminfo": f"MemFree: 5 kB\nMemAvailable:  {8000 << 10} kB",
        "self/cgroup": "4:memory:/legacy\n0::/slurm/job",
    }
    for name, text in (system_files | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "environ", environment)
    assert memory.get_available_memory() == expected_mib << 20


def test_size_strings_are_parsed_and_invalid_ones_rejected(conclave, cells_file, tmp_path):
    expected_bytes = {"4GB": 4e9, "1.5 gib": 3 << 29, "2G": 2 << 30, "800MB": 8e8}
    assert {text: parse_size("", text) for text in expected_bytes} == expected_bytes
    for text in "4", "-1GB", "lots":
        result = conclave("run", cells_file, "--out", tmp_path / "run", f"--memory-limit={text}", status=2)
        assert "such as 800MB" in result.output


def test_gpu_memory_limit_bounds_memory_pool(conclave, traffic, cells_file, tmp_path):
    som_options = "--grid", "4x4", "--rlen", 2, "--plots", "none"
    command = "flowsom", cells_file, *som_options, "--device", "cuda", "--out"
    conclave(*command, tmp_path / "unlimited")
    min_limit_mb = get_min_limit_mb(conclave, *command, tmp_path / "limited", "--gpu-memory-limit")
    conclave(*command, tmp_path / "limited", "--gpu-memory-limit", f"{min_limit_mb}MB")
    assert_same_results(tmp_path / "limited", tmp_path / "unlimited")
    with pytest.raises(MemoryError):
        sys.modules["cupy"].zeros(min_limit_mb * 10**6 + 1, "uint8")


@given(st.integers(0, 10**6), st.sampled_from([60, 2000, 1e14]), st.booleans(), st.sampled_from([40, 900]))
def test_tile_sums_spilled_to_disk_are_exact(seed, extent, is_interleaved, max_buffered_tiles):
    rng = np.random.default_rng(seed)
    samples = rng.integers(0, 4, 1500) if is_interleaved else np.arange(1500) // 400
    x, y = rng.uniform(-extent, extent, (2, 1500))
    x[300:500] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tile_aggregation, "MAX_BUFFERED_TILES", max_buffered_tiles)
        patch.setattr(tile_aggregation, "_BLOCKS_PER_RUN", 8)
        tile_batches = []
        sums = tile_aggregation.TileAggregator(None, tile_batches.append)
        for rows in np.split(np.arange(1500), 15):
            indices, coordinates = index_tiles(samples[rows], x[rows], y[rows])
            counts = np.bincount(indices[indices >= 0], minlength=len(coordinates))
            closed_sample_count = samples[rows[-1] + 1 :].min(initial=4)
            sums.add(
                TileStatistics.from_sums(coordinates, counts, counts), closed_sample_count=closed_sample_count
            )
        regions = sums.finish()
    for tile_size, batches in (50, tile_batches), (200, [regions]):
        cell_tiles = np.column_stack([samples, x // tile_size, y // tile_size])[~np.isnan(x)].astype(int)
        counts = sorted(Counter(map(tuple, cell_tiles.tolist())).items())
        rows = np.concatenate([np.column_stack([batch.coordinates, batch.totals[:, 0]]) for batch in batches])
        assert rows.tolist() == [[*tile, count] for tile, count in counts if tile_size == 50 or count > 4]
