"""The shapes of requests. Ranges, and whatever depends on the model, are checked by the engine's intake."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt
from pydantic_core import PydanticCustomError

from hotshoe.server import limits

BodyT = TypeVar("BodyT", bound="Body")
ItemT = TypeVar("ItemT")


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_no_boolean)]
Real = Annotated[float, BeforeValidator(_no_boolean)]
Object = dict[str, Any]
# Without fail_fast, a million wrong items would make a million errors.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
ListedIds = Annotated[TokenIds, Field(max_length=limits.TOKEN_IDS_LISTED)]
Several = Annotated[list[ItemT], Field(fail_fast=True, min_length=1, max_length=limits.PROMPTS)]
Prompts = str | TokenIds | Several[str] | Several[TokenIds]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


class Shape(BaseModel):
    # Validators are built on first use, which keeps them out of start-up.
    model_config = ConfigDict(defer_build=True)


class Body(Shape):
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "cache_salt": (),
        "mm_processor_kwargs": (),
        "priority": (0,),
    }
    """OpenAI's and vLLM's fields that Hotshoe lacks, each with the values besides null at which it does nothing."""

    model: str | None = None
    request_id: Annotated[str, Field(max_length=limits.REQUEST_ID_CHARACTERS)] | None = None
    user: str | None = None


class Function(Shape):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Shape):
    type: Literal["function"] = "function"
    function: Function


class Message(Shape):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Annotated[list[str | Object], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[Object], Field(fail_fast=True)] | None = None


Messages = Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=limits.MESSAGES)]


class Templated(Body):
    """How messages become a prompt."""

    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=limits.TOOLS)] | None = None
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
    definition: Annotated[Object, Field(alias="schema")]


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampled(Body):
    """Fields that go to `SamplingParams` as they are."""

    n: Annotated[Whole, Field(le=limits.SAMPLES)] | None = None
    max_tokens: Whole | None = None
    min_tokens: Whole | None = None
    temperature: Real | None = None
    top_p: Real | None = None
    top_k: Whole | None = None
    min_p: Real | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    repetition_penalty: Real | None = None
    seed: Whole | None = None
    stop: Stop | Annotated[list[Stop], Field(fail_fast=True, max_length=limits.STOP_STRINGS)] | None = None
    stop_token_ids: ListedIds | None = None
    allowed_token_ids: ListedIds | None = None
    logit_bias: Annotated[Object, Field(max_length=limits.TOKEN_IDS_LISTED)] | None = None
    prompt_logprobs: Whole | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None


class GenerationBody(Sampled):
    lacking = {
        **Body.lacking,
        **dict.fromkeys(["bad_words", "kv_transfer_params", "logits_processors", "logprob_token_ids"], ()),
        **dict.fromkeys(["guided_whitespace_pattern", "repetition_detection", "structural_tag", "vllm_xargs"], ()),
        "best_of": (1,),
        "guided_decoding_backend": ("auto", "guidance"),
        "length_penalty": (1,),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
    }

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Whole | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(GenerationBody):
    lacking = {**GenerationBody.lacking, "prompt_embeds": (), "suffix": ("",)}

    prompt: Prompts
    logprobs: Whole | None = None


class ChatBody(GenerationBody, Templated):
    lacking = {
        **GenerationBody.lacking,
        **dict.fromkeys(["audio", "functions", "prediction", "thinking_token_budget", "web_search_options"], ()),
        "function_call": ("none",),
        "include_reasoning": (True,),
        "modalities": ("text",),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "verbosity": ("medium",),
    }

    messages: Messages
    max_completion_tokens: Whole | None = None
    logprobs: bool | None = None
    top_logprobs: Whole | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    metadata: Object | None = None


class PoolingBody(Body):
    lacking = {**Body.lacking, "messages": (), "normalize": (), "truncation_side": ("right",)}

    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Whole | None = None
    prompt_name: str | None = None


class ClassifyBody(PoolingBody):
    input: Prompts


class EmbeddingBody(PoolingBody):
    input: Prompts
    dimensions: Whole | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None


class PairsBody(PoolingBody):
    lacking = {
        **PoolingBody.lacking,
        **dict.fromkeys(["chat_template_kwargs", "instruction", "max_chunks_per_doc", "rank_fields"], ()),
        **dict.fromkeys(["max_tokens_per_doc", "max_tokens_per_query"], (0,)),
    }


class Document(Shape):
    text: str


class RerankBody(PairsBody):
    query: str
    documents: str | Several[str | Document]
    top_n: Annotated[Whole, Field(ge=0)] | None = None
    return_documents: bool | None = None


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
