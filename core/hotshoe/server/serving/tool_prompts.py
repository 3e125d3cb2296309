"""Describes tools in the messages themselves, for a model whose chat template ignores them."""

import json
from dataclasses import replace

from hotshoe.server.serving.calls import Conversation, NamedTool, Object
from hotshoe.text.call_formats import CallFormat
from hotshoe.text.chat_template import ChatTemplate, parsed_arguments


def with_tools_described(conversation: Conversation, call_format: CallFormat, template: ChatTemplate) -> Conversation:
    """Return the conversation with whatever the template would not show of its tools written into its messages."""
    if template.shows_tools:
        return conversation
    messages = list(conversation.messages)
    if not template.shows_past_calls:
        messages = _with_calls_as_text(messages, call_format)
    description = _description(conversation, call_format)
    if messages and messages[0].get("role") in ("system", "developer"):
        messages[0] = {**messages[0], "content": [*_parts(messages[0]), "", description]}
    else:
        messages.insert(0, {"role": "system", "content": description})
    return replace(conversation, messages=messages, tools=[])


def _with_calls_as_text(originals: list[Object], call_format: CallFormat) -> list[Object]:
    messages: list[Object] = []
    follows_result = False
    for message in originals:
        if message.get("role") == "tool":
            result = ["<tool_response>", *_parts(message), "</tool_response>"]
            if follows_result:  # many templates want the roles to alternate
                result = [*messages.pop()["content"], *result]
            messages.append({"role": "user", "content": result})
        elif message.get("tool_calls"):
            calls = [_spelt(call, call_format) for call in message["tool_calls"]]
            messages.append({**message, "content": [*_parts(message), *calls], "tool_calls": []})
        else:
            messages.append(message)
        follows_result = message.get("role") == "tool"
    return messages


def _description(conversation: Conversation, call_format: CallFormat) -> str:
    tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
    example = call_format.spell("TOOL_NAME", {"PARAMETER": "VALUE"})
    choice = conversation.tool_choice
    if isinstance(choice, NamedTool):
        instruction = f"Call {choice.name} now: reply with its arguments alone, as a JSON object."
    elif choice == "required":
        instruction = f"Call a tool now, like this:\n{example}"
    else:
        instruction = f"To call one, reply like this:\n{example}"
    return f"You have these tools:\n{tools}\n\n{instruction}"


def _parts(message: Object) -> list[object]:
    content = message.get("content") or []
    return content if isinstance(content, list) else [content]


def _spelt(call: Object, call_format: CallFormat) -> str:
    function = call.get("function")
    if not isinstance(function, dict):
        function = call
    return call_format.spell(str(function.get("name")), parsed_arguments(function.get("arguments")))
