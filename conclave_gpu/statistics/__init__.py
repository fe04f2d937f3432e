"""Statistical models that do not depend on a workflow."""
