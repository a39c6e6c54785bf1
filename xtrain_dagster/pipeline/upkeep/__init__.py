"""Looking after a home: its state, its health and its disk."""
