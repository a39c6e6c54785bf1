"""What a served release was asked, and what people said of its answers."""
