"""Spatial features that need images: compartments, fibres and the extracellular matrix."""
