"""Import paths that vLLM's scripts use."""
