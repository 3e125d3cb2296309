"""Translates the fields that several of OpenAI's and vLLM's bodies share."""

from typing import Any

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server.routes.schemas import (
    SAMPLING_FIELDS,
    GenerationBody,
    Message,
    Object,
    PoolingBody,
    Prompts,
    SampledOnce,
    Templated,
)
from hotshoe.server.serving.calls import Conversation, Prompt


def prompts_of(given: Prompts) -> list[Prompt]:
    """Turn a text, token ids, or a list of either into a list."""
    is_several = isinstance(given, list) and len(given) > 0 and not isinstance(given[0], int)
    listed: Any = given if is_several else [given]
    return list(listed)


def conversation_of(body: Templated, messages: list[Message]) -> Conversation:
    variables: Object = {}
    if body.documents:
        variables["documents"] = body.documents
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    return Conversation(
        messages=[message.without_nulls() for message in messages],
        tools=[tool.as_sent() for tool in body.tools or ()],
        template=body.chat_template,
        template_variables=variables | (body.chat_template_kwargs or {}),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=bool(body.continue_final_message),
    )


def function_tool(name: str, description: str | None, parameters: Object | None) -> Object:
    """Describe a tool as Chat Completions does."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def past_tool_call(call_id: str, name: str, arguments: str | Object) -> Object:
    """Describe an assistant's earlier call as Chat Completions does."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tokenization_of(body: GenerationBody | PoolingBody) -> Object:
    return body.model_dump(include={"add_special_tokens", "truncate_prompt_tokens", "truncation_side"})


def thinking_variables(enabled: bool) -> Object:
    """Return what turns reasoning on or off, under each name that chat templates have for it."""
    return {"enable_thinking": enabled, "thinking": enabled}


def streams(body: GenerationBody) -> bool:
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options needs stream=true", "stream_options")
    return bool(body.stream)


def sampling_of(body: GenerationBody | SampledOnce) -> Object:
    sampling = {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name, None)) is not None}
    if sampling.get("stop") == "":
        del sampling["stop"]
    return sampling


def constraints_of(body: GenerationBody) -> dict[str, Object]:
    """Return the arguments for `StructuredOutputsParams`, under each field that asks for some."""
    constraints: dict[str, Object] = {}
    for kind in ("json", "regex", "choice", "grammar"):
        value = getattr(body, f"guided_{kind}")
        if value is not None:
            constraints[f"guided_{kind}"] = {kind: value}
    if body.grammar:
        constraints["grammar"] = {"grammar": body.grammar}
    if body.json_schema is not None:
        constraints["json_schema"] = {"json": body.json_schema}
    if body.structured_outputs is not None:
        constraints["structured_outputs"] = body.structured_outputs
    if body.response_format and body.response_format.type == "json_object":
        constraints["response_format"] = {"json_object": True}
    elif body.response_format and body.response_format.type == "json_schema":
        if body.response_format.json_schema is None:
            raise InvalidRequestError("a response_format of type json_schema needs json_schema", "response_format")
        schema = body.response_format.json_schema.definition
        constraints["response_format"] = {"json_object": True} if schema is None else {"json": schema}
    return constraints
