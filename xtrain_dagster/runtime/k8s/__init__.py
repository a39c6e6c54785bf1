"""A stage as a Kubernetes Job."""
