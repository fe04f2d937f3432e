"""Tile-wise reading, correction, quantification and clustering of multiplexed images."""
