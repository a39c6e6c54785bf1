"""Markdown, text, HTML, PDF and Word files, as the passages that a teacher is asked about."""
