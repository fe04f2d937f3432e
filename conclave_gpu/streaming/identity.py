"""Fingerprints of a cohort and of its samples, independent of file names."""

from typing import Any

import numpy as np

from conclave_gpu.streaming.cohort import Cohort


def get_sample_fingerprints(cohort: Cohort) -> np.ndarray:
    """Return int64 (samples, 2) fingerprints, which depend on neither sample names nor other samples."""
    return np.stack([cohort.counts.usable, cohort.counts.checksums], axis=1)


def get_cohort_fingerprint(cohort: Cohort) -> tuple[Any, ...]:
    """Return a fingerprint of the input files, the values decoded from them and the device type."""
    digests = [file["digest"] for file in cohort.source.get_fingerprints()]
    return digests, get_sample_fingerprints(cohort), cohort.source.markers, cohort.backend.name
