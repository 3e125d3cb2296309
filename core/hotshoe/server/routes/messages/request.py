"""Translates a request to /v1/messages into a `GenerationCall`."""

from collections.abc import Iterator, Sequence

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server.routes import fields
from hotshoe.server.routes.messages import schemas
from hotshoe.server.routes.schemas import Object
from hotshoe.server.serving.calls import Conversation, GenerationCall, NamedTool

# One coding agent starts its system prompt with this block. It differs in each request, so no prefix would be reused.
_BILLING_BLOCK = "x-anthropic-billing-header:"


def call_of(body: schemas.MessagesBody) -> GenerationCall:
    sampling = fields.sampling_of(body)
    if body.stop_sequences:
        sampling["stop"] = body.stop_sequences
    constraints = {}
    if body.output_config and body.output_config.format:
        constraints["output_config"] = {"json": body.output_config.format.definition}
    if body.output_format:
        constraints["output_format"] = {"json": body.output_format.definition}
    return GenerationCall(
        source=conversation_of(body),
        sampling=sampling,
        constraints=constraints,
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        stream=bool(body.stream),
        splits_reasoning=True,
        field_names={
            "prompt": "messages",
            "multi_modal_data": "messages",
            "stop": "stop_sequences",
            "thinking_token_budget": "thinking",
        },
    )


def conversation_of(body: schemas.MessagesBody) -> Conversation:
    messages: list[Object] = []
    if system := _system_prompt(body.system or ""):
        messages.append({"role": "system", "content": system})
    for turn in body.messages:
        messages += _messages_of(turn)

    last = messages[-1]
    conversation = Conversation(
        messages=messages,
        tools=[fields.function_tool(tool.name, tool.description, tool.input_schema) for tool in body.tools or ()],
        # A conversation that ends with the assistant's words asks for the rest of them.
        continue_final_message=last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last,
    )
    if choice := body.tool_choice:
        conversation.parallel_tool_calls = not choice.disable_parallel_tool_use
        if choice.type == "tool":
            conversation.tool_choice = NamedTool(choice.name)
        else:
            conversation.tool_choice = "required" if choice.type == "any" else choice.type

    variables = conversation.template_variables
    if body.thinking:
        variables.update(fields.thinking_variables(body.thinking.type != "disabled"))
    if body.output_config and body.output_config.effort:
        variables["reasoning_effort"] = body.output_config.effort
    variables.update(body.chat_template_kwargs or {})
    return conversation


def _system_prompt(system: str | Sequence[schemas.TextBlock]) -> str:
    if isinstance(system, str):
        return system
    return "\n".join(block.text for block in system if not block.text.startswith(_BILLING_BLOCK))


def _messages_of(turn: schemas.Turn) -> Iterator[Object]:
    """A tool's result is a block of the user's turn here, and a message of its own to a chat template."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    message: Object = {"role": turn.role, "content": []}
    has_results = False
    for block in turn.content:
        if isinstance(block, schemas.ThinkingBlock | schemas.ToolUseBlock) and turn.role != "assistant":
            raise InvalidRequestError(f"messages has a {block.type} block in a {turn.role} turn", "messages")
        match block:
            case schemas.ToolResultBlock():
                has_results = True
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": _result_content(block)}
            case schemas.ToolUseBlock():
                message.setdefault("tool_calls", []).append(fields.past_tool_call(block.id, block.name, block.input))
            case schemas.ThinkingBlock():
                message["reasoning"] = message.get("reasoning", "") + block.thinking
            case _:
                message["content"].append(_part(block))
    if message["content"] or not has_results:
        yield message


def _result_content(result: schemas.ToolResultBlock) -> list[Object]:
    parts: list[Object] = []
    if result.is_error:  # no template has a place for this
        parts.append(_text("Error:"))
    if isinstance(result.content, str):
        parts.append(_text(result.content))
    else:
        parts += map(_part, result.content or ())
    return parts


def _part(block: schemas.ContentBlock) -> Object:
    match block:
        case schemas.TextBlock():
            return _text(block.text)
        case schemas.ToolReferenceBlock():
            return _text(block.tool_name)
        case schemas.DocumentBlock():
            return _text("\n".join(filter(None, (block.title, block.context, block.source.data))))
    source = block.source
    url = source.url if isinstance(source, schemas.UrlSource) else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _text(text: str) -> Object:
    return {"type": "text", "text": text}
