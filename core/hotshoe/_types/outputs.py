"""What the API returns, with vLLM's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

OutputT = TypeVar("OutputT")


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


@dataclass(kw_only=True)
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """"stop", "length", "abort" or "error"; None while it runs."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it; None for the model's own end of text."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    error: str | None = None
    """Why the request failed, if its finish reason is "error"."""
    metrics: None = None
    """As in vLLM with its statistics off."""


@dataclass(eq=False)
class PoolingOutput:
    """What `encode` gives for one prompt."""

    data: Tensor
    """In float32, on the host: [features], [labels], or [tokens, labels] from a model that classifies tokens."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass(kw_only=True)
class PoolingRequestOutput(Generic[OutputT]):
    request_id: str
    outputs: OutputT
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    finish_reason: str = "stop"
    error: str | None = None
    """Why the request failed, if its finish reason is "error". Its numbers are then all NaN."""


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """The result of `embed`."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """The result of `classify`."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """The result of `score`."""
