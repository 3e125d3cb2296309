"""POST /v1/chat/completions."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial

from starlette.responses import Response

from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.outputs import CompletionOutput, Logprob, RequestOutput
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.server.routes import conversations, generation
from hotshoe.server.routes.context import Call
from hotshoe.server.routes.images import check_pixels, inline_images
from hotshoe.server.routes.schemas import ChatBody, Object, Tool
from hotshoe.text import tool_calls
from hotshoe.text.token_bytes import token_bytes
from hotshoe.text.tool_calls import CallPart, CallReader


async def chat_completions(call: Call[ChatBody]) -> Response:
    """Reply to a conversation."""
    body, calls = call.body, call.model.calls
    constraints = generation.constraints_of(body)
    new_reader = _plan_tool_calls(call, constraints)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs=true", "top_logprobs")
    fixed: Object = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    fields = {"prompt": "messages", "multi_modal_data": "messages", "logprobs": "top_logprobs"}
    fields |= generation.constraint_fields(constraints)
    if body.max_completion_tokens is not None:
        fixed["max_tokens"], fields["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
    if new_reader is tool_calls.HermesReader and _hides_call_tags(call):
        fixed["skip_special_tokens"] = False
    messages = conversations.plain(body.messages)
    await inline_images(call, messages)
    if constraints:
        call.lane = "grammar"

    def make() -> _ChatCompletion:
        params = generation.sampling_params(call, constraints, {"max_tokens": None}, **fixed)
        chat = partial(calls.chat, **conversations.template_options(call, messages))
        check_pixels(messages)
        return _ChatCompletion(call, generation.make_requests(call, [messages], params, chat), new_reader)

    return await (await call.prepare(make, fields=fields)).send()


def _plan_tool_calls(call: Call[ChatBody], constraints: dict[str, Object]) -> Callable[[], CallReader]:
    """Add the grammar that `tool_choice` needs to `constraints`, and say how to read what the model will write."""
    body = call.body
    tools = {tool.function.name: tool.function.parameters for tool in body.tools or ()}
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not tools):
        return CallReader
    if not tools:
        raise InvalidRequestError("this tool_choice needs tools", "tool_choice")
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in tools:
            raise InvalidRequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
        constraints["tools"] = {"json": tool_calls.arguments_schema(tools[name])}
        return partial(tool_calls.NamedReader, name)
    if choice == "required":
        constraints["tools"] = {"json": tool_calls.calls_schema(tools, several=body.parallel_tool_calls is not False)}
        return tool_calls.ListReader
    if constraints:  # the grammar leaves no room for a call
        return CallReader
    if call.model.tool_style is None:
        reason = (
            f'tool_choice "auto" needs the server to know how {call.model.name} writes a call '
            '(--enable-auto-tool-choice --tool-call-parser); "required" and a named tool work with any model'
        )
        raise InvalidRequestError(reason, "tool_choice")
    return tool_calls.STYLES[call.model.tool_style]


def _hides_call_tags(call: Call[ChatBody]) -> bool:
    tokenizer = call.model.calls.runtime.tokenizer
    return tokenizer.transformers.convert_tokens_to_ids(tool_calls.HermesReader.OPENING) in (
        tokenizer.special_ids - {tokenizer.transformers.unk_token_id}
    )


class _ChatCompletion(generation.Reply):
    def __init__(
        self, call: Call[ChatBody], requests: Sequence[GenerationRequest], new_reader: Callable[[], CallReader]
    ) -> None:
        super().__init__(call, requests)
        body, last = call.body, call.body.messages[-1]
        parts = [last.content or ""] if not isinstance(last.content, list) else last.content
        said = "\n".join(part if isinstance(part, str) else str(part.get("text", "")) for part in parts)
        self._new_reader = new_reader
        self._readers: dict[int, CallReader] = {}
        self._one_call_only = body.parallel_tool_calls is False
        self._alternatives = requests[0].params.logprobs or 0
        self._echo = said if body.echo and last.role == "assistant" else ""

    def heading(self) -> Object:
        return self._call.heading("chatcmpl", "chat.completion.chunk" if self._body.stream else "chat.completion")

    def about_the_prompt(self, news: RequestOutput) -> Object:
        fields = {
            "prompt_token_ids": news.prompt_token_ids if self._body.return_token_ids else None,
            "prompt_logprobs": self.prompt_logprobs(news),
        }
        return {name: value for name, value in fields.items() if value}

    def choices(self, index: int, news: RequestOutput, sample: CompletionOutput) -> list[Object]:
        first = index not in self._readers
        if first:
            self._readers[index] = self._new_reader()
        reader = self._readers[index]
        content, parts = reader.read(sample.text, last=sample.finished())
        content = self._echo * first + content
        calls = [_call(part) for part in parts if not (self._one_call_only and part.index)]
        choice: Object = {
            "index": index,
            "logprobs": None if sample.logprobs is None else {"content": self._logprobs(sample)},
            "finish_reason": "tool_calls" if sample.finish_reason == "stop" and reader.chose else sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = sample.token_ids
        said: Object = {"tool_calls": calls} if calls else {}
        if not self._body.stream:
            for each in calls:
                del each["index"]
            return [{**choice, "message": {"role": "assistant", "content": content or (None if calls else ""), **said}}]
        choice["delta"] = {"content": content, **said} if content or not calls else said
        opening = {
            "index": index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return [opening, choice] if first else [choice]

    def _logprobs(self, sample: CompletionOutput) -> list[Object]:
        described = []
        for token_id, row in zip(sample.token_ids, sample.logprobs or (), strict=True):
            likeliest = sorted(row, key=lambda each: -row[each].logprob)[: self._alternatives]
            top = [self._token(each, row[each]) for each in likeliest]
            described.append({**self._token(token_id, row[token_id]), "top_logprobs": top})
        return described

    def _token(self, token_id: int, entry: Logprob) -> Object:
        spelt = token_bytes(self._requests[0].tokenizer, token_id)
        return {"token": self.spell(token_id), "logprob": generation.finite(entry), "bytes": list(spelt)}


def _call(part: CallPart) -> Object:
    if part.name is None:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    return {
        "index": part.index,
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": part.name, "arguments": part.arguments},
    }
