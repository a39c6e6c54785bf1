"""Serving a release."""
