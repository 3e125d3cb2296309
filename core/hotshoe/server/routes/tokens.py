"""POST /tokenize and /detokenize."""

from starlette.responses import Response

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server.http.responses import json_reply, reply_of_size
from hotshoe.server.routes import fields
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.schemas import DetokenizeBody, Templated, TokenizeBody
from hotshoe.server.serving.calls import Conversation, DetokenizeCall, TokenizeCall


async def tokenize(context: Context[TokenizeBody]) -> Response:
    """Return the token ids of a text, or of a conversation as the model would get it."""
    body = context.body
    source = await off_the_loop_if_large(context.caller, _source_of, body)
    call = TokenizeCall(source=source, tokenization={"add_special_tokens": body.add_special_tokens})
    token_ids = await context.model.tokenize(call, context.caller)
    return await off_the_loop_if_large(context.caller, _tokens_reply, context, token_ids)


async def detokenize(context: Context[DetokenizeBody]) -> Response:
    """Return the text of token ids."""
    text = await context.model.detokenize(DetokenizeCall(token_ids=context.body.tokens), context.caller)
    return json_reply({"prompt": text})


def _source_of(body: TokenizeBody) -> str | Conversation:
    if body.prompt is None and body.messages is not None:
        return fields.conversation_of(body, body.messages)
    if body.prompt is None or body.messages is not None:
        raise InvalidRequestError("give either prompt or messages", "prompt")
    for name in Templated.__annotations__:
        if getattr(body, name) and name != "add_generation_prompt":
            raise InvalidRequestError(f"{name} goes with messages, not with prompt", name)
    return body.prompt


def _tokens_reply(context: Context[TokenizeBody], token_ids: list[int]) -> Response:
    model = context.model
    spelt = None
    if context.body.return_token_strs:
        spelt = model.tokenizer.transformers.convert_ids_to_tokens(token_ids)
    reply = {"count": len(token_ids), "max_model_len": model.max_model_len, "tokens": token_ids, "token_strs": spelt}
    return reply_of_size(len(token_ids), reply)
