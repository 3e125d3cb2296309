"""What `LLM`, `AsyncLLM` and the commands share: turning a call's arguments into requests, and those into results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from hotshoe._types import vllm_compat
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import EngineError, InvalidRequestError
from hotshoe._types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from hotshoe._util.validation import refuse_options
from hotshoe.engine.pooling.task import normalised
from hotshoe.engine.prompts import Tokenization, split_prompt
from hotshoe.engine.startup.launch import launch

if TYPE_CHECKING:
    from hotshoe.engine.generation.request import GenerationRequest
    from hotshoe.engine.pooling.task import PoolingRequest
    from hotshoe.engine.startup.build import Runtime
    from hotshoe.plugin import Task

RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT", RequestOutput, EmbeddingRequestOutput, ClassificationRequestOutput, ScoringRequestOutput)


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    refuse_options(options, (), vllm_compat.CALL, InvalidRequestError)


class RequestFactory:
    """Each method checks all its prompts before it returns any request."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._ids = map(str, itertools.count())

    @classmethod
    def load(cls, args: EngineArgs) -> RequestFactory:
        return cls(launch(args))

    def generate(self, prompts: Sequence[object], params: object, tokenization: object) -> list[GenerationRequest]:
        input_processor, options = self.runtime.generation(), Tokenization.parse(tokenization)
        return _each(
            prompts, params, lambda prompt, own: input_processor.request(next(self._ids), prompt, own, options)
        )

    def chat(
        self,
        conversations: Sequence[object],
        params: object,
        tokenization: object = None,
        *,
        chat_template: object = None,
        chat_template_kwargs: object = None,
        **variables: object,
    ) -> list[GenerationRequest]:
        input_processor, options = self.runtime.generation(), Tokenization.parse(tokenization)
        options = replace(options, add_special_tokens=bool(options.add_special_tokens))
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise InvalidRequestError("chat_template_kwargs must be a dict", "chat_template_kwargs")
        variables = {"add_generation_prompt": True, **variables, **(chat_template_kwargs or {})}
        if variables["add_generation_prompt"] and variables.get("continue_final_message"):
            reason = "continue_final_message needs add_generation_prompt=False"
            raise InvalidRequestError(reason, "continue_final_message")

        def request(conversation: object, own: object) -> GenerationRequest:
            prompt = input_processor.chat_prompt(conversation, chat_template, variables)
            try:
                return input_processor.request(next(self._ids), prompt, own, options)
            except InvalidRequestError as error:
                param = "messages" if error.param == "multi_modal_data" else error.param
                raise InvalidRequestError(error.reason, param) from None

        return _each(conversations, params, request)

    def pool(self, task: Task, prompts: Sequence[object], params: object, tokenization: object) -> list[PoolingRequest]:
        input_processor, options = self.runtime.pooling(task), Tokenization.parse(tokenization)
        return _each(
            prompts, params, lambda prompt, own: input_processor.request(next(self._ids), prompt, own, options)
        )

    def score(
        self, queries: Sequence[object], documents: Sequence[object], params: object, tokenization: object
    ) -> list[tuple[PoolingRequest, ...]]:
        """Return for each pair one request to a cross-encoder, or two for the embeddings to compare."""
        task = self.runtime.task
        if task == "generate":
            raise self.runtime.wrong_task("score")
        if len(queries) not in (1, len(documents)):
            counts = f"{len(queries)} queries and {len(documents)} documents"
            raise InvalidRequestError(f"score takes one query, or one for each document, not {counts}", "data_1")
        input_processor, options = self.runtime.pooling(task), Tokenization.parse(tokenization)
        if task == "classify" and input_processor.output_size != 1:
            raise InvalidRequestError(
                f"score needs a model with one label, and this has {input_processor.output_size}", "model"
            )
        embedded: dict[tuple[int, int], PoolingRequest] = {}

        def requests(pair: Any, own: object) -> tuple[PoolingRequest, ...]:
            if task == "embed":
                # A query that is shared by the documents is embedded once.
                for side in pair:
                    if (id(side), id(own)) not in embedded:
                        embedded[id(side), id(own)] = input_processor.request(next(self._ids), side, own, options)
                return tuple(embedded[id(side), id(own)] for side in pair)
            (query, query_ids), (document, document_ids) = map(split_prompt, pair)
            if query_ids is not None or document_ids is not None:
                raise InvalidRequestError("a cross-encoder scores texts, not token ids", "prompt")
            return (input_processor.request(next(self._ids), query, own, options, pair=document),)

        return _each(list(zip(itertools.cycle(queries), documents)), params, requests)


def as_list(prompts: object) -> list[object]:
    """Accept one prompt or several."""
    return (
        list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping) else [prompts]
    )


def raise_if_alone(results: list[ResultT]) -> list[ResultT]:
    if len(results) == 1 and results[0].error:
        raise EngineError(results[0].error)
    return results


def embedding_output(request: PoolingRequest) -> EmbeddingRequestOutput:
    return EmbeddingRequestOutput(outputs=EmbeddingOutput(request.vector.tolist()), **_common(request))


def classification_output(request: PoolingRequest) -> ClassificationRequestOutput:
    return ClassificationRequestOutput(outputs=ClassificationOutput(request.vector.tolist()), **_common(request))


def scoring_output(requests: Sequence[PoolingRequest]) -> ScoringRequestOutput:
    first, last = requests[0], requests[-1]
    score = first.vector[0] if len(requests) == 1 else (normalised(first.vector) * normalised(last.vector)).sum()
    fields = _common(last if first.finish_reason == "stop" else first)
    fields["prompt_token_ids"] = [token_id for request in requests for token_id in request.token_ids]
    return ScoringRequestOutput(outputs=ScoringOutput(float(score)), **fields)


def _common(request: PoolingRequest) -> dict[str, Any]:
    return {
        "request_id": request.request_id,
        "prompt_token_ids": request.token_ids,
        "finish_reason": request.finish_reason,
        "error": request.error,
    }


def _each(prompts: Sequence[Any], params: object, make: Callable[[Any, object], RequestT]) -> list[RequestT]:
    """Pair each prompt with its params, and name a bad one by its index."""
    per_prompt = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(per_prompt) != len(prompts):
        raise InvalidRequestError(f"there are {len(prompts)} prompts but {len(per_prompt)} sets of params", "params")
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, per_prompt, strict=True)):
        try:
            requests.append(make(prompt, own))
        except InvalidRequestError as error:
            raise InvalidRequestError(error.reason, error.param, index) from None
    return requests
