"""Scoring models, and the gate that compares their scores."""
