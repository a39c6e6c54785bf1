"""Erasing excluded rows from all that xtrain has written."""
