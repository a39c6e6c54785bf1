"""Spreadsheets that a person reviews, and reading them back as feedback."""
