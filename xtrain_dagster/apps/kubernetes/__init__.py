"""Kubernetes without its client: settings, manifests, and what a Job's status means."""
