"""The stages of consensus phenotyping, as functions of arrays."""
