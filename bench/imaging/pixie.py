"""Compare Pixie's output and pixel-phase speed with ark-analysis 0.7.2, or measure memory on a whole slide.

    python -m bench.imaging.pixie agree --ark PYTHON    PYTHON is Python 3.10 with ark-analysis
    python -m bench.imaging.pixie speed --ark PYTHON [--ark-fields 6]
    python -m bench.imaging.pixie slide --side 20000

Images are rotated, mirrored and shifted copies of the public MIBI field in CONCLAVE_TEST_DATA.
"""

import argparse
import json
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import tifffile

from bench.timing import measure_command
from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.backends import select_backend
from conclave_gpu.imaging.discovery import find_fields
from conclave_gpu.imaging.pixie.cells import count_pixels
from conclave_gpu.imaging.pixie.clusters import group_nodes
from conclave_gpu.imaging.pixie.pixels import (
    assign_pixels,
    cluster_pixels,
    fit_pixel_model,
    get_node_image_path,
)
from conclave_gpu.imaging.quantify import measure_cells
from conclave_gpu.imaging.settings import ChannelRoles, PixelSettings
from conclave_gpu.imaging.tiff import open_planes
from conclave_gpu.imaging.tiles import make_tile_grid

ARK_SETTINGS = PixelSettings(
    grid=(10, 10),
    metaclusters=20,
    channel_percentile=99,
    dim_measured="unblurred",
    dim_scope="cohort",
    passes=1,
)
ZLIB_OPTIONS = {"compression": "zlib", "compressionargs": {"level": 1}}


def load_public_field():
    directory = Path(os.environ["CONCLAVE_TEST_DATA"], "images", "mibi_fov8")
    channels = {path.stem: tifffile.imread(path) for path in sorted((directory / "channels").iterdir())}
    return channels, tifffile.imread(directory / "mask.tif")


def write_cohort(directory, n_fields, side_length, dtype):
    channels, mask = load_public_field()
    (directory / "masks").mkdir()
    for index in range(n_fields):

        def transform_image(image, index=index):
            return np.roll(np.rot90(image.T if index // 4 % 2 else image, index), 97 * (index // 8), 0)[
                :side_length, :side_length
            ]

        field_directory = directory / "images" / f"fov{index}"
        field_directory.mkdir(parents=True)
        for name, image in channels.items():
            tifffile.imwrite(
                field_directory / f"{name}.tiff", transform_image(image).astype(dtype), **ZLIB_OPTIONS
            )
        # Labels must be consecutive; otherwise ark-analysis assigns counts to the wrong cells.
        labels = np.unique(transform_image(mask), return_inverse=True)[1].reshape(side_length, side_length)
        tifffile.imwrite(
            directory / "masks" / f"fov{index}_whole_cell.tiff", labels.astype(np.int32), **ZLIB_OPTIONS
        )


def run_ark(python, directory, n_fields, n_cores, *extra_arguments):
    command = [
        python,
        Path(__file__).with_name("ark_baseline.py"),
        directory,
        str(n_fields),
        str(n_cores),
        *extra_arguments,
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(process.stderr[-3000:])
    return json.loads((directory / "ark" / "cost.json").read_text())


def read_ark_table(directory, name):
    return pd.read_feather(directory / "ark" / f"{name}.feather")


def compare_outputs(options, directory):
    n_fields = options.fields or 2
    write_cohort(directory, n_fields, options.side or 512, options.dtype)
    run_ark(options.ark, directory, n_fields, 1, "cells")
    backend, fields = select_backend("cpu"), find_fields(directory / "images", directory / "masks")
    pixel_map = fit_pixel_model(backend, fields, ChannelRoles(), ARK_SETTINGS)[0]
    pixel_map = replace(
        pixel_map,
        codes=read_ark_table(directory, "pixel_som_weights")[pixel_map.channels].to_numpy(np.float32).copy(),
    )
    counts, sums, _ = assign_pixels(backend, fields, directory / "nodes", pixel_map)
    baseline_cells, baseline_counts = (
        pd.read_csv(directory / "ark" / f"{name}.csv") for name in ("cells", "counts")
    )
    threshold = read_ark_table(directory, "pixel_output_dir/pixel_thresh").iloc[0, 0]
    print(f"threshold: {pixel_map.preprocessor.thresholds['fov0']:.7g}, ark {threshold:.7g}")
    for field in fields:
        baseline_pixels = read_ark_table(directory, f"pixel_mat_data/{field.name}")
        pixel_indices, rows = map(
            np.concatenate,
            zip(*pixel_map.iter_row_batches(backend, field, field.get_tiles()[0]), strict=True),
        )
        has_same_pixels = np.array_equal(
            pixel_indices, baseline_pixels.row_index * field.shape[1] + baseline_pixels.column_index
        )
        nodes = open_planes(get_node_image_path(directory / "nodes", field.name))[0][0]
        measurements = measure_cells(backend.threads, field, field.channels, include_nuclei=False)
        columns = [f"pixel_som_cluster_{node}" for node in range(1, 101)]
        expected = (
            baseline_counts[baseline_counts.fov == field.name]
            .set_index("label")
            .reindex(measurements["label"], columns=columns)
            .fillna(0)
        )
        actual = count_pixels(field, measurements["label"], nodes, np.arange(101))[:, 1:]
        baseline_table = baseline_cells[baseline_cells.fov == field.name]
        mismatch_counts = {
            name: int((~np.isclose(measurements[name], baseline_table[name], 1e-5, 1e-6, True)).sum())
            for name in measurements
        }
        max_difference = np.abs(rows - baseline_pixels[pixel_map.channels].to_numpy()).max()
        n_node_mismatches = (nodes.read().ravel()[pixel_indices] != baseline_pixels.pixel_som_cluster).sum()
        print(
            f"{field.name}: same {len(pixel_indices):,} pixels kept: {has_same_pixels}; "
            f"largest gap in values {max_difference:.1e}; "
            f"other node for {n_node_mismatches} pixels; "
            f"other counts in {(actual != expected.to_numpy()).any(axis=1).sum()} of {len(actual)} cells; "
            f"{sum(mismatch_counts.values())} other values in the cell table's {len(mismatch_counts)} columns"
        )
    metaclusters = group_nodes(
        pixel_map.channels, pixel_map.codes, counts.sum(axis=0), sums, ARK_SETTINGS
    ).metaclusters
    pairs = set(
        zip(
            metaclusters[baseline_pixels.pixel_som_cluster.astype(int) - 1],
            baseline_pixels.pixel_meta_cluster,
            strict=True,
        )
    )
    print(f"same metaclusters: {len(pairs) == ARK_SETTINGS.metaclusters}")


def compare_speed(options, directory):
    """Print both times, excluding imports, and both maps' average distance (AD) on the same pixels."""
    write_cohort(directory, options.fields or 20, options.side or 1024, options.dtype)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
    backend = select_backend("cpu", options.cores)
    cluster_pixels(backend, find_fields(directory / "images")[:1], directory / "nodes", settings=ARK_SETTINGS)
    start, cpu_start = time.perf_counter(), time.process_time()
    fields = find_fields(directory / "images")
    result = cluster_pixels(backend, fields, directory / "nodes", settings=ARK_SETTINGS)
    cost = {"wall": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    print(f"conclave: {cost['wall']:.1f} s, {cost['cpu']:.1f} CPU s", flush=True)
    if not options.ark:
        return
    n_timed = min(options.ark_fields or len(fields), len(fields))
    baseline_cost = run_ark(options.ark, directory, n_timed, options.cores)
    baseline_cost = {clock: seconds * len(fields) / n_timed for clock, seconds in baseline_cost.items()}
    print(
        f"ark-analysis: {baseline_cost['wall']:.1f} s, {baseline_cost['cpu']:.1f} CPU s, "
        f"scaled from {n_timed} fields"
    )
    print("ratio:", ", ".join(f"{baseline_cost[clock] / cost[clock]:.1f} by {clock} time" for clock in cost))
    tile_blocks = (
        result.model.iter_row_batches(backend, field, tile) for field in fields for tile in field.get_tiles()
    )
    sampled_pixels = np.concatenate([rows[::19].copy() for blocks in tile_blocks for _, rows in blocks])
    baseline_codes = (
        read_ark_table(directory, "pixel_som_weights")[result.model.channels].to_numpy(np.float32).copy()
    )
    distances = [
        find_nearest_codes(backend, sampled_pixels, codes)[1].mean(dtype=np.float64)
        for codes in (result.model.codes, baseline_codes)
    ]
    print("AD: conclave {:.4f}, ark-analysis {:.4f}".format(*distances))


def measure_slide(options, directory):
    """Print the cost of `conclave pixie` with default settings on a tiled OME-TIFF."""
    channels, mask = load_public_field()
    side_length, tile_shape = options.side or 20_000, (1024, 1024)
    names, tiles = list(channels)[: options.channels], make_tile_grid((side_length, side_length), tile_shape)
    tiff_options = {"tile": tile_shape, "bigtiff": True, **ZLIB_OPTIONS}
    tifffile.imwrite(
        directory / "slide.ome.tiff",
        (channels[name] for name in names for _ in tiles),
        shape=(len(names), side_length, side_length),
        dtype=np.uint8,
        photometric="minisblack",
        metadata={"axes": "CYX", "Channel": {"Name": names}},
        **tiff_options,
    )
    labels = (np.where(mask > 0, mask + np.int32(index * int(mask.max())), 0) for index in range(len(tiles)))
    tifffile.imwrite(
        directory / "slide_mask.tiff",
        labels,
        shape=(side_length, side_length),
        dtype=np.int32,
        **tiff_options,
    )
    cost = measure_command(
        "-m", "conclave_gpu", "pixie", directory, "--masks", directory, "--out", directory / "run"
    )
    manifest = json.loads((directory / "run" / "run.json").read_text())
    print(f"{side_length:,}×{side_length:,}×{len(names)}: {cost.seconds:.0f} s, {cost.megabytes:.0f} MB")
    print(
        manifest["n_cells"], "cells;", {name: stage["seconds"] for name, stage in manifest["stages"].items()}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["agree", "speed", "slide"])
    parser.add_argument("--ark", help="path of a Python with ark-analysis 0.7.2")
    parser.add_argument("--fields", type=int)
    parser.add_argument(
        "--ark-fields", type=int, help="time ark-analysis on this many fields and extrapolate"
    )
    parser.add_argument("--side", type=int)
    parser.add_argument("--channels", type=int, default=20, help="channel count of the slide")
    parser.add_argument("--dtype", default="float32", help="dtype of the fields; toffy writes float32")
    parser.add_argument("--cores", type=int, default=1)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        {"agree": compare_outputs, "speed": compare_speed, "slide": measure_slide}[options.job](
            options, Path(directory)
        )


if __name__ == "__main__":
    main()
