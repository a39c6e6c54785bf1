"""Answering every row of a file with a release."""
