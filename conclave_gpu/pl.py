"""The report's main figures, for publication.

Each function returns a Matplotlib `Figure` without displaying it. A cell type has the same colour as in
report.html.
"""

from conclave_gpu.api.pl import (
    agreement,
    composition,
    confidence,
    confidence_tiles,
    disagreement,
    embedding,
    flowsom,
    heatmap,
    jsd,
    overlaps,
    tissue,
)

__all__ = [
    "agreement",
    "composition",
    "confidence",
    "confidence_tiles",
    "disagreement",
    "embedding",
    "flowsom",
    "heatmap",
    "jsd",
    "overlaps",
    "tissue",
]
