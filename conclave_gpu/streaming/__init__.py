"""Passes over a cohort in bounded memory."""
