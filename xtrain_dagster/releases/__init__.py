"""A recipe's releases, and the one decision on what may go live."""
