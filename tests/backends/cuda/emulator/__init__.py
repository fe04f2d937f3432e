"""Runs the CUDA backend without a GPU: the unmodified kernel source on fibres, behind a fake CuPy."""
