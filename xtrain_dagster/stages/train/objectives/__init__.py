"""What each method minimises. The training loop is the same for all of them."""
