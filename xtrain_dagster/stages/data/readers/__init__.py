"""File types, each read as a stream of numbered records."""
