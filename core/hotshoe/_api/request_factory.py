"""What `LLM`, `AsyncLLM` and the commands share: turning a call's arguments into requests, and those into results."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from hotshoe._types import vllm_compat
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import EngineError, InvalidRequestError
from hotshoe._types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from hotshoe._util.validation import is_integer, refuse_options
from hotshoe.engine.pooling.task import PoolingTask, normalised
from hotshoe.engine.prompts import Tokenization, split_prompt
from hotshoe.engine.scheduling.share import Share
from hotshoe.engine.startup.launch import launch

if TYPE_CHECKING:
    from hotshoe._types.params import SamplingParams
    from hotshoe.engine.generation.checked_params import CheckedParams
    from hotshoe.engine.generation.request import GenerationRequest
    from hotshoe.engine.lora.slots import Adapter
    from hotshoe.engine.pooling.task import PoolingRequest, Vector
    from hotshoe.engine.startup.build import Runtime
    from hotshoe.text.chat_template import ChatTemplate

RequestT = TypeVar("RequestT")
AdaptableT = TypeVar("AdaptableT", "GenerationRequest", "PoolingRequest")
ResultT = TypeVar("ResultT", bound=RequestOutput | PoolingRequestOutput[Any])


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    refuse_options(options, (), vllm_compat.CALL, InvalidRequestError)


class RequestFactory:
    """Turns API arguments into the requests of one loaded model, and answers questions about that model.

    Each method checks all its prompts before it returns any request.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.device = runtime.device
        self.task = runtime.task
        self.tokenizer = runtime.tokenizer
        self.max_model_len = runtime.plan.max_model_len
        self._ids = map(str, itertools.count())

    @classmethod
    def load(cls, args: EngineArgs) -> RequestFactory:
        return cls(launch(args))

    @property
    def takes_images(self) -> bool:
        return self.runtime.generation().takes_images

    @property
    def labels(self) -> Sequence[str]:
        return self.runtime.pooling(None).labels

    @property
    def prompt_names(self) -> Collection[str]:
        """What `PoolingParams.prompt_name` may be."""
        return self.runtime.pooling(self.task).prompt_names

    @property
    def recommended_sampling(self) -> Mapping[str, Any]:
        """The sampling options in the model's generation_config.json."""
        return self.runtime.generation().recommended

    @property
    def pooling_task(self) -> PoolingTask:
        return self.runtime.pooling(None).task

    @property
    def output_size(self) -> int:
        """How many numbers a pooling model gives for an input, or for a token."""
        return self.runtime.pooling(None).output_size

    def tool_template(self, own_template: str | None) -> ChatTemplate:
        """Return the chat template that a conversation with tools gets."""
        return self.runtime.generation().templates.get(own_template, with_tools=True)

    def read_adapter(self, path: str) -> Adapter:
        assert self.runtime.adapters is not None
        return self.runtime.adapters.read(path)

    def default_params(self) -> SamplingParams:
        return self.runtime.generation().default_params()

    def checked_params(self, params: SamplingParams) -> CheckedParams:
        """Check parameters once, for passing to `generate` or `chat` many times."""
        return self.runtime.generation().checked(params)

    def new_share(self, priority: Any = None) -> Share:
        """Return the share for the requests of one call."""
        if priority is None:
            return Share()
        if not is_integer(priority):
            raise InvalidRequestError(f"priority must be a whole number, not {reprlib.repr(priority)}", "priority")
        if priority and not self.runtime.takes_priorities:
            reason = "priority needs scheduling_policy='priority' (--scheduling-policy priority)"
            raise InvalidRequestError(reason, "priority")
        return Share(int(priority))

    def prioritise(self, requests: Sequence[GenerationRequest | PoolingRequest], priority: object) -> None:
        """Apply one priority, or a list with one for each request. Requests of equal priority count as one call."""
        priorities = priority if isinstance(priority, list | tuple) and priority else [priority or None] * len(requests)
        if len(priorities) != len(requests):
            raise InvalidRequestError(f"there are {len(requests)} prompts but {len(priorities)} priorities", "priority")
        shares: dict[int, Share] = {}
        for request, own in zip(requests, priorities, strict=True):
            share = self.new_share(own)
            request.share = shares.setdefault(share.priority, share)

    def generate(
        self, prompts: Sequence[object], params: object, tokenization: object, lora: object = None
    ) -> list[GenerationRequest]:
        input_processor = self.runtime.generation()
        options = Tokenization.parse(tokenization)
        checked = _once_for_each_object(input_processor.checked)

        def request(prompt: object, own_params: object) -> GenerationRequest:
            return input_processor.request(next(self._ids), prompt, checked(own_params), options)

        return self._adapted(_each(prompts, params, request), lora)

    def chat(
        self,
        conversations: Sequence[object],
        params: object,
        tokenization: object = None,
        cache_salt: object = None,
        lora: object = None,
        **template_options: object,
    ) -> list[GenerationRequest]:
        """`template_options` are `chat_template`, `chat_template_kwargs`, and the template's variables."""
        input_processor = self.runtime.generation()
        options = _chat_tokenization(tokenization)
        template, variables = _template_and_variables(**template_options)
        checked = _once_for_each_object(input_processor.checked)

        def request(conversation: object, own_params: object) -> GenerationRequest:
            prompt = {**input_processor.chat_prompt(conversation, template, variables), "cache_salt": cache_salt}
            try:
                return input_processor.request(next(self._ids), prompt, checked(own_params), options)
            except InvalidRequestError as error:
                param = "messages" if error.param == "multi_modal_data" else error.param
                raise error._about(param) from None

        return self._adapted(_each(conversations, params, request), lora)

    def chat_token_ids(self, conversation: object, tokenization: object, **template_options: object) -> list[int]:
        """Return the prompt that `chat` or `pool_chat` would make, however long it is."""
        template, variables = _template_and_variables(**template_options)
        options = _chat_tokenization(tokenization)
        if self.task != "generate":
            return self.runtime.pooling(None).chat_token_ids(conversation, template, variables, options)
        input_processor = self.runtime.generation()
        prompt = input_processor.chat_prompt(conversation, template, variables)
        _, token_ids, _ = input_processor.tokenize(prompt, options)
        return token_ids

    def pool(
        self, task: str | None, prompts: Sequence[object], params: object, tokenization: object, lora: object = None
    ) -> list[PoolingRequest]:
        """`task` is a `PoolingTask`, or None for the model's own."""
        if task not in (None, *get_args(PoolingTask)):
            reason = f"pooling_task must be one of {', '.join(get_args(PoolingTask))}, not {task!r}"
            raise InvalidRequestError(reason, "pooling_task")
        input_processor = self.runtime.pooling(task)
        options = Tokenization.parse(tokenization)

        def request(prompt: object, own_params: object) -> PoolingRequest:
            return input_processor.request(next(self._ids), prompt, own_params, options)

        return self._adapted(_each(prompts, params, request), lora)

    def pool_chat(
        self,
        task: str | None,
        conversation: object,
        params: object,
        tokenization: object,
        lora: object = None,
        **template_options: object,
    ) -> PoolingRequest:
        """Pool a conversation, as the chat template renders it."""
        input_processor = self.runtime.pooling(task)
        token_ids = input_processor.chat_token_ids(
            conversation, *_template_and_variables(**template_options), _chat_tokenization(tokenization)
        )
        return self.pool(task, [{"prompt_token_ids": token_ids}], params, tokenization, lora)[0]

    def score(
        self,
        queries: Sequence[object],
        documents: Sequence[object],
        params: object,
        tokenization: object,
        lora: object = None,
    ) -> list[tuple[PoolingRequest, ...]]:
        """Return for each pair one request to a cross-encoder, or two for the embeddings to compare."""
        if self.task == "generate":
            raise self.runtime.wrong_task("score")
        if len(queries) not in (1, len(documents)):
            counts = f"{len(queries)} queries and {len(documents)} documents"
            raise InvalidRequestError(f"score takes one query, or one for each document, not {counts}", "data_1")
        input_processor = self.runtime.pooling(self.task)
        options = Tokenization.parse(tokenization)
        if self.task == "classify" and input_processor.output_size != 1:
            reason = f"score needs a model with one label, and this has {input_processor.output_size}"
            raise InvalidRequestError(reason, "model")
        embedded: dict[tuple[int, int], PoolingRequest] = {}

        def embedding_requests(pair: Any, own_params: object) -> tuple[PoolingRequest, ...]:
            # A query that is shared by the documents is embedded once.
            for side in pair:
                key = (id(side), id(own_params))
                if key not in embedded:
                    embedded[key] = input_processor.request(next(self._ids), side, own_params, options)
            return tuple(embedded[id(side), id(own_params)] for side in pair)

        def cross_encoder_requests(pair: Any, own_params: object) -> tuple[PoolingRequest, ...]:
            (query, query_ids), (document, document_ids) = map(split_prompt, pair)
            if query_ids is not None or document_ids is not None:
                raise InvalidRequestError("a cross-encoder scores texts, not token ids", "prompt")
            return (input_processor.request(next(self._ids), query, own_params, options, pair=document),)

        pairs = list(zip(itertools.cycle(queries), documents))
        if isinstance(lora, list | tuple):
            raise InvalidRequestError("score takes one lora_request for all its pairs", "lora_request")
        scored = _each(pairs, params, embedding_requests if self.task == "embed" else cross_encoder_requests)
        self._adapted(distinct_requests(scored), lora)
        return scored

    def _adapted(self, requests: list[AdaptableT], lora: object) -> list[AdaptableT]:
        """Apply a `lora_request`: one for all, or a list with one for each. None stands for the model as it loaded."""
        wanted = lora if isinstance(lora, list | tuple) and lora else [lora or None] * len(requests)
        if len(wanted) != len(requests):
            reason = f"there are {len(requests)} prompts but {len(wanted)} LoRA requests"
            raise InvalidRequestError(reason, "lora_request")
        if self.runtime.adapters:
            for request, adapter in zip(requests, self.runtime.adapters.find_each(wanted), strict=True):
                request.use_adapter(adapter)
        elif any(wanted):
            raise InvalidRequestError(
                "lora_request needs a model that was loaded with enable_lora=True", "lora_request"
            )
        return requests


def _once_for_each_object(check: Callable[[object], CheckedParams]) -> Callable[[object], CheckedParams]:
    results: dict[int, CheckedParams] = {}

    def checked(params: object) -> CheckedParams:
        if id(params) not in results:
            results[id(params)] = check(params)
        return results[id(params)]

    return checked


def _chat_tokenization(tokenization: object) -> Tokenization:
    """A chat template adds its own special tokens."""
    options = Tokenization.parse(tokenization)
    return replace(options, add_special_tokens=bool(options.add_special_tokens))


def _template_and_variables(
    chat_template: object = None, chat_template_kwargs: object = None, **variables: object
) -> tuple[object, dict[str, object]]:
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise InvalidRequestError("chat_template_kwargs must be a dict", "chat_template_kwargs")
    variables = {"add_generation_prompt": True, **variables, **(chat_template_kwargs or {})}
    if variables["add_generation_prompt"] and variables.get("continue_final_message"):
        raise InvalidRequestError("continue_final_message needs add_generation_prompt=False", "continue_final_message")
    return chat_template, variables


def distinct_requests(pairs: Iterable[Sequence[PoolingRequest]]) -> list[PoolingRequest]:
    """List the requests that `RequestFactory.score` made, each once."""
    return list(dict.fromkeys(request for pair in pairs for request in pair))


def as_list(prompts: object) -> list[object]:
    """Accept one prompt or several."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        return list(prompts)
    return [prompts]


def raise_if_alone(results: list[ResultT]) -> list[ResultT]:
    if len(results) == 1 and results[0].error:
        raise EngineError(results[0].error)
    return results


def embedding_output(request: PoolingRequest) -> EmbeddingRequestOutput:
    return EmbeddingRequestOutput(outputs=EmbeddingOutput(request.vector.tolist()), **_common(request))


def classification_output(request: PoolingRequest) -> ClassificationRequestOutput:
    return ClassificationRequestOutput(outputs=ClassificationOutput(request.vector.tolist()), **_common(request))


def pooling_output(request: PoolingRequest) -> PoolingRequestOutput[PoolingOutput]:
    import torch

    return PoolingRequestOutput(outputs=PoolingOutput(torch.from_numpy(request.vector)), **_common(request))


def scoring_output(requests: Sequence[PoolingRequest]) -> ScoringRequestOutput:
    first = requests[0]
    last = requests[-1]
    score = first.vector[0] if len(requests) == 1 else _cosine(first.vector, last.vector)
    fields = _common(last if first.finish_reason == "stop" else first)
    fields["prompt_token_ids"] = [token_id for request in requests for token_id in request.token_ids]
    return ScoringRequestOutput(outputs=ScoringOutput(float(score)), **fields)


def _cosine(first: Vector, second: Vector) -> float:
    return float((normalised(first) * normalised(second)).sum())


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
            raise error._about(error.param, index) from None
    return requests
