"""Writes a generation as one of Anthropic's messages, or as the events of one."""

import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from hotshoe.server.errors import HttpError
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.messages.schemas import MessagesBody
from hotshoe.server.routes.parts import Part, PartsReply
from hotshoe.server.routes.schemas import Object
from hotshoe.server.serving.generation import Generation

# Each kind of part's delta: its type, and the field that holds the text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
# Clients send a thinking block back only if it is signed. Nothing here checks the signature.
_SIGNATURE = "unsigned"


class MessageReply(PartsReply):
    """Each part is one content block."""

    def __init__(self, context: Context[MessagesBody], generation: Generation) -> None:
        super().__init__(generation)
        self._context = context
        self._key = uuid.uuid4().hex[:20]

    def began(self) -> Iterator[Object]:
        yield {"type": "message_start", "message": self._message()}

    def opened(self, part: Part) -> Iterator[Object]:
        yield {"type": "content_block_start", "index": part.index, "content_block": self._block(part)}

    def grew(self, part: Part, piece: str) -> Iterator[Object]:
        kind, field = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, field: piece}}

    def closed(self, part: Part) -> Iterator[Object]:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": part.index, "delta": delta}
        yield {"type": "content_block_stop", "index": part.index}

    def ended(self, whole: Object) -> Iterator[Object]:
        delta = {"stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"]}
        yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def failed(self, error: HttpError) -> Iterator[Object]:
        yield error.anthropic_body()

    async def whole(self) -> Object:
        assert self.last_update is not None
        message = self._message()
        stop_string = self.last_update.output.stop_reason
        if self.was_cut:
            message["stop_reason"] = "max_tokens"
        elif any(part.kind == "tool_call" for part in self.parts):
            message["stop_reason"] = "tool_use"
        elif isinstance(stop_string, str):
            message["stop_reason"] = "stop_sequence"
            message["stop_sequence"] = stop_string
        else:
            message["stop_reason"] = "end_turn"
        return message

    def _message(self) -> Object:
        usage = self.generation.usage
        # Anthropic's input_tokens leaves out the cached ones.
        cached_tokens = usage.cached_tokens if self._context.model.settings.enable_prompt_tokens_details else 0
        return {
            "id": f"msg_{self._context.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model_name,
            "content": [self._block(part) for part in self.parts],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.prompt_tokens - cached_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": cached_tokens,
                "output_tokens": usage.generated_tokens,
            },
        }

    def _block(self, part: Part) -> Object:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": part.text, "signature": "" if part.state == "open" else _SIGNATURE}
        call_id = f"toolu_{self._key}{part.index:04x}"
        return {"type": "tool_use", "id": call_id, "name": part.tool_name, "input": _arguments(part.text)}


def _arguments(text: str) -> object:
    """Of a call that was cut short, return the arguments that are whole."""
    try:
        return from_json(text, allow_partial=True)
    except ValueError:
        return {}
