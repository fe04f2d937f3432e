"""Colours, figure styles and HTML templates that all workflows share."""
