"""`data.redact`, as it acts on rows before any is stored."""
