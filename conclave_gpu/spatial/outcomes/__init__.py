"""Association of features with patient outcomes."""
