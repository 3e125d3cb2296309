"""Hotshoe runs language models on any device. Importing it imports neither torch nor a vendor's library."""

from importlib import metadata as _metadata

from hotshoe._async_llm import AsyncLLM
from hotshoe._engine_args import EngineArgs
from hotshoe._errors import (
    ConfigurationError,
    DeviceError,
    EngineError,
    HotshoeError,
    InsufficientMemoryError,
    InvalidRequestError,
    ModelLoadError,
)
from hotshoe._llm import LLM
from hotshoe._outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from hotshoe._params import PoolingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
from hotshoe._prompts import TextPrompt, TokensPrompt

__version__ = _metadata.version("hotshoe")

# vLLM's other names for the same things.
AsyncEngineArgs = EngineArgs
AsyncLLMEngine = AsyncLLM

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
    "Logprob",
    "ModelLoadError",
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
