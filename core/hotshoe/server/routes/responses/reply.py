"""Writes a generation as a response object, or as the events of one."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Iterator

from hotshoe.server.errors import HttpError
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.parts import Part, PartsReply
from hotshoe.server.routes.responses.schemas import ResponsesBody, TextFormat, TextOptions
from hotshoe.server.routes.schemas import Object
from hotshoe.server.serving.generation import Generation
from hotshoe.server.serving.response_store import StoredResponse

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "tool_call": "fc"}
_STATUSES = {"open": "in_progress", "complete": "completed", "cut": "incomplete"}
_EVENT_NAMES = {"text": "output_text", "reasoning": "reasoning_text", "tool_call": "function_call_arguments"}


class ResponseReply(PartsReply):
    """Each part is one output item."""

    def __init__(self, context: Context[ResponsesBody], generation: Generation, input_items: list[Object]) -> None:
        super().__init__(generation)
        self._context = context
        self._input_items = input_items
        # Not the request's id, which a client may choose and another could guess.
        self._key = uuid.uuid4().hex
        self._created = int(time.time())
        self._sequence_numbers = itertools.count()

    def began(self) -> Iterator[Object]:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def opened(self, part: Part) -> Iterator[Object]:
        yield self._event("output_item.added", output_index=part.index, item=self._item(part))
        if part.kind != "tool_call":
            yield self._event("content_part.added", **self._place(part), part=_content_part(part))

    def grew(self, part: Part, piece: str) -> Iterator[Object]:
        yield self._text_event(part, "delta", delta=piece)

    def closed(self, part: Part) -> Iterator[Object]:
        if part.kind == "tool_call":
            yield self._text_event(part, "done", name=part.tool_name, arguments=part.text)
        else:
            yield self._text_event(part, "done", text=part.text)
            yield self._event("content_part.done", **self._place(part), part=_content_part(part))
        yield self._event("output_item.done", output_index=part.index, item=self._item(part))

    def ended(self, whole: Object) -> Iterator[Object]:
        yield self._event(whole["status"], response=whole)

    def failed(self, error: HttpError) -> Iterator[Object]:
        response = self._response("failed")
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response["error"] = {"code": code, "message": error.message}
        yield self._event("failed", response=response)

    async def whole(self) -> Object:
        response = self._response("incomplete" if self.was_cut else "completed")
        if self.was_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        usage = self.generation.usage
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        if response["store"]:
            await asyncio.to_thread(self._context.store.put, StoredResponse(response, self._input_items))
        return response

    def _response(self, status: str) -> Object:
        body = self._context.body
        params = self.generation.params
        text = body.text or TextOptions()
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "model": self._context.model_name,
            "status": status,
            "output": [self._item(part) for part in self.parts],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": params.max_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "reasoning": body.reasoning,
            "store": body.store is not False,
            "temperature": params.temperature,
            "text": {"format": _format(text.format), "verbosity": text.verbosity},
            "tool_choice": body.model_dump(include={"tool_choice"}, exclude_none=True).get("tool_choice", "auto"),
            "tools": body.tools or [],
            "top_p": params.top_p,
            "truncation": "disabled",
        }

    def _item(self, part: Part) -> Object:
        item = {"id": self._item_id(part), "status": _STATUSES[part.state]}
        if part.kind == "tool_call":
            call_id = f"call_{self._key[:20]}{part.index:04x}"
            return {**item, "type": "function_call", "call_id": call_id, "name": part.tool_name, "arguments": part.text}
        content = [] if part.state == "open" else [_content_part(part)]
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._key}_{part.index}"

    def _place(self, part: Part) -> Object:
        place: Object = {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "tool_call":
            place["content_index"] = 0
        return place

    def _text_event(self, part: Part, stage: str, **details: object) -> Object:
        if part.kind == "text":
            details["logprobs"] = []
        return self._event(f"{_EVENT_NAMES[part.kind]}.{stage}", **self._place(part), **details)

    def _event(self, kind: str, /, **details: object) -> Object:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **details}


def _content_part(part: Part) -> Object:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _format(text_format: TextFormat | None) -> Object:
    if text_format is None:
        return {"type": "text"}
    if text_format.type != "json_schema":
        return {"type": text_format.type}
    return {"schema": {}, **text_format.model_dump(by_alias=True, exclude_none=True)}
