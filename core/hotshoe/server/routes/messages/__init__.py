"""POST /v1/messages and /v1/messages/count_tokens."""

from starlette.responses import Response

from hotshoe.server.http.responses import json_reply
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.messages.reply import MessageReply
from hotshoe.server.routes.messages.request import call_of, conversation_of
from hotshoe.server.routes.messages.schemas import MessagesBody
from hotshoe.server.serving.calls import TokenizeCall

__all__ = ["MessagesBody", "count_tokens", "create_message"]


async def create_message(context: Context[MessagesBody]) -> Response:
    """Reply to a conversation, in the shape of Anthropic's Messages."""
    call = await off_the_loop_if_large(context.caller, call_of, context.body)
    generation = await context.model.generate(call, context.caller)
    return await MessageReply(context, generation).send(stream=bool(context.body.stream))


async def count_tokens(context: Context[MessagesBody]) -> Response:
    """Count the tokens of the prompt that /v1/messages would make."""
    conversation = await off_the_loop_if_large(context.caller, conversation_of, context.body)
    token_ids = await context.model.tokenize(TokenizeCall(source=conversation), context.caller)
    return json_reply({"input_tokens": len(token_ids)})
