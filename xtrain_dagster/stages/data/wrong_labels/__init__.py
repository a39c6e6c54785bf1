"""Labels that the rows with similar prompts speak against."""
