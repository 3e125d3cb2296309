"""The shape of a request to /v1/messages. Keys that a block does not list, such as `cache_control`, have no effect."""

from typing import Annotated, Literal

from pydantic import Field

from hotshoe._types import vllm_compat
from hotshoe.server import limits
from hotshoe.server.routes.schemas import Listed, Object, SampledOnce, Shape, Stop, Whole


class TextBlock(Shape):
    type: Literal["text"]
    text: str


class Base64Source(Shape):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Shape):
    type: Literal["url"]
    url: str


class ImageBlock(Shape):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]


class TextSource(Shape):
    type: Literal["text"]
    data: str


class DocumentBlock(Shape):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None


class ThinkingBlock(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolReferenceBlock(Shape):
    type: Literal["tool_reference"]
    tool_name: str


ContentBlock = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


class ToolResultBlock(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Listed[Annotated[ContentBlock, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


Block = ContentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | Listed[Annotated[Block, Field(discriminator="type")]]


class CustomTool(Shape):
    type: Literal["custom"] | None = None
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    input_schema: Object


class ToolPolicy(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Whole | None = None


class OutputFormat(Shape):
    type: Literal["json_schema"]
    definition: Annotated[Object, Field(alias="schema")]


class OutputConfig(Shape):
    effort: str | None = None
    format: OutputFormat | None = None


class AllTurns(Shape):
    type: Literal["all"]


class KeepAllThinking(Shape):
    """The one edit of the context that is no edit, and that coding agents send with every request."""

    type: Annotated[str, Field(pattern="^clear_thinking")]
    keep: Literal["all"] | AllTurns


class ContextManagement(Shape):
    edits: Listed[KeepAllThinking] | None = None


class MessagesBody(SampledOnce):
    lacking = vllm_compat.MESSAGES_BODY

    messages: Annotated[Listed[Turn], Field(min_length=1, max_length=limits.MESSAGES)]
    system: str | Listed[TextBlock] | None = None
    stop_sequences: Annotated[Listed[Stop], Field(max_length=limits.STOP_STRINGS)] | None = None
    tools: Annotated[Listed[CustomTool], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: ToolPolicy | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Object | None = None
    stream: bool | None = None
    # These concern only Anthropic's billing and caching.
    cache_control: Object | None = None
    inference_geo: str | None = None
    metadata: Object | None = None
    service_tier: str | None = None
    speed: str | None = None
