"""Turns a request's messages into what a chat template takes, letting through nothing that is the operator's to say."""

from typing import Any

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server.routes.context import Call
from hotshoe.server.routes.images import is_image
from hotshoe.server.routes.schemas import Message, Object, Templated

# Arguments of transformers' apply_chat_template, which would take them for its own and not as the template's variables.
_RESERVED = {
    *("chat_template", "conversation", "max_length", "messages", "padding", "return_assistant_tokens_mask"),
    *("return_dict", "return_tensors", "tokenize", "tokenizer_kwargs", "truncation"),
}


def plain(messages: list[Message]) -> list[Object]:
    return [message.model_dump(exclude_none=True) for message in messages]


def template_options(call: Call[Any], messages: list[Object]) -> Object:
    """Return the keyword arguments for `RequestFactory.chat`."""
    body: Templated = call.body
    settings = call.model.settings
    if body.chat_template is not None:
        if not settings.trust_request_chat_template:
            reason = "a request may bring its own chat_template only with --trust-request-chat-template"
            raise InvalidRequestError(reason, "chat_template")
        # The engine would take anything else for the path of a file.
        if "{{" not in body.chat_template and "{%" not in body.chat_template:
            raise InvalidRequestError("chat_template must be the text of a Jinja template", "chat_template")
    if reserved := _RESERVED.intersection(body.chat_template_kwargs or ()):
        raise InvalidRequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")

    variables = body.model_dump(include={"tools", "documents", "reasoning_effort"}, exclude_none=True)
    variables = {name: value for name, value in variables.items() if value} | (body.chat_template_kwargs or {})
    call.check_length(
        _characters([variables, body.chat_template]) + sum(map(_message_characters, messages)), "messages"
    )
    continues = bool(body.continue_final_message)
    return {
        "chat_template": body.chat_template,
        "chat_template_kwargs": {**settings.default_chat_template_kwargs, **variables},
        "add_generation_prompt": not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        "continue_final_message": continues,
    }


def _message_characters(message: Object) -> int:
    """Images have limits of their own."""
    if not isinstance(parts := message.get("content"), list):
        return _characters(message)
    return _characters({**message, "content": [part for part in parts if not is_image(part)]})


def _characters(value: object) -> int:
    """Count the text that a template could put in the prompt."""
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value)) + len(value)
    return len(value) if isinstance(value, str) else 1
