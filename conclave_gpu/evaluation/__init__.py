"""Simulated data with known types, and studies that compare methods."""
