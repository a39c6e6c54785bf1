"""JSON schemas that answers are held to, in the same way on every engine."""
