"""Algorithms on nearest-neighbour graphs."""
