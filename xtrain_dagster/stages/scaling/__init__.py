"""Scaling studies: training from scratch on a token budget, and the laws fitted to the runs."""
