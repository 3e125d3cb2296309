"""Turns a conversation into a chat template's options, letting through nothing that is the operator's to say."""

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server.serving.calls import Conversation, Object
from hotshoe.server.serving.images import is_image
from hotshoe.server.settings import ModelSettings

# Arguments of transformers' apply_chat_template, which would take them for its own and not as the template's variables.
_RESERVED = {
    *("chat_template", "conversation", "max_length", "messages", "padding", "return_assistant_tokens_mask"),
    *("return_dict", "return_tensors", "tokenize", "tokenizer_kwargs", "truncation"),
}


def template_options(conversation: Conversation, settings: ModelSettings) -> Object:
    """Return the keyword arguments for `RequestFactory.chat`."""
    template = conversation.template
    if template is not None:
        if not settings.trust_request_chat_template:
            reason = "a request may bring its own chat_template only with --trust-request-chat-template"
            raise InvalidRequestError(reason, "chat_template")
        # The engine would take anything else for the path of a file.
        if "{{" not in template and "{%" not in template:
            raise InvalidRequestError("chat_template must be the text of a Jinja template", "chat_template")
    if reserved := _RESERVED.intersection(conversation.template_variables):
        raise InvalidRequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")

    add_generation_prompt = conversation.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not conversation.continue_final_message
    return {
        "chat_template": template,
        "chat_template_kwargs": {**settings.default_chat_template_kwargs, **_variables(conversation)},
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": conversation.continue_final_message,
    }


def characters_in(conversation: Conversation) -> int:
    """Count the text that a template could put in the prompt. Images have limits of their own."""
    count = _characters([_variables(conversation), conversation.template])
    for message in conversation.messages:
        content = message.get("content")
        if isinstance(content, list):
            message = {**message, "content": [part for part in content if not is_image(part)]}
        count += _characters(message)
    return count


def text_of(content: str | list[str | Object] | None) -> str:
    """Return the words of a message's content, which is a text or a list of parts."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part if isinstance(part, str) else str(part.get("text", "")) for part in content)


def _variables(conversation: Conversation) -> Object:
    if not conversation.tools:
        return conversation.template_variables
    return {"tools": conversation.tools, **conversation.template_variables}


def _characters(value: object) -> int:
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value)) + len(value)
    return len(value) if isinstance(value, str) else 1
