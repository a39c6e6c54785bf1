"""Training on several devices: a process, or rank, for each."""
