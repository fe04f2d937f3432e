"""Time training a 10×10 map and mapping its cells, against flowsom (PyPI) on the same cores.

Compilation is excluded for both. flowsom takes minutes and runs once; conclave_gpu reports the median of 3.
"""

import argparse
import os
import time
from functools import partial

import numpy as np

from bench.algorithms.som_data import fit_baseline_codes, simulate_mixture
from conclave_gpu import SOM
from conclave_gpu.stability import average_distance


def fit_conclave_codes(cells, seed, **options):
    return SOM(random_state=seed, device="cpu", **options).fit(cells).codes_


def measure_trainer(fit, cells, n_runs):
    """Return the median seconds and the mean average distance (AD) of `n_runs` calls of `fit`."""
    fit(cells[:2000], 0)
    seconds, distances = [], []
    for seed in range(n_runs):
        start = time.perf_counter()
        codes = fit(cells, seed)
        seconds.append(time.perf_counter() - start)
        distances.append(average_distance(cells, codes, "cpu"))
    return np.median(seconds), np.mean(distances)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--rlen", type=int, default=10)
    parser.add_argument("--baseline-batch", action="store_true", help="also time flowsom's sharded trainer")
    options = parser.parse_args()
    trainers = {"flowsom": (fit_baseline_codes, 1)}
    if options.baseline_batch:
        trainers["flowsom, sharded"] = partial(fit_baseline_codes, use_batch=True), 1
    trainers |= {
        algorithm: (partial(fit_conclave_codes, algorithm=algorithm), 3) for algorithm in ("batch", "online")
    }
    print(
        f"{os.cpu_count()} cores\n\n| Cells × 39 | Trainer | Seconds | Speed-up | AD |\n|---|---|---|---|---|"
    )
    for n_cells in options.cells:
        cells, baseline_seconds = simulate_mixture(n_cells), None
        for name, (fit, n_runs) in trainers.items():
            seconds, mean_distance = measure_trainer(partial(fit, rlen=options.rlen), cells, n_runs)
            baseline_seconds = baseline_seconds or seconds
            print(
                f"| {n_cells:,} | {name} | {seconds:.2f} "
                f"| {baseline_seconds / seconds:.1f}× | {mean_distance:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
