"""Decides what grammar binds a reply, and how its text is read into events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe.server.serving.calls import Conversation, GenerationCall, NamedTool, Object
from hotshoe.server.settings import ModelSettings
from hotshoe.text import tool_calls
from hotshoe.text.chat import read_template
from hotshoe.text.reply import ReplyReader
from hotshoe.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyPlan:
    """How one call's replies are made and read."""

    constraints: Mapping[str, Object]
    """As in `GenerationCall`, with what the choice of tools adds."""
    new_reader: Callable[[], ReplyReader] = ReplyReader
    sampling: Object = field(default_factory=dict)
    """The fields of `SamplingParams` that the reader depends on."""


class ReplyFormat:
    """How one model writes its replies."""

    def __init__(self, settings: ModelSettings, tokenizer: Tokenizer) -> None:
        self._name = settings.served_model_name[0]
        self._tokenizer = tokenizer
        self._tool_style: str | None = None
        if settings.enable_auto_tool_choice is not False:
            template = _chat_template(settings, tokenizer)
            self._tool_style = settings.tool_call_parser or tool_calls.style_of_template(template)
        if settings.enable_auto_tool_choice and not self._tool_style:
            raise ConfigurationError("the chat template shows no known style of tool call; set --tool-call-parser")

    def plan(self, call: GenerationCall) -> ReplyPlan:
        conversation = call.source
        if not isinstance(conversation, Conversation):
            return ReplyPlan(call.constraints)
        tools = {tool["function"]["name"]: tool["function"].get("parameters") for tool in conversation.tools}
        choice = conversation.tool_choice
        if choice == "none" or (choice == "auto" and not tools):
            return ReplyPlan(call.constraints)
        if not tools:
            raise InvalidRequestError("this tool_choice needs tools", "tool_choice")
        if isinstance(choice, NamedTool):
            if choice.name not in tools:
                reason = f"tool_choice names {choice.name!r}, which is not among the tools"
                raise InvalidRequestError(reason, "tool_choice")
            schema = tool_calls.arguments_schema(tools[choice.name])
            reader = partial(tool_calls.NamedReader, choice.name)
            return ReplyPlan({**call.constraints, "tools": {"json": schema}}, reader)
        if choice == "required":
            schema = tool_calls.calls_schema(tools, several=conversation.parallel_tool_calls)
            return ReplyPlan({**call.constraints, "tools": {"json": schema}}, tool_calls.ListReader)
        if call.constraints:  # the grammar leaves no room for a call
            return ReplyPlan(call.constraints)
        return self._free_choice()

    def _free_choice(self) -> ReplyPlan:
        if self._tool_style is None:
            reason = (
                f'tool_choice "auto" needs the server to know how {self._name} writes a call '
                '(--enable-auto-tool-choice --tool-call-parser); "required" and a named tool work with any model'
            )
            raise InvalidRequestError(reason, "tool_choice")
        reader = tool_calls.STYLES[self._tool_style]
        if reader is tool_calls.HermesReader and self._is_special(tool_calls.HermesReader.OPENING):
            return ReplyPlan({}, reader, {"skip_special_tokens": False})
        return ReplyPlan({}, reader)

    def _is_special(self, token: str) -> bool:
        tokenizer = self._tokenizer.transformers
        token_id = tokenizer.convert_tokens_to_ids(token)
        return token_id != tokenizer.unk_token_id and token_id in self._tokenizer.special_ids


def _chat_template(settings: ModelSettings, tokenizer: Tokenizer) -> str:
    template = read_template(settings.engine.chat_template) or tokenizer.transformers.chat_template or ""
    if isinstance(template, dict):
        return str(template.get("tool_use") or template.get("default"))
    return str(template)
