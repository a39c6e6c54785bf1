"""Asking the candidate and the live release what clients have lately asked."""
