"""Comparing the data with what the live release was trained on, before training on it."""
