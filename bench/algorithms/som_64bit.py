"""Train past the limits at which R's FlowSOM and pyFlowSOM fail: 2³¹ steps, and 2³¹ matrix elements.

The first check uses a small map and few markers, since only the step count matters. The second needs 9 GB.
"""

import argparse
import time

import numpy as np

from conclave_gpu import SOM
from conclave_gpu.algorithms.som.settings import ALGORITHMS


def report_check(description, has_passed):
    print(f"  {'ok' if has_passed else 'FAILED'}: {description}", flush=True)
    return has_passed


def check_many_steps(limit, algorithm, device):
    """Check that more than `limit` training steps move offset codes to the four population centres."""
    rng = np.random.default_rng(0)
    true_centers = np.array([[0, 0], [9, 0], [0, 9], [9, 9]], np.float32)
    cells = true_centers[np.arange(20_000) % 4] + rng.standard_normal((20_000, 2), np.float32)
    rlen = limit // len(cells) * 21 // 20 + 1
    som = SOM(
        (2, 2), rlen=rlen, algorithm=algorithm, codes=true_centers + 3, radius=(0, 0), device=device
    ).fit(cells)
    max_error = np.abs(som.codes_ - true_centers).max()
    return [
        report_check(f"{som.n_steps_:,} cells presented", som.n_steps_ == rlen * len(cells) > limit),
        report_check(f"codes lie within {max_error:.3f} of the true centres, from 3 away", max_error < 0.4),
    ]


def check_large_matrix(limit, algorithm, device):
    """Check that a population stored entirely past element `limit` is mapped to a separate node."""
    first_row_past_limit = limit // 39 + 1
    cells = np.empty((first_row_past_limit + first_row_past_limit // 50, 39), np.float32)
    noise = np.random.default_rng(0).standard_normal((min(first_row_past_limit, 100_003), 39), np.float32)
    for start in range(0, len(cells), len(noise)):
        cells[start : start + len(noise)] = noise[: len(cells) - start]
    cells[first_row_past_limit:] += 5
    initial_codes = np.repeat([[1], [4]], 39, axis=1)
    som = SOM((2, 1), rlen=1, algorithm=algorithm, codes=initial_codes, radius=(0, 0), device=device).fit(
        cells
    )
    max_error = np.abs(som.codes_ - [[0], [5]]).max()
    are_labels_correct = (
        not som.labels_[:first_row_past_limit].any() and som.labels_[first_row_past_limit:].all()
    )
    return [
        report_check(
            f"{cells.size:,} elements, {som.n_steps_:,} cells presented", som.n_steps_ == len(cells)
        ),
        report_check(f"codes lie within {max_error:.3f} of the true centres, from 1 away", max_error < 0.4),
        report_check("the cells beyond the limit, and only they, share the second node", are_labels_correct),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=31, help="log2 of the limit; reduce for a quick run")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    check_results = []
    for algorithm in options.algorithms:
        for title, run_checks in ("many steps", check_many_steps), ("large matrix", check_large_matrix):
            print(f"{algorithm}, {title}:", flush=True)
            start = time.perf_counter()
            check_results += run_checks(2**options.bits, algorithm, options.device)
            print(f"  {time.perf_counter() - start:.1f} s")
    raise SystemExit(not all(check_results))


if __name__ == "__main__":
    main()
