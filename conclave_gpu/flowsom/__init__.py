"""The FlowSOM workflow: train a map on files, map every cell, and tune the settings."""
