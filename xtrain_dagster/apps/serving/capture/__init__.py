"""Keeping requests with their answers, and taking feedback on them."""
