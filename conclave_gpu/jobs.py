"""Jobs from files to result directories: the phenotyping commands, and Pixie's pixel clustering.

A function with the name of a command writes the same files as that command, and returns the run directory.
Input tables may be URLs, but all other paths must be local. Error messages name the command's options.
"""

from conclave_gpu.api.jobs import annotate, apply, cluster, label, merge, report, run, subcluster
from conclave_gpu.api.pixel_clustering import PixelClusteringResult, cluster_pixels

__all__ = [
    "PixelClusteringResult",
    "annotate",
    "apply",
    "cluster",
    "cluster_pixels",
    "label",
    "merge",
    "report",
    "run",
    "subcluster",
]
