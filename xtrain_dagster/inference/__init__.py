"""The engines and servers that answer prompts, for scoring and for serving alike."""
