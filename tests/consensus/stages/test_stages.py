from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import jensenshannon

from conclave_gpu.algorithms.stratified_sampling import LandmarkEmbedding, select_subsample_rows
from conclave_gpu.annotation.naming import name_clusters_by_markers, transfer_labels
from conclave_gpu.annotation.positivity import compute_cluster_profiles
from conclave_gpu.backends.cpu.label_sums import sum_labels
from conclave_gpu.backends.labeler import CONFIDENCE_UNITS, CellBatch, CellLabels
from conclave_gpu.consensus.calibration import fit_normalizer
from conclave_gpu.consensus.qc import tiles
from conclave_gpu.consensus.qc.scores import compute_divergence_by_type
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.normalize import NORMALIZATIONS
from conclave_gpu.consensus.stages.vote import compute_majority_labels
from conclave_gpu.core.cell_types import Vocabulary
from conclave_gpu.streaming.subsampling import Subsample
from tests.consensus.cohorts import MIXED_TYPE_COUNTS, PANEL, POSITIVE_MARKERS_BY_TYPE, make_cohort_table


@given(
    st.integers(1, 6).flatmap(lambda n: arrays("i4", (20, n), elements=st.integers(-1, 3))), st.integers(1, 3)
)
def test_majority_requires_min_votes_and_strict_plurality(method_labels, min_votes):
    for row, winner in zip(method_labels, compute_majority_labels(method_labels, min_votes), strict=True):
        (top_label, top_count), (_, second_count), *_ = [
            *Counter(row[row >= 0]).most_common(),
            (-1, 0),
            (-1, 0),
        ]
        assert winner == (top_label if top_count >= min_votes and top_count > second_count else -1)


@given(arrays("i8", (2, 5), elements=st.integers(0, 30)).filter(lambda counts: counts.sum(axis=1).all()))
def test_divergence_terms_sum_to_scipy_jensen_shannon(counts):
    p, q = counts / counts.sum(axis=1, keepdims=True)
    assert compute_divergence_by_type(p, q).sum() == pytest.approx(
        jensenshannon(p, q, base=2) ** 2, abs=1e-12
    )


def test_disagreement_requires_distinct_known_labels_from_all_methods():
    types = np.array([[0, 0, 1, 2], [0, 0, 1, 0], [0, 0, 1, 9], [1, 1, 1, 1]], np.uint8).T
    indices, zeros = np.arange(4, dtype=np.int32), np.zeros(4, np.float32)
    batch = CellBatch(zeros[:, None], indices, indices, None, 0, None)
    for head_count, expected in (4, [1, 0, 0, 0]), (2, [0, 0, 0, 0]):
        labels = CellLabels(types[:head_count], zeros, zeros, np.zeros(4, np.int8))
        assert sum_labels(batch, labels, unknown_code=9).disputed_counts.tolist() == expected


def sum_tiles(cells):
    indices, coordinates = tiles.index_tiles(*(cells[name].to_numpy() for name in ("sample", "x", "y")))
    confidence_units = np.rint(cells["confidence"] * CONFIDENCE_UNITS).astype(int)
    groups = confidence_units[indices >= 0].groupby(indices[indices >= 0])
    return tiles.TileStatistics.from_sums(coordinates, groups.size().to_numpy(), groups.sum().to_numpy())


def test_merged_tile_means_match_pandas():
    rng = np.random.default_rng(0)
    cells = pd.DataFrame(
        {"sample": rng.integers(3, size=900), "x": rng.normal(0, 90, 900), "y": rng.normal(0, 90, 900)}
    )
    cells = cells.assign(confidence=rng.random(900), x=cells["x"].mask(cells.index < 5))
    actual = tiles.merge_tiles([sum_tiles(chunk) for chunk in (cells[:200], cells[200:])])
    expected = cells.groupby(["sample", cells["x"] // 50, cells["y"] // 50])["confidence"].mean()
    assert actual.coordinates.tolist() == [list(key) for key in expected.index]
    np.testing.assert_allclose(actual.confidence, expected, atol=1e-7)


def clip_to_quantiles(values, lower, upper):
    return values.clip(values.quantile(lower), values.quantile(upper))


def clip_to_tukey_fences(values):
    q1, q3 = values.quantile([0.25, 0.75])
    return values.clip(q1 - 1.5 * (q3 - q1), q3 + 1.5 * (q3 - q1))


def scale_to_unit_range(values):
    return (values - values.min()) / (values.max() - values.min())


def compute_zscore(values):
    return (values - values.mean()) / values.std(ddof=0)


REFERENCE_NORMALIZATIONS = {
    "none": lambda values: values,
    "zscore": lambda values: clip_to_quantiles(compute_zscore(values), 0.01, 0.99),
    "minmax": lambda values: scale_to_unit_range(clip_to_quantiles(values, 0.01, 0.99)),
    "log": lambda values: np.log10(1 + 100 * values.clip(0) / values.quantile(0.99)),
    "iqr_zscore": lambda values: compute_zscore(clip_to_tukey_fences(values)),
    "iqr_minmax": lambda values: scale_to_unit_range(clip_to_tukey_fences(values)),
}


def normalize_values(backend, values, samples, **settings):
    subsample = Subsample(np.arange(len(values)), samples, backend.asarray(values, "f4"))
    normalizer = fit_normalizer(backend, subsample, samples.max() + 1, Settings.build(settings))
    return backend.to_host(normalizer.standardize(backend, subsample.values, samples))


@pytest.mark.parametrize("per_sample", [True, False])
@pytest.mark.parametrize("method", REFERENCE_NORMALIZATIONS)
def test_normalization_matches_reference(cpu, method, per_sample):
    table = make_cohort_table({0: MIXED_TYPE_COUNTS, 1: {"Tumour": 300}}, gain_sigma=0.3)
    table.loc[::17, "CD3"] = np.nan
    samples = table["sample"].to_numpy("i4")
    expected = table[PANEL].groupby(samples * per_sample).transform(REFERENCE_NORMALIZATIONS[method])
    actual = normalize_values(cpu, table[PANEL], samples, normalize=method, per_sample=per_sample)
    np.testing.assert_allclose(actual, expected, atol=2e-5)  # float32 against float64


@pytest.mark.parametrize("method", NORMALIZATIONS)
def test_constant_and_sparse_markers_stay_finite(cpu, method):
    values = np.zeros((400, 3))
    values[:, 0], values[0, 1], values[:, 2] = 7, 1e12, np.arange(400)
    assert np.isfinite(normalize_values(cpu, values, np.arange(400, dtype="i4") % 2, normalize=method)).all()


def test_normalization_is_invariant_to_marker_scale(cpu):
    table = make_cohort_table({0: MIXED_TYPE_COUNTS, 1: MIXED_TYPE_COUNTS}, gain_sigma=0.2)
    samples, scale_factors = table["sample"].to_numpy("i4"), 2.0 ** np.arange(-20, 20, 4)
    assert (
        normalize_values(cpu, table[PANEL] * scale_factors, samples)
        == normalize_values(cpu, table[PANEL], samples)
    ).all()


def test_stratified_sampling_allocates_equally_or_proportionally(cpu):
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 20_000).astype("f4")
    strata = pd.qcut(points[:, 0], 4, labels=False) * 4 + pd.qcut(points[:, 1], 4, labels=False)
    embedding = LandmarkEmbedding(np.arange(len(points)), points, points)
    equal_counts, proportional_counts = (
        np.bincount(
            strata[select_subsample_rows(cpu, points, embedding, f"stratified_{allocation}", 1600, 0)]
        )
        for allocation in ("equal", "proportional")
    )
    assert equal_counts.tolist() == [100] * 16
    assert np.abs(proportional_counts - np.bincount(strata) * 0.08).max() < 1


def test_clusters_are_named_by_their_positive_markers():
    table = make_cohort_table({"a": dict.fromkeys(POSITIVE_MARKERS_BY_TYPE, 100)})
    clusters, types = pd.factorize(table["truth"])
    names = name_clusters_by_markers(compute_cluster_profiles(table[PANEL].to_numpy(), clusters), PANEL)
    assert names == [" ".join(f"{marker}+" for marker in POSITIVE_MARKERS_BY_TYPE[name]) for name in types]


def test_clusters_with_same_top_three_markers_get_different_names():
    cluster_means = np.array([[20, 20, 20, 0], [20, 20, 20, 8], [0, 0, 0, 0]])
    clusters = np.arange(300) % 3
    names = name_clusters_by_markers(
        compute_cluster_profiles(np.random.default_rng(0).normal(cluster_means[clusters]), clusters),
        list("ABCD"),
    )
    assert names == ["A+ B+ C+", "A+ B+ C+ D+", "No high marker"]


def test_label_transfer_sums_overlaps_by_name():
    source_clusters, target_clusters = np.array([0, 0, 1, 1, 2, 2, 2, 3]), np.array([0, 0, 0, 0, 0, 0, 0, 1])
    assert transfer_labels(["T", "t", "B", ""], source_clusters, target_clusters) == ["T", ""]


@pytest.mark.parametrize(
    ("first", "second", "is_similar"),
    [
        ("B cell", "B cells", True),
        ("B cell", "B-cell", True),
        ("CD4_T", "CD4 T cell", True),
        ("Macrophage", "Macrophge", True),
        ("Tumor", "Tumour", True),
        ("B cell", "T cell", False),
        ("CD4 T", "CD8 T", False),
        ("CD4+ T", "CD4- T", False),
        ("M1 macrophage", "M2 macrophage", False),
        ("Epithelial", "Endothelial", False),
    ],
)
def test_similar_type_names_are_detected(first, second, is_similar):
    assert bool(Vocabulary.from_names([first, second]).find_similar_names()) == is_similar
