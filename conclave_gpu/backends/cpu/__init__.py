"""The CPU backend: Numba functions that release the GIL, run on a thread pool."""
