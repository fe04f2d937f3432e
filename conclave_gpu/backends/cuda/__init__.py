"""The CUDA backend: custom kernels launched through CuPy, and RAPIDS if it is installed."""
