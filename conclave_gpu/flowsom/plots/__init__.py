"""Plots of self-organizing maps and of stability sweeps."""
