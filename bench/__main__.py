"""Run every speed benchmark with its baseline. Requires the `bench` extra and CONCLAVE_TEST_DATA."""

import subprocess
import sys

BENCHMARKS = [
    "consensus.whole_job",
    "consensus.whole_job --cells 5000 --no-baseline",
    "consensus.steps",
    "shapes",
    "algorithms.som_speed",
    "algorithms.phenograph_large",
    "io.reading",
    "annotation.pages",
    "spatial.features",
    "imaging.pixie speed",
]

if __name__ == "__main__":
    for benchmark in BENCHMARKS:
        print(f"\n$ python -m bench.{benchmark}", flush=True)
        subprocess.run([sys.executable, "-m", *f"bench.{benchmark}".split()], check=True)
