"""On the import path of vLLM, whose environment has no xtrain. Keep it to that one module."""
