"""Spatial features of tissue, and their association with outcomes (Greenwald, Nederlof et al. 2025)."""
