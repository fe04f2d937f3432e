"""Spatial features that are computed from a table of labelled cells."""
