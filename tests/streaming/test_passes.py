"""The number of passes over the input; results depend on neither that number nor the file layout."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conclave_gpu import Conclave
from conclave_gpu.backends import select_backend
from conclave_gpu.consensus import clustering, labeling
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.core.limits import MemoryLimits
from conclave_gpu.core.rng import derive_rng_key, generate_uniform
from conclave_gpu.io import array_source, file_source
from conclave_gpu.io.array_source import ArraySource
from conclave_gpu.io.file_source import FileSource, open_files
from conclave_gpu.io.readers import delimited
from conclave_gpu.io.source import Partition
from conclave_gpu.streaming import memory_budget, subsampling
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.partition_tasks import ResidentChunks
from conclave_gpu.streaming.subsampling import SubsamplePlan
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, make_cohort_table
from tests.streaming.commands import FAST_RUN_OPTIONS, assert_same_results
from tests.streaming.inputs import make_tissue_with_artifact, split_small_files, write_input

SMALL_SOM_OPTIONS = "--grid", "4x4", "--rlen", 5, "--plots", "none", "--device", "cpu"


@pytest.fixture
def decoded_row_counts(monkeypatch, reference_run):
    """The row count of every chunk that is decoded from a file."""
    row_counts, read_partition = [], FileSource.read_partition

    def read_and_count(*arguments, **options):
        for chunk in read_partition(*arguments, **options):
            row_counts.append(chunk.row_count)
            yield chunk

    monkeypatch.setattr(FileSource, "read_partition", read_and_count)
    return row_counts


def set_available_memory(monkeypatch, byte_count):
    monkeypatch.setattr(memory_budget, "get_available_memory", lambda: byte_count)


@pytest.fixture(scope="module")
def tissue_with_artifact():
    return make_tissue_with_artifact()


@pytest.mark.parametrize("layout", ["row groups", "one row group", "csv", "csv.gz", "csv files", "fcs"])
@pytest.mark.parametrize(
    "command", [("run", *FAST_RUN_OPTIONS), ("flowsom", *SMALL_SOM_OPTIONS)], ids=["run", "flowsom"]
)
def test_input_is_decoded_once_if_it_fits_and_otherwise_twice(
    conclave, tissue_with_artifact, tmp_path, monkeypatch, decoded_row_counts, command, layout
):
    split_small_files(monkeypatch, layout)
    input_directory = write_input(tissue_with_artifact, tmp_path / "input", layout)
    conclave(
        *command, input_directory, "--out", resident_run := tmp_path / "resident" / "out", "--threads", 1
    )
    assert sum(decoded_row_counts) == len(tissue_with_artifact)
    set_available_memory(monkeypatch, 1000)
    conclave(
        *command, input_directory, "--out", streamed_run := tmp_path / "streamed" / "out", "--threads", 3
    )
    assert sum(decoded_row_counts) == 3 * len(tissue_with_artifact)
    assert_same_results(streamed_run, resident_run)
    if command[0] == "run" and layout != "fcs":
        assert set(pd.read_csv(streamed_run / "qc" / "region_neighbours.csv")["sample"]) == {"b"}


def test_label_and_apply_decode_large_input_twice(
    conclave, cells_file, tmp_path, monkeypatch, decoded_row_counts
):
    conclave("run", cells_file, "--out", run := tmp_path / "run", *FAST_RUN_OPTIONS)
    table = pd.read_parquet(cells_file)
    table.assign(CD3=table["CD3"] * 1.1).to_parquet(new_file := tmp_path / "new.parquet")
    set_available_memory(monkeypatch, 1000)
    for command in ("label", run), ("apply", run, new_file, "--out", tmp_path / "applied"):
        decoded_row_counts.clear()
        conclave(*command, "--device", "cpu")
        assert sum(decoded_row_counts) == 2 * len(table)


def test_input_larger_than_its_estimate_is_still_decoded_twice(
    conclave, cells_file, reference_run, tmp_path, monkeypatch, decoded_row_counts
):
    monkeypatch.setattr(FileSource, "estimate_row_count", lambda _: 1)
    set_available_memory(monkeypatch, 200_000)
    conclave("run", cells_file, "--out", output_directory := tmp_path / "run", *FAST_RUN_OPTIONS)
    assert sum(decoded_row_counts) == 2 * 2400
    assert_same_results(output_directory, reference_run)


def test_high_memory_limit_keeps_input_resident(
    conclave, cells_file, tmp_path, monkeypatch, decoded_row_counts
):
    set_available_memory(monkeypatch, 1000)
    conclave("run", cells_file, "--out", tmp_path / "run", *FAST_RUN_OPTIONS, "--memory-limit", "8GB")
    assert sum(decoded_row_counts) == 2400


def test_resident_input_is_released_for_clustering_without_another_pass(cells_file, decoded_row_counts):
    cells = Cohort(open_files([cells_file], InputSettings()), select_backend("cpu", 1, MemoryLimits(10**9)))
    cells.register_subsamples(plan := SubsamplePlan(derive_rng_key(0), 500))
    planned_count = 0
    while cells.is_resident:
        cells.budget.plan_clustering(planned_count := planned_count + 10)
        cells.reserve_memory(500)
    assert len(cells.subsample_cells(plan).rows) == pytest.approx(500, rel=0.2)
    assert sum(decoded_row_counts) == 2400


def get_expected_quotas(sizes, plan):
    """Return the per-sample quotas of `plan` for sample `sizes`, by incrementing them one cell at a time."""
    if not plan.is_balanced:
        return sizes * min(1, plan.size / sizes.sum())
    quotas, capacity = np.zeros_like(sizes), np.minimum(sizes, plan.max_per_sample)
    by_decreasing_size = np.argsort(capacity, kind="stable")[::-1]
    while quotas.sum() < min(plan.size, capacity.sum()):
        growing = by_decreasing_size[(quotas < capacity)[by_decreasing_size]]
        quotas[growing[: plan.size - quotas.sum()]] += 1
    return np.maximum(quotas, np.minimum(sizes, plan.min_per_sample))


@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 2500),
    options=st.sampled_from([{}, {"is_balanced": False}, {"min_per_sample": 30}, {"max_per_sample": 40}]),
    is_sorted=st.booleans(),
    chunk_rows=st.integers(20, 700),
    thread_count=st.sampled_from([1, 3]),
)
def test_streamed_subsample_equals_subsample_from_final_counts(
    seed, size, options, is_sorted, chunk_rows, thread_count
):
    rng = np.random.default_rng(seed)
    samples = rng.choice(12, 2000, p=rng.dirichlet(np.full(12, 0.4)))
    samples = pd.factorize(np.sort(samples) if is_sorted else samples)[0]
    values = rng.random((len(samples), 3), np.float32)
    values[rng.random(values.shape) < 0.4] = np.nan
    is_usable = ~np.isnan(values).all(axis=1)
    plan = SubsamplePlan(derive_rng_key(seed), size, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_source, "CHUNK_ROWS", chunk_rows)
        patch.setattr(subsampling, "_MIN_ROWS_TO_PRUNE", 10)
        set_available_memory(patch, 0)
        source = ArraySource(values, ["a", "b", "c"], InputSettings(), samples)
        cells = Cohort(source, select_backend("cpu", thread_count))
        cells.register_subsamples(plan)
        cells.run_first_pass()
        patch.setattr(ArraySource, "read_partition", None)
        actual = cells.subsample_cells(plan)
    sizes = np.bincount(samples, is_usable).astype(np.int64)
    probabilities = get_expected_quotas(sizes, plan) / np.maximum(sizes, 1)
    expected_rows = np.flatnonzero(
        is_usable & (generate_uniform(plan.rng_key, len(samples)) < probabilities[samples])
    )
    np.testing.assert_array_equal(actual.rows, expected_rows)
    np.testing.assert_array_equal(actual.samples, samples[expected_rows])
    np.testing.assert_array_equal(actual.values, values[expected_rows])
    np.testing.assert_array_equal(cells.counts.usable, sizes)
    expected_missing_counts = pd.DataFrame(np.isnan(values) & is_usable[:, None]).groupby(samples).sum()
    np.testing.assert_array_equal(cells.counts.missing, expected_missing_counts)


def test_reservoir_size_is_bounded_while_streaming(monkeypatch):
    monkeypatch.setattr(array_source, "CHUNK_ROWS", 1000)
    monkeypatch.setattr(subsampling, "_MIN_ROWS_TO_PRUNE", 10)
    set_available_memory(monkeypatch, 0)
    row_counts, original_add = [], subsampling.Reservoir.add
    monkeypatch.setattr(
        subsampling.Reservoir,
        "add",
        lambda self, *arguments: original_add(self, *arguments) or row_counts.append(self.row_count),
    )
    source = ArraySource(
        np.ones((200_000, 1), np.float32), ["a"], InputSettings(), np.arange(200_000) // 50_000
    )
    cells = Cohort(source, select_backend("cpu", 1))
    cells.register_subsamples(SubsamplePlan(derive_rng_key(0), 2000))
    cells.run_first_pass()
    assert 2000 < max(row_counts) < 5000


@pytest.mark.parametrize("classifier", ["network", "neighbours"])
def test_qc_tables_match_values_computed_from_cells(conclave, cells_file, tmp_path, classifier):
    options = *FAST_RUN_OPTIONS, "--classify", classifier, "--gate", "Ki67>1"
    conclave("run", cells_file, "--out", output_directory := tmp_path / "run", *options)
    cells = pd.read_parquet(output_directory / "cells.parquet").join(
        pd.read_parquet(cells_file, columns=PANEL).astype(float)
    )
    assert {"excluded", "missing_markers"} <= set(cells["flag"])
    cells = cells[~cells["flag"].isin(["excluded", "no_values"])]

    long_form = cells.melt(["sample", "cell_type"], PANEL, "marker")
    expected = long_form.groupby(["sample", "cell_type", "marker"])["value"].agg(["count", "mean"])
    means = (
        pd.read_parquet(output_directory / "qc" / "means.parquet")
        .set_index(expected.index.names)
        .sort_index()
    )
    assert means.index.equals(expected.index)
    np.testing.assert_allclose(means, expected, atol=1e-7)  # values are summed to 30 bits

    by_tile = cells.groupby(["sample", cells["x"] // 50 * 50, cells["y"] // 50 * 50])
    by_type = cells.groupby(["sample", "cell_type"])
    tiles = pd.read_parquet(output_directory / "qc" / "tiles.parquet")
    types = (
        pd.read_csv(output_directory / "qc" / "types.csv")
        .query("n_cells > 0")
        .sort_values(["sample", "cell_type"])
    )
    for table, groups in (tiles, by_tile), (types, by_type):
        expected = groups["confidence"].agg(["size", "mean"])
        np.testing.assert_allclose(table[["n_cells", "mean_confidence"]], expected, atol=1e-6)

    named_cells, methods = cells[cells["cell_type"] != "Unknown"], ["phenograph", "kmeans", "flowsom"]
    expected = Counter(
        zip(*(named_cells[f"{method}_type"] == named_cells["cell_type"] for method in methods), strict=True)
    )
    agreement = pd.read_csv(output_directory / "qc" / "agreement.csv").set_index(
        [f"{method}_agrees" for method in methods]
    )
    assert agreement["n_cells"].to_dict() == expected


def test_marker_means_are_omitted_above_size_limit(
    conclave, cells_file, reference_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(labeling, "MAX_MARKER_SUMS", 10)
    conclave("run", cells_file, "--out", output_directory := tmp_path / "run", *FAST_RUN_OPTIONS)
    assert not (output_directory / "qc" / "means.parquet").exists()
    assert pd.read_parquet(output_directory / "cells.parquet").equals(
        pd.read_parquet(reference_run / "cells.parquet")
    )


def test_invalid_value_in_a_later_partition_is_reported_with_its_row(
    conclave, tissue_with_artifact, tmp_path, monkeypatch
):
    monkeypatch.setattr(delimited, "LINE_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(delimited.DelimitedTable, "max_unsplit_bytes", 0)
    monkeypatch.setattr(file_source, "CHUNK_ROWS", 100)
    table = tissue_with_artifact.astype({"CD8": str})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.loc[4321, "CD8"] = "high"
    table.to_csv(tmp_path / "b.csv", index=False)
    result = conclave("run", tmp_path / "a.csv", tmp_path / "b.csv", "--out", tmp_path / "run", status=2)
    assert "b.csv, column 'CD8', data row 4322: 'high'" in result.output


def test_input_replaced_before_it_is_hashed_is_rejected(conclave, cells_file, tmp_path, monkeypatch):
    (table := pd.read_parquet(cells_file)).to_parquet(path := tmp_path / "cells.parquet")
    original_function = clustering.select_subsample

    def replace_input_and_subsample(*arguments):
        table[:1500].to_parquet(path)
        return original_function(*arguments)

    monkeypatch.setattr(clustering, "select_subsample", replace_input_and_subsample)
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)  # so that no thread hashes in the background
    result = conclave("run", path, "--out", tmp_path / "run", *FAST_RUN_OPTIONS, status=2)
    assert "changed while it was being read" in result.output
    assert not (tmp_path / "run" / "run.json").exists()


def test_one_corrupt_value_does_not_affect_other_means():
    table = make_cohort_table(dict.fromkeys("ab", MIXED_TYPE_COUNTS))
    table.loc[3, "CD3"] = np.float32(1e30)
    model = Conclave(device="cpu").fit(table[PANEL], samples=table["sample"])
    means = model.qc_["means"].query("marker == 'CD3' and sample == 'b'").set_index("cell_type")["mean"]
    is_in_sample = table["sample"] == "b"
    expected = table.loc[is_in_sample, "CD3"].groupby(model.cells_["cell_type"].astype(str)).mean()
    np.testing.assert_allclose(means.sort_index(), expected, atol=1e-3)  # 30 bits below the clipped value


def test_interleaved_samples_give_one_set_of_sums_per_partition(monkeypatch):
    table = make_cohort_table(dict.fromkeys("abcdef", MIXED_TYPE_COUNTS)).sample(frac=1, random_state=0)
    expected = Conclave(device="cpu").fit(table[PANEL], samples=table["sample"]).qc_
    monkeypatch.setattr(array_source, "CHUNK_ROWS", 7)
    monkeypatch.setattr(Cohort, "_iter_resident_partitions", iter_one_partition)
    actual = Conclave(device="cpu").fit(table[PANEL], samples=table["sample"]).qc_
    for name in "means", "types", "samples":
        pd.testing.assert_frame_equal(actual[name], expected[name], check_exact=True)


def iter_one_partition(cells):
    chunks = ResidentChunks(cells._first_pass.resident_chunks)
    yield Partition(0, chunks, None), [range(chunk.start, chunk.start + chunk.row_count) for chunk in chunks]
