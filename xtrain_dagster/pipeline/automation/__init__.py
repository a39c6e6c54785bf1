"""Running unattended: what a recipe last did, whether it is due, and who is told."""
