"""What a recipe stored before its `data.redact` was turned on, or took in more kinds."""
