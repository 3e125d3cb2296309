"""vLLM's import path for `LoRARequest`."""
