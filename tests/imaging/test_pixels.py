import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import cdist

from conclave_gpu.backends import select_backend
from conclave_gpu.backends.cpu.pixels import blur_image, get_blur_radius
from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.discovery import find_fields
from conclave_gpu.imaging.percentiles import StreamingPercentile
from conclave_gpu.imaging.pixie.cells import count_pixels
from conclave_gpu.imaging.pixie.pixels import cluster_pixels
from conclave_gpu.imaging.settings import ChannelRoles, PixelSettings
from tests.imaging.tissue import (
    CHANNELS,
    SMALL_SOM_SETTINGS,
    make_synthetic_field,
    preprocess_reference,
    write_cohort,
    write_field,
    write_mask,
)

SETTINGS = PixelSettings(**SMALL_SOM_SETTINGS)


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from([0, 0.3, 1, 2, 6]))
def test_blur_equals_scipy_gaussian_filter(height, width, sigma):
    image = np.random.default_rng(height).random((height, width), np.float32)
    actual = blur_image(np.pad(image, get_blur_radius(sigma), "symmetric"), sigma)
    np.testing.assert_allclose(actual, ndimage.gaussian_filter(image, sigma), atol=1e-6)


@given(st.integers(0, 99), st.sampled_from([50, 95, 99, 99.9, 100]), st.integers(1, 9), st.booleans())
def test_streaming_percentile_equals_numpy(seed, percentile, n_chunks, has_ties):
    rng = np.random.default_rng(seed)
    values = rng.normal(rng.uniform(-3, 2), 1, rng.integers(5_000, 50_000)).astype(np.float32)
    values = values.round() if has_ties else values
    positive_estimator, overall_estimator = (
        StreamingPercentile(percentile, len(values), exclusive_minimum=0),
        StreamingPercentile(percentile, len(values)),
    )
    for chunk in np.array_split(values, n_chunks):
        positive_estimator.add_values(chunk)
        overall_estimator.add_values(chunk)
    values = values.astype(np.float64)
    assert positive_estimator.get_percentile() == pytest.approx(np.percentile(values[values > 0], percentile))
    assert overall_estimator.get_percentile() == pytest.approx(np.percentile(values, percentile))


def assert_matches_reference(result, backend, fields, expected):
    for field, is_retained, values in zip(fields, *expected, strict=True):
        ((pixel_indices, rows),) = result.model.iter_row_batches(backend, field, field.get_tiles()[0])
        np.testing.assert_array_equal(pixel_indices, np.flatnonzero(is_retained))
        np.testing.assert_allclose(rows, values, rtol=1e-5)
        nodes, distances = result.open_node_plane(field).read(), cdist(values, result.model.codes)
        np.testing.assert_array_equal(nodes > 0, is_retained)
        assigned_distances = distances[np.arange(len(values)), nodes[is_retained] - 1]
        # float32 rounding may select either of two nearly equidistant nodes.
        np.testing.assert_allclose(assigned_distances, distances.min(axis=1), atol=1e-4)


@pytest.mark.parametrize(("percentile", "like_ark"), [(99.9, False), (99, True)])
def test_pixels_nodes_and_metaclusters_match_reference(tmp_path, cpu, percentile, like_ark):
    stacks = [stack for stack, _, _ in write_cohort(tmp_path).values()]
    fields = find_fields(tmp_path / "images")
    settings = PixelSettings(
        **SMALL_SOM_SETTINGS,
        channel_percentile=percentile,
        **{"dim_measured": "unblurred", "dim_scope": "cohort"} if like_ark else {},
    )
    result = cluster_pixels(cpu, fields, tmp_path / "out", settings=settings)
    retained_masks, field_values = preprocess_reference(stacks, percentile, like_ark)
    assert_matches_reference(result, cpu, fields, (retained_masks, field_values))
    nodes = np.concatenate(
        [image[image > 0] for image in (result.open_node_plane(field).read() for field in fields)]
    )
    values, occupied_nodes = np.concatenate(field_values), np.unique(nodes)
    means = np.array([values[nodes == node].mean(axis=0) for node in occupied_nodes])
    np.testing.assert_allclose(result.clusters.means[occupied_nodes - 1], means, atol=1e-5)
    expected_metaclusters = fcluster(
        ward(np.clip((means - means.mean(axis=0)) / means.std(axis=0), -3, 3)), 5, "maxclust"
    )
    assert len(set(zip(expected_metaclusters, result.clusters.lookup[occupied_nodes], strict=True))) == 5
    distances = np.linalg.norm(values - result.model.codes[nodes - 1], axis=1)
    assert result.mean_distance == pytest.approx(distances.mean(), rel=1e-4)


def test_dim_pixel_threshold_drops_five_percent_of_each_field(tmp_path, cpu):
    for name, gain in ("bright", 1), ("dim", 0.1):
        write_field(tmp_path, name, gain * make_synthetic_field(0).stack)
    result = cluster_pixels(cpu, find_fields(tmp_path / "images"), tmp_path / "out", settings=SETTINGS)
    assert list(result.field_counts.sum(axis=1)) == [0.95 * 70 * 90] * 2


def test_only_lineage_channels_are_clustered(tmp_path, cpu):
    synthetic_fields = write_cohort(tmp_path).values()
    fields = find_fields(tmp_path / "images", tmp_path / "masks")
    roles = ChannelRoles(lineage=("keratin", "CD3", "CD68"))
    result = cluster_pixels(cpu, fields, tmp_path / "out", roles, SETTINGS)
    stacks = [stack[[0, 2, 3]] for stack, _, _ in synthetic_fields]
    assert_matches_reference(result, cpu, fields, preprocess_reference(stacks, 99.9))


def write_field_with_channel_roles(root):
    stack, mask, _ = make_synthetic_field(0)
    write_field(root, "fov1", stack, mask)
    nuclei = ndimage.grey_erosion(mask, 5)
    write_mask(root, "fov1_nuclear", nuclei)
    derived_stack = stack.copy()
    derived_stack[0] = ndimage.gaussian_filter(stack[0], 6)
    derived_stack[1], derived_stack[2] = stack[1] * (nuclei > 0), stack[2] * (nuclei == 0)
    return ChannelRoles(
        smoothed=("CD3",), nuclear_include=("CD20",), nuclear_exclude=("CD68",)
    ), derived_stack


def test_smoothed_and_nuclear_channels_match_reference(tmp_path, cpu):
    roles, derived_stack = write_field_with_channel_roles(tmp_path)
    fields = find_fields(tmp_path / "images", tmp_path / "masks")
    result = cluster_pixels(cpu, fields, tmp_path / "out", roles, SETTINGS)
    assert result.model.channels == ["CD3_smoothed", "CD20_nuc_include", "CD68_nuc_exclude", "Keratin"]
    assert_matches_reference(result, cpu, fields, preprocess_reference([derived_stack], 99.9))


def compute_clustering_arrays(root, backend, roles, tile_side=None):
    fields = find_fields(root / "images", root / "masks", tile_side=tile_side)
    result = cluster_pixels(backend, fields, root / "out", roles, SETTINGS)
    return [
        result.open_node_plane(fields[0]).read(),
        result.model.codes,
        result.clusters.means,
        *result.examples,
    ]


@pytest.mark.parametrize(("tile_side", "n_threads"), [(13, 1), (41, 3)])
def test_result_is_independent_of_tile_size_and_thread_count(tmp_path, tile_side, n_threads):
    roles, _ = write_field_with_channel_roles(tmp_path)
    expected = compute_clustering_arrays(tmp_path, select_backend("cpu", 1), roles)
    np.testing.assert_equal(
        compute_clustering_arrays(tmp_path, select_backend("cpu", n_threads), roles, tile_side), expected
    )


def test_cuda_result_is_bit_identical_to_cpu(tmp_path, cpu, cuda):
    roles, _ = write_field_with_channel_roles(tmp_path)
    np.testing.assert_equal(
        compute_clustering_arrays(tmp_path, cuda, roles, tile_side=50),
        compute_clustering_arrays(tmp_path, cpu, roles),
    )
    assert (cuda.implementations["blur"], cuda.implementations["nearest_code"]) == ("cupy", "cuda kernel")


def test_empty_channels_empty_fields_and_negative_pixels_are_ignored(tmp_path, cpu, caplog):
    stack = make_synthetic_field(0).stack
    write_field(tmp_path / "a", "fov1", stack)
    write_field(
        tmp_path / "b", "fov1", [*np.where(stack, stack, -1), 0 * stack[0]], channels=[*CHANNELS, "Off"]
    )
    write_field(tmp_path / "b", "fov2", np.zeros((5, 8, 8)), channels=[*CHANNELS, "Off"])
    settings = PixelSettings(**SMALL_SOM_SETTINGS)
    expected, actual = (
        cluster_pixels(cpu, find_fields(root / "images"), root / "out", settings=settings)
        for root in (tmp_path / "a", tmp_path / "b")
    )
    assert actual.model.preprocessor.empty_channels == ["Off"] and "empty in every field: Off" in caplog.text
    np.testing.assert_array_equal(actual.clusters.means, expected.clusters.means)
    assert actual.field_counts[1].sum() == 0


def test_images_without_signal_raise_input_error(tmp_path, cpu):
    write_field(tmp_path, "fov1", np.zeros((4, 20, 20)))
    with pytest.raises(InputError, match="two channels with signal"):
        cluster_pixels(cpu, find_fields(tmp_path / "images"), tmp_path / "out")


def test_pixel_counts_support_unordered_non_consecutive_labels(tmp_path, cpu):
    stack, mask, _ = make_synthetic_field(0)
    mask = mask.astype(np.int64) * 1_000_003
    write_field(tmp_path, "fov1", stack, mask)
    (field,) = find_fields(tmp_path / "images", tmp_path / "masks", tile_side=25)
    result = cluster_pixels(cpu, [field], tmp_path / "out", settings=SETTINGS)
    cell_ids, metacluster_image = (
        np.unique(mask)[1:],
        result.clusters.lookup[result.open_node_plane(field).read()],
    )
    expected = [np.bincount(metacluster_image[mask == label], minlength=6) for label in cell_ids]
    np.testing.assert_array_equal(
        count_pixels(field, cell_ids, result.open_node_plane(field), result.clusters.lookup), expected
    )
