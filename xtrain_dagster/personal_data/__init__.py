"""Finding personal data in a text, and putting placeholders in its place."""
