"""Compare the throughput of the batch SOM trainer (39 markers, 100 nodes) with the same work in PyTorch.

Both sample the same number of random rows per update from cells already on the device. Unlike in
bench/backends/gpu.py, conclave_gpu's time includes input validation and code initialization.
"""

import argparse
import time
from importlib.util import find_spec

from bench.algorithms.som_data import simulate_mixture
from bench.backends.gpu import train_torch_batch_som
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan, train_maps
from conclave_gpu.backends import select_backend


def measure_throughput(train, rlen):
    """Return steps per second. `train(rlen)` returns its step count after copying its codes to the host."""
    train(1)
    start = time.perf_counter()
    return train(rlen) / (time.perf_counter() - start)


def make_torch_trainer(host_cells, device):
    """Return a PyTorch trainer for `host_cells` that uses matmul, argmin and scatter in float32."""
    import torch

    cells = torch.as_tensor(host_cells, device=device)

    def train(rlen):
        train_torch_batch_som(cells, rlen * len(cells)).cpu()
        return rlen * len(cells)

    return train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=5_000_000)
    parser.add_argument("--rlen", type=int, nargs="+", default=[10, 400])
    parser.add_argument("--online-maps", type=int, default=256, help="maps trained together on 100,000 cells")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    backend, host_cells = select_backend(options.device), simulate_mixture(options.cells)
    cells = backend.asarray(host_cells)
    train_baseline = make_torch_trainer(host_cells, backend.name) if find_spec("torch") else None

    def train_batch_map(rlen):
        return train_maps(backend, cells, [MapPlan(SomSettings(rlen=rlen), 0)])[0].n_steps

    def train_online_maps(rlen):
        plans = [
            MapPlan(SomSettings(rlen=rlen, algorithm="online"), seed) for seed in range(options.online_maps)
        ]
        return sum(trained_map.n_steps for trained_map in train_maps(backend, cells[:100_000], plans))

    print(backend.description)
    for rlen in options.rlen:
        throughput = measure_throughput(train_batch_map, rlen)
        comparison = (
            f"{throughput / measure_throughput(train_baseline, rlen):.1f}× PyTorch"
            if train_baseline
            else "PyTorch is not installed"
        )
        print(
            f"batch, {options.cells:,} cells, rlen {rlen}: {throughput:.3g} cells/s; {comparison}", flush=True
        )
    print(
        f"online, {options.online_maps} maps, rlen 10: "
        f"{measure_throughput(train_online_maps, 10):.3g} cells/s"
    )


if __name__ == "__main__":
    main()
