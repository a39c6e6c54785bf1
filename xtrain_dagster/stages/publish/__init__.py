"""Numbered releases in the local registry, and sending them to remote destinations."""
