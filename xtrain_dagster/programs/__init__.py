"""Outside programs that live in environments of their own."""
