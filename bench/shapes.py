"""Time every command and Python call for tables, on input shapes that no code was tuned for.

Each job runs in a new process. Command times cover the entire process. Python call times exclude imports
and loading, but their peak memory includes the table.
"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench.timing import measure_command


class InputShape(NamedTuple):
    n_cells: int
    n_markers: int
    n_samples: int
    duplicate_fraction: float


WARMUP_SHAPE = InputShape(500, 7, 1, 0)
SHAPES = [
    InputShape(5_000, 7, 1, 0),
    InputShape(5_000, 120, 1, 0),
    InputShape(200_000, 120, 20, 0),
    InputShape(500_000, 33, 2_000, 0),
    InputShape(500_000, 33, 20, 0.95),
    InputShape(10_000_000, 7, 1, 0),
]
MAX_GRAPH_CELLS = 500_000
COMMANDS = {
    "inspect": "{cells}",
    "run": "{cells} --out {directory}/run --device cpu",
    "label": "{directory}/run --device cpu",
    "apply": "{directory}/run {cells} --out {directory}/applied --device cpu",
    "export": "{directory}/run --out {directory}/labels.csv",
    "features": "{directory}/run --out {directory}/features",
    "flowsom": "{cells} --out {directory}/map --metaclusters 20 --transform none --device cpu",
    "tune": "{cells} --out {directory}/tuned --transform none --device cpu",
}
API_CALLS = "Conclave", "tl.conclave", "FlowSOM", "tl.flowsom", "PhenoGraph", "tl.phenograph"


def write_simulated_cells(path, n_cells, n_markers, n_samples, duplicate_fraction):
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(n_markers)
    n_unique_cells = round(n_cells * (1 - duplicate_fraction))
    types = rng.choice(20, n_unique_cells, p=rng.dirichlet(np.ones(20)))
    is_positive = rng.random((20, n_markers)) < 0.25
    values = rng.lognormal(2 * is_positive[types], 0.5).astype("f4")[np.arange(n_cells) % n_unique_cells]
    x, y = rng.random((2, n_cells)) * 20 * (n_cells / n_samples) ** 0.5
    samples = np.arange(n_cells) * n_samples // n_cells
    pd.DataFrame(values).add_prefix("CD").assign(sample=samples, x=x, y=y).to_parquet(path)


def time_api_call(name, path):
    """Time the API call `name` on the table at `path`; write the result to the sibling file `seconds`."""
    import anndata
    import pandas as pd

    import conclave_gpu
    from conclave_gpu import tl

    logging.disable(logging.WARNING)
    table, options = pd.read_parquet(path), {"device": "cpu"}
    cells, samples = table.filter(like="CD"), table["sample"].to_numpy()
    options |= {"n_clusters": 20} if "flowsom" in name.lower() else {}
    if name.startswith("tl."):
        adata = anndata.AnnData(cells.to_numpy(), {"sample": samples})
        options |= {"sample_key": "sample"} if name == "tl.conclave" else {}
        function, arguments = getattr(tl, name[3:]), {"adata": adata, **options}
    else:
        function = getattr(conclave_gpu, name)(**options).fit
        arguments = {"X": cells} | ({"samples": samples} if name == "Conclave" else {})
    start = time.perf_counter()
    function(**arguments)
    Path(path).with_name("seconds").write_text(str(time.perf_counter() - start))


def measure_in_subprocess(function, *arguments):
    """Return the cost of `function(*arguments)` in a subprocess.

    A child inherits its parent's peak memory, so the parent process must not allocate arrays.
    """
    return measure_command("-c", f"from bench.shapes import *; {function.__name__}(*{arguments!r})")


def measure_jobs(shape, jobs, directory):
    """Yield the `CommandCost` of each of `jobs` on input of `shape`, or None if the job is skipped."""
    cells_path = str(directory / "cells.parquet")
    measure_in_subprocess(write_simulated_cells, cells_path, *shape)
    for job in jobs:
        if job in COMMANDS:
            arguments = (
                template.format(cells=cells_path, directory=directory) for template in COMMANDS[job].split()
            )
            yield measure_command("-m", "conclave_gpu", job, *arguments)
        elif "phenograph" in job.lower() and shape.n_cells > MAX_GRAPH_CELLS:
            yield None
        else:
            yield measure_in_subprocess(time_api_call, job, cells_path)._replace(
                seconds=float((directory / "seconds").read_text())
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[*COMMANDS, *API_CALLS], choices=[*COMMANDS, *API_CALLS])
    parser.add_argument(
        "--shapes", nargs="+", type=int, default=range(len(SHAPES)), help="indices into SHAPES"
    )
    options, columns = parser.parse_args(), {}
    for shape in [WARMUP_SHAPE, *(SHAPES[index] for index in options.shapes)]:
        title = f"{shape.n_cells:,} × {shape.n_markers}"
        title += f", {shape.n_samples:,} samples" * (shape.n_samples > 1)
        title += f", {shape.duplicate_fraction:.0%} copies" * bool(shape.duplicate_fraction)
        with tempfile.TemporaryDirectory() as directory:
            columns[title] = [
                f"{cost.seconds:.1f} ({cost.megabytes:,.0f})" if cost else ""
                for cost in measure_jobs(shape, options.jobs, Path(directory))
            ]
        print(title, *columns[title], file=sys.stderr, flush=True)
    del columns["500 × 7"]  # WARMUP_SHAPE only triggers compilation
    print("| Seconds (peak MB)", *columns, sep=" | ", end=" |\n" + "|---" * (1 + len(columns)) + "|\n")
    for job, *row in zip(options.jobs, *columns.values(), strict=True):
        print(f"| `{'conclave ' * (job in COMMANDS)}{job}`", *row, sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
