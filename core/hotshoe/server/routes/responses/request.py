"""Translates a request to /v1/responses into a `GenerationCall`."""

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server import limits
from hotshoe.server.errors import HttpError
from hotshoe.server.routes import fields
from hotshoe.server.routes.responses.schemas import AllowedTools, FunctionTool, ItemReference, ResponsesBody
from hotshoe.server.routes.schemas import Object
from hotshoe.server.serving.calls import Conversation, GenerationCall, NamedTool
from hotshoe.server.serving.response_store import ResponseStore

NOT_STORED = "that response is not stored: it had store=false, or newer ones have replaced it, or the server restarted"


def input_items(body: ResponsesBody, store: ResponseStore) -> list[Object]:
    """List the whole conversation, with what the request only refers to filled in from the store."""
    items: list[Object] = []
    if body.previous_response_id:
        previous = store.get(body.previous_response_id)
        if previous is None:
            raise HttpError(404, f"previous_response_id: {NOT_STORED}", "previous_response_id")
        items += [*previous.input_items, *previous.response["output"]]
    if isinstance(body.input, str):
        items.append({"type": "message", "role": "user", "content": body.input})
    else:
        outputs: dict[str, Object] = {}
        for item in body.input:
            if isinstance(item, ItemReference):
                items.append(_referred_to(item.id, store, outputs))
            else:
                items.append(item.model_dump(exclude_none=True))
    if len(items) > limits.MESSAGES:
        raise InvalidRequestError(f"input has {len(items)} items in all, and the limit is {limits.MESSAGES}", "input")
    return items


def call_of(body: ResponsesBody, items: list[Object]) -> GenerationCall:
    if "message.output_text.logprobs" in (body.include or ()):
        raise InvalidRequestError("include cannot ask for logprobs; /v1/chat/completions has them", "include")
    sampling = fields.sampling_of(body)
    if body.max_output_tokens is not None:
        sampling["max_tokens"] = body.max_output_tokens
    field_names = dict.fromkeys(("prompt", "messages", "multi_modal_data"), "input")
    return GenerationCall(
        source=_conversation_of(body, items),
        sampling=sampling,
        constraints=_constraints_of(body),
        stream=bool(body.stream),
        splits_reasoning=True,
        field_names={**field_names, "max_tokens": "max_output_tokens"},
    )


def _referred_to(item_id: str, store: ResponseStore, outputs: dict[str, Object]) -> Object:
    """An item's id holds its response's. `outputs` keeps the items of the responses that have been read."""
    if item_id not in outputs:
        key = item_id.partition("_")[2].partition("_")[0]
        if stored := store.get(f"resp_{key}"):
            outputs.update((item["id"], item) for item in stored.response["output"])
    if item_id not in outputs:
        raise HttpError(404, f"input refers to the item {item_id[:100]!r}, but {NOT_STORED}", "input")
    return outputs[item_id]


def _conversation_of(body: ResponsesBody, items: list[Object]) -> Conversation:
    messages: list[Object] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    for item in items:
        _add_item(messages, item)

    conversation = Conversation(messages=messages, parallel_tool_calls=body.parallel_tool_calls is not False)
    match body.tool_choice:
        case FunctionTool(name=name):
            conversation.tool_choice = NamedTool(name)
        case AllowedTools(mode=mode, tools=allowed):
            conversation.tool_choice = mode
            conversation.allowed_tools = [tool.name for tool in allowed]
        case choice:
            conversation.tool_choice = choice or "auto"
    conversation.tools = [
        fields.function_tool(tool.name, tool.description, tool.parameters) for tool in body.tools or ()
    ]

    variables = conversation.template_variables
    if body.reasoning and body.reasoning.effort:
        variables.update(fields.thinking_variables(body.reasoning.effort != "none"))
        variables["reasoning_effort"] = body.reasoning.effort
    if body.text and body.text.verbosity:
        variables["verbosity"] = body.text.verbosity
    variables.update(body.chat_template_kwargs or {})
    return conversation


def _add_item(messages: list[Object], item: Object) -> None:
    """An assistant's reasoning, text and calls are items of their own here, and one message to a chat template."""
    kind = item["type"]
    if kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
    elif kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _content(item["content"])})
    elif kind == "reasoning":
        reasoning = "\n".join(part["text"] for part in item.get("content") or item.get("summary") or ())
        if reasoning:
            messages.append({"role": "assistant", "reasoning": reasoning})
    elif kind == "message" and messages and "tool_calls" in messages[-1] and "content" in messages[-1]:
        # Words after a call. As a message of their own, they would stand between the call and its result.
        messages[-1]["content"] = [*_parts(messages[-1]["content"]), *_parts(_content(item["content"]))]
    elif kind == "message":
        if not messages or messages[-1]["role"] != "assistant" or "content" in messages[-1]:
            messages.append({"role": "assistant"})
        messages[-1]["content"] = _content(item["content"])
    else:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        call = fields.past_tool_call(item["call_id"], item["name"], item["arguments"])
        messages[-1].setdefault("tool_calls", []).append(call)


def _content(content: str | list[Object]) -> str | list[Object]:
    if isinstance(content, str):
        return content
    parts: list[Object] = []
    for part in content:
        if part["type"] == "input_image":
            parts.append({"type": "image_url", "image_url": {"url": part["image_url"]}})
        else:
            parts.append({"type": "text", "text": part.get("text", part.get("refusal"))})
    return parts


def _parts(content: str | list[Object]) -> list[Object]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _constraints_of(body: ResponsesBody) -> dict[str, Object]:
    text_format = body.text.format if body.text else None
    if text_format is None or text_format.type == "text":
        return {}
    if text_format.type == "json_object" or text_format.definition is None:
        return {"text": {"json_object": True}}
    return {"text": {"json": text_format.definition}}
