"""Deciding which columns of a table are markers, samples, positions and ids."""
