"""The streaming API."""

from __future__ import annotations

import asyncio
import gc
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from hotshoe._api.async_engine import AsyncEngine
from hotshoe._api.request_factory import (
    RequestFactory,
    as_list,
    classification_output,
    distinct_requests,
    embedding_output,
    pooling_output,
    raise_if_alone,
    refuse_unsupported,
    scoring_output,
)
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import EngineError, InvalidRequestError
from hotshoe._types.lora_request import LoRARequest
from hotshoe._types.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from hotshoe._types.params import PoolingParams, RequestOutputKind, SamplingParams
from hotshoe._types.prompts import Conversation, Prompt
from hotshoe.engine.generation.request import GenerationRequest, merge_deltas

if TYPE_CHECKING:
    from hotshoe._api.job import Job
    from hotshoe.engine.pooling.task import PoolingRequest


class AsyncLLM:
    """A model that runs on a thread of its own and batches whatever calls are under way. See `LLM` for the rest.

    Cancelling a call, or closing its stream, ends its requests. `request_id` is only a label: two live calls
    may share one, and `abort` then ends both.
    """

    def __init__(self, model: str, **options: Any) -> None:
        self._loaded: AsyncEngine | None = AsyncEngine(RequestFactory.load(EngineArgs(model, **options)))
        self._stop = weakref.finalize(self, self._loaded.background.stop)
        self._streams: set[_Stream] = set()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> AsyncLLM:
        """Construct it the way vLLM's is."""
        return cls(**{field.name: getattr(engine_args, field.name) for field in fields(engine_args)})

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream one prompt's outputs, as `sampling_params.output_kind` says. A slow reader gets fewer, larger ones."""
        refuse_unsupported(unsupported)
        make = partial(self._factory.generate, [prompt], sampling_params, tokenization_kwargs, lora_request)
        return self._stream(make, request_id, priority)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream the reply to one conversation."""
        refuse_unsupported(unsupported)
        make = partial(
            self._factory.chat,
            [messages],
            sampling_params,
            tokenization_kwargs,
            lora=lora_request,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._stream(make, request_id, priority)

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return each prompt's embedding."""
        requests = await asyncio.to_thread(
            self._factory.pool, "embed", as_list(prompts), pooling_params, tokenization_kwargs, lora_request
        )
        await self._finish(requests, priority)
        return raise_if_alone([embedding_output(request) for request in requests])

    async def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Return each prompt's probability for every label."""
        requests = await asyncio.to_thread(
            self._factory.pool, "classify", as_list(prompts), pooling_params, tokenization_kwargs, lora_request
        )
        await self._finish(requests, priority)
        return raise_if_alone([classification_output(request) for request in requests])

    async def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: str | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Return a tensor for each prompt. `pooling_task` is "embed", "classify" or "token_classify"."""
        requests = await asyncio.to_thread(
            self._factory.pool, pooling_task, as_list(prompts), pooling_params, tokenization_kwargs, lora_request
        )
        await self._finish(requests, priority)
        return raise_if_alone([pooling_output(request) for request in requests])

    async def score(
        self,
        data_1: Prompt | Sequence[Prompt],
        data_2: Prompt | Sequence[Prompt],
        /,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or pair by pair."""
        pairs = await asyncio.to_thread(
            self._factory.score, as_list(data_1), as_list(data_2), pooling_params, tokenization_kwargs, lora_request
        )
        await self._finish(distinct_requests(pairs), priority)
        return raise_if_alone([scoring_output(pair) for pair in pairs])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the streams with these ids. Each yields a last output whose finish reason is "abort"."""
        wanted = {request_id} if isinstance(request_id, str) else set(request_id)
        for stream in [stream for stream in self._streams if stream.label in wanted]:
            stream.aborted = True
            if stream.job:
                stream.job.abort()

    def get_tokenizer(self) -> Any:
        """Return the transformers tokenizer."""
        return self._factory.tokenizer.transformers

    def close(self) -> None:
        """Free the model's memory. Calls that are under way raise `EngineError`."""
        self._loaded = None
        self._stop()
        gc.collect()  # compiled modules refer to themselves

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()

    async def __aenter__(self) -> AsyncLLM:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    @property
    def _engine(self) -> AsyncEngine:
        if self._loaded is None:
            raise EngineError("the engine is closed")
        return self._loaded

    @property
    def _factory(self) -> RequestFactory:
        return self._engine.factory

    async def _stream(
        self, make_requests: Callable[[], list[GenerationRequest]], request_id: str | None, priority: object
    ) -> AsyncGenerator[RequestOutput, None]:
        stream = _Stream(request_id)
        self._streams.add(stream)
        try:
            (request,) = await asyncio.to_thread(make_requests)
            self._factory.prioritise([request], priority)
            if request_id is not None:
                request.request_id = request_id
            stream.label = request.request_id
            kind = request.params.output_kind
            with self._engine.submit([request], streams=kind is not RequestOutputKind.FINAL_ONLY) as stream.job:
                if stream.aborted:
                    stream.job.abort()
                so_far: list[RequestOutput] = []
                async for deltas in stream.job.deltas():
                    if kind is RequestOutputKind.CUMULATIVE:
                        so_far = [merge_deltas([*so_far, deltas[0]])]
                        yield so_far[0]
                    else:
                        yield deltas[0]
        except InvalidRequestError as error:
            raise error._about(error.param) from None
        finally:
            self._streams.discard(stream)

    async def _finish(self, requests: Sequence[PoolingRequest], priority: object) -> None:
        self._factory.prioritise(requests, priority)
        with self._engine.submit(requests, fails_together=False) as job:
            await job.wait()


@dataclass(eq=False)
class _Stream:
    """What `abort` finds a stream by. It has no job yet while its prompt is being tokenised."""

    label: str | None
    job: Job | None = None
    aborted: bool = False
