"""Self-checks of the installation and of each backend primitive."""
