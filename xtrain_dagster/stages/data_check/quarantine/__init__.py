"""Choosing what `data.quarantine` sets aside."""
