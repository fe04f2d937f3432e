"""Run ark-analysis 0.7.2's pixel phase at its defaults, for bench/imaging/pixie.py. Requires Python 3.10.

python ark_baseline.py DIRECTORY N_FIELDS N_CORES [cells]
"""

import json
import os
import sys
import time
from pathlib import Path

from ark.phenotyping import (
    cell_cluster_utils,
    pixel_meta_clustering,
    pixel_som_clustering,
    pixie_preprocessing,
)
from ark.segmentation import marker_quantification


def main():
    directory, n_fields, n_cores = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    image_directory, mask_directory, output_directory = (
        str(directory / name) for name in ("images", "masks", "ark")
    )
    fovs = [f"fov{index}" for index in range(n_fields)]
    channels = [path.stem for path in Path(image_directory, fovs[0]).iterdir()]
    Path(output_directory, "pixel_output_dir").mkdir(parents=True)
    parallel_options = {"multiprocess": n_cores > 1, "batch_size": n_cores}
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    pixie_preprocessing.create_pixel_matrix(
        fovs,
        channels,
        output_directory,
        image_directory,
        mask_directory,
        img_sub_folder=None,
        **parallel_options,
    )
    som = pixel_som_clustering.train_pixel_som(
        fovs, channels, output_directory, norm_vals_name="channel_norm_post_rownorm.feather"
    )
    pixel_som_clustering.cluster_pixels(fovs, output_directory, som, **parallel_options)
    pixel_som_clustering.generate_som_avg_files(
        fovs, channels, output_directory, som, "pixel_mat_data", num_fovs_subset=len(fovs)
    )
    pixel_meta_clustering.pixel_consensus_cluster(fovs, channels, output_directory, **parallel_options)
    cost = {"wall": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - cpu_start}
    Path(output_directory, "cost.json").write_text(json.dumps(cost))
    if sys.argv[4:]:
        cells = marker_quantification.generate_cell_table(
            mask_directory, image_directory, img_sub_folder=None, fovs=fovs
        )[0]
        cells.to_csv(Path(output_directory, "cells.csv"), index=False)
        paths = str(Path(output_directory, "pixel_mat_data")), str(Path(output_directory, "cells.csv"))
        cell_cluster_utils.create_c2pc_data(fovs, *paths, "pixel_som_cluster")[0].to_csv(
            Path(output_directory, "counts.csv")
        )


if __name__ == "__main__":
    main()
