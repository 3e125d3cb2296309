"""Turns calls into engine requests, within the server's limits. This takes time, so it runs off the event loop."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.params import PoolingParams, SamplingParams, StructuredOutputsParams
from hotshoe.engine.generation.checked_params import CheckedParams
from hotshoe.engine.generation.reply_rules import ReplyParams
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.engine.pooling.task import PoolingRequest
from hotshoe.engine.prompts import in_vocabulary
from hotshoe.server import limits
from hotshoe.server.serving.calls import (
    Caller,
    Conversation,
    DetokenizeCall,
    GenerationCall,
    Object,
    PoolingCall,
    Prompt,
    ScoringCall,
    TokenizeCall,
)
from hotshoe.server.serving.conversations import characters_in, template_options
from hotshoe.server.serving.reply_format import ReplyPlan
from hotshoe.server.serving.tool_prompts import with_tools_described
from hotshoe.server.settings import ModelSettings
from hotshoe.text.call_formats import CallFormat

_logger = logging.getLogger("hotshoe")


class Preparation:
    """Makes one model's requests through its `RequestFactory`, with the operator's defaults."""

    def __init__(self, factory: RequestFactory, settings: ModelSettings) -> None:
        self.most_characters = max(limits.TEXT_CHARACTERS, limits.CHARACTERS_PER_TOKEN * factory.max_model_len)
        self._factory = factory
        self._settings = settings
        self._warned_of_foreign_ids = False

    def generation(self, call: GenerationCall, plan: ReplyPlan, caller: Caller) -> list[GenerationRequest]:
        params = self._sampling_params(call, plan)
        checked = self._factory.checked_params(params)
        unlimited = functools.cache(lambda: self._factory.checked_params(replace(params, max_tokens=None)))
        if isinstance(call.source, Conversation):
            sources: Sequence[object] = [self._showing_tools(call.source, plan.call_format)]
        else:
            sources = self._engine_prompts(call.source, "prompt")
        requests = []
        tokens = 0
        for index, source in enumerate(sources):
            with _preparing_one(caller, index, len(sources)):
                try:
                    request = self._generation_request(call, source, checked, caller)
                except InvalidRequestError as error:
                    if error.param != "max_tokens" or "max_tokens" in call.sampling or params.max_tokens is None:
                        raise
                    # A length that the client did not ask for is no reason to refuse.
                    request = self._generation_request(call, source, unlimited(), caller)
            requests.append(request)
            tokens += len(request.prompt_token_ids)
            _check_generation_size(len(requests), tokens, request.params)
        return requests

    def pooling(self, call: PoolingCall, caller: Caller) -> list[PoolingRequest]:
        params = PoolingParams(**call.pooling)
        if isinstance(call.prompts, Conversation):
            options = self._checked_template_options(call.prompts)
            return [
                self._factory.pool_chat(
                    call.task, call.prompts.messages, params, call.tokenization, caller.adapter, **options
                )
            ]
        prompts = self._engine_prompts(call.prompts, call.field_names["prompt"])
        requests = []
        tokens = 0
        for index, prompt in enumerate(prompts):
            with _preparing_one(caller, index, len(prompts)):
                (request,) = self._factory.pool(call.task, [prompt], params, call.tokenization, caller.adapter)
            if not isinstance(prompt, str):
                self._warn_of_foreign_ids(request.token_ids)
            requests.append(request)
            tokens += len(request.token_ids)
            if tokens > limits.CALL_TOKENS:
                raise InvalidRequestError(f"the call has more than {limits.CALL_TOKENS} tokens; split it", "prompt")
        return requests

    def scoring(self, call: ScoringCall, caller: Caller) -> list[tuple[PoolingRequest, ...]]:
        queries = self._shortened(call.queries, call.max_tokens_per_query, call.field_names["data_1"])
        documents = self._shortened(call.documents, call.max_tokens_per_document, call.field_names["prompt"])
        return self._factory.score(queries, documents, PoolingParams(**call.pooling), call.tokenization, caller.adapter)

    def tokenize(self, call: TokenizeCall, call_format: CallFormat | None) -> list[int]:
        if isinstance(call.source, Conversation):
            conversation = self._showing_tools(call.source, call_format)
            options = self._checked_template_options(conversation)
            return self._factory.chat_token_ids(conversation.messages, call.tokenization, **options)
        self._check_length(len(call.source), "prompt")
        add_special_tokens = call.tokenization.get("add_special_tokens") is not False
        return self._factory.tokenizer.encode(call.source, add_special_tokens=add_special_tokens).token_ids

    def detokenize(self, call: DetokenizeCall) -> str:
        tokenizer = self._factory.tokenizer
        self._check_length(len(call.token_ids), "tokens", "ids")
        return tokenizer.decode(in_vocabulary(call.token_ids, len(tokenizer.transformers), "tokens"))

    def _sampling_params(self, call: GenerationCall, plan: ReplyPlan) -> SamplingParams:
        """The client's fields win over the operator's, those over the model's, and those over the protocol's."""
        defaults = {
            "max_tokens": call.default_max_tokens,
            **self._factory.recommended_sampling,
            **self._settings.override_generation_config,
        }
        if defaults["max_tokens"] is not None:
            defaults["max_tokens"] = max(defaults["max_tokens"], call.sampling.get("min_tokens", 0))
        if plan.rules.reasoning:
            defaults["thinking_token_budget"] = call.thinking_budget
        fields = {**defaults, **call.sampling}
        return ReplyParams(**fields, structured_outputs=_structured_outputs(plan.constraints), reply_rules=plan.rules)

    def _showing_tools(self, conversation: Conversation, call_format: CallFormat | None) -> Conversation:
        """Describe the tools that the model may call, if its template would not."""
        if call_format is None or not conversation.tools or conversation.tool_choice == "none":
            return conversation
        own_template = self._checked_template_options(conversation)["chat_template"]
        return with_tools_described(conversation, call_format, self._factory.tool_template(own_template))

    def _generation_request(
        self, call: GenerationCall, source: Any, params: CheckedParams, caller: Caller
    ) -> GenerationRequest:
        if isinstance(source, Conversation):
            options = self._checked_template_options(source)
            return self._factory.chat(
                [source.messages], params, call.tokenization, caller.cache_salt, caller.adapter, **options
            )[0]
        prompt = {"prompt": source} if isinstance(source, str) else source
        return self._factory.generate(
            [{**prompt, "cache_salt": caller.cache_salt}], params, call.tokenization, caller.adapter
        )[0]

    def _checked_template_options(self, conversation: Conversation) -> Object:
        options = template_options(conversation, self._settings)
        self._check_length(characters_in(conversation), "messages")
        return options

    def _engine_prompts(self, prompts: Sequence[Prompt], param: str) -> list[object]:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        self._check_length(max(map(len, texts), default=0), param)
        return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in prompts]

    def _shortened(self, texts: Sequence[str], max_tokens: int | None, param: str) -> Sequence[str]:
        """Keep each text's first tokens."""
        self._check_length(max(map(len, texts)), param)
        if not max_tokens:
            return texts
        tokenizer = self._factory.tokenizer
        shortened = []
        for text in texts:
            token_ids = tokenizer.encode(text, add_special_tokens=False).token_ids
            shortened.append(text if len(token_ids) <= max_tokens else tokenizer.decode(token_ids[:max_tokens]))
        return shortened

    def _warn_of_foreign_ids(self, token_ids: Sequence[int]) -> None:
        """Ids from another tokenizer are valid numbers, but lack the special tokens that this one puts round a text."""
        if self._warned_of_foreign_ids:
            return
        tokenizer = self._factory.tokenizer
        framed = tokenizer.encode("a", add_special_tokens=True).token_ids
        if any(framed[end] in tokenizer.special_ids and token_ids[end] != framed[end] for end in (0, -1)):
            self._warned_of_foreign_ids = True
            _logger.warning(
                "%s was sent token ids without its own opening and closing tokens. If another tokenizer made them, the "
                "results mean nothing; give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False",
                self._settings.served_model_name[0],
            )

    def _check_length(self, length: int, param: str, unit: str = "characters") -> None:
        """Tokenising takes time in proportion to the text, so one that could never fit is refused before that."""
        limit = self.most_characters
        if length > limit:
            raise InvalidRequestError(f"{param} has {length} {unit}, and the limit is {limit}", param)


@contextmanager
def _preparing_one(caller: Caller, index: int, count: int) -> Iterator[None]:
    """Stop if the client has gone, and name a bad prompt by its index if there are several."""
    if caller.gone:
        raise InvalidRequestError("the client has gone")
    try:
        yield
    except InvalidRequestError as error:
        raise error._about(error.param, index if count > 1 else None) from None


def _check_generation_size(prompts: int, prompt_tokens: int, params: SamplingParams) -> None:
    tokens = prompt_tokens * params.n
    logprobs = 0 if params.prompt_logprobs is None else tokens * (1 + params.prompt_logprobs)
    for what, count, limit, param in (
        ("sequences (prompts times n)", prompts * params.n, limits.SEQUENCES, "n"),
        ("prompt tokens (times n)", tokens, limits.CALL_TOKENS, "prompt"),
        ("prompt logprobs (times n)", logprobs, limits.CALL_LOGPROBS, "prompt_logprobs"),
    ):
        if count > limit:
            raise InvalidRequestError(f"the call has more than {limit} {what}; split it", param)


def _structured_outputs(constraints: Mapping[str, Object]) -> StructuredOutputsParams | None:
    if not constraints:
        return None
    field, *others = constraints
    if others:
        raise InvalidRequestError(f"{field} and {others[0]} both constrain the output; give one", others[0])
    size = len(to_json(constraints[field]))
    if size > limits.GRAMMAR_CHARACTERS:
        raise InvalidRequestError(f"{field} takes {size} bytes, and the limit is {limits.GRAMMAR_CHARACTERS}", field)
    return StructuredOutputsParams(**constraints[field])
