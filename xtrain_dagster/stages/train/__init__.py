"""The built-in trainer, and the probes that tune it ahead of time."""
