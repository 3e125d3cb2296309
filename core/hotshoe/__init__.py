"""Hotshoe runs language models on any device. Importing it imports neither torch nor a vendor's library."""

import sys as _sys
from importlib import metadata as _metadata

from hotshoe._api.async_llm import AsyncLLM
from hotshoe._api.llm import LLM
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import (
    ConfigurationError,
    DeviceError,
    EngineError,
    HotshoeError,
    InsufficientMemoryError,
    InvalidRequestError,
    ModelLoadError,
)
from hotshoe._types.lora_request import LoRARequest
from hotshoe._types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from hotshoe._types.params import PoolingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
from hotshoe._types.prompts import TextPrompt, TokensPrompt

__version__ = _metadata.version("hotshoe")

# vLLM's other names for the same things.
AsyncEngineArgs = EngineArgs
AsyncLLMEngine = AsyncLLM

# A pickle names the module of each class, so those of earlier releases need the old names.
_MOVED_MODULES = {
    "hotshoe._async_llm": "hotshoe._api.async_llm",
    "hotshoe._engine_args": "hotshoe._types.engine_args",
    "hotshoe._errors": "hotshoe._types.errors",
    "hotshoe._llm": "hotshoe._api.llm",
    "hotshoe._outputs": "hotshoe._types.outputs",
    "hotshoe._params": "hotshoe._types.params",
    "hotshoe._prompts": "hotshoe._types.prompts",
}
_sys.modules.update({old: _sys.modules[new] for old, new in _MOVED_MODULES.items()})

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigurationError",
    "DeviceError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "HotshoeError",
    "InsufficientMemoryError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "ModelLoadError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
