"""Run small jobs to fill the package's compilation cache. Exit with an error if any job fails its checks."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tifffile import imwrite

COMMANDS = (
    "doctor --device cpu",
    "demo --out demo --device cpu",
    "run demo/simulated_cohort.parquet --out large --set phenograph.search=approximate --device cpu",
    "flowsom demo/simulated_cohort.parquet --out flowsom --device cpu",
    "features demo/run --out features",
    "quantify images --masks masks --out cells.parquet",
    "pixie images --masks masks --out pixie --device cpu",
)


def write_field(directory: Path) -> None:
    """Write four channels of noise and a mask of square cells to `directory`."""
    for name in "images/field", "masks":
        (directory / name).mkdir(parents=True)
    images = np.random.default_rng(0).random((4, 160, 160), np.float32)
    for channel, image in zip("ABCD", images, strict=True):
        imwrite(directory / f"images/field/{channel}.tiff", image)
    cell_labels = np.arange(1, 401, dtype=np.int32).reshape(20, 20)
    imwrite(directory / "masks/field_whole_cell.tiff", cell_labels.repeat(8, axis=0).repeat(8, axis=1))


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        write_field(Path(directory))
        for command in COMMANDS:
            subprocess.run(
                [sys.executable, "-Im", "conclave_gpu", *command.split()], cwd=directory, check=True
            )
