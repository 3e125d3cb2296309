"""One chat template: what it can take, found by trying it, and conversations fitted to that."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from hotshoe._types.errors import InvalidRequestError
from hotshoe.text.content_parts import IMAGE, with_parts
from hotshoe.text.control_tokens import ControlTokens
from hotshoe.text.tokenizer import Tokenizer

Message = dict[str, Any]

_logger = logging.getLogger("hotshoe")

_REMEMBERED_TEMPLATES = 16
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_INSTRUCTING_ROLES = ("system", "developer")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")

_PROBE = "probe7"
_USER = {"role": "user", "content": "question"}
_ASSISTANT = {"role": "assistant", "content": "answer"}
_SYSTEM = {"role": "system", "content": _PROBE}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": _NO_PARAMETERS}}


class ChatTemplates:
    """The templates that one model is used with."""

    def __init__(self, tokenizer: Tokenizer, default: str | None) -> None:
        self._tokenizer = tokenizer
        self._default = default
        self._of_text = lru_cache(_REMEMBERED_TEMPLATES)(lambda text: ChatTemplate(tokenizer, text))

    def get(self, own: str | None = None, *, with_tools: bool) -> "ChatTemplate":
        """Return the caller's own template, or the operator's, or the checkpoint's. Its text is empty with none."""
        text = own or self._default or self._tokenizer.transformers.chat_template or ""
        if isinstance(text, dict):
            text = text.get("tool_use" if with_tools and "tool_use" in text else "default", "")
        return self._of_text(text)


class ChatTemplate:
    """Renders conversations in Chat Completions' shape, whatever shape the template was written for.

    A message is changed only where the template would otherwise fail, or lose some of it.
    """

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self.text = text
        self._tokenizer = tokenizer
        self._has_warned = False

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        messages = [self._fitted(message) for message in self._with_instructions_placed(messages)]
        tools = options.get("tools")
        if tools and isinstance(tools, list | tuple):
            if self._needs_whole_tools:
                options = {**options, "tools": [_whole_tool(tool) for tool in tools]}
            if not self.shows_tools and not self._has_warned:
                self._has_warned = True
                _logger.warning("the chat template ignores tools, so the model does not see them")
        messages = [with_parts(message, always=self._needs_parts) for message in messages]
        return self._tokenizer.render_chat(messages, self.text or None, options)

    def image_marker(self, marker: str) -> str:
        """Return what an image should leave in a message: `IMAGE` if the template writes `marker` for one itself."""
        return IMAGE if marker in self._prompt_with_image else marker

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The special tokens, and the other added ones that this template writes, unless they are mere words."""
        added = self._tokenizer.transformers.added_tokens_decoder.values()
        return ControlTokens(
            token.content
            for token in added
            if token.special or (token.content in self.text and re.search(r"[^\w\s]", token.content))
        )

    @cached_property
    def shows_tools(self) -> bool:
        prompt = self._try([_USER], tools=[_TOOL])
        return not self._can_be_tried or not prompt or _PROBE in prompt

    @cached_property
    def shows_past_calls(self) -> bool:
        prompt = self._try_call("{}" if self._needs_text_arguments else {})
        return _PROBE in prompt and "result" in prompt

    def _with_instructions_placed(self, messages: list[Message]) -> list[Message]:
        """Give system and developer messages a role and a place in which the template shows them."""
        if not re.search(r"""["']developer["']""", self.text):
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        instructing = [message for message in messages if message["role"] in _INSTRUCTING_ROLES]
        if not instructing or not all(isinstance(message["content"], str) for message in instructing):
            return messages
        later_roles = {message["role"] for message in messages[1:]}.intersection(_INSTRUCTING_ROLES)
        if self._shows_first_system and later_roles <= self._later_roles_shown:
            return messages
        instructions = "\n\n".join(message["content"] for message in instructing)
        others = [message for message in messages if message["role"] not in _INSTRUCTING_ROLES]
        if self._shows_first_system:
            return [{**instructing[0], "content": instructions}, *others]
        if others and others[0]["role"] == "user":
            return [{**others[0], "content": f"{instructions}\n\n{others[0]['content']}"}, *others[1:]]
        return [{"role": "user", "content": instructions}, *others]

    def _fitted(self, message: Message) -> Message:
        message = dict(message)
        reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
        if message["role"] == "assistant" and isinstance(reasoning, str):
            if message.get("tool_calls") and message["content"] and self._refuses_text_beside_reasoning:
                reasoning = f"{reasoning}\n\n{message['content']}"
                message["content"] = ""
                message.update((key, reasoning) for key in _REASONING_KEYS if key in message)
            message.update((key, reasoning) for key in _REASONING_KEYS if key in self.text)
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [self._fitted_call(call) for call in message["tool_calls"]]
        if "tool_call_id" in message and self._needs_short_ids:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        return message

    def _fitted_call(self, call: Any) -> Any:
        if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
            return call
        fitted = dict(call)
        arguments = call["function"].get("arguments")
        if not self._needs_text_arguments:
            arguments = parsed_arguments(arguments)
        elif not (isinstance(arguments, str) and parsed_arguments(arguments)):
            arguments = json.dumps(parsed_arguments(arguments), ensure_ascii=False, default=str)
        fitted["function"] = {**call["function"], "arguments": arguments}
        if self._needs_short_ids:
            fitted["id"] = _short_id(call.get("id"))
        return fitted

    @cached_property
    def _prompt_with_image(self) -> str:
        return self._try([{"role": "user", "content": f"{IMAGE}\n{_PROBE}"}])

    @cached_property
    def _needs_parts(self) -> bool:
        """Given a string, such a template fails or leaves the text out."""
        question = _USER["content"]
        return question not in self._try_as_is([_USER]) and question in self._try_as_is(
            [with_parts(_USER, always=True)]
        )

    @cached_property
    def _can_be_tried(self) -> bool:
        """False for a template that needs more than a question, such as variables. It gets messages as they are."""
        return _USER["content"] in self._try([_USER])

    @cached_property
    def _shows_first_system(self) -> bool:
        return not self._can_be_tried or _PROBE in self._try([_SYSTEM, _USER])

    @cached_property
    def _later_roles_shown(self) -> set[str]:
        """The roles whose instructions are shown even where they are not the first message."""
        first = {"role": "system", "content": "rules"}
        shown = set()
        for role in _INSTRUCTING_ROLES:
            later = {"role": role, "content": _PROBE}
            prompts = [self._try([first, later, _USER]), self._try([first, _USER, _ASSISTANT, later, _USER])]
            if not self._can_be_tried or all(_PROBE in prompt and "rules" in prompt for prompt in prompts):
                shown.add(role)
        return shown

    @cached_property
    def _needs_text_arguments(self) -> bool:
        """With a dict, such a template fails, or prints Python's spelling of it."""
        arguments = {_PROBE: "value"}
        with_dict = self._try_call(arguments)
        if with_dict and repr(arguments) not in with_dict:
            return False
        return json.dumps(arguments) in self._try_call(json.dumps(arguments))

    @cached_property
    def _needs_short_ids(self) -> bool:
        arguments: object = "{}" if self._needs_text_arguments else {}
        return bool(self._try_call(arguments)) and not self._try_call(arguments, call_id="call_" + 24 * "a")

    @cached_property
    def _refuses_text_beside_reasoning(self) -> bool:
        reasoning = dict.fromkeys(_REASONING_KEYS, "thought")
        return bool(self._try_call({}, **reasoning)) and not self._try_call({}, content="text", **reasoning)

    @cached_property
    def _needs_whole_tools(self) -> bool:
        bare = {"type": "function", "function": {"name": _PROBE}}
        return bool(self._try([_USER], tools=[_TOOL])) and not self._try([_USER], tools=[bare])

    def _try_call(self, arguments: object, call_id: str = "a1b2c3d4e", **fields: str) -> str:
        call = {"id": call_id, "type": "function", "function": {"name": _PROBE, "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call], **fields}
        result = {"role": "tool", "tool_call_id": call_id, "name": "tool", "content": "result"}
        return self._try([_USER, calling, result], tools=[_TOOL])

    def _try(self, messages: list[Any], **options: object) -> str:
        return self._try_as_is([with_parts(message, always=self._needs_parts) for message in messages], **options)

    def _try_as_is(self, messages: list[Any], **options: object) -> str:
        """Return the prompt, which is empty if the template fails."""
        try:
            return self._tokenizer.render_chat(messages, self.text or None, {"add_generation_prompt": True, **options})
        except InvalidRequestError:
            return ""


def parsed_arguments(arguments: object) -> Mapping[str, Any]:
    """Return a past call's arguments. Those that were cut short are empty, or no later turn could be rendered."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {}
    return arguments if isinstance(arguments, Mapping) else {}


def _short_id(call_id: object) -> str:
    if isinstance(call_id, str) and _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _whole_tool(tool: Any) -> Any:
    """Add the fields that OpenAI lets a client leave out."""
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", _NO_PARAMETERS)
    return {**tool, "function": function}
