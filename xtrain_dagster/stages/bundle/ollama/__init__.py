"""A GGUF release as Ollama takes it: a Modelfile whose Go template writes the gate's prompts."""
