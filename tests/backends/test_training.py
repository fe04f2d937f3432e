"""The trainer against AdamW in float64 NumPy, and its bits under other code generation."""

import os
import subprocess
import sys

import numpy as np
import pytest

from conclave_gpu.backends.cpu.training import BATCH_SIZE, train_weights

RNG_KEY = np.uint64(7)


def generate_problem(marker_count, head_count, output_count, step_count):
    rng = np.random.default_rng(marker_count)
    inputs = rng.integers(-200, 200, (300, marker_count)).astype("f4") / 128
    targets = rng.integers(output_count, size=(300, head_count))
    targets[:, 0] = (inputs[:, 0] > 0) * (output_count - 1)
    return inputs, targets, rng.integers(300, size=(step_count, BATCH_SIZE))


def train_in_float64(initial_weights, inputs, targets, batch_rows, *, learning_rate, weight_decay):
    parameters = [array.astype("f8") for array in initial_weights]
    first_moments, second_moments = ([np.zeros_like(array) for array in parameters] for _ in range(2))
    for step, rows in enumerate(batch_rows):
        hidden_weights, hidden_bias, output_weights, output_bias = parameters
        hidden = np.maximum(inputs[rows] @ hidden_weights + hidden_bias, 0)
        exponentials = np.exp(np.einsum("cu,hou->cho", hidden, output_weights) + output_bias)
        errors = exponentials / exponentials.sum(axis=2, keepdims=True)
        errors -= np.eye(errors.shape[2])[targets[rows]]
        hidden_errors = np.einsum("cho,hou->cu", errors, output_weights) * (hidden > 0)
        gradients = (
            inputs[rows].T @ hidden_errors,
            hidden_errors.sum(axis=0),
            np.einsum("cho,cu->hou", errors, hidden),
            errors.sum(axis=0),
        )
        rate = learning_rate * (1 - step / len(batch_rows))
        for index, gradient in enumerate(gradients):
            first_moments[index] = 0.9 * first_moments[index] + 0.1 * gradient
            second_moments[index] = 0.99 * second_moments[index] + 0.01 * gradient**2 + 1e-12
            parameters[index] *= 1 - rate * weight_decay
            parameters[index] -= rate * first_moments[index] / np.sqrt(second_moments[index])
    return parameters


@pytest.mark.parametrize(
    ("marker_count", "head_count", "output_count", "hidden_count"),
    [(1, 2, 2, 16), (5, 4, 7, 64), (6, 3, 2, 128), (39, 16, 5, 32)],
)
def test_weights_match_float64_adamw(marker_count, head_count, output_count, hidden_count):
    problem = generate_problem(marker_count, head_count, output_count, step_count=8)
    options = {
        "output_count": output_count,
        "hidden_count": hidden_count,
        "weight_decay": 0.5,
        "noise_std": 0,
    }
    initial_weights = train_weights(*problem, RNG_KEY, learning_rate=0, **options)
    actual = train_weights(*problem, RNG_KEY, learning_rate=0.01, **options)
    expected = train_in_float64(initial_weights, *problem, learning_rate=0.01, weight_decay=0.5)
    for initial_array, actual_array, expected_array in zip(initial_weights, actual, expected, strict=True):
        assert np.abs(expected_array - initial_array).max() > 0.01
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)


def compute_weight_bytes():
    options = {"output_count": 5, "hidden_count": 32, "learning_rate": 0.01, "weight_decay": 0.2}
    weights = train_weights(*generate_problem(11, 3, 5, step_count=200), RNG_KEY, noise_std=0.3, **options)
    return b"".join(array.tobytes() for array in weights)


def test_weights_are_bitwise_equal_on_a_generic_cpu(tmp_path):
    """The generic x86-64 target has neither FMA instructions nor wide vectors."""
    script = f"import sys, {__spec__.name} as module; sys.stdout.buffer.write(module.compute_weight_bytes())"
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
    assert process.stdout == compute_weight_bytes()
