"""Quality scores of consensus labels, and the tables in the qc directory."""
