"""`xtrain serve` and `xtrain chat`."""
