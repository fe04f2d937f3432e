"""Pixie: clustering pixels, and then cells by their pixel clusters."""
