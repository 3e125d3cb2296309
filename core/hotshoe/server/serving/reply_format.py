"""Decides what grammar binds a reply, and how its text is read into events."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe.engine.generation.reply_rules import ReplyRules
from hotshoe.server.serving.calls import Conversation, GenerationCall, NamedTool, Object
from hotshoe.server.serving.conversations import text_of
from hotshoe.server.settings import ModelSettings
from hotshoe.text import call_formats, declared_formats, reasoning, schemas
from hotshoe.text.call_arguments import Tools
from hotshoe.text.call_formats import CallFormat
from hotshoe.text.chat import read_template
from hotshoe.text.chat_template import ChatTemplates
from hotshoe.text.reasoning import HarmonyReader, ReasoningCounter, ReasoningFormat, ReasoningReader
from hotshoe.text.reply import ReplyReader
from hotshoe.text.tokenizer import Tokenizer
from hotshoe.text.tool_calls import CallReader, NamedReader


@dataclass(frozen=True)
class ReplyPlan:
    """How one call's replies are made and read."""

    constraints: Mapping[str, Object]
    """As in `GenerationCall`, or what the choice of tools puts in their place."""
    rules: ReplyRules
    new_answer_reader: Callable[[], ReplyReader] = ReplyReader
    call_format: CallFormat | None = None
    """How the model is to write a call, if it may make one."""
    splits_reasoning: bool = False

    def new_reader(self, prompt_token_ids: Sequence[int], tokenizer: Tokenizer) -> ReplyReader:
        answer = self.new_answer_reader()
        markers = self.rules.reasoning
        phase = self.rules.phase_after(prompt_token_ids, tokenizer)
        if markers is reasoning.HARMONY:
            return HarmonyReader(phase, answer, splits=self.splits_reasoning)
        if markers is not None:
            return ReasoningReader(markers, phase, answer, splits=self.splits_reasoning)
        return answer

    def new_counter(self, prompt_token_ids: Sequence[int], tokenizer: Tokenizer) -> ReasoningCounter | None:
        if self.rules.reasoning is None or not self.splits_reasoning:
            return None
        return ReasoningCounter(self.rules.reasoning, self.rules.phase_after(prompt_token_ids, tokenizer))


class ReplyFormat:
    """How one model writes its replies."""

    def __init__(self, settings: ModelSettings, tokenizer: Tokenizer) -> None:
        self._name = settings.served_model_name[0]
        template = ChatTemplates(tokenizer, read_template(settings.engine.chat_template)).get(with_tools=True).text
        self.calls: CallFormat | None = None
        """How it writes a call of its own accord, if that is known and allowed."""
        if settings.tool_call_parser and settings.enable_auto_tool_choice is not False:
            self.calls = call_formats.FORMATS[settings.tool_call_parser]
        elif settings.enable_auto_tool_choice is not False:
            self.calls = call_formats.format_of_template(template) or declared_formats.call_format(tokenizer)
        if settings.enable_auto_tool_choice and not self.calls:
            raise ConfigurationError("the chat template shows no known style of tool call; set --tool-call-parser")
        self._reasoning = reasoning.reasoning_format(settings.engine.reasoning_parser, template, tokenizer)
        if self.calls is call_formats.HARMONY:  # its calls and its reasoning are messages of one kind
            self._reasoning = reasoning.HARMONY
        self._call_token_ids = tokenizer.special_ids_in(self.calls.markers if self.calls else ())
        self._reasoning_token_ids = tokenizer.special_ids_in(self._reasoning.markers if self._reasoning else ())

    def plan(self, call: GenerationCall) -> ReplyPlan:
        conversation = call.source
        if not isinstance(conversation, Conversation):
            return ReplyPlan(call.constraints, ReplyRules())
        plan = partial(ReplyPlan, splits_reasoning=call.splits_reasoning)
        # Where reasoning is not split off, a grammar binds the whole reply, since all of that is the client's content.
        split_reasoning = self._reasoning if call.splits_reasoning else None
        rules = self._rules(conversation, split_reasoning)
        tools = _callable_tools(conversation)
        choice = conversation.tool_choice
        if choice == "none" or (choice == "auto" and not tools):
            return plan(call.constraints, rules)
        if choice != "auto":
            schema, new_reader = _forced(conversation, tools)
            return plan({"tools": {"json": schema}}, rules, new_reader, call_formats.FORCED_LIST)
        if self.calls is None:
            if call.constraints:
                return plan(call.constraints, rules)
            reason = (
                f'tool_choice "auto" needs the server to know how {self._name} writes a call '
                '(--enable-auto-tool-choice --tool-call-parser); "required" and a named tool work with any model'
            )
            raise InvalidRequestError(reason, "tool_choice")

        # Even reasoning that stays in the content is read, so that a call which the model only considers is not made.
        read_reasoning = self._reasoning
        if call.constraints and self.calls is not call_formats.HARMONY:
            read_reasoning = split_reasoning
        rules = self._rules(conversation, read_reasoning, self.calls.starts_for(tools))
        new_reader = partial(CallReader, self.calls, tools, conversation.allowed_tools)
        return plan(call.constraints, rules, new_reader, self.calls)

    def _rules(
        self, conversation: Conversation, markers: ReasoningFormat | None, call_starts: tuple[str, ...] = ()
    ) -> ReplyRules:
        kept = self._reasoning_token_ids if markers else frozenset()
        if call_starts:
            kept |= self._call_token_ids
        return ReplyRules(markers, _prefill(conversation), call_starts, kept)


def _callable_tools(conversation: Conversation) -> Tools:
    tools = {tool["function"]["name"]: tool["function"].get("parameters") for tool in conversation.tools}
    names = conversation.allowed_tools
    if isinstance(conversation.tool_choice, NamedTool):
        names = [conversation.tool_choice.name]
    if conversation.tool_choice not in ("none", "auto") and (not tools or names == []):
        raise InvalidRequestError("this tool_choice needs tools", "tool_choice")
    if names is None:
        return tools
    for name in names:
        if name not in tools:
            raise InvalidRequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    return {name: tools[name] for name in names}


def _forced(conversation: Conversation, tools: Tools) -> tuple[Object, Callable[[], ReplyReader]]:
    """Return the schema that makes a reply into calls, and what reads them."""
    choice = conversation.tool_choice
    if isinstance(choice, NamedTool):
        return schemas.arguments_schema(tools[choice.name]), partial(NamedReader, choice.name)
    schema = schemas.calls_schema(tools, several=conversation.parallel_tool_calls)
    return schema, partial(CallReader, call_formats.FORCED_LIST, tools)


def _prefill(conversation: Conversation) -> str:
    if not conversation.continue_final_message or not conversation.messages:
        return ""
    return text_of(conversation.messages[-1].get("content"))
