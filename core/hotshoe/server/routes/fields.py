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
        messages=[message.model_dump(exclude_none=True) for message in messages],
        tools=[tool.model_dump(exclude_none=True) for tool in body.tools or ()],
        template=body.chat_template,
        template_variables=variables | (body.chat_template_kwargs or {}),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=bool(body.continue_final_message),
    )


def tokenization_of(body: GenerationBody | PoolingBody) -> Object:
    return {"add_special_tokens": body.add_special_tokens, "truncate_prompt_tokens": body.truncate_prompt_tokens}


def streams(body: GenerationBody) -> bool:
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options needs stream=true", "stream_options")
    return bool(body.stream)


def sampling_of(body: GenerationBody) -> Object:
    sampling = {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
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
    if body.structured_outputs is not None:
        constraints["structured_outputs"] = body.structured_outputs
    if body.response_format and body.response_format.type == "json_object":
        constraints["response_format"] = {"json_object": True}
    elif body.response_format and body.response_format.type == "json_schema":
        if body.response_format.json_schema is None:
            raise InvalidRequestError("a response_format of type json_schema needs json_schema", "response_format")
        constraints["response_format"] = {"json": body.response_format.json_schema.definition}
    return constraints
