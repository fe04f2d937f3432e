"""Settings, errors and seeds: what every other layer shares."""
