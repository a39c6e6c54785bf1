"""The record of what a release was made from."""
