"""The fast path: the same loss and gradients as a padded batch, for less work."""
