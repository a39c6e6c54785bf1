"""Merging and quantizing the trained weights."""
