"""The shape of a request to /v1/responses."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from hotshoe._types import vllm_compat
from hotshoe.server import limits
from hotshoe.server.routes.schemas import Function, Listed, Object, SampledOnce, Shape, Whole


class TextPart(Shape):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Shape):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Shape):
    type: Literal["input_image"]
    image_url: str


Content = str | Listed[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]]


class MessageItem(Shape):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: Listed[TextPart] | None = None
    summary: Listed[TextPart] | None = None


class FunctionCallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(Shape):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ItemReference(Shape):
    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    """A message or a reference may leave its type out."""
    if isinstance(item, dict) and item.get("type") is None:
        return {**item, "type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class _OfFunctionType(Shape):
    type: Literal["function"]


# In this order the type is checked first, so that a built-in tool is refused for its type and not for lacking a name.
class FunctionTool(Function, _OfFunctionType):
    pass


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[FunctionTool]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    definition: Annotated[Object | None, Field(alias="schema")] = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Shape):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Shape):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(SampledOnce):
    lacking = vllm_compat.RESPONSES_BODY

    input: str | Annotated[Listed[Item], Field(max_length=limits.MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Whole | None = None
    tools: Annotated[Listed[FunctionTool], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: Object | None = None
    include: Listed[str] | None = None
    stream: bool | None = None
    store: bool | None = None
    metadata: Object | None = None
    # These concern only OpenAI's billing, storage and built-in tools.
    max_tool_calls: Whole | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    stream_options: Object | None = None
