"""Cluster annotation: annotation tables, signatures, the cell type hierarchy and annotate.html."""
