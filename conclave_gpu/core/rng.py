"""A counter-based random generator: each value depends only on a key and a 64-bit step.

It is stateless, so values are identical on every backend, at any thread count and with any chunk size.
The CPU backend compiles `generate_uniform_for_step` unchanged; the CUDA kernels reimplement it.
"""

from hashlib import blake2b
from typing import Any

import numpy as np


def derive_rng_key(seed: int, *stage: object) -> np.uint64:
    """Return the key of one random stream, such as `derive_rng_key(seed, "kmeans", restart)`."""
    name = "/".join(map(str, (int(seed), *stage)))
    return np.uint64(int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little"))


def generate_uniform_for_step(key: Any, step: Any) -> Any:
    """Return SplitMix64's output number `step` (uint64 scalar or array) for `key`, as float64 in [0, 1)."""
    bits = key + (step + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (bits >> np.uint64(11)) * 2.0**-53


def generate_uniform(key: np.uint64, count: int, start: int = 0) -> np.ndarray:
    """Return the random values of the `count` steps from `start`."""
    return generate_uniform_for_step(key, np.arange(start, start + count, dtype=np.uint64))


def generate_permutation(key: np.uint64, count: int) -> np.ndarray:
    """Return a random permutation of `range(count)`."""
    return np.argsort(generate_uniform(key, count))


def choose_random_indices(key: np.uint64, population_size: int, count: int) -> np.ndarray:
    """Return up to `count` distinct random indices below `population_size`, in ascending order."""
    if count >= population_size:
        return np.arange(population_size)
    return np.sort(np.argpartition(generate_uniform(key, population_size), count)[:count])


def derive_library_seed(key: np.uint64) -> int:
    """Return a seed, derived from `key`, in the range that scikit-learn and RAPIDS accept."""
    return int(key) % 2**31
