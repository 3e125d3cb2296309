"""What clients ask of a model, in no protocol's words. A route translates its body into one of these."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

from hotshoe.engine.lora.slots import Adapter
from hotshoe.server.serving.memory_budget import Reservation

Object = dict[str, Any]
Prompt = str | list[int]


@dataclass
class Caller:
    """The client behind a call."""

    arrival: float
    """By `time.monotonic`."""
    body_bytes: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Unwound once the reply has been sent or the client has gone, which ends whatever still runs."""
    priority: int | None = None
    cache_salt: str | None = None
    adapter: Adapter | None = None
    """The LoRA adapter that it named as its model."""
    gone: bool = False
    """Tells a thread that prepares the call to stop."""
    memory: Reservation | None = None
    body_cost: int = 0
    """The part of `memory` that the body takes, for as long as the call lasts."""

    async def reserve(self, size: int) -> None:
        """Wait until the call may take this many bytes beside its body, in place of what it last reserved."""
        if self.memory:
            await self.memory.resize(self.body_cost + size)


@dataclass(frozen=True)
class NamedTool:
    """The choice of one tool, which the model must call."""

    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


@dataclass(kw_only=True)
class Conversation:
    """Messages and tools, in the shape that chat templates take, which is that of Chat Completions."""

    messages: list[Object]
    tools: list[Object] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    allowed_tools: list[str] | None = None
    """The names of those that may be called, if not all. The prompt still shows them all."""
    parallel_tool_calls: bool = True
    template: str | None = None
    """The client's own chat template."""
    template_variables: Object = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


@dataclass(kw_only=True)
class Call:
    """The base class of what a route may ask."""

    tokenization: Object = field(default_factory=dict)
    """The Python API's `tokenization_kwargs`."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """The protocol's names for the Python API's fields, so that an error names what the client sent."""


@dataclass(kw_only=True)
class GenerationCall(Call):
    """Continue some prompts, or reply to one conversation."""

    source: Sequence[Prompt] | Conversation
    sampling: Object = field(default_factory=dict)
    """The fields of `SamplingParams` that the client set. They win over the operator's defaults and the model's."""
    default_max_tokens: int | None = None
    """For when nobody sets `max_tokens`. None is as much as fits."""
    constraints: Mapping[str, Object] = field(default_factory=dict)
    """The arguments of `StructuredOutputsParams`, under the name of the field that asks for them."""
    thinking_budget: int | None = None
    """As `thinking_token_budget`, but idle for a model that does not reason."""
    stream: bool = False
    splits_reasoning: bool = False
    """Give what the model thinks as `Reasoning` events. Otherwise it is `Text`, with its markers."""


@dataclass(kw_only=True)
class PoolingCall(Call):
    """Embed or classify some prompts, or one conversation."""

    prompts: Sequence[Prompt] | Conversation
    task: str | None = None
    """The Python API's `pooling_task`. None is whatever the model does."""
    pooling: Object = field(default_factory=dict)
    """The fields of `PoolingParams`."""


@dataclass(kw_only=True)
class ScoringCall(Call):
    """Score one query against each document, or pair by pair. The two fields' names are `data_1` and `prompt`."""

    queries: Sequence[str]
    documents: Sequence[str]
    max_tokens_per_query: int | None = None
    max_tokens_per_document: int | None = None
    pooling: Object = field(default_factory=dict)


@dataclass(kw_only=True)
class TokenizeCall(Call):
    """Give the token ids of a text, or of a conversation as the model would get it."""

    source: str | Conversation


@dataclass(kw_only=True)
class DetokenizeCall(Call):
    """Give the text of token ids."""

    token_ids: Sequence[int]
