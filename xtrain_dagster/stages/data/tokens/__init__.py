"""Rows as token ids, for each kind of method."""
