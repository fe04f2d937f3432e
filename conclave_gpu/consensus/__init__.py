"""The CONCLAVE workflow: cluster with several methods, name the clusters, vote and label every cell."""
