"""The files of a consensus run and of its model."""
