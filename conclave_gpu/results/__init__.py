"""The result directory (manifest, lock, checkpoints, input guard) and the interface to a labelled result."""
