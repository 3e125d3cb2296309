"""The shapes of requests. Ranges, and whatever depends on the model, are checked by the engine."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    StrictInt,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from hotshoe._types import options, vllm_compat
from hotshoe._types.params import SamplingParams
from hotshoe._util.validation import Unsupported
from hotshoe.server import limits

BodyT = TypeVar("BodyT", bound="Body")
ItemT = TypeVar("ItemT")


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number")
    return value


def _uncopied(is_valid: Callable[[Any], bool]) -> WrapValidator:
    """Take a valid value as it is. pydantic would copy it, and hold the GIL meanwhile however large it is."""
    return WrapValidator(lambda value, validate: value if is_valid(value) else validate(value))


def _are_ids(value: object) -> bool:
    return type(value) is list and all(type(each) is int for each in value)


Whole = Annotated[int, BeforeValidator(_no_boolean)]
Real = Annotated[float, BeforeValidator(_no_boolean)]
Object = Annotated[dict[str, Any], _uncopied(lambda value: type(value) is dict)]
# Without fail_fast, a million wrong items would make a million errors.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True), _uncopied(_are_ids)]
Listed = Annotated[list[ItemT], Field(fail_fast=True)]
ListedIds = Annotated[list[StrictInt], Field(fail_fast=True, max_length=limits.TOKEN_IDS_LISTED)]
Several = Annotated[list[ItemT], Field(fail_fast=True, min_length=1, max_length=limits.PROMPTS)]
Prompts = str | TokenIds | Several[str] | Several[TokenIds]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


class Shape(BaseModel):
    """The base class of a body and of the objects inside one."""

    # Validators are built on first use, which keeps them out of start-up.
    model_config = ConfigDict(defer_build=True)


class Body(Shape):
    """The fields that every request has."""

    lacking: ClassVar[Unsupported] = vllm_compat.BODY
    """OpenAI's and vLLM's fields that are refused."""

    model: str | None = None
    request_id: Annotated[str, Field(max_length=limits.REQUEST_ID_CHARACTERS)] | None = None
    user: str | None = None
    priority: Whole | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.CACHE_SALT_CHARACTERS)] | None = None


class Function(Shape):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class _ForTemplate(Shape):
    """Keeps the object as it was sent. pydantic would copy extra fields, and hold the GIL however many there are."""

    _sent: Object = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, sent: Any, validate: Callable[[Any], "_ForTemplate"]) -> "_ForTemplate":
        shape = validate(sent)
        if isinstance(sent, dict):
            shape._sent = sent
        return shape


class Tool(_ForTemplate):
    type: Literal["function"] = "function"
    function: Function

    def as_sent(self) -> Object:
        """Return the tool with its keys in the client's order, since a template writes them so."""
        function = {key: value for key, value in self._sent["function"].items() if value is not None}
        tool = {**self._sent, "function": function}
        return tool if "type" in tool else {"type": self.type, **tool}


Tools = Annotated[list[Tool], Field(fail_fast=True, max_length=limits.TOOLS)]


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedToolsChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Message(_ForTemplate):
    """One turn of a conversation. Its other fields go to the chat template."""

    role: str
    content: str | Annotated[list[str | Object], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[Object], Field(fail_fast=True)] | None = None

    def without_nulls(self) -> Object:
        fields = chain(self, self._sent.items())
        return {name: value for name, value in fields if value is not None}


Messages = Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=limits.MESSAGES)]


class Templated(Body):
    """A body whose messages become a prompt through the chat template."""

    tools: Tools | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    documents: Annotated[list[Object], Field(fail_fast=True)] | None = None
    reasoning_effort: str | None = None


class StreamOptions(Shape):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Shape):
    name: str | None = None
    definition: Annotated[Object | None, Field(alias="schema")] = None


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


def _sampling_field(name: str, kind: options.Kind) -> Any:
    """Return the type of a sampling option's field, within the server's limits on size."""
    if name == "n":
        return Annotated[Whole, Field(le=limits.SAMPLES)]
    if name == "bad_words":
        return Annotated[list[Stop], Field(fail_fast=True, max_length=limits.BAD_WORDS)]
    match kind:
        case options.Integer():
            return Whole
        case options.Real():
            return Real
        case options.Switch():
            return bool
        case options.Text():
            return str
        case options.Strings():
            return Stop | Annotated[list[Stop], Field(fail_fast=True, max_length=limits.STOP_STRINGS)]
        case options.TokenIds():
            return ListedIds
        case options.JsonObject():
            return Annotated[dict[str, Any], Field(max_length=limits.TOKEN_IDS_LISTED)]
    raise TypeError(f"{name} cannot be a request field; declare it with in_requests=False")


SAMPLING_FIELDS: Mapping[str, Any] = {
    name: (_sampling_field(name, declared.kind) | None, None)
    for name, declared in options.options_of(SamplingParams).items()
    if declared.in_requests
}
"""The fields that go to `SamplingParams` as they are, each with its type and default."""

if TYPE_CHECKING:

    class Sampled(Body):
        """A body with `SAMPLING_FIELDS`. A type checker needs to be told of those that routes read by name."""

        n: int | None = None
        max_tokens: int | None = None
        min_tokens: int | None = None
        prompt_logprobs: int | None = None

    class SampledOnce(Body):
        """A body with those `SAMPLING_FIELDS` that suit a protocol whose reply is one message."""

        max_tokens: int | None = None

else:
    Sampled = create_model("Sampled", __base__=Body, **SAMPLING_FIELDS)
    SampledOnce = create_model(
        "SampledOnce",
        __base__=Body,
        **{name: field for name, field in SAMPLING_FIELDS.items() if name not in ("n", "prompt_logprobs")},
    )


class GenerationBody(Sampled):
    lacking = vllm_compat.GENERATION_BODY

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None
    # llama.cpp's names for the last, and for guided_json.
    grammar: str | None = None
    json_schema: Object | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Whole | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(GenerationBody):
    lacking = vllm_compat.COMPLETION_BODY

    prompt: Prompts
    logprobs: Whole | None = None


class ThinkingSwitch(Shape):
    """DeepSeek's and Anthropic's `thinking`, or OpenRouter's `reasoning`."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Annotated[Whole | None, Field(validation_alias=AliasChoices("budget_tokens", "max_tokens"))] = None


class ChatBody(GenerationBody, Templated):
    lacking = vllm_compat.CHAT_BODY

    messages: Messages
    max_completion_tokens: Whole | None = None
    logprobs: bool | None = None
    top_logprobs: Whole | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice | None = None
    include_reasoning: bool | None = None
    # Other servers' ways to turn reasoning on or off. A string is an effort.
    enable_thinking: bool | None = None
    think: bool | str | None = None
    thinking: bool | ThinkingSwitch | None = None
    reasoning: bool | ThinkingSwitch | None = None
    parallel_tool_calls: bool | None = None
    metadata: Object | None = None
    # These concern only OpenAI's billing and storage.
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None


class PoolingBody(Body):
    lacking = vllm_compat.POOLING_BODY

    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Whole | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None


class ClassifyBody(PoolingBody):
    input: Prompts


class VectorBody(PoolingBody):
    """A body that says how its vectors are to be written."""

    dimensions: Whole | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None


class EmbeddingBody(VectorBody):
    input: Prompts


class ChatEmbeddingBody(VectorBody, Templated):
    lacking = vllm_compat.POOLED_CHAT_BODY

    messages: Messages


class PairsBody(PoolingBody):
    lacking = vllm_compat.PAIRS_BODY

    max_tokens_per_query: Annotated[Whole, Field(ge=0)] | None = None
    max_tokens_per_doc: Annotated[Whole, Field(ge=0)] | None = None


class Document(Shape):
    text: str


class RerankBody(PairsBody):
    query: str
    documents: str | Several[str | Document]
    top_n: Annotated[Whole, Field(ge=0)] | None = None
    return_documents: bool | None = None


class TeiBody(Body):
    """The fields that text-embeddings-inference's bodies share."""

    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None


class TeiEmbedBody(TeiBody):
    inputs: Prompts
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Whole | None = None


class TeiRerankBody(TeiBody):
    query: str
    texts: Several[str]
    raw_scores: bool | None = None
    return_text: bool | None = None


class CohereEmbedBody(Body):
    lacking = vllm_compat.COHERE_EMBED_BODY

    texts: Several[str]
    input_type: str | None = None
    embedding_types: Several[Literal["float", "base64", "binary", "ubinary"]] | None = None
    output_dimension: Whole | None = None
    max_tokens: Whole | None = None
    truncate: Literal["NONE", "START", "END"] | None = None


class ScoreBody(PairsBody):
    text_1: str | Several[str] | None = None
    text_2: str | Several[str] | None = None
    data_1: str | Several[str] | None = None
    data_2: str | Several[str] | None = None
    queries: str | Several[str] | None = None
    documents: str | Several[str] | None = None
    items: str | Several[str] | None = None


class TokenizeBody(Templated):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: TokenIds
