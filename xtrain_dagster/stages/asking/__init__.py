"""The engines that run a model here, and asking the teacher or judge that a recipe names."""
