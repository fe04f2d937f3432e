"""The HTML pages and plots of a consensus run."""
