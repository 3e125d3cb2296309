"""POST /v1/chat/completions."""

import uuid

from starlette.responses import Response

from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.outputs import CompletionOutput, Logprob
from hotshoe.server.routes import fields
from hotshoe.server.routes.choices import ChoicesReply, finite
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.schemas import AllowedToolsChoice, ChatBody, Object, ThinkingSwitch, Tool
from hotshoe.server.serving.calls import GenerationCall, NamedTool
from hotshoe.server.serving.conversations import text_of
from hotshoe.server.serving.generation import ChoiceUpdate, Generation
from hotshoe.text.reply import Reasoning, Text, ToolCall
from hotshoe.text.token_bytes import token_bytes


async def chat_completions(context: Context[ChatBody]) -> Response:
    """Reply to a conversation."""
    call = await off_the_loop_if_large(context.caller, _call_of, context.body)
    call.splits_reasoning = _splits_reasoning(context)
    generation = await context.model.generate(call, context.caller)
    return await _ChatCompletion(context, generation).send()


def _splits_reasoning(context: Context[ChatBody]) -> bool:
    return context.model.settings.engine.reasoning_parser is not None or context.body.include_reasoning is False


def _call_of(body: ChatBody) -> GenerationCall:
    conversation = fields.conversation_of(body, body.messages)
    conversation.parallel_tool_calls = body.parallel_tool_calls is not False
    if isinstance(body.tool_choice, Tool):
        conversation.tool_choice = NamedTool(body.tool_choice.function.name)
    elif isinstance(body.tool_choice, AllowedToolsChoice):
        conversation.tool_choice = body.tool_choice.allowed_tools.mode
        conversation.allowed_tools = [tool.function.name for tool in body.tool_choice.allowed_tools.tools]
    elif body.tool_choice:
        conversation.tool_choice = body.tool_choice

    thinking = _thinking_of(body)
    if thinking:
        enabled = thinking.enabled is not False and thinking.type != "disabled" and thinking.effort != "none"
        variables = fields.thinking_variables(enabled)
        if thinking.effort:
            variables["reasoning_effort"] = thinking.effort
        conversation.template_variables = variables | conversation.template_variables

    sampling = fields.sampling_of(body)
    field_names = {"prompt": "messages", "multi_modal_data": "messages", "logprobs": "top_logprobs"}
    if body.logprobs:
        sampling["logprobs"] = body.top_logprobs or 0
    elif body.top_logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs=true", "top_logprobs")
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
        field_names["max_tokens"] = "max_completion_tokens"
    return GenerationCall(
        source=conversation,
        sampling=sampling,
        constraints=fields.constraints_of(body),
        thinking_budget=thinking.budget_tokens if thinking else None,
        stream=fields.streams(body),
        tokenization=fields.tokenization_of(body),
        field_names=field_names,
    )


def _thinking_of(body: ChatBody) -> ThinkingSwitch | None:
    for given in (body.thinking, body.reasoning, body.enable_thinking, body.think):
        if isinstance(given, bool):
            return ThinkingSwitch(enabled=given)
        if isinstance(given, str):
            return ThinkingSwitch(effort=given)
        if given is not None:
            return given
    return None


class _ChatCompletion(ChoicesReply):
    def __init__(self, context: Context[ChatBody], generation: Generation) -> None:
        body = context.body
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(context, generation, context.heading("chatcmpl", kind))
        self._shows_reasoning = _splits_reasoning(context) and body.include_reasoning is not False
        self._echo = ""
        if body.echo and body.messages[-1].role == "assistant":
            self._echo = text_of(body.messages[-1].content)

    def about_the_prompt(self, update: ChoiceUpdate) -> Object:
        return {"prompt_token_ids": self.prompt_token_ids(update), "prompt_logprobs": self.prompt_logprobs(update)}

    def openings(self) -> list[Object]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self._generation.params.n)]

    def choice(self, update: ChoiceUpdate) -> Object:
        output = update.output
        choice: Object = {
            "index": update.index,
            "logprobs": self._logprobs(output),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self._body.return_token_ids else None,
        }
        if output.finish_reason == "stop" and update.chose_tools:
            choice["finish_reason"] = "tool_calls"

        content = "".join(event.text for event in update.events if isinstance(event, Text))
        if update.first:
            content = self._echo + content
        calls = [event for event in update.events if isinstance(event, ToolCall)]
        reasoning = ""
        if self._shows_reasoning:
            reasoning = "".join(event.text for event in update.events if isinstance(event, Reasoning))
        if self._body.stream:
            choice["delta"] = _delta(content, reasoning, calls)
        else:
            choice["message"] = {**_message(content, calls), "reasoning": reasoning or None}
        return choice

    def _logprobs(self, output: CompletionOutput) -> Object | None:
        if output.logprobs is None:
            return None
        described = []
        for token_id, row in zip(output.token_ids, output.logprobs, strict=True):
            likeliest = sorted(row.items(), key=lambda item: -item[1].logprob)[: self._generation.params.logprobs]
            top = [self._token(*item) for item in likeliest]
            described.append({**self._token(token_id, row[token_id]), "top_logprobs": top})
        return {"content": described, "refusal": None}

    def _token(self, token_id: int, entry: Logprob) -> Object:
        spelt = token_bytes(self._model.tokenizer, token_id)
        return {"token": self.spell(token_id), "logprob": finite(entry), "bytes": list(spelt)}


def _message(content: str, calls: list[ToolCall]) -> Object:
    message: Object = {"role": "assistant", "content": content, "refusal": None, "reasoning": None}
    if calls:
        message["content"] = content or None
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _delta(content: str, reasoning: str, calls: list[ToolCall]) -> Object:
    delta: Object = {}
    if reasoning:
        delta["reasoning"] = reasoning
    if content or not (calls or reasoning):
        delta["content"] = content
    if calls:
        delta["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in calls]
    return delta


def _tool_call(call: ToolCall) -> Object:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
