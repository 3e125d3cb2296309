"""Every route that calls a model."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from starlette.responses import Response

from hotshoe.plugin import Task
from hotshoe.server.routes import cohere, messages, pooling, responses, schemas, tei, tokens
from hotshoe.server.routes.chat import chat_completions
from hotshoe.server.routes.completions import completions
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.encode import EncodeBody, encode

ANY_TASK: tuple[Task, ...] = ("generate", "embed", "classify")
_GENERATES: tuple[Task, ...] = ("generate",)
_POOLS: tuple[Task, ...] = ("embed", "classify")
# SageMaker sends every kind of body to this one path.
_SAGEMAKER = "/invocations"


class Route(NamedTuple):
    """A shape of body, and what answers it. Where several share a path, the first that suits a body takes it."""

    paths: tuple[str, ...]
    shape: type[schemas.Body]
    tasks: tuple[Task, ...]
    answer: Callable[[Context[Any]], Awaitable[Response]]


ROUTES = (
    Route(("/v1/chat/completions", _SAGEMAKER), schemas.ChatBody, _GENERATES, chat_completions),
    Route(("/v1/completions", _SAGEMAKER), schemas.CompletionBody, _GENERATES, completions),
    Route(("/v1/responses",), responses.ResponsesBody, _GENERATES, responses.create_response),
    Route(("/v1/messages",), messages.MessagesBody, _GENERATES, messages.create_message),
    Route(("/v1/messages/count_tokens",), messages.MessagesBody, _GENERATES, messages.count_tokens),
    Route(("/v1/embeddings", _SAGEMAKER), schemas.EmbeddingBody, ("embed",), pooling.embeddings),
    Route(("/v1/embeddings", _SAGEMAKER), schemas.ChatEmbeddingBody, ("embed",), pooling.embeddings),
    Route(("/classify", "/v1/classify", _SAGEMAKER), schemas.ClassifyBody, ("classify",), pooling.classify),
    Route(("/rerank", "/v1/rerank", "/v2/rerank", _SAGEMAKER), schemas.RerankBody, _POOLS, pooling.rerank),
    Route(("/embed", _SAGEMAKER), schemas.TeiEmbedBody, ("embed",), tei.embed),
    Route(("/rerank", _SAGEMAKER), schemas.TeiRerankBody, _POOLS, tei.rerank),
    Route(("/score", "/v1/score", _SAGEMAKER), schemas.ScoreBody, _POOLS, pooling.score),
    Route(("/pooling",), EncodeBody, _POOLS, encode),
    Route(("/v2/embed",), schemas.CohereEmbedBody, ("embed",), cohere.embed),
    Route(("/tokenize",), schemas.TokenizeBody, ANY_TASK, tokens.tokenize),
    Route(("/detokenize",), schemas.DetokenizeBody, ANY_TASK, tokens.detokenize),
)


def routes_by_path() -> dict[str, list[Route]]:
    by_path: dict[str, list[Route]] = {}
    for route in ROUTES:
        for path in route.paths:
            by_path.setdefault(path, []).append(route)
    return by_path
