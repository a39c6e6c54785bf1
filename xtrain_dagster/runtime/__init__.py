"""Where a stage is built: workers, cards and leases, and Kubernetes Jobs."""
