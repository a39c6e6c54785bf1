"""What the commands do, beyond running a recipe."""
