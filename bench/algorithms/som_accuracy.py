"""Compare SOM fit, stability and purity with flowsom (PyPI) on the public labelled datasets."""

import argparse
from itertools import permutations
from pathlib import Path

import numpy as np

from bench.algorithms.som_data import fit_baseline_codes, load_labeled_datasets
from conclave_gpu import SOM, stability
from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.backends import select_backend


def compute_macro_f1(nodes, types):
    """Return the macro-F1 of the labelled cells when each node predicts its most frequent type."""
    table = stability.contingency(nodes[types >= 0], np.unique(types[types >= 0], return_inverse=True)[1])
    confusion = np.eye(table.shape[1])[table.argmax(axis=1)].T @ table
    return np.mean(2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1)))


def score_codebooks(cells, types, codebooks):
    """Return the mean average distance (AD), AMJI and macro-F1 of `codebooks` on all `cells`."""
    nodes, distances = zip(
        *(find_nearest_codes(select_backend("cpu"), cells, codes) for codes in codebooks), strict=True
    )
    amji = np.mean(
        [
            stability.amji(stability.contingency(first_nodes, second_nodes, 100))
            for first_nodes, second_nodes in permutations(nodes, 2)
        ]
    )
    return (
        np.mean(distances, dtype=np.float64),
        amji,
        np.mean([compute_macro_f1(assigned_nodes, types) for assigned_nodes in nodes]),
    )


def generate_baseline_codebooks(name, subsamples, cache_directory):
    for seed, cells in enumerate(subsamples):
        path = cache_directory and cache_directory / f"{name}-{len(cells)}-{seed}.npy"
        codes = np.load(path) if path and path.exists() else fit_baseline_codes(cells, seed)
        if path:
            np.save(path, codes)
        yield codes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--cache", type=Path, help="cache directory for flowsom's codes")
    options = parser.parse_args()
    seeds, default_rows, fixed_rlen_rows = range(options.seeds), [], []
    for name, cells, types in load_labeled_datasets():
        for size in [size for size in options.sizes if size < len(cells)]:
            subsamples = [
                cells[np.sort(np.random.default_rng(seed).choice(len(cells), size, replace=False))]
                for seed in seeds
            ]
            baseline_scores = score_codebooks(
                cells, types, generate_baseline_codebooks(name, subsamples, options.cache)
            )
            conclave_scores = score_codebooks(
                cells, types, [SOM(random_state=seed).fit(subsamples[seed]).codes_ for seed in seeds]
            )
            pairs = " | ".join(
                f"{score:.3f} / {baseline_score:.3f}"
                for score, baseline_score in zip(conclave_scores, baseline_scores, strict=True)
            )
            default_rows.append(f"| {name} | {size:,} | {pairs} |")
        baseline_distance = score_codebooks(
            cells, types, generate_baseline_codebooks(name, [cells] * len(seeds), options.cache)
        )[0]
        relative_differences = [
            np.mean(
                [
                    SOM(rlen=10, algorithm=algorithm, random_state=seed).fit(cells).average_distance_
                    for seed in seeds
                ]
            )
            / baseline_distance
            - 1
            for algorithm in ("online", "batch")
        ]
        fixed_rlen_rows.append(
            f"| {name} | {len(cells):,} | {baseline_distance:.3f} "
            f"| {relative_differences[0]:+.2%} | {relative_differences[1]:+.2%} |"
        )
    print("Defaults, ours / flowsom's\n\n| Data | Cells | AD | AMJI | Macro-F1 |\n|---|---|---|---|---|")
    print(*default_rows, sep="\n")
    print("\nAD at rlen 10\n\n| Data | Cells | flowsom | Online | Batch |\n|---|---|---|---|---|")
    print(*fixed_rlen_rows, sep="\n")


if __name__ == "__main__":
    main()
