"""Plumbing that knows nothing of recipes or models."""
