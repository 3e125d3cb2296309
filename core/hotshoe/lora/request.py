"""Where vLLM keeps `LoRARequest`, so that its scripts need only their package name changed."""

from hotshoe._types.lora_request import LoRARequest

__all__ = ["LoRARequest"]
