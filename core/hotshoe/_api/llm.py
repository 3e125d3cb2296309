"""The blocking API."""

from __future__ import annotations

import gc
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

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
from hotshoe._types.errors import EngineError
from hotshoe._types.lora_request import LoRARequest
from hotshoe._types.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from hotshoe._types.params import PoolingParams, SamplingParams
from hotshoe._types.prompts import Conversation, Prompt
from hotshoe._util.progress import progress_bar

if TYPE_CHECKING:
    from hotshoe.engine.generation.request import GenerationRequest
    from hotshoe.engine.pooling.task import PoolingRequest


class LLM:
    """A model, run in the caller's thread. `options` are the fields of `EngineArgs`.

    Every call checks all its prompts first, and returns a list in their order. A request that fails while it
    runs raises `EngineError` if it is the call's only one; otherwise its result has `error` set.
    """

    def __init__(self, model: str, **options: Any) -> None:
        self._loaded: RequestFactory | None = RequestFactory.load(EngineArgs(model, **options))
        self._running = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt."""
        refuse_unsupported(unsupported)
        requests = self._factory.generate(as_list(prompts), sampling_params, tokenization_kwargs, lora_request)
        return self._complete(requests, priority, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation or to several."""
        refuse_unsupported(unsupported)
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        requests = self._factory.chat(
            list(messages) if several else [messages],
            sampling_params,
            tokenization_kwargs,
            lora=lora_request,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._complete(requests, priority, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Return each prompt's embedding."""
        refuse_unsupported(unsupported)
        requests = self._factory.pool("embed", as_list(prompts), pooling_params, tokenization_kwargs, lora_request)
        self._run(requests, priority, "Embedding", use_tqdm)
        return raise_if_alone([embedding_output(request) for request in requests])

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> list[ClassificationRequestOutput]:
        """Return each prompt's probability for every label."""
        refuse_unsupported(unsupported)
        requests = self._factory.pool("classify", as_list(prompts), pooling_params, tokenization_kwargs, lora_request)
        self._run(requests, priority, "Classifying", use_tqdm)
        return raise_if_alone([classification_output(request) for request in requests])

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: bool = True,
        pooling_task: str | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Return a tensor for each prompt. `pooling_task` is "embed", "classify" or "token_classify"."""
        refuse_unsupported(unsupported)
        requests = self._factory.pool(pooling_task, as_list(prompts), pooling_params, tokenization_kwargs, lora_request)
        self._run(requests, priority, "Encoding", use_tqdm)
        return raise_if_alone([pooling_output(request) for request in requests])

    def score(
        self,
        data_1: Prompt | Sequence[Prompt],
        data_2: Prompt | Sequence[Prompt],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or pair by pair. An embedding model gives cosine similarity."""
        refuse_unsupported(unsupported)
        pairs = self._factory.score(as_list(data_1), as_list(data_2), pooling_params, tokenization_kwargs, lora_request)
        self._run(distinct_requests(pairs), priority, "Scoring", use_tqdm)
        return raise_if_alone([scoring_output(pair) for pair in pairs])

    def get_tokenizer(self) -> Any:
        """Return the transformers tokenizer."""
        return self._factory.tokenizer.transformers

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what `generate` uses when it gets no params: the model's generation_config.json over our defaults."""
        return self._factory.default_params()

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix."""
        with self._running:
            self._factory.runtime.engine.reset()
        return True

    def close(self) -> None:
        """Free the model's memory, once any call in another thread has ended. Dropping the object does the same."""
        with self._running:
            if self._loaded:
                self._loaded.runtime.engine.close()
            self._loaded = None
        gc.collect()  # compiled modules refer to themselves

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _factory(self) -> RequestFactory:
        if self._loaded is None:
            raise EngineError("this LLM is closed")
        return self._loaded

    def _complete(self, requests: Sequence[GenerationRequest], priority: object, use_tqdm: bool) -> list[RequestOutput]:
        self._run(requests, priority, "Generating", use_tqdm)
        return raise_if_alone([request.take_delta() for request in requests])

    def _run(
        self, requests: Sequence[GenerationRequest | PoolingRequest], priority: object, description: str, use_tqdm: bool
    ) -> None:
        if priority is not None:
            self._factory.prioritise(requests, priority)
        with (
            self._running,
            progress_bar(description, len(requests), enabled=bool(use_tqdm) and len(requests) > 1) as advance,
            closing(self._factory.runtime.engine.run(requests)) as steps,
        ):
            for changed in steps:
                advance(sum(request.finished for request in changed))
