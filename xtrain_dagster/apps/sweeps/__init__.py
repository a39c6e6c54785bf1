"""Hyperparameter search: what to try, which trials to stop early, and which was best."""
