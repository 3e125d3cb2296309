"""POST /tokenize and /detokenize."""

from starlette.responses import Response

from hotshoe._types.errors import InvalidRequestError
from hotshoe.engine.prompts import Tokenization, in_vocabulary
from hotshoe.server.http.responses import json_reply
from hotshoe.server.routes import conversations
from hotshoe.server.routes.context import Call
from hotshoe.server.routes.images import check_pixels, inline_images
from hotshoe.server.routes.schemas import DetokenizeBody, Templated, TokenizeBody


async def tokenize(call: Call[TokenizeBody]) -> Response:
    """Return the token ids of a text, or of a conversation as the model would get it."""
    body, runtime = call.body, call.model.calls.runtime

    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    if body.prompt is not None:
        for name in Templated.__annotations__:
            if getattr(body, name) and name != "add_generation_prompt":
                raise InvalidRequestError(f"{name} goes with messages, not with prompt", name)
    messages = conversations.plain(body.messages or [])
    await inline_images(call, messages)

    def encode() -> list[int]:
        if body.prompt is not None:
            call.check_length(len(body.prompt), "prompt")
            return runtime.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)[0]
        input_processor, options = runtime.generation(), conversations.template_options(call, messages)
        check_pixels(messages)
        template, variables = options.pop("chat_template"), options.pop("chat_template_kwargs")
        prompt = input_processor.chat_prompt(messages, template, options | variables)
        return input_processor.tokenize(prompt, Tokenization(add_special_tokens=bool(body.add_special_tokens)))[1]

    def answer() -> Response:
        tokens = encode()
        spelt = runtime.tokenizer.transformers.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return json_reply(
            {"count": len(tokens), "max_model_len": call.model.context, "tokens": tokens, "token_strs": spelt}
        )

    return await call.prepare(answer)


async def detokenize(call: Call[DetokenizeBody]) -> Response:
    """Return the text of token ids."""
    tokenizer = call.model.calls.runtime.tokenizer

    def answer() -> Response:
        call.check_length(len(call.body.tokens), "tokens", "ids")
        token_ids = in_vocabulary(call.body.tokens, len(tokenizer.transformers), "tokens")
        return json_reply({"prompt": tokenizer.decode(token_ids)})

    return await call.prepare(answer)
