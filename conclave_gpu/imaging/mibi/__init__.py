"""Compensation, normalization and quality control of MIBI images."""
