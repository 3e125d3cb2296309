"""Where vLLM keeps `LLM`, so that its scripts need only their package name changed."""

from hotshoe._api.llm import LLM

__all__ = ["LLM"]
