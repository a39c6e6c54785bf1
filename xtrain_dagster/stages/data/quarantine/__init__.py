"""The record of what `data.quarantine` has set aside, and how it is told."""
